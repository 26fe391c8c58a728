"""Reads many small JSON or CSV files in one go, as a call costs more than their few rows.

It gives what each file would give alone, or nothing: a file in any doubt is left to `Reader`.
"""

import codecs
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.compression import detect_compression, members
from icefeed.formats.bytes.encodings import detect_typed_format, is_plain_utf_8, is_text, is_utf_8
from icefeed.formats.bytes.streams import MOST_ROWS, read_fully
from icefeed.formats.csv.reader import CsvReader
from icefeed.formats.json.lines import JsonReader
from icefeed.formats.json.spellings import field_for_key
from icefeed.formats.plan import Findings, FormatOptions, ReadPlan
from icefeed.formats.rows.columns import compare_columns
from icefeed.formats.rows.path_fields import path_constants
from icefeed.schema.conform import Conformer, NeedsRows
from icefeed.schema.types import Array, Struct, Type, dotted_name

LARGEST_FILE_BYTES = 256 * 1024

_HEAD_BYTES = 16
_MAY_SHOW_A_QUOTE_OR_ESCAPE = re.compile(rb"""\\["']|(?:^|[,;|\t]) *'""", re.MULTILINE)
_CTRL_Z = b"\x1a"
# A key of these characters is spelled in JSON just as it is, unless with `\u`.
_PLAIN_KEY = re.compile(r"[\w $@.:-]+")


@dataclass(frozen=True)
class SmallFile:
    """A file that may be read together with others."""

    header: bytes
    """A CSV file's first line. It is empty for JSON."""
    text: bytes
    """The other lines, each with its line feed."""
    lines: int
    constants: dict[str, str | None]
    """The values that its path gives to fields."""
    findings: Findings


def can_be_bundled(options: FormatOptions) -> bool:
    """Whether files with these options can be joined into one text with a row on each line."""
    if options.changes or options.pgp or not is_utf_8(options.encoding):
        return False
    if options.format == "json":
        return not options.records_path
    is_framed = options.skip_rows or options.trailer or options.comment or options.long_delimiter
    return options.format == "csv" and options.header is not False and not is_framed


class BundleReader:
    """Parses and conforms the joined lines of several small files.

    Throughout, `owners` has for each row the index of the file that it came from.
    """

    def __init__(self, plan: ReadPlan) -> None:
        self._plan = plan
        self._schema = plan.read_schema
        self._keeps_unknown = plan.policy.keeps_unknown
        self._json: JsonReader | None = None
        if plan.options.format == "json":
            self._json = JsonReader(self._schema, (), self._keeps_unknown)
        self._csv = CsvReader(plan.options, self._schema, self._keeps_unknown)

    def small_file(self, url: str, content: bytes) -> SmallFile | None:
        """Prepares a file for `rows`. Returns None if it must be read alone."""
        findings = Findings()
        try:
            constants = path_constants(url, self._plan, findings)
            text = _decompressed(content, self._plan.options).removeprefix(codecs.BOM_UTF8)
        except BrokenFile:
            return None  # `Reader` meets the same fault, and records it.
        if _CTRL_Z in text:
            return None
        is_plain = text.startswith(b"{") if self._json else _is_plain_csv(text)
        if not is_plain:
            return None
        if not text.endswith(b"\n"):
            text += b"\n"
        header_end = 0 if self._json else text.index(b"\n") + 1
        lines = text.count(b"\n", header_end)
        if not 0 < lines <= MOST_ROWS:
            return None
        return SmallFile(text[:header_end], text[header_end:], lines, constants, findings)

    def rows(self, files: Sequence[SmallFile]) -> pa.RecordBatch | None:
        """Returns a row for each line of each file, or None if the files must be read one by one.

        The files' findings are filled in only if rows are returned.
        """
        header = files[0].header
        from_path = files[0].constants.keys()
        if any(file.header != header or file.constants.keys() != from_path for file in files):
            return None
        text = b"".join([header, *(file.text for file in files)])
        owners = np.repeat(np.arange(len(files)), [file.lines for file in files])
        shared = Findings()
        if self._json:
            batch = self._json.exact_batch(text)
        else:
            batch = self._csv.exact_batch(text, from_path, shared)
        if batch is None or batch.num_rows != len(owners):
            return None

        given = {
            name: pa.array([file.constants[name] for file in files], pa.string()).take(owners)
            for name in from_path
        }
        unknown: set[str] = set()
        conformer = Conformer(
            self._plan.zone, unknown, refuses_unknown=self._keeps_unknown, has_cells=not self._json
        )
        try:
            compare_columns(self._plan, from_path, shared)
            result = conformer.conform(batch, self._schema, given)
        except (BrokenFile, NeedsRows):
            return None
        if result.causes or any(is_cut is None for is_cut in conformer.cut_times.values()):
            return None
        files_by_unknown = self._files_by_unknown_field(files, batch, owners, unknown, shared)
        if files_by_unknown is None:
            return None

        for path, indexes in files_by_unknown.items():
            for index in indexes:
                files[index].findings.unknown_fields.add(path)
        self._note_present_fields(files, result.rows, owners)
        for file in files:
            file.findings.present_fields |= shared.present_fields
            file.findings.notes += shared.notes
        for path, is_cut in conformer.cut_times.items():
            for index in _files_with_a_value(pc.if_else(is_cut, True, None), owners):
                files[index].findings.note_times_cut(path)
        return result.rows.select(range(len(self._plan.schema.fields)))

    def _note_present_fields(
        self, files: Sequence[SmallFile], rows: pa.RecordBatch, owners: np.ndarray
    ) -> None:
        for field, column in zip(self._schema.fields, rows.columns, strict=True):
            if field.fed:
                for index in _files_with_a_value(column, owners):
                    files[index].findings.present_fields.add(field.name)

    def _files_by_unknown_field(
        self,
        files: Sequence[SmallFile],
        batch: pa.RecordBatch,
        owners: np.ndarray,
        unknown: set[str],
        shared: Findings,
    ) -> Mapping[str, Sequence[int]] | None:
        """Returns the files that have each field outside the schema, or None if that is unsure."""
        if self._json and unknown:
            if any("." in name for name in batch.schema.names):
                return None  # The batch no longer has the files' shape.
            return _files_by_unknown_key(batch, self._schema, owners, [file.text for file in files])
        if not unknown.issubset(batch.schema.names):
            return None  # One came from JSON inside a cell, and no column tells whose that was.
        return dict.fromkeys(unknown | shared.unknown_fields, range(len(files)))


def _files_with_a_value(column: pa.Array, owners: np.ndarray) -> list[int]:
    if column.null_count:
        owners = owners[column.is_valid().to_numpy(zero_copy_only=False)]
    return list(np.flatnonzero(np.bincount(owners)).tolist())


def _files_by_unknown_key(
    batch: pa.RecordBatch, schema: Struct, owners: np.ndarray, texts: Sequence[bytes]
) -> dict[str, Sequence[int]] | None:
    """Returns the JSON files that have each key outside the schema, by the key's dotted name.

    Returns None if a file may have such a key without a value, which a column cannot tell from no
    key at all.
    """
    files_by_path: dict[str, Sequence[int]] = {}
    for path, key, indexes in _unknown_columns(batch.to_struct_array(), schema, "", owners):
        others = [texts[index] for index in set(range(len(texts))).difference(indexes)]
        if others and not _PLAIN_KEY.fullmatch(key):
            return None
        if path in files_by_path:
            return None
        if any(f'"{key}"'.encode() in text or b"\\u" in text for text in others):
            return None
        files_by_path[path] = indexes
    return files_by_path


def _unknown_columns(
    column: pa.Array, type_: Type, path: str, owners: np.ndarray
) -> Iterator[tuple[str, str, list[int]]]:
    """Yields the dotted name and key of each member without a field, and the files with a value."""
    if isinstance(type_, Array) and pa.types.is_list(column.type):
        owners = owners[pc.list_parent_indices(column).to_numpy()]
        yield from _unknown_columns(column.flatten(), type_.item.type, path, owners)
    elif isinstance(type_, Struct) and pa.types.is_struct(column.type):
        for key, child in zip(column.type.names, column.flatten(), strict=True):
            if field := field_for_key(key, type_):
                yield from _unknown_columns(
                    child, field.type, dotted_name(path, field.name), owners
                )
            else:
                yield dotted_name(path, key), key, _files_with_a_value(child, owners)


def _decompressed(content: bytes, options: FormatOptions) -> bytes:
    """Returns a small file's text.

    It is empty for an archive, which may hold several files, and for a file that turns out large.
    """
    if detect_compression(content) is None:
        return content
    member = next(members(io.BytesIO(content), options), None)
    if member is None or member.name is not None:
        return b""
    text = read_fully(member.source, LARGEST_FILE_BYTES + 1)
    return text if len(text) <= LARGEST_FILE_BYTES else b""


def _is_plain_csv(text: bytes) -> bool:
    """Whether the text is UTF-8 with no quote or escape that its whole file would decide."""
    head = text[:_HEAD_BYTES]
    if detect_typed_format(head) or not is_plain_utf_8(head) or head.startswith(codecs.BOM_UTF8):
        return False
    if (b"'" in text or b"\\" in text) and _MAY_SHOW_A_QUOTE_OR_ESCAPE.search(text):
        return False
    return text.count(b"\r") == text.count(b"\r\n") and is_text(text)
