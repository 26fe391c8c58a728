"""A block of CSV records as columns of text."""

import codecs
from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.encodings import NOT_TEXT
from icefeed.formats.csv.conventions import Doubts
from icefeed.formats.csv.dialect import Cells
from icefeed.formats.csv.exports import END_OF_COPY, MYSQL, ExportDialect
from icefeed.formats.csv.header import unnamed
from icefeed.formats.csv.layout import CsvLayout
from icefeed.formats.csv.records import TOO_WIDE, Block, has_blank_line
from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import MOST_COLUMNS, FormatOptions, Record, Reject
from icefeed.formats.rows.cells import TextTable
from icefeed.logs import counted
from icefeed.schema.text import BadRow, Code, Doubtful, shown
from icefeed.schema.types import BINARY, STRING, Field

# Only these first cells of each row are searched for a header's names.
_PROBED_CELLS = 2
_NULL_MARK = "\\N"


class Tabulator:
    def __init__(
        self,
        layout: CsvLayout,
        is_wanted: Callable[[str], bool],
        options: FormatOptions,
        fields: Mapping[str, Field],
    ) -> None:
        self._layout = layout
        self._is_wanted = is_wanted
        self._options = options
        self._header = layout.dialect.cells(layout.header) if layout.header else []
        written = {cell for cell in self._header if cell}
        cased = {case(name) for name in written for case in (bytes, bytes.lower, bytes.upper)}
        marked = {codecs.BOM_UTF8 + name for name in cased}
        self._spellings = cased | marked
        placed = [(at, fields[n]) for at, n in enumerate(layout.columns.names) if n in fields]
        self._raw_bytes = [at for at, field in placed if self._takes_raw_bytes(field)]
        self._in_doubt = [at for at, field in placed if self._doubts_null_mark(field)]

    def _takes_raw_bytes(self, field: Field) -> bool:
        return self._options.dialect == MYSQL and field.type == BINARY and not field.format

    def _doubts_null_mark(self, field: Field) -> bool:
        """Whether nothing says if `\\N` is null in this field, or text."""
        is_said = self._options.dialect or self._options.null_values is not None
        is_text = field.type == STRING and not field.as_json
        return is_text and not is_said and _NULL_MARK not in field.null_values

    def table(self, block: Block) -> TextTable:
        if (batch := self.ordinary_batch(block)) is None:
            return self._by_records(block)
        return TextTable(batch, lambda position: block.records[position], block.refused)

    def ordinary_batch(self, block: Block) -> pa.RecordBatch | None:
        """None unless all the rows are alike, and ordinary."""
        dialect = block.dialect
        if self._raw_bytes or not dialect.suits_arrow(block.text):
            return None
        if block.has_blank_rows and has_blank_line(b"\n" + block.text):
            return None
        names = self._names(self._layout.width)
        extra = names[len(self._layout.columns.names) :]
        included = [
            n for p, n in enumerate(names) if p < _PROBED_CELLS or n in extra or self._is_wanted(n)
        ]
        try:
            table = pyarrow.csv.read_csv(
                # The blank line keeps Arrow from refusing no text, or dropping a BOM that is data.
                pa.BufferReader(b"\n" + block.text),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(block.text) + 2, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=block.dialect.delimiter,
                    quote_char=block.dialect.quote or False,
                    newlines_in_values=True,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(included, pa.string()),
                    include_columns=included,
                    null_values=dialect.null_words if isinstance(dialect, ExportDialect) else [""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        batch = pa.record_batch(columns, table.schema)
        has_extra = any(batch[name].null_count < batch.num_rows for name in extra)
        if (has_extra and not self._options.is_ragged) or self._may_have_idle_rows(batch):
            return None
        if b"\\" in block.text and any(
            pc.equal(batch[names[at]], _NULL_MARK).true_count for at in self._in_doubt
        ):
            return None
        return _unescaped(batch, dialect) if isinstance(dialect, ExportDialect) else batch

    def _may_have_idle_rows(self, batch: pa.RecordBatch) -> bool:
        spellings = pa.array(self._spellings, pa.binary())
        for column in batch.columns[:_PROBED_CELLS] if self._spellings else ():
            if pc.is_in(column.view(pa.binary()), spellings).true_count:
                return True
        blank = None
        for column in batch.columns:
            is_blank = pc.ascii_is_space(column).fill_null(True)
            blank = is_blank if blank is None else pc.and_(blank, is_blank)
            if not blank.true_count:
                return False
        return True

    def _by_records(self, block: Block) -> TextTable:
        records: list[Record] = []
        rows: list[Cells] = []
        refused = list(block.refused)
        passed_over: list[tuple[NoteKind, int]] = []
        delimiter = block.dialect.delimiter.encode()
        are_nulls = block.has_blank_rows and "" in (self._options.null_values or ())
        keeps_empty = are_nulls or self._options.dialect or self._options.has_only_rows
        faults: Doubts = {}
        for record in block.records:
            if record.text == END_OF_COPY and self._options.dialect:
                continue
            if not (keeps_empty or record.text.strip(b" \t" + delimiter)):
                if delimiter in record.text:
                    passed_over.append((NoteKind.EMPTY_ROWS, record.line))
                elif block.has_blank_rows:
                    passed_over.append((NoteKind.BLANK_LINES, record.line))
                continue
            cells = block.dialect.cells(record.text)
            if not self._spellings.isdisjoint(cells[:_PROBED_CELLS]) and self._is_header(record):
                passed_over.append((NoteKind.REPEATED_HEADERS, record.line))
                continue
            for at in self._raw_bytes:
                if (raw := _cell(cells, at)) is not None:
                    cells[at] = self._as_hex(raw)
            if cause := self._misfit(record, cells):
                refused.append(Reject(record, cause))
            else:
                if b"\\N" in cells and (marks := self._null_marks(record, cells)):
                    faults[len(rows)] = marks
                records.append(record)
                rows.append(cells)
        names = self._names(max([len(self._layout.columns.names), *map(len, rows)]))
        arrays = {
            name: pa.array([_cell(row, position) for row in rows], pa.string())
            for position, name in enumerate(names)
            if self._is_wanted(name)
        }
        batch = pa.record_batch(arrays)
        return TextTable(batch, records.__getitem__, refused, passed_over, faults=faults)

    def _as_hex(self, cell: bytes) -> bytes:
        """Spells the bytes that MySQL wrote as they are, before the file was decoded."""
        if encoding := self._options.encoding:
            cell = cell.decode(errors="surrogateescape").encode(encoding, "surrogateescape")
        return b"\\x" + cell.hex().encode()

    def _null_marks(self, record: Record, cells: Cells) -> dict[str, Doubtful]:
        """The string fields in which the row has `\\N` without quotes."""
        dialect = self._layout.dialect
        written = dialect.written_cells(record.text)
        keys = "source.file.csv.dialect"
        if dialect.delimiter != "\t" and len(cells) > 1:
            keys += " and csv.delimiter"
        mark = Doubtful(_NULL_MARK)
        mark.reason = (
            f"\\N could be null or text; for a database's text export set {keys} and run "
            "`icefeed rebuild`, since other rows may have escapes. Else set "
            'source.file.csv.null_values, to ["\\\\N"] or to []'
        )
        names = self._layout.columns.names
        return {names[at]: mark for at in self._in_doubt if _cell(written, at) == b"\\N"}

    def _is_header(self, record: Record) -> bool:
        """Of a file that was joined on. Raises if its columns are others."""
        cells = self._layout.dialect.cells(record.text.removeprefix(codecs.BOM_UTF8))
        own, first = ([(c or b"").lower() for c in row] for row in (cells, self._header))
        if own == first:
            return True
        known = len(set(own) & set(first) - {b""})
        if known > max(len(own) / 2, 1) and not self._options.by_position:
            raise BrokenFile(
                f"line {record.line:,} is a second header, with other columns "
                f"({shown(record.text.decode(errors='replace'))}); upload its parts as two files, "
                "or set source.file.csv.columns_by = position if that line is data"
            )
        return False

    def _misfit(self, record: Record, cells: Cells) -> BadRow | None:
        columns = self._layout.columns
        width = len(columns.names)
        if len(cells) > MOST_COLUMNS:
            return TOO_WIDE
        fits = columns.fewest_cells <= len(cells) <= self._layout.width and not any(cells[width:])
        if not (fits or self._options.is_ragged):
            reason = (
                f"the row has {counted(len(cells), 'cell')}, not {width} (source.file.csv.ragged)"
            )
            return BadRow(None, reason, Code.CELL_COUNT)
        # Postgres may spell any byte by its number.
        if record.text.isascii() and not (self._options.dialect and b"\\" in record.text):
            return None
        for cell, name in zip(cells, self._names(len(cells)), strict=True):
            try:
                if cell and self._is_wanted(name):
                    cell.decode()
            except UnicodeDecodeError:
                return BadRow(name, NOT_TEXT, Code.ENCODING)
        return None

    def _names(self, width: int) -> list[str]:
        names = self._layout.columns.names
        return [*names[:width], *map(unnamed, range(len(names), width))]


def _unescaped(batch: pa.RecordBatch, dialect: ExportDialect) -> pa.RecordBatch | None:
    """None if an escape gives a byte that is not text."""
    for position, column in enumerate(batch.columns if dialect.escape else ()):
        has_escape = pc.match_substring(column, dialect.escape).fill_null(False)
        if has_escape.true_count:
            cells = column.filter(has_escape).view(pa.binary()).to_pylist()
            try:
                values = pa.array(map(dialect.unescaped, cells), pa.binary()).cast(pa.string())
            except pa.ArrowInvalid:
                return None
            plain = pc.replace_with_mask(column, has_escape, values)
            batch = batch.set_column(position, batch.schema.names[position], plain)
    return batch


def _cell(row: Sequence[bytes | None], position: int) -> bytes | None:
    return row[position] if position < len(row) else None
