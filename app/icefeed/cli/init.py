"""`icefeed init`"""

import json
import re
from collections.abc import Iterator
from typing import Annotated

import typer

from icefeed.config.settings import Settings
from icefeed.config.values import source_path
from icefeed.errors import ConfigError, IcefeedError
from icefeed.schema.types import Array, Field, Struct, Type

_TEMPLATE = """\
# The types are those that every sampled value fits. Check them before the first run.
source {{
  file {{
    format = {format}
    path = {path}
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


def init(
    path: Annotated[str, typer.Argument(help="A folder, S3 prefix, glob or file to sample.")],
) -> None:
    """Sample the files at PATH and print a config with the schema found."""
    try:
        source_path(path)
    except ValueError as error:
        raise ConfigError(f"PATH: {error}") from error

    from icefeed.formats.sample import sniff_format
    from icefeed.job.source import Source

    source = Source(_settings(path, "csv"), {})
    files = sorted(source.selection.files(source.store), key=lambda file: file.url)
    format_ = sniff_format(files, source.access)
    schema = Source(_settings(path, format_), {}).infer(files)
    if schema is None:
        raise IcefeedError(f"{path} holds no CSV or JSON Lines record to sample. Check the path.")
    name = source.selection.root.rstrip("/").rpartition("/")[2].partition(".")[0]
    print(
        _TEMPLATE.format(
            format=format_,
            path=json.dumps(path),
            fields="\n".join(_field_lines(schema, "    ")),
            table=re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "files",
        )
    )


def _settings(path: str, format_: str) -> Settings:
    source = {"file": {"format": format_, "path": path}, "schema": "infer"}
    return Settings.model_validate({"source": source, "destination": {"table": "sample"}})


def _field_lines(struct: Struct, indent: str) -> Iterator[str]:
    for field in struct.fields:
        yield f"{indent}{{ name: {_name(field)}, {_type(field.type, indent)} }}"


def _name(field: Field) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_]\w*", field.name, re.ASCII) and field.name != "null"
    return field.name if is_plain else json.dumps(field.name)


def _type(type_: Type, indent: str) -> str:
    match type_:
        case Struct():
            lines = "\n".join(_field_lines(type_, indent + "  "))
            return f"type: struct, properties: [\n{lines}\n{indent}]"
        case Array(item):
            return f"type: array, items: {{ {_type(item.type, indent)} }}"
    return f"type: {type_}"
