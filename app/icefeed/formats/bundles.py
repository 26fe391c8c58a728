"""Reads many small JSON or CSV files in one go, as a call costs more than their few rows.

It gives what each file would give alone, or nothing: a file in any doubt is left to `Reader`.
"""

import codecs
import io
import re
from collections.abc import Mapping, Sequence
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
from icefeed.formats.plan import Findings, FormatOptions, ReadPlan
from icefeed.formats.rows.columns import compare_columns
from icefeed.formats.rows.path_fields import path_constants
from icefeed.formats.unknown_keys import holders, holders_of_unknown
from icefeed.schema.conform import Conformer, NeedsRows

LARGEST_FILE_BYTES = 256 * 1024

_HEAD_BYTES = 16
_MAY_BE_A_MARK = re.compile(rb"""\\["']|(?:^|[,;|\t]) *'""", re.MULTILINE)


@dataclass(frozen=True)
class SmallFile:
    header: bytes
    """A CSV file's first line."""
    text: bytes
    lines: int
    constants: dict[str, str | None]
    found: Findings


def can_be_bundled(options: FormatOptions) -> bool:
    if options.changes or not is_utf_8(options.encoding):
        return False
    if options.format == "json":
        return not options.records_path
    is_framed = options.skip_rows or options.trailer or options.comment or options.long_delimiter
    return options.format == "csv" and options.header is not False and not is_framed


class BundleReader:
    def __init__(self, plan: ReadPlan) -> None:
        self._plan = plan
        self._schema = schema = plan.read_schema
        self._keeps_unknown = plan.policy.keeps_unknown
        self._json = (
            JsonReader(schema, (), self._keeps_unknown) if plan.options.format == "json" else None
        )
        self._csv = CsvReader(plan.options, schema, self._keeps_unknown)

    def small_file(self, url: str, content: bytes) -> SmallFile | None:
        found = Findings()
        try:
            constants = path_constants(url, self._plan, found)
            text = _unpacked(content).removeprefix(codecs.BOM_UTF8)
        except BrokenFile:
            return None  # `Reader` meets the same fault, and records it.
        if b"\x1a" in text or not (text.startswith(b"{") if self._json else _is_plain_csv(text)):
            return None
        text += b"" if text.endswith(b"\n") else b"\n"
        cut = 0 if self._json else text.index(b"\n") + 1
        lines = text.count(b"\n", cut)
        return (
            SmallFile(text[:cut], text[cut:], lines, constants, found)
            if 0 < lines <= MOST_ROWS
            else None
        )

    def rows(self, files: Sequence[SmallFile]) -> pa.RecordBatch | None:
        """One for each line of each file. Their findings are filled in only if there are rows."""
        header, names = files[0].header, files[0].constants.keys()
        if any(file.header != header or file.constants.keys() != names for file in files):
            return None
        text, shared = b"".join([header, *(file.text for file in files)]), Findings()
        owners = np.repeat(np.arange(len(files)), [file.lines for file in files])
        json = self._json
        batch = json.exact_batch(text) if json else self._csv.exact_batch(text, names, shared)
        if batch is None or batch.num_rows != len(owners):
            return None
        given = {
            name: pa.array([file.constants[name] for file in files], pa.string()).take(owners)
            for name in names
        }
        unknown: set[str] = set()
        conformer = Conformer(self._plan.zone, unknown, self._keeps_unknown, has_cells=not json)
        try:
            compare_columns(self._plan, names, shared)
            result = conformer.conform(batch, self._schema, given)
        except (BrokenFile, NeedsRows):
            return None
        if result.causes or any(rows is None for rows in conformer.cut.values()):
            return None
        if (unknown_in := self._unknown_in(files, batch, owners, unknown, shared)) is None:
            return None

        for path, indexes in unknown_in.items():
            for index in indexes:
                files[index].found.unknown_fields.add(path)
        for field, column in zip(self._schema.fields, result.rows.columns, strict=True):
            for index in holders(column, owners) if field.fed else ():
                files[index].found.present_fields.add(field.name)
        for file in files:
            file.found.present_fields |= shared.present_fields
            file.found.notes += shared.notes
        for path, is_cut in conformer.cut.items():
            for index in holders(pc.if_else(is_cut, True, None), owners):
                files[index].found.note_times_cut(path)
        return result.rows.select(range(len(self._plan.schema.fields)))

    def _unknown_in(
        self,
        files: Sequence[SmallFile],
        batch: pa.RecordBatch,
        owners: np.ndarray,
        unknown: set[str],
        shared: Findings,
    ) -> Mapping[str, Sequence[int]] | None:
        """For each field outside the schema, the files that have it."""
        if self._json and unknown:
            if any(
                "." in name for name in batch.schema.names
            ):  # It no longer has the file's shape.
                return None
            return holders_of_unknown(batch, self._schema, owners, [file.text for file in files])
        # A further one came from JSON inside a cell, and no column tells whose that was.
        is_from_header = unknown.issubset(batch.schema.names)
        everyone = range(len(files))
        return dict.fromkeys(unknown | shared.unknown_fields, everyone) if is_from_header else None


def _unpacked(content: bytes) -> bytes:
    """Nothing for an archive, which may hold several files, or for what turns out large."""
    if detect_compression(content) is None:
        return content
    member = next(members(io.BytesIO(content)), None)
    if member is None or member.name is not None:
        return b""
    text = read_fully(member.source, LARGEST_FILE_BYTES + 1)
    return text if len(text) <= LARGEST_FILE_BYTES else b""


def _is_plain_csv(text: bytes) -> bool:
    """Nothing in it is decided from the whole file: neither a quote, nor an escape."""
    head = text[:_HEAD_BYTES]
    if detect_typed_format(head) or not is_plain_utf_8(head) or head.startswith(codecs.BOM_UTF8):
        return False
    if (b"'" in text or b"\\" in text) and _MAY_BE_A_MARK.search(text):
        return False
    return text.count(b"\r") == text.count(b"\r\n") and is_text(text)
