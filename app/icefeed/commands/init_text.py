"""Writes the config that `icefeed init` prints."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from icefeed.config.folders import plain_name
from icefeed.errors import IcefeedError
from icefeed.formats.inference import Inferred
from icefeed.logs import log, printable
from icefeed.schema.types import Array, Field, Map, Struct, Type

_TEMPLATE = """\
# The types are those that every sampled value fits. Check them before the first run.
source {{
  file {{
    format = {format}
    path = {path}{settings}
  }}{changes}
  schema = [
{fields}
  ]
}}

destination {{
  schema = default
  table = {table}{keys}
  {lineage}
}}

{production}"""
_LINEAGE = "lineage = true  # Each row names its file, so a file's rows can be replaced or removed."
_PRODUCTION = """\
# Without a catalog, here or in Spark's settings, tables go to ./warehouse.
# catalog { type = rest, uri = "https://catalog.example.com", warehouse = lake }

# `icefeed status --check` then fails, and a metric shows it, when files stop coming or are short.
# expect { file_every = 26h, min_rows = 1 }
# metrics.port = 9090"""


_FEEDS = """\
# Each folder becomes a table, new folders too, with the columns that its first files have.
destination.state_schema = icefeed_state
destination.{lineage}

feeds.tables {{
  {lines}
}}

{production}"""
_NO_KEY = "Name the columns of its primary key, of: "


@dataclass(frozen=True)
class Draft:
    """What the files of one table have shown."""

    name: str
    format: str
    changes: str | None
    found: Inferred

    @property
    def key(self) -> str | None:
        """Only where its name says so: a wrong one would merge rows that differ."""
        names = ("id", f"{self.name}_id", f"{self.name.lower().removesuffix('s')}_id")
        return next((_name(f) for f in map(self.found.schema.find, names) if f), None)

    @property
    def columns(self) -> str:
        return printable(", ".join(map(_name, self.found.schema.fields)))

    @property
    def source(self) -> dict[str, str]:
        settings = {f"file.{k}": json.dumps(v) for k, v in sorted(self.found.settings.items())}
        return {"file.format": self.format, "changes": self.changes or "null"} | settings


def feeds_text(path: str, drafts: Mapping[str, Draft]) -> str:
    """`drafts` are by their folders below the path. What differs from the rest is an override."""
    if not drafts:
        raise IcefeedError(f"{path} holds no record to sample. Check the path and the log above.")
    depth = next(iter(drafts)).count("/")
    above = [f"{{db{level or ''}}}" for level in range(depth)]
    pattern = "/".join([path.rstrip("/"), *above, "{table}/"])
    sources = [tuple(one.source.items()) for one in drafts.values()]
    usual = dict(Counter(sources).most_common(1)[0][0])
    lines = [f"for_each_folder = {json.dumps(pattern)}"]
    lines += [f"source.{key} = {value}" for key, value in usual.items() if value != "null"]
    schema = json.dumps("_".join(above)) if above else "default"
    lines.append(f'destination {{ schema = {schema}, table = "{{table}}" }}')
    usual_key = "id" if usual["changes"] != "null" else None
    lines += ["destination.keys = [id]  # Check that it is each table's primary key."] * bool(
        usual_key
    )
    for folder, one in drafts.items():
        *schemas, table = map(plain_name, folder.split("/"))
        name = json.dumps(".".join(filter(None, ["_".join(schemas), table])))
        own = dict.fromkeys(usual, "null") | one.source
        lines += [f"overrides.{name}.source.{k} = {v}" for k, v in own.items() if v != usual.get(k)]
        if one.changes and not one.key:
            log.warning("%s will fail until its destination.keys are set: see the config.", folder)
            lines.append(f"# overrides.{name}.destination.keys = []  # {_NO_KEY}{one.columns}")
        if (key := (one.key or "id") if one.changes else None) != usual_key:
            lines.append(f"overrides.{name}.destination.keys = {f'[{key}]' if key else 'null'}")
    return _FEEDS.format(lines="\n  ".join(lines), lineage=_LINEAGE, production=_PRODUCTION)


def config_text(path: str, draft: Draft) -> str:
    found = draft.found
    keys = f"[{draft.key}]" if draft.key else f"[]  # {_NO_KEY}{draft.columns}"
    settings = [
        f"\n    {key} = {json.dumps(value)}" for key, value in sorted(found.settings.items())
    ]
    return _TEMPLATE.format(
        lineage=_LINEAGE,
        production=_PRODUCTION,
        format=draft.format,
        changes=f"\n  changes = {draft.changes}" if draft.changes else "",
        keys=f"\n  keys = {keys}" if draft.changes else "",
        settings="".join(settings),
        path=json.dumps(path),
        fields="\n".join(_field_lines(found.schema, "    ", found.doubts)),
        table=re.sub(r"[^a-z0-9]+", "_", draft.name.lower()).strip("_") or "files",
    )


def _field_lines(struct: Struct, indent: str, doubts: Mapping[str, str]) -> Iterator[str]:
    for field in struct.fields:
        if field.name in doubts:
            yield f"{indent}# Left as a string: {printable(doubts[field.name])}"
        format_ = f", format: {json.dumps(field.format)}" if field.format else ""
        yield f"{indent}{{ name: {_name(field)}, {_type(field.type, indent)}{format_} }}"


def _name(field: Field) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_]\w*", field.name, re.ASCII) and field.name != "null"
    return field.name if is_plain else json.dumps(field.name, ensure_ascii=False)


def _type(type_: Type, indent: str) -> str:
    match type_:
        case Struct():
            lines = "\n".join(_field_lines(type_, indent + "  ", {}))
            return f"type: struct, properties: [\n{lines}\n{indent}]"
        case Array(item):
            return f"type: array, items: {{ {_type(item.type, indent)} }}"
        case Map(_, item):
            return f"type: map, values: {{ {_type(item.type, indent)} }}"
    return f"type: {type_}"
