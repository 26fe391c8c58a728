"""Writes the config that `icefeed init` prints."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from icefeed.commands.init.arrival import Arrival
from icefeed.config.folders import plain_name
from icefeed.errors import IcefeedError
from icefeed.formats.csv.recognition import DIALECT_KEY
from icefeed.formats.rows.inference import Inferred
from icefeed.logs import log, printable
from icefeed.schema.types import BINARY, STRING, UUID, Array, Field, Map, Struct, Type, walk
from icefeed.storage.files import SourceFile

KEY_FILE_KEY = "pgp.key_file"
PASSPHRASE_KEY = "pgp.passphrase"
PASSPHRASE_VARIABLE = "PGP_PASSPHRASE"

_TYPES_COMMENT = """\
# The types are those that every sampled value fits. Check them before the first run.
# With `exact`, a later value that its type would change, such as 007 in a bigint, is rejected."""
_ONE_FEED_TEMPLATE = """\
{types}
source {{
  {source}
}}

destination {{
  {destination}
}}

{production}"""
_FEEDS_TEMPLATE = """\
# Each folder becomes a table, new folders too. New columns are added, with inferred types.
{types}
destination.state_schema = icefeed_state
destination.{lineage}

feeds.tables {{
  {lines}
}}

{production}"""
_LINEAGE = "lineage = true  # Each row names its file, so a file's rows can be replaced or removed."
_PRODUCTION = """\
# Without a catalog, here or in Spark's settings, tables go to ./warehouse.
# catalog { type = rest, uri = "https://catalog.example.com", warehouse = lake }

# `icefeed status --check` then fails, and a metric shows it, when files stop coming or are short.
# expect { file_every = 26h, min_rows = 1 }
# metrics.port = 9090"""

_NO_KEY = "Name the columns of its primary key, of: "
_MAY_BE_AN_EXPORT = (
    "If COPY or INTO OUTFILE wrote these files, add csv.dialect = postgres or mysql."
)
_EACH_IS_ADDED = "Each folder's rows are added. If each is a full export, set mode = replace."
_IS_FULL = "The newest folder repeats the rows of the one before, so each replaces the table."
_MAY_BE_FULL = (
    "Each file's rows are added. For full exports set mode = replace, and for those in folders "
    "source.delivery too."
)
_REPEATS = f"The newest export repeats the rows of the one before. {_MAY_BE_FULL}"
_UNSET = "null"
_NEEDS_A_KEY = (
    "The files are encrypted with PGP. To draft their fields, run init again with --pgp-key-file, "
    f"and any passphrase in {PASSPHRASE_VARIABLE}."
)
_FORMAT_IN_NAME = re.compile(r"\.(?:nd)?(json|parquet|orc|avro|xlsx|xml)l?\b")


@dataclass(frozen=True)
class FeedDraft:
    """What the files of one table have shown."""

    name: str
    format: str
    changes: str | None
    inferred: Inferred
    arrival: Arrival

    @property
    def key(self) -> str | None:
        """The primary key, if a field's name says so. A wrong one would merge rows that differ."""
        for name in ("id", f"{self.name}_id", f"{self.name.lower().removesuffix('s')}_id"):
            if key_field := self.inferred.schema.find(name):
                return _field_name(key_field)
        return None

    @property
    def columns(self) -> str:
        """The names of the fields, for a comment."""
        return printable(", ".join(map(_field_name, self.inferred.schema.fields)))

    @property
    def file_settings(self) -> dict[str, str]:
        """The text of each setting below `source.file`, but for the format and the path."""
        return {
            key: _setting_text(key, value) for key, value in sorted(self.inferred.settings.items())
        }

    @property
    def settings(self) -> dict[str, str]:
        """The text of the settings that several tables may have in common, by their whole keys."""
        settings = {"source.file.format": self.format}
        if self.changes:
            settings["source.changes"] = self.changes
        settings |= {f"source.file.{key}": value for key, value in self.file_settings.items()}
        if self.arrival.folder:
            settings["source.delivery.folder"] = json.dumps(self.arrival.folder)
            settings["destination.mode"] = "replace_delivery"
        return settings

    @property
    def has_types(self) -> bool:
        return not all(field.awaited for field in self.inferred.schema.fields)

    @property
    def may_be_an_export(self) -> bool:
        """Whether the files have tabs between cells, and no sign of a database's dialect."""
        settings = self.inferred.settings
        is_explained = DIALECT_KEY in settings or "csv.null_values" in settings
        return settings.get("csv.delimiter") == "\t" and not is_explained

    @property
    def mode_comment(self) -> str | None:
        """The comment that says what to check about `destination.mode`, if anything."""
        if self.arrival.folder:
            return _IS_FULL if self.arrival.repeats_rows else _EACH_IS_ADDED
        if self.arrival.repeats_rows:
            return _REPEATS
        return _MAY_BE_FULL if self.arrival.is_dated else None


def no_record_to_sample(path: str) -> IcefeedError:
    return IcefeedError(f"{path} holds no record to sample. Check the path and the log above.")


def feeds_text(path: str, drafts: Mapping[str, FeedDraft]) -> str:
    """Returns the config for a folder of tables. `drafts` are by their folders below the path.

    The settings that most tables have are written once, and what differs is an override.
    """
    if not drafts:
        raise no_record_to_sample(path)
    depth = next(iter(drafts)).count("/")
    schema_placeholders = [f"{{db{level or ''}}}" for level in range(depth)]
    pattern = "/".join([path.rstrip("/"), *schema_placeholders, "{table}/"])
    tables_by_settings = Counter(tuple(draft.settings.items()) for draft in drafts.values())
    usual = dict(tables_by_settings.most_common()[0][0])
    lines = [f"for_each_folder = {json.dumps(pattern)}"]
    if any(draft.may_be_an_export for draft in drafts.values()):
        lines.append(f"# {_MAY_BE_AN_EXPORT}")
    lines += [f"{key} = {value}" for key, value in usual.items()]
    comments = {draft.mode_comment for draft in drafts.values()}
    for comment in (_EACH_IS_ADDED, _MAY_BE_FULL):
        if comment in comments:
            lines.append(f"# {comment}")
            log.warning("%s", comment)
    schema = json.dumps("_".join(schema_placeholders)) if schema_placeholders else "default"
    lines.append(f'destination {{ schema = {schema}, table = "{{table}}" }}')
    if "source.changes" in usual:
        lines.append("destination.keys = [id]  # Check that it is each table's primary key.")
    for folder, draft in drafts.items():
        lines += ["", *_override_lines(folder, draft, usual)]
    body = "\n  ".join(lines).replace("\n  \n", "\n\n")
    return _FEEDS_TEMPLATE.format(
        types=_TYPES_COMMENT, lines=body, lineage=_LINEAGE, production=_PRODUCTION
    )


def _override_lines(folder: str, draft: FeedDraft, usual: Mapping[str, str]) -> Iterator[str]:
    """Yields one table's fields, and its settings that differ from the `usual` ones."""
    *schemas, table = map(plain_name, folder.split("/"))
    prefix = "overrides." + json.dumps(".".join(filter(None, ["_".join(schemas), table])))
    settings = dict.fromkeys(usual, _UNSET) | draft.settings
    if draft.arrival.repeats_rows:
        log.warning("%s: %s", folder, draft.mode_comment)
        yield f"# {draft.mode_comment}"
        if draft.arrival.folder:
            settings["destination.mode"] = "replace"
    yield from (
        f"{prefix}.{key} = {text}" for key, text in settings.items() if text != usual.get(key)
    )
    if draft.changes and not draft.key:
        log.warning("%s will fail until its destination.keys are set: see the config.", folder)
        yield f"# {prefix}.destination.keys = []  # {_NO_KEY}{draft.columns}"
    keys = f"[{draft.key or 'id'}]" if draft.changes else _UNSET
    usual_keys = "[id]" if "source.changes" in usual else _UNSET
    if keys != usual_keys:
        yield f"{prefix}.destination.keys = {keys}"
    # A type that a config cannot express is left to inference.
    fields = Struct(
        tuple(field for field in draft.inferred.schema.fields if _can_be_written(field))
    )
    if all(field.awaited for field in fields.fields):
        yield f"# {printable(folder)} gets its types with its first rows."
        return
    yield f"{prefix}.source.fields = ["
    yield from _field_lines(fields, "  ", draft.inferred.doubts)
    yield "]"


def config_text(path: str, draft: FeedDraft) -> str:
    """Returns the config for a single table."""
    return _ONE_FEED_TEMPLATE.format(
        types=_TYPES_COMMENT,
        source="\n  ".join(_source_lines(path, draft)),
        destination="\n  ".join(_destination_lines(draft)),
        production=_PRODUCTION,
    )


def encrypted_config_text(path: str, name: str, files: Sequence[SourceFile]) -> str:
    """Returns the config for files that cannot be sampled, since they need a key."""
    log.warning("%s", _NEEDS_A_KEY)
    named = filter(None, (_FORMAT_IN_NAME.search(file.name.lower()) for file in files))
    source_lines = [
        "file {",
        f"  format = {next((match[1] for match in named), 'csv')}  # Guessed from the names.",
        f"  path = {json.dumps(path)}",
        f'  {KEY_FILE_KEY} = "private-key.asc"  # Remove it if the files have only a passphrase.',
        f"  {PASSPHRASE_KEY} = ${{?{PASSPHRASE_VARIABLE}}}",
        "}",
        "schema = infer",
    ]
    return _ONE_FEED_TEMPLATE.format(
        types=f"# {_NEEDS_A_KEY}",
        source="\n  ".join(source_lines),
        destination="\n  ".join([*_table_lines(name), _LINEAGE]),
        production=_PRODUCTION,
    )


def _source_lines(path: str, draft: FeedDraft) -> Iterator[str]:
    yield "file {"
    yield f"  format = {draft.format}"
    yield f"  path = {json.dumps(path)}"
    yield from (f"  {key} = {value}" for key, value in draft.file_settings.items())
    if draft.may_be_an_export:
        yield f"  # {_MAY_BE_AN_EXPORT}"
    yield "}"
    if draft.changes:
        yield f"changes = {draft.changes}"
    if draft.arrival.folder:
        yield f"delivery.folder = {json.dumps(draft.arrival.folder)}"
    if not draft.has_types:
        yield "schema = infer  # No column has a value yet."
        return
    if any(path[-1].awaited for path in walk(draft.inferred.schema)):
        yield "new_fields = add  # So a column without a value is added with its first one."
    yield "schema = ["
    yield from _field_lines(draft.inferred.schema, "  ", draft.inferred.doubts)
    yield "]"


def _table_lines(name: str) -> Iterator[str]:
    yield "schema = default"
    yield "table = " + (re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "files")


def _destination_lines(draft: FeedDraft) -> Iterator[str]:
    yield from _table_lines(draft.name)
    if draft.changes:
        yield f"keys = [{draft.key}]" if draft.key else f"keys = []  # {_NO_KEY}{draft.columns}"
    if comment := draft.mode_comment:
        log.warning("%s", comment)
        yield f"# {comment}"
    if draft.arrival.folder:
        yield "mode = replace" if draft.arrival.repeats_rows else "mode = replace_delivery"
    yield _LINEAGE


def _field_lines(struct: Struct, indent: str, doubts: Mapping[str, str]) -> Iterator[str]:
    """Yields the lines of a field list. `doubts` says why a field was left as a string."""
    for field in struct.fields:
        if field.awaited:
            yield f"{indent}# {printable(_field_name(field))} has no value yet."
            continue
        if field.name in doubts:
            yield f"{indent}# Left as a string: {printable(doubts[field.name])}"
        text = f"{indent}{{ name: {_field_name(field)}, {_field_options(field, indent)} }}"
        yield from text.split("\n")


def _field_name(field: Field) -> str:
    """Returns the field's name, in quotes where HOCON needs them."""
    is_plain = re.fullmatch(r"[A-Za-z_]\w*", field.name, re.ASCII) and field.name != "null"
    return field.name if is_plain else json.dumps(field.name, ensure_ascii=False)


def _field_options(field: Field, indent: str) -> str:
    options = [_type_text(field.type, indent)]
    if field.sources:
        options.append(f"from: {json.dumps(field.sources[0])}")
    if field.format:
        options.append(f"format: {json.dumps(field.format)}")
    if field.exact and field.type not in (STRING, BINARY, UUID):  # These lose nothing anyway.
        options.append("exact: true")
    return ", ".join(options)


def _type_text(type_: Type, indent: str) -> str:
    match type_:
        case Struct():
            lines = "\n".join(_field_lines(type_, indent + "  ", {}))
            return f"type: struct, properties: [\n{lines}\n{indent}]"
        case Array(item):
            return f"type: array, items: {{ {_field_options(item, indent)} }}"
        case Map(_, item):
            return f"type: map, values: {{ {_field_options(item, indent)} }}"
    return f"type: {STRING if type_ == UUID else type_}"


def _can_be_written(field: Field) -> bool:
    """Whether a config can express the field's type. Its maps have only strings for keys."""
    types = (path[-1].type for path in walk(Struct((field,))))
    return not any(isinstance(type_, Map) and type_.key.type != STRING for type_ in types)


def _setting_text(key: str, value: Any) -> str:
    if key == PASSPHRASE_KEY:
        return f"${{{PASSPHRASE_VARIABLE}}}"
    return str(value) if key == DIALECT_KEY else json.dumps(value)
