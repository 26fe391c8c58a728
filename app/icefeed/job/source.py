"""The source that the settings describe: where it is, how to reach it and how to read it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import tzinfo
from typing import TYPE_CHECKING

from icefeed.config.settings import File, Settings
from icefeed.discovery.inclusion import Inclusion
from icefeed.discovery.selection import Selection
from icefeed.errors import ConfigError
from icefeed.formats.inference import Inferred, infer
from icefeed.formats.plan import FormatOptions, Policy, ReadPlan
from icefeed.formats.sample import Sample, take_sample
from icefeed.job.access import bucket_access, queue_access
from icefeed.logs import log
from icefeed.schema.binding import overlaid
from icefeed.schema.types import Field, Struct
from icefeed.schema.zones import parse_zone
from icefeed.storage.files import SourceFile, bucket_and_key
from icefeed.storage.store import store_for

if TYPE_CHECKING:
    from icefeed.discovery.sqs import Sqs

_ZONE_KEY = "spark.sql.session.timeZone"


class Source:
    def __init__(self, settings: Settings, spark_conf: Mapping[str, str]) -> None:
        file, self._queue = settings.source.file, settings.source.queue
        self.selection: Selection | Inclusion
        if self._queue:
            self.selection = Inclusion(file, self._queue)
            places = self.selection.folders
            header, header_key = self._queue.header, "source.queue.header"
        else:
            assert file.path
            self.selection = Selection(file.path, file.exclude)
            places = [self.selection]
            header, header_key = file.header, "source.file.header"
        bucket = bucket_and_key(places[0].root)[0] if places else ""
        self.access = bucket_access(settings, spark_conf, bucket)
        self.queue_access = queue_access(settings, spark_conf, bucket)
        self.store = store_for(self.selection.root, self.access)
        self.options = _format_options(file, header, header_key)
        source = settings.source
        self._policy = Policy(source.new_fields, source.bad_rows, source.max_bad_ratio)
        self._path_pattern = file.path_pattern
        self._overlay = source.overlay
        self._zone = settings.source.timezone or _session_zone(spark_conf)

    def sqs(self) -> "Sqs":
        from icefeed.discovery.sqs import Sqs  # boto3 takes half a second to import.

        url = self._queue.url if self._queue else None
        assert url
        return Sqs(url, self.queue_access)

    def check(self) -> None:
        """Raises if the path to list is missing or cannot be listed."""
        selection = self.selection
        if listed := selection.backfill if isinstance(selection, Inclusion) else selection:
            next(iter(self.store.list(listed.root, lambda _folder: False)), None)

    def plan(self, schema: Struct, extra_fields: tuple[Field, ...] = ()) -> ReadPlan:
        where = (self._zone, self.selection.root)
        return ReadPlan(
            self.options, schema, *where, self._policy, self._path_pattern, extra_fields
        )

    def sample(self, files: Sequence[SourceFile]) -> Sample:
        return take_sample(files, self.access, self.plan(Struct(())))

    def inferred(self, sample: Sample) -> Inferred | None:
        for file, error in sample.failures:
            log.warning("%s is left out of the sample: %s.", file.url, error)
        return infer(sample, self.access, self.plan(Struct(())))

    def infer(self, files: Sequence[SourceFile]) -> Struct | None:
        """The fields of a new table."""
        if (found := self.inferred(self.sample(files))) is None:
            return None
        # A table cannot remember a format, so each file's own values will have to show it.
        schema = Struct(tuple(replace(field, format=None) for field in found.schema.fields))
        return overlaid(schema, self._overlay) if self._overlay else schema


def _format_options(file: File, header: bool | None, header_key: str) -> FormatOptions:
    csv, records_path = file.csv, file.json_options.records_path
    return FormatOptions(
        file.format,
        header,
        by_position=csv.columns_by == "position",
        header_key=header_key,
        is_ragged=csv.ragged == "allow",
        records_path=tuple(records_path.removeprefix("$.").split(".")) if records_path else (),
        **csv.model_dump(exclude={"columns_by", "ragged"}),
    )


def _session_zone(spark_conf: Mapping[str, str]) -> tzinfo:
    try:
        return parse_zone(spark_conf.get(_ZONE_KEY, "UTC"))
    except ValueError as error:
        raise ConfigError(f"{_ZONE_KEY}: {error} Or set source.timezone.") from error
