"""Reads many small files of JSON lines in one go, as a call costs more than their few rows.

It gives what each file would give alone, or nothing: a file in any doubt is left to `Reader`.
"""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.compression import members
from icefeed.formats.json_lines import JsonReader
from icefeed.formats.json_spellings import reader_of
from icefeed.formats.path_fields import path_constants
from icefeed.formats.plan import Findings, ReadPlan
from icefeed.formats.streams import read_fully
from icefeed.schema.conform import Conformer, NeedsRows
from icefeed.schema.types import Array, Struct, Type, joined

LARGEST_FILE_BYTES = 256 * 1024

_PLAIN_KEY = re.compile(r"[\w $@.:-]+")


@dataclass(frozen=True)
class SmallFile:
    text: bytes
    """Whole lines."""
    lines: int
    constants: dict[str, str | None]
    found: Findings


class BundleReader:
    def __init__(self, plan: ReadPlan) -> None:
        self._plan = plan
        self._schema = plan.read_schema
        self._json = JsonReader(self._schema, ())

    def small_file(self, url: str, content: bytes) -> SmallFile | None:
        found = Findings()
        try:
            constants = path_constants(url, self._plan, found)
            text = content if content.startswith(b"{") else _unpacked(content)
        except BrokenFile:
            return None  # `Reader` meets the same fault, and records it.
        if not text.startswith(b"{") or len(text) > LARGEST_FILE_BYTES:
            return None
        text += b"" if text.endswith(b"\n") else b"\n"
        found.lines = text.count(b"\n")
        return SmallFile(text, found.lines, constants, found)

    def rows(self, files: Sequence[SmallFile]) -> pa.RecordBatch | None:
        """One for each line of each file. Their findings are filled in only if there are rows."""
        names = files[0].constants.keys()
        if any(file.constants.keys() != names for file in files):
            return None
        if (batch := self._json.exact_batch(b"".join(file.text for file in files))) is None:
            return None
        owners = np.repeat(np.arange(len(files)), [file.lines for file in files])
        given = {
            name: pa.array([file.constants[name] for file in files], pa.string()).take(owners)
            for name in names
        }
        unknown: set[str] = set()
        conformer = Conformer(self._plan.zone, unknown, self._plan.policy.new_fields != "ignore")
        try:
            result = conformer.conform(batch, self._schema, given)
        except NeedsRows:
            return None
        holders = _holders_of_unknown(batch, self._schema, owners, files) if unknown else {}
        if result.misfits or holders is None:
            return None
        for path, indexes in holders.items():
            for index in indexes:
                files[index].found.unknown_fields.add(path)
        for field, column in zip(self._schema.fields, result.rows.columns, strict=True):
            for index in _holders(column, owners) if field.fed else ():
                files[index].found.present_fields.add(field.name)
        return result.rows.select(range(len(self._plan.schema.fields)))


def _unpacked(content: bytes) -> bytes:
    """Nothing for an archive, which may hold several files."""
    member = next(members(io.BytesIO(content)), None)
    if member is None or member.name is not None:
        return b""
    return read_fully(member.source, LARGEST_FILE_BYTES + 1)


def _holders(column: pa.Array, owners: np.ndarray) -> list[int]:
    """The files that have a value in it."""
    if column.null_count:
        owners = owners[column.is_valid().to_numpy(zero_copy_only=False)]
    return list(np.flatnonzero(np.bincount(owners)).tolist())


def _holders_of_unknown(
    batch: pa.RecordBatch, schema: Struct, owners: np.ndarray, files: Sequence[SmallFile]
) -> dict[str, list[int]] | None:
    """None if a file may have a key without a value: a column cannot tell that from no key."""
    holders = {}
    for path, key, indexes in _unknown_columns(batch.to_struct_array(), schema, "", owners):
        others = [files[index].text for index in set(range(len(files))).difference(indexes)]
        if others and not _PLAIN_KEY.fullmatch(key):
            return None
        if path in holders or any(f'"{key}"'.encode() in text or b"\\u" in text for text in others):
            return None
        holders[path] = indexes
    return holders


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
                yield joined(path, key), key, _holders(child, owners)
