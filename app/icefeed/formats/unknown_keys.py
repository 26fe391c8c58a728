"""Which of several JSON files that were parsed together have which undeclared keys."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.json.spellings import reader_of
from icefeed.schema.types import Array, Struct, Type, joined

_PLAIN_KEY = re.compile(r"[\w $@.:-]+")


def holders(column: pa.Array, owners: np.ndarray) -> list[int]:
    """The files that have a value in it. `owners` has each row's file."""
    if column.null_count:
        owners = owners[column.is_valid().to_numpy(zero_copy_only=False)]
    return list(np.flatnonzero(np.bincount(owners)).tolist())


def holders_of_unknown(
    batch: pa.RecordBatch, schema: Struct, owners: np.ndarray, texts: Sequence[bytes]
) -> dict[str, Sequence[int]] | None:
    """None if a file may have a key without a value: a column cannot tell that from no key."""
    found: dict[str, Sequence[int]] = {}
    for path, key, indexes in _unknown_columns(batch.to_struct_array(), schema, "", owners):
        others = [texts[index] for index in set(range(len(texts))).difference(indexes)]
        if others and not _PLAIN_KEY.fullmatch(key):
            return None
        if path in found or any(f'"{key}"'.encode() in text or b"\\u" in text for text in others):
            return None
        found[path] = indexes
    return found


def _unknown_columns(
    column: pa.Array, type_: Type, path: str, owners: np.ndarray
) -> Iterator[tuple[str, str, list[int]]]:
    if isinstance(type_, Array) and pa.types.is_list(column.type):
        owners = owners[pc.list_parent_indices(column).to_numpy()]
        yield from _unknown_columns(column.flatten(), type_.item.type, path, owners)
    elif isinstance(type_, Struct) and pa.types.is_struct(column.type):
        for key, child in zip(column.type.names, column.flatten(), strict=True):
            if field := reader_of(key, type_):
                yield from _unknown_columns(child, field.type, joined(path, field.name), owners)
            else:
                yield joined(path, key), key, holders(child, owners)
