"""Writes the config that `icefeed init` prints."""

import json
import re
from collections.abc import Iterator, Mapping

from icefeed.formats.inference import Inferred
from icefeed.logs import printable
from icefeed.schema.types import Array, Field, Map, Struct, Type

_TEMPLATE = """\
# The types are those that every sampled value fits. Check them before the first run.
source {{
  file {{
    format = {format}
    path = {path}{settings}
  }}
  schema = [
{fields}
  ]
}}

# Without a catalog configured in Spark, the table goes to ./warehouse.
destination {{
  schema = default
  table = {table}
}}"""


def config_text(path: str, format_: str, found: Inferred, name: str) -> str:
    settings = [
        f"\n    {key} = {json.dumps(value)}" for key, value in sorted(found.settings.items())
    ]
    return _TEMPLATE.format(
        format=format_,
        settings="".join(settings),
        path=json.dumps(path),
        fields="\n".join(_field_lines(found.schema, "    ", found.doubts)),
        table=re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "files",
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
