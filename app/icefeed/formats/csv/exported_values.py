"""How Postgres spells arrays, bytes and booleans, in its text and in its CSV alike."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.infer import infer_type
from icefeed.schema.json_text import DEEPEST, MOST_VALUES
from icefeed.schema.text import Cell
from icefeed.schema.types import BINARY, BOOLEAN, STRING, Array, Field, Type, array_of

_BYTES = re.compile(r"\\x(?:[0-9a-f]{2})*+")
_ITEM = re.compile(r'"((?:[^"\\]++|\\.)*+)"|([^{}",\\\s](?:[^{}",\\]*[^{}",\\\s])?)', re.S | re.A)
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)


def parse_array(text: str) -> list[Any] | None:
    """Returns the items of `{1,"a b",NULL}` as text, or None if the text is no such array."""
    if not text.startswith("{") or text.count(",") > MOST_VALUES:
        return None
    try:
        items, end = _array_at(text, start=0, depth=1)
    except ValueError:
        return None
    return items if end == len(text) else None


def with_arrays(batch: pa.RecordBatch, fields: Mapping[str, Field]) -> pa.RecordBatch:
    """Rewrites Postgres' arrays as JSON in the columns of array fields. Other text stays."""
    for position, name in enumerate(batch.schema.names):
        is_array = name in fields and isinstance(fields[name].type, Array)
        if is_array and pc.starts_with(batch[name], "{").true_count:
            cells = pa.array(map(_as_json, batch[name].to_pylist()), pa.string())
            batch = batch.set_column(position, name, cells)
    return batch


def exported_type(cells: Sequence[str]) -> Type | None:
    """Returns boolean, binary or an array type, if all the cells are Postgres' spelling of one."""
    if not cells:
        return None
    if set(cells) <= {"t", "f"}:
        return BOOLEAN
    if all(map(_BYTES.fullmatch, cells)):
        return BINARY
    arrays = []
    for cell in cells:
        if (array := parse_array(cell)) is None:
            return None
        arrays.append(array)
    return _array_type(arrays)


def _array_type(arrays: Sequence[list[Any]]) -> Type | None:
    """Infers the type of parsed arrays. Returns None if their items mix arrays and values.

    Arrays without any item get no type either, since `{}` is also an empty JSON object.
    """
    items = [item for array in arrays for item in array if item is not None]
    if items and all(isinstance(item, list) for item in items):
        inner = _array_type(items)
        return array_of(inner) if inner else None
    if not items or any(isinstance(item, list) for item in items):
        return None
    if not all(item and item == item.strip() for item in items):
        return array_of(STRING)
    item_type = exported_type(items)
    if item_type in (BOOLEAN, BINARY):
        return array_of(item_type)
    return array_of(infer_type(map(Cell, items)))


def _as_json(cell: str | None) -> str | None:
    items = parse_array(cell) if cell else None
    return cell if items is None else json.dumps(items, ensure_ascii=False)


def _array_at(text: str, start: int, depth: int) -> tuple[list[Any], int]:
    """Parses the array whose brace is at `start`, and returns its items and where it ends.

    Raises ValueError if it is malformed.
    """
    items: list[Any] = []
    position = _past_spaces(text, start + 1)
    if text.startswith("}", position):
        return items, position + 1
    while True:
        item: Any
        if text.startswith("{", position) and depth < DEEPEST:
            item, position = _array_at(text, position, depth + 1)
        elif match := _ITEM.match(text, position):
            item = _item(match)
            position = match.end()
        else:
            raise ValueError("an item is missing")
        items.append(item)
        position = _past_spaces(text, position)
        if text.startswith("}", position):
            return items, position + 1
        if not text.startswith(",", position):
            raise ValueError("a comma is missing")
        position = _past_spaces(text, position + 1)


def _item(match: re.Match[str]) -> str | None:
    quoted, unquoted = match.groups()
    if quoted is not None:
        return _ESCAPED.sub(r"\1", quoted)
    return None if unquoted.upper() == "NULL" else unquoted


def _past_spaces(text: str, position: int) -> int:
    while text.startswith(" ", position):
        position += 1
    return position
