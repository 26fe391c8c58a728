"""The source that the settings describe: where it is, how to reach it and how to read it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import tzinfo

from icefeed.config.settings import Settings
from icefeed.discovery.selection import Selection
from icefeed.errors import ConfigError
from icefeed.formats.plan import FormatOptions, ReadPlan
from icefeed.formats.sample import sample_schema
from icefeed.schema.types import Struct
from icefeed.schema.zones import parse_zone
from icefeed.storage.access import from_s3a, s3a_options
from icefeed.storage.files import SourceFile, bucket_and_key
from icefeed.storage.store import store_for

_ZONE_KEY = "spark.sql.session.timeZone"


class Source:
    def __init__(self, settings: Settings, spark_conf: Mapping[str, str]) -> None:
        file = settings.source.file
        self.selection = Selection(file.path, file.exclude)
        root = self.selection.root
        access = from_s3a(s3a_options(spark_conf, bucket_and_key(root)[0]))
        self.access = replace(
            access,
            endpoint=settings.aws.endpoint or access.endpoint,
            region=settings.aws.region or access.region,
        )
        self.store = store_for(root, self.access)
        self.options = FormatOptions(
            file.format, file.header, file.csv.columns_by == "position", file.csv.delimiter
        )
        self._zone = settings.source.timezone or _session_zone(spark_conf)

    def check(self) -> None:
        """Raises if the source is missing or cannot be listed."""
        next(iter(self.store.list(self.selection.root, lambda _folder: False)), None)

    def plan(self, schema: Struct) -> ReadPlan:
        return ReadPlan(self.options, schema, self._zone, self.selection.root)

    def infer(self, files: Sequence[SourceFile]) -> Struct | None:
        return sample_schema(files, self.access, self.options, self.selection.root)


def _session_zone(spark_conf: Mapping[str, str]) -> tzinfo:
    try:
        return parse_zone(spark_conf.get(_ZONE_KEY, "UTC"))
    except ValueError as error:
        raise ConfigError(f"{_ZONE_KEY}: {error} Or set source.timezone.") from error
