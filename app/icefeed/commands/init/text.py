"""Writes the config that `icefeed init` prints."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from icefeed.commands.init.arrival import Arrival
from icefeed.config.folders import plain_name
from icefeed.errors import IcefeedError
from icefeed.formats.csv.recognition import DIALECT
from icefeed.formats.rows.inference import Inferred
from icefeed.logs import log, printable
from icefeed.schema.types import BINARY, STRING, UUID, Array, Field, Map, Struct, Type, walk

_TYPES = """\
# The types are those that every sampled value fits. Check them before the first run.
# With `exact`, a later value that its type would change, such as 007 in a bigint, is rejected."""
_TEMPLATE = """\
{types}
source {{
  {source}
}}

destination {{
  {destination}
}}

{production}"""
_FEEDS = """\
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


@dataclass(frozen=True)
class FeedDraft:
    """What the files of one table have shown."""

    name: str
    format: str
    changes: str | None
    found: Inferred
    arrival: Arrival = field(default_factory=Arrival)

    @property
    def key(self) -> str | None:
        """Only where its name says so: a wrong one would merge rows that differ."""
        names = ("id", f"{self.name}_id", f"{self.name.lower().removesuffix('s')}_id")
        return next((_name(f) for f in map(self.found.schema.find, names) if f), None)

    @property
    def columns(self) -> str:
        return printable(", ".join(map(_name, self.found.schema.fields)))

    @property
    def file_settings(self) -> dict[str, str]:
        return {key: _value(key, value) for key, value in sorted(self.found.settings.items())}

    @property
    def settings(self) -> dict[str, str]:
        """Those that tables may have in common, by their whole keys."""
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
        return not all(one.awaited for one in self.found.schema.fields)

    @property
    def may_be_an_export(self) -> bool:
        settings = self.found.settings
        is_explained = DIALECT in settings or "csv.null_values" in settings
        return settings.get("csv.delimiter") == "\t" and not is_explained

    @property
    def mode_comment(self) -> str | None:
        """What is to be checked about the mode."""
        if self.arrival.folder:
            return _IS_FULL if self.arrival.repeats_rows else _EACH_IS_ADDED
        if self.arrival.repeats_rows:
            return _REPEATS
        return _MAY_BE_FULL if self.arrival.is_dated else None


def feeds_text(path: str, drafts: Mapping[str, FeedDraft]) -> str:
    """`drafts` are by their folders below the path. What differs from the rest is an override."""
    if not drafts:
        raise IcefeedError(f"{path} holds no record to sample. Check the path and the log above.")
    depth = next(iter(drafts)).count("/")
    above = [f"{{db{level or ''}}}" for level in range(depth)]
    pattern = "/".join([path.rstrip("/"), *above, "{table}/"])
    usual = dict(
        Counter(tuple(one.settings.items()) for one in drafts.values()).most_common()[0][0]
    )
    lines = [f"for_each_folder = {json.dumps(pattern)}"]
    if any(one.may_be_an_export for one in drafts.values()):
        lines.append(f"# {_MAY_BE_AN_EXPORT}")
    lines += [f"{key} = {value}" for key, value in usual.items()]
    comments = {one.mode_comment for one in drafts.values()}
    for comment in (_EACH_IS_ADDED, _MAY_BE_FULL):
        if comment in comments:
            lines.append(f"# {comment}")
            log.warning("%s", comment)
    schema = json.dumps("_".join(above)) if above else "default"
    lines.append(f'destination {{ schema = {schema}, table = "{{table}}" }}')
    if "source.changes" in usual:
        lines.append("destination.keys = [id]  # Check that it is each table's primary key.")
    for folder, one in drafts.items():
        lines += ["", *_overrides(folder, one, usual)]
    body = "\n  ".join(lines).replace("\n  \n", "\n\n")
    return _FEEDS.format(types=_TYPES, lines=body, lineage=_LINEAGE, production=_PRODUCTION)


def _overrides(folder: str, draft: FeedDraft, usual: Mapping[str, str]) -> Iterator[str]:
    *schemas, table = map(plain_name, folder.split("/"))
    own = "overrides." + json.dumps(".".join(filter(None, ["_".join(schemas), table])))
    settings = dict.fromkeys(usual, _UNSET) | draft.settings
    if draft.arrival.repeats_rows:
        log.warning("%s: %s", folder, draft.mode_comment)
        yield f"# {draft.mode_comment}"
        if draft.arrival.folder:
            settings["destination.mode"] = "replace"
    yield from (f"{own}.{key} = {text}" for key, text in settings.items() if text != usual.get(key))
    if draft.changes and not draft.key:
        log.warning("%s will fail until its destination.keys are set: see the config.", folder)
        yield f"# {own}.destination.keys = []  # {_NO_KEY}{draft.columns}"
    key = (draft.key or "id") if draft.changes else None
    if key != ("id" if "source.changes" in usual else None):
        yield f"{own}.destination.keys = {f'[{key}]' if key else _UNSET}"
    # What a config cannot spell is left to inference.
    fields = Struct(tuple(one for one in draft.found.schema.fields if _can_be_spelled(one)))
    if all(one.awaited for one in fields.fields):
        yield f"# {printable(folder)} gets its types with its first rows."
        return
    yield f"{own}.source.fields = ["
    yield from _field_lines(fields, "  ", draft.found.doubts)
    yield "]"


def config_text(path: str, draft: FeedDraft) -> str:
    return _TEMPLATE.format(
        types=_TYPES,
        source="\n  ".join(_source_lines(path, draft)),
        destination="\n  ".join(_destination_lines(draft)),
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
    if any(path[-1].awaited for path in walk(draft.found.schema)):
        yield "new_fields = add  # So a column without a value is added with its first one."
    yield "schema = ["
    yield from _field_lines(draft.found.schema, "  ", draft.found.doubts)
    yield "]"


def _destination_lines(draft: FeedDraft) -> Iterator[str]:
    yield "schema = default"
    yield "table = " + (re.sub(r"[^a-z0-9]+", "_", draft.name.lower()).strip("_") or "files")
    if draft.changes:
        yield f"keys = [{draft.key}]" if draft.key else f"keys = []  # {_NO_KEY}{draft.columns}"
    if comment := draft.mode_comment:
        log.warning("%s", comment)
        yield f"# {comment}"
    if draft.arrival.folder:
        yield "mode = replace" if draft.arrival.repeats_rows else "mode = replace_delivery"
    yield _LINEAGE


def _field_lines(struct: Struct, indent: str, doubts: Mapping[str, str]) -> Iterator[str]:
    for one in struct.fields:
        if one.awaited:
            yield f"{indent}# {printable(_name(one))} has no value yet."
            continue
        if one.name in doubts:
            yield f"{indent}# Left as a string: {printable(doubts[one.name])}"
        yield from f"{indent}{{ name: {_name(one)}, {_options(one, indent)} }}".split("\n")


def _name(one: Field) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_]\w*", one.name, re.ASCII) and one.name != "null"
    return one.name if is_plain else json.dumps(one.name, ensure_ascii=False)


def _options(one: Field, indent: str) -> str:
    options = [_type(one.type, indent)]
    if one.sources:
        options.append(f"from: {json.dumps(one.sources[0])}")
    if one.format:
        options.append(f"format: {json.dumps(one.format)}")
    if one.exact and one.type not in (STRING, BINARY, UUID):  # These lose nothing anyway.
        options.append("exact: true")
    return ", ".join(options)


def _type(type_: Type, indent: str) -> str:
    match type_:
        case Struct():
            lines = "\n".join(_field_lines(type_, indent + "  ", {}))
            return f"type: struct, properties: [\n{lines}\n{indent}]"
        case Array(item):
            return f"type: array, items: {{ {_options(item, indent)} }}"
        case Map(_, item):
            return f"type: map, values: {{ {_options(item, indent)} }}"
    return f"type: {STRING if type_ == UUID else type_}"


def _can_be_spelled(one: Field) -> bool:
    """A config's maps have strings for keys."""
    types = (path[-1].type for path in walk(Struct((one,))))
    return not any(isinstance(type_, Map) and type_.key.type != STRING for type_ in types)


def _value(key: str, value: Any) -> str:
    return str(value) if key == DIALECT else json.dumps(value)
