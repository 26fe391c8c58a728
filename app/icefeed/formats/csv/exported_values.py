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
    """The items of `{1,"a b",NULL}` as text, or None if it is no such array."""
    if not text.startswith("{") or text.count(",") > MOST_VALUES:
        return None
    try:
        items, end = _array_at(text, 0, 1)
    except ValueError:
        return None
    return items if end == len(text) else None


def with_arrays(batch: pa.RecordBatch, fields: Mapping[str, Field]) -> pa.RecordBatch:
    """Writes Postgres' arrays as JSON in the columns of array fields. Other text stays."""
    for position, name in enumerate(batch.schema.names):
        is_array = name in fields and isinstance(fields[name].type, Array)
        if is_array and pc.starts_with(batch[name], "{").true_count:
            cells = pa.array(map(_as_json, batch[name].to_pylist()), pa.string())
            batch = batch.set_column(position, name, cells)
    return batch


def exported_type(cells: Sequence[str]) -> Type | None:
    """The type that these cells have if Postgres wrote them, where it is one of the three."""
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
    """None without an item, since `{}` is also an empty JSON object."""
    items = [item for array in arrays for item in array if item is not None]
    if items and all(isinstance(item, list) for item in items):
        inner = _array_type(items)
        return array_of(inner) if inner else None
    if not items or any(isinstance(item, list) for item in items):
        return None
    if not all(item and item == item.strip() for item in items):
        return array_of(STRING)
    if (own := exported_type(items)) in (BOOLEAN, BINARY):
        return array_of(own)
    return array_of(infer_type(map(Cell, items)))


def _as_json(cell: str | None) -> str | None:
    items = parse_array(cell) if cell else None
    return cell if items is None else json.dumps(items, ensure_ascii=False)


def _array_at(text: str, start: int, depth: int) -> tuple[list[Any], int]:
    """The array whose brace is at `start`, and where it ends. Raises ValueError."""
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
    if match[1] is not None:
        return _ESCAPED.sub(r"\1", match[1])
    return None if match[2].upper() == "NULL" else match[2]


def _past_spaces(text: str, position: int) -> int:
    while text.startswith(" ", position):
        position += 1
    return position
