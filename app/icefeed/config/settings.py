"""Every key of the config, with its type and default.

Each class is a section, and `Settings` is the top level. A field has the name of its key, unless
an `alias` gives that. docs/configuration.md says what each key does.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, tzinfo
from types import UnionType
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from icefeed.conditions.syntax import NotSimple
from icefeed.config import values
from icefeed.config.queue_url import QueueUrl, parse_queue_url
from icefeed.config.schemes import SCHEMES, any_bucket, cloud_of
from icefeed.config.values import one_of
from icefeed.schema.causes import RejectCode
from icefeed.schema.own_columns import CHANGE_OP
from icefeed.schema.partitions import Partition, parse_partition
from icefeed.schema.types import Struct, variant_names
from icefeed.schema.zones import parse_zone

Text = Annotated[str, PlainValidator(values.text)]
Name = Annotated[str, PlainValidator(values.name)]
Sql = Annotated[str, PlainValidator(values.non_empty)]
Identifier = Annotated[str, PlainValidator(values.identifier)]
Location = Annotated[str, PlainValidator(values.location)]
Number = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Seconds = Annotated[float, PlainValidator(values.seconds)]
Zone = Annotated[tzinfo, PlainValidator(lambda value: parse_zone(values.text(value)))]
PartitionText = Annotated[Partition, PlainValidator(lambda v: parse_partition(values.name(v)))]
Pattern = Annotated[str, PlainValidator(values.regular_expression)]
Header = Annotated[bool | None, PlainValidator(values.flag_or_auto)]
Region = Annotated[str, PlainValidator(values.region)]
Endpoint = Annotated[str, PlainValidator(values.endpoint)]
RoleArn = Annotated[str, PlainValidator(values.arn("iam", ":123456789012:role/loader"))]
KeyArn = Annotated[str, PlainValidator(values.arn("kms", "eu-central-1:123456789012:key/ID"))]
ExternalId = Annotated[str, PlainValidator(values.external_id)]
ObjectGlob = Annotated[str, PlainValidator(values.object_glob)]
SchemaSetting = Struct | Literal["table", "infer"]
FORMATS = ("csv", "json", "parquet", "orc", "avro", "text", "xlsx", "xml", "binary")
ENGINES = ("auto", "spark", "local")
LEDGER = "_files"
REJECTS = "_rejects"
DELETES = "_deletes"
STATE_SUFFIXES = (LEDGER, REJECTS, DELETES)
"""The endings of the names of the side tables that icefeed keeps for a table."""
DEFAULT_EXCLUDE = ("*.filepart", "*.part", "*.tmp")
"""The default of `source.file.exclude`."""
KEYED_MODES = ("upsert", "insert_missing", "history")
MODES = ("append", "replace", "replace_delivery", *KEYED_MODES)
OWN_CATALOG = "icefeed"
"""The name of the embedded catalog, and of the one under `catalog`."""


class Section(BaseModel):
    """An object in the config. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class CsvSettings(Section):
    """The keys under `source.file.csv`."""

    dialect: Annotated[str | None, PlainValidator(one_of("postgres", "mysql"))] = None
    delimiter: Annotated[str | None, PlainValidator(values.delimiter)] = None
    columns_by: Annotated[str, PlainValidator(one_of("name", "position"))] = "name"
    quote: Annotated[str | None, PlainValidator(values.character_or_none)] = None
    escape: Annotated[str | None, PlainValidator(values.character_or_none)] = None
    encoding: Annotated[str | None, PlainValidator(values.encoding)] = None
    skip_rows: NonNegativeInt | None = None
    comment: Name | None = None
    decimal: Annotated[str | None, PlainValidator(one_of(".", ","))] = None
    null_values: Annotated[tuple[Text, ...] | None, BeforeValidator(values.as_list)] = None
    ragged: Annotated[str, PlainValidator(one_of("reject", "allow"))] = "reject"
    trailer: Pattern | None = None

    @model_validator(mode="after")
    def _has_distinct_marks(self) -> "CsvSettings":
        if any(mark and mark in (self.delimiter or "") for mark in (self.quote, self.escape)):
            raise ValueError("the delimiter cannot also be the quote or the escape. Change one.")
        return self


class JsonSettings(Section):
    """The keys under `source.file.json`."""

    records_path: Name | None = None


class LinesSettings(Section):
    """The keys under `source.file.text`."""

    pattern: Pattern | None = None
    multiline: bool = False
    widths: tuple[PositiveInt, ...] = ()
    widths_in: Annotated[str | None, PlainValidator(one_of("characters", "bytes"))] = None

    @model_validator(mode="after")
    def _cuts_one_way(self) -> "LinesSettings":
        if self.pattern and self.widths:
            raise ValueError("pattern and widths are two ways to cut a line. Remove either.")
        if self.pattern and not re.compile(self.pattern).groupindex:
            raise ValueError("pattern needs a named group for each field: (?P<level>[A-Z]+).")
        if self.multiline and not self.pattern:
            raise ValueError("multiline needs a pattern, to tell where a record begins.")
        return self


class XlsxSettings(Section):
    """The keys under `source.file.xlsx`."""

    sheet: Name | None = None


class XmlSettings(Section):
    """The keys under `source.file.xml`."""

    row_tag: Name | None = None


class PgpSettings(Section):
    """The keys under `source.file.pgp`."""

    key_file: Name | None = None
    passphrase: Text | None = Field(default=None, repr=False)


class FileSettings(Section):
    """The keys under `source.file`."""

    format: Annotated[str, PlainValidator(one_of(*FORMATS))]
    path: Annotated[str | None, PlainValidator(values.source_path)] = None
    """With a queue, the path filters no events, and is None unless it is on the queue's cloud."""
    exclude: Annotated[tuple[Name, ...], BeforeValidator(values.as_list)] = DEFAULT_EXCLUDE
    members: Annotated[tuple[Name, ...], BeforeValidator(values.as_list)] = ()
    pgp: PgpSettings = PgpSettings()
    header: Header = None
    encoding: Annotated[str | None, PlainValidator(values.encoding)] = None
    max_files_per_trigger: PositiveInt = 10_000
    max_bytes_per_trigger: Annotated[int | None, PlainValidator(values.size)] = None
    """None leaves it to the engine."""
    latest_first: bool = False
    ordered_by_name: bool = False
    full_listing_every_seconds: Seconds = Field(default=3600, alias="full_listing_every")
    filename_only: bool = False
    max_file_age_seconds: Seconds | None = Field(None, alias="max_file_age")
    min_file_age_seconds: Seconds | None = Field(None, alias="min_file_age")
    include_existing: bool | None = None
    identity: Annotated[str, PlainValidator(one_of("path", "content"))] = "path"
    on_overwrite: Annotated[str, PlainValidator(one_of("skip", "append", "replace"))] = "skip"
    path_pattern: Pattern | None = None
    csv: CsvSettings = CsvSettings()
    json_options: JsonSettings = Field(default=JsonSettings(), alias="json")
    text: LinesSettings = LinesSettings()
    xlsx: XlsxSettings = XlsxSettings()
    xml: XmlSettings = XmlSettings()

    @model_validator(mode="after")
    def _knows_its_rows(self) -> "FileSettings":
        if self.format == "xml" and not self.xml.row_tag:
            raise ValueError("xml.row_tag is missing. Set it to the element that is one row.")
        return self

    @model_validator(mode="after")
    def _has_one_encoding(self) -> "FileSettings":
        if self.encoding and self.csv.encoding and self.encoding != self.csv.encoding:
            raise ValueError("encoding and csv.encoding are one setting. Remove csv.encoding.")
        return self

    def oldest_micros(self, newest_micros: int | None) -> float:
        """Returns the time before which a file exceeds `max_file_age`.

        Age counts back from the newest file seen so far, and not from the clock.
        """
        if newest_micros is None or self.max_file_age_seconds is None:
            return -math.inf
        return newest_micros - self.max_file_age_seconds * 1e6


class BackfillSettings(Section):
    """The keys under `source.queue.backfill`."""

    path: Annotated[str, PlainValidator(values.object_path)]
    interval_seconds: Annotated[float | None, PlainValidator(values.seconds_or_once)] = Field(
        24 * 3600, alias="interval"
    )
    modified_after: Annotated[datetime | None, PlainValidator(values.moment)] = None

    def is_too_old(self, modified_micros: int) -> bool:
        """Whether `modified_after` leaves out a file of this time."""
        after = self.modified_after
        return after is not None and modified_micros <= after.timestamp() * 1e6


class QueueSettings(Section):
    """The keys under `source.queue`."""

    url: Annotated[QueueUrl | None, PlainValidator(lambda v: parse_queue_url(values.name(v)))] = (
        Field(default=None, alias="URL")
    )
    """None only for `icefeed aws`, which may be about to create the queue."""
    fetch_interval_seconds: Number = 0
    long_polling_wait_time_seconds: Annotated[int, Field(ge=0, le=20)] = 5
    region: Region | None = None
    endpoint: Endpoint | None = None
    role_arn: RoleArn | None = None
    external_id: ExternalId | None = Field(default=None, repr=False)
    header: Header = None
    include: Annotated[tuple[ObjectGlob, ...], BeforeValidator(values.as_list)] = ()
    backfill: BackfillSettings | None = None

    def cloud(self, path: str | None = None) -> str:
        """Returns the cloud whose objects the queue announces.

        Where its URL leaves that open, the queue's own paths decide, and then `path`.
        """
        clouds_of_paths = filter(None, map(cloud_of, (*self._paths, path or "")))
        candidates = (*clouds_of_paths, *SCHEMES)
        return next(
            cloud for cloud in candidates if self.url is None or self.url.may_announce(cloud)
        )

    @property
    def _paths(self) -> tuple[str, ...]:
        return (*self.include, self.backfill.path) if self.backfill else self.include

    @model_validator(mode="after")
    def _is_on_one_cloud(self) -> "QueueSettings":
        for path in self._paths:
            if cloud_of(path) not in (None, self.cloud()):
                raise ValueError(
                    f"announces files at {any_bucket(self.cloud())}, so none of {path}. Correct "
                    "the URL or that path."
                )
        return self


class DeliverySettings(Section):
    """The keys under `source.delivery`."""

    folder: Name | None = None
    complete_when: Name = "_SUCCESS"
    manifest: Name | None = None
    min_rows_ratio: Annotated[Number, AfterValidator(values.ratio)] | None = None

    @property
    def has_folders(self) -> bool:
        """Whether a delivery is a folder or a manifest's files, and not a single file."""
        return bool(self.layout)

    @property
    def layout(self) -> str:
        """The glob by which deliveries are found. It is empty if each is one file."""
        return self.folder or self.manifest or ""


class AfterLoadSettings(Section):
    """The keys under `source.after_load`."""

    action: Annotated[str, PlainValidator(one_of("keep", "move", "delete", "tag"))] = "keep"
    to: Annotated[str | None, PlainValidator(values.source_path)] = None
    after_seconds: Seconds = Field(default=7 * 24 * 3600, alias="after")

    @model_validator(mode="after")
    def _moves_somewhere(self) -> "AfterLoadSettings":
        if self.action == "move" and self.to is None:
            raise ValueError("action = move needs `to`, the folder that the files go to.")
        if self.to and self.action in ("delete", "tag"):
            raise ValueError(f"`to` does not go with action = {self.action}. Remove either.")
        return self


class SourceSettings(Section):
    """The keys under `source`."""

    file: FileSettings
    queue: QueueSettings | None = None
    # `source_keys.set_up_schema` has parsed `schema` and `fields` already, so that every mistake
    # in a field list is reported at once.
    declared: Annotated[SchemaSetting, PlainValidator(lambda parsed: parsed)] = Field(
        alias="schema"
    )
    changes: Annotated[str | None, PlainValidator(one_of("dms", "debezium"))] = None
    delivery: DeliverySettings = DeliverySettings()
    after_load: AfterLoadSettings = AfterLoadSettings()
    timezone: Zone | None = None
    overlay: Annotated[Struct | None, PlainValidator(lambda parsed: parsed)] = Field(
        default=None, alias="fields"
    )
    new_fields: Annotated[str, PlainValidator(one_of("ignore", "rescue", "add", "reject"))] = (
        "ignore"
    )
    bad_rows: Annotated[str, PlainValidator(one_of("reject", "rescue", "skip_file", "fail"))] = (
        "reject"
    )
    missing_fields: Annotated[str, PlainValidator(one_of("fail", "allow"))] = "fail"
    max_bad_ratio: Annotated[Number, AfterValidator(values.ratio)] = 1

    @property
    def cloud(self) -> str | None:
        """The cloud that holds the files, or None for a local folder or an SFTP server."""
        return self.queue.cloud(self.file.path) if self.queue else cloud_of(self.file.path or "")


def _table_name(value: Any) -> str:
    if "." in values.identifier(value):
        raise ValueError("cannot hold a dot. Put the schema's name in destination.schema.")
    return values.text(value)


def _warehouse(value: Any) -> str:
    if "://" in values.location(value) and not value.startswith("file:"):
        raise ValueError(
            "must be a local folder, because it holds the embedded catalog's SQLite file. For a "
            "table in a bucket, set destination.location, or configure a catalog in Spark."
        )
    return values.text(value)


def _table_properties(properties: dict[str, str]) -> dict[str, str]:
    """Turns sizes such as `512m` into numbers of bytes.

    Iceberg reads only plain numbers, and would not fail until the first write.
    """
    sizes = {}
    for key, value in properties.items():
        if not key.endswith("-bytes"):
            continue
        try:
            sizes[key] = str(values.size(value))
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from error
    return properties | sizes


class CheckSettings(Section):
    """Configures a check under `transform.checks`. It may be written as its condition alone."""

    sql: Sql
    otherwise: Annotated[str, PlainValidator(one_of("reject", "warn", "fail"))] = "reject"

    @model_validator(mode="before")
    @classmethod
    def _from_condition(cls, value: Any) -> Any:
        return {"sql": value} if isinstance(value, str) else value


def _check_names(checks: dict[str, CheckSettings]) -> dict[str, CheckSettings]:
    for name in checks:
        if not re.fullmatch(r"\w[\w-]*", name, re.ASCII) or name in list(RejectCode):
            raise ValueError(
                f"{name!r} cannot be a reject's code. Use letters, digits and _, and none of "
                "icefeed's own codes."
            )
    return checks


class TransformSettings(Section):
    """The keys under `transform`."""

    checks: Annotated[dict[str, CheckSettings], AfterValidator(_check_names)] = {}
    where: Sql | None = None
    sql: Sql | None = None
    python: Annotated[str | Callable[..., Any] | None, PlainValidator(values.function)] = None

    @property
    def has_sql(self) -> bool:
        return bool(self.where or self.sql or self.checks)


class MaintenanceSettings(Section):
    """The keys under `destination.maintenance`."""

    enabled: bool | None = None
    """If it is not set, upkeep runs only on tables that icefeed created."""
    keep_snapshots_for_seconds: Seconds = Field(default=5 * 24 * 3600, alias="keep_snapshots_for")
    max_snapshots: PositiveInt = 500


class RejectsSettings(Section):
    """The keys under `destination.rejects`."""

    keep_text: bool | None = None


class DestinationSettings(Section):
    """The keys under `destination`."""

    table: Annotated[str, PlainValidator(_table_name)]
    namespace: Identifier = Field("default", alias="schema")
    state_schema: Identifier | None = None
    catalog: Identifier | None = None
    format: Annotated[str, PlainValidator(one_of("iceberg", "delta"))] = "iceberg"
    mode: Annotated[str, PlainValidator(one_of(*MODES))] = "append"
    keys: Annotated[tuple[Name, ...], BeforeValidator(values.as_list)] = ()
    order_by: Name | None = None
    track: Annotated[tuple[Name, ...], BeforeValidator(values.as_list)] = ()
    untracked: Annotated[tuple[Name, ...], BeforeValidator(values.as_list)] = ()
    delete_missing: bool = False
    partial: bool = False
    update_when: Sql | None = None
    delete_when: Sql | None = None
    soft_delete: bool = False
    keep_deletes_for_seconds: Seconds | None = Field(default=None, alias="keep_deletes_for")
    lineage: bool = False
    rejects: RejectsSettings = RejectsSettings()
    maintenance: MaintenanceSettings = MaintenanceSettings()
    warehouse: Annotated[str, PlainValidator(_warehouse)] = "./warehouse"
    location: Location | None = None
    partitions: Annotated[tuple[PartitionText, ...], BeforeValidator(values.as_list)] = ()
    properties: Annotated[dict[str, Text], AfterValidator(_table_properties)] = {}
    writer: Annotated[str, PlainValidator(one_of("direct", "spark"))] = "direct"
    _takes_changes: bool = PrivateAttr(False)

    def state_schema_and_stem(self, schema: str | None = None) -> tuple[str, str]:
        """Returns the schema of the side tables, and the stem that their names begin with.

        `schema` stands in for `state_schema`. Tables of several schemas may share one, so the stem
        then includes the table's own schema.
        """
        schema = schema or self.state_schema or self.namespace
        if self.namespace in (schema, "default"):
            return schema, self.table
        return schema, f"{self.namespace.replace('.', '_')}__{self.table}"

    @property
    def state_tables(self) -> dict[str, tuple[str, str]]:
        """The schema and name of each side table, by its suffix."""
        schema, stem = self.state_schema_and_stem()
        return {suffix: (schema, stem + suffix) for suffix in STATE_SUFFIXES}

    @property
    def is_keyed(self) -> bool:
        """Whether the mode merges records into the table by `keys`."""
        return self.mode in KEYED_MODES

    @property
    def takes_snapshots(self) -> bool:
        """Whether each delivery stands for the whole table."""
        return self.mode == "replace" or self.delete_missing

    @property
    def keeps_newest(self) -> bool:
        """Whether nothing is left of a delivery once a newer one has landed."""
        return self.takes_snapshots and self.mode != "history"

    @property
    def remembers_keys(self) -> bool:
        """Whether `<table>_deletes` is needed, to find the place of a late record."""
        return not self.delete_missing if self.mode == "history" else self.removes_rows

    @property
    def has_deletes(self) -> bool:
        """Whether a record may be a delete: by `delete_when`, or as one of `source.changes`."""
        return bool(self.delete_when) or self._takes_changes

    @property
    def removes_rows(self) -> bool:
        """Whether a delete takes its row out of the table, and does not just flag it."""
        return self.has_deletes and not self.soft_delete


class ProcessingTimeSettings(Section):
    """The keys under `processing_time`, which may also be written as one duration."""

    interval: Number = 10
    unit_seconds: Annotated[float, PlainValidator(values.time_unit)] = Field(1, alias="unit")

    @model_validator(mode="before")
    @classmethod
    def _from_duration(cls, value: Any) -> Any:
        return {"interval": f"{values.seconds(value):f}"} if isinstance(value, str) else value

    @property
    def seconds(self) -> float:
        return self.interval * self.unit_seconds


class AwsSettings(Section):
    """The keys under `aws`."""

    region: Region | None = None
    endpoint: Endpoint | None = None
    role_arn: RoleArn | None = None
    external_id: ExternalId | None = Field(default=None, repr=False)
    requester_pays: bool = False
    anonymous: bool = False
    kms_keys: Annotated[tuple[KeyArn, ...], BeforeValidator(values.as_list)] = ()


class CloudSettings(Section):
    """The keys under `gcs`, and those under `azure`."""

    endpoint: Endpoint | None = None


class SftpSettings(Section):
    """The keys under `sftp`."""

    key_file: Name | None = None
    password: Text | None = Field(default=None, repr=False)
    known_hosts: Name | None = None


class MetricsSettings(Section):
    """The keys under `metrics`."""

    port: Annotated[int, Field(gt=0, lt=2**16)] | None = None
    host: Name = "0.0.0.0"
    stuck_after_seconds: Seconds = Field(default=15 * 60, alias="stuck_after")


class ExpectSettings(Section):
    """The keys under `expect`."""

    file_every_seconds: Seconds | None = Field(default=None, alias="file_every")
    min_rows: PositiveInt | None = None


class NotifySettings(Section):
    """The keys under `notify`."""

    webhook: Annotated[str | None, PlainValidator(values.webhook)] = Field(default=None, repr=False)


class Settings(Section):
    """All the settings of one feed."""

    name: Name | None = None
    engine: Annotated[str, PlainValidator(one_of(*ENGINES))] = "auto"
    catalog: dict[str, Text] = Field({}, repr=False)
    source: SourceSettings
    transform: TransformSettings = TransformSettings()
    destination: DestinationSettings
    processing_time: ProcessingTimeSettings = ProcessingTimeSettings.model_validate({})
    checkpoint_location: Location | None = None
    aws: AwsSettings = AwsSettings()
    gcs: CloudSettings = CloudSettings()
    azure: CloudSettings = CloudSettings()
    sftp: SftpSettings = SftpSettings()
    expect: ExpectSettings = ExpectSettings()
    metrics: MetricsSettings = MetricsSettings()
    notify: NotifySettings = NotifySettings()
    spark: dict[str, Text] = Field({}, repr=False)
    _others_clear_after_seconds: tuple[float, ...] = PrivateAttr(())

    @model_validator(mode="after")
    def _tell_destination_of_changes(self) -> "Settings":
        self.destination._takes_changes = self.source.changes is not None
        return self

    @property
    def keeps_text(self) -> bool:
        """Whether a reject keeps its record's text.

        With a transform the default is no, since it may be there to hash or drop private values.
        """
        keep_text = self.destination.rejects.keep_text
        if keep_text is None:
            return not (self.transform.sql or self.transform.python)
        return keep_text

    @property
    def has_deliveries(self) -> bool:
        """Whether files load as deliveries. A snapshot without `source.delivery` is one file."""
        return self.source.delivery.has_folders or self.destination.takes_snapshots

    @property
    def has_sql(self) -> bool:
        """Whether any key holds SQL."""
        destination = self.destination
        return bool(self.transform.has_sql or destination.update_when or destination.delete_when)

    @property
    def deletes_pass_where(self) -> bool:
        """Whether `transform.where` spares the deletes of `source.changes`, which have only a key.

        A condition that names the operation decides about them itself.
        """
        names_op = CHANGE_OP.name in (self.transform.where or "").lower()
        return bool(self.source.changes) and not names_op

    @property
    def record_conditions(self) -> dict[str, str]:
        """The conditions on a single record, by their keys."""
        texts = {
            "transform.where": self.transform.where,
            "destination.delete_when": self.destination.delete_when,
        }
        for name, check in self.transform.checks.items():
            texts[f"transform.checks.{name}"] = check.sql
        return {key: text for key, text in texts.items() if text}

    @property
    def reason_for_sql(self) -> str | None:
        """Why the records need Spark's SQL to become rows, as far as the config alone tells."""
        if self.transform.sql:
            return "transform.sql is set"
        reasons = (_why_not_simple(key, text) for key, text in self.record_conditions.items())
        return next(filter(None, reasons), None)

    @property
    def reason_for_any_sql(self) -> str | None:
        """The same for all the config's SQL, which includes `update_when`."""
        update_when = self.destination.update_when
        if self.reason_for_sql or not update_when:
            return self.reason_for_sql
        return _why_not_simple("destination.update_when", update_when)

    @property
    def declares_variant(self) -> bool:
        """Whether one of the config's fields has the type variant."""
        field_lists = (self.source.declared, self.source.overlay)
        return any(isinstance(fields, Struct) and variant_names(fields) for fields in field_lists)

    @property
    def reason_for_spark(self) -> str | None:
        """Why this config needs Spark, or None if it does not."""
        destination = self.destination
        is_version_3 = destination.properties.get("format-version") == "3"
        if reason := self.reason_for_any_sql:
            return reason
        reasons = {
            "destination.format is delta": destination.format == "delta",
            "destination.writer is spark": destination.writer == "spark",
            "the table is to have format version 3": is_version_3,
            "a field has the type variant": self.declares_variant,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    @property
    def job(self) -> str:
        """The name under which the feed's progress is recorded."""
        return self.name or f"{self.destination.namespace}.{self.destination.table}"

    @property
    def cleared_after_seconds(self) -> float | None:
        """How soon a loaded file may be moved, deleted or tagged, or None if no feed does that.

        It is the shortest `after_load.after` of the feeds that clear this source, itself included.
        """
        after_load = self.source.after_load
        times = list(self._others_clear_after_seconds)
        if after_load.action != "keep":
            times.append(after_load.after_seconds)
        return min(times, default=None)

    def cleared_by_others(self, after_seconds: Iterable[float]) -> "Settings":
        """Returns a copy that knows when other feeds clear files of this feed's source."""
        copy = self.model_copy()
        copy._others_clear_after_seconds = tuple(after_seconds)
        return copy


def _why_not_simple(key: str, condition: str) -> str | None:
    from icefeed.conditions.parser import parse  # It imports sqlglot, which is slow.

    try:
        parse(condition)
    except NotSimple as why:
        return f"{key} {why}"
    return None


def keys_in(section: type[Section]) -> dict[str, Any]:
    """Returns a section's config keys, each with its class if it is a section too, or None."""
    return {
        field.alias or name: _section_class(field.annotation)
        for name, field in section.model_fields.items()
    }


def all_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    """Yields the dotted name of every key and section below this one."""
    for key, subsection in keys_in(section).items():
        yield prefix + key
        if subsection:
            yield from all_keys(subsection, f"{prefix}{key}.")


def _section_class(annotation: Any) -> type[Section] | None:
    """Returns the section that a field's type names, as `QueueSettings | None` does."""
    choices = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    for choice in choices:
        if isinstance(choice, type) and issubclass(choice, Section):
            return choice
    return None
