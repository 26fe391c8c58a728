"""The source that the settings describe: where it is, how to reach it and how to read it."""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from typing import TYPE_CHECKING

from icefeed.config.settings import Settings
from icefeed.discovery.inclusion import Inclusion
from icefeed.discovery.selection import Selection
from icefeed.errors import ConfigError
from icefeed.formats.plan import FormatOptions, ReadPlan
from icefeed.formats.sample import sample_schema
from icefeed.job.access import bucket_access, queue_access
from icefeed.schema.types import Struct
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
        self.options = FormatOptions(
            file.format, header, file.csv.columns_by == "position", file.csv.delimiter, header_key
        )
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

    def plan(self, schema: Struct) -> ReadPlan:
        return ReadPlan(self.options, schema, self._zone, self.selection.root)

    def infer(self, files: Sequence[SourceFile]) -> Struct | None:
        return sample_schema(files, self.access, self.options, self.selection.root)


def _session_zone(spark_conf: Mapping[str, str]) -> tzinfo:
    try:
        return parse_zone(spark_conf.get(_ZONE_KEY, "UTC"))
    except ValueError as error:
        raise ConfigError(f"{_ZONE_KEY}: {error} Or set source.timezone.") from error
