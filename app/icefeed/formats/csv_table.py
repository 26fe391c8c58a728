"""A block of CSV records as columns of text."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from icefeed.formats.csv_dialect import Cells
from icefeed.formats.csv_header import Columns, unnamed
from icefeed.formats.csv_records import Block
from icefeed.formats.plan import MOST_COLUMNS, Record, Reject
from icefeed.logs import counted
from icefeed.schema.text import Misfit

_ROWS_THAT_SHOW_THE_WIDTH = 20


@dataclass(frozen=True)
class Table:
    batch: pa.RecordBatch
    record: Callable[[int], Record]
    refused: list[Reject]


class Tabulator:
    def __init__(
        self,
        columns: Columns,
        header: bytes | None,
        is_wanted: Callable[[str], bool],
        is_ragged: bool,
    ) -> None:
        self.repeats_header = False
        self._columns = columns
        self._header = header
        self._is_wanted = is_wanted
        self._is_ragged = is_ragged
        self._usual_width: int | None = None

    def table(self, block: Block) -> Table:
        """Without blank rows and repeated headers."""
        suits_arrow = block.dialect.suits_arrow(block.text)
        width = self._usual_width or len(self._columns.names)
        batch = self._by_arrow(block, width) if suits_arrow else None
        if batch is not None and batch.num_rows:
            self._usual_width = width
        elif self._usual_width is None and (
            first := block.first_records(_ROWS_THAT_SHOW_THE_WIDTH)
        ):
            widths = Counter(len(block.dialect.cells(record.text)) for record in first)
            self._usual_width = usual = widths.most_common(1)[0][0]
            batch = self._by_arrow(block, usual) if suits_arrow and usual != width else None
        if batch is None:
            return self._by_records(block)
        return Table(batch, lambda position: block.records[position], block.refused)

    def ordinary_batch(self, block: Block) -> pa.RecordBatch | None:
        """None unless each row is as wide as the header."""
        suits_arrow = block.dialect.suits_arrow(block.text)
        return self._by_arrow(block, len(self._columns.names)) if suits_arrow else None

    def _by_arrow(self, block: Block, width: int) -> pa.RecordBatch | None:
        """None unless all the rows are alike, and ordinary."""
        if not self._columns.fewest_cells <= width <= MOST_COLUMNS:
            return None
        names = self._names(width)
        extra = names[len(self._columns.names) :]
        included = [n for p, n in enumerate(names) if p == 0 or n in extra or self._is_wanted(n)]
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
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        batch = pa.record_batch({name: table[name].combine_chunks() for name in included})
        has_extra = any(batch[name].null_count < batch.num_rows for name in extra)
        if (has_extra and not self._is_ragged) or self._may_have_idle_rows(batch, block):
            return None
        return batch

    def _may_have_idle_rows(self, batch: pa.RecordBatch, block: Block) -> bool:
        if self._header is not None and (first := block.dialect.cells(self._header)[0]) is not None:
            if pc.equal(batch.column(0).view(pa.binary()), first).true_count:
                return True
        elif self._header is not None and self._header in block.text:
            return True
        blank = None
        for column in batch.columns:
            is_blank = pc.ascii_is_space(column).fill_null(True)
            blank = is_blank if blank is None else pc.and_(blank, is_blank)
            if not blank.true_count:
                return False
        return True

    def _by_records(self, block: Block) -> Table:
        records, rows, refused = [], [], list(block.refused)
        blank = b" \t" + block.dialect.delimiter.encode()
        for record in block.records:
            self.repeats_header |= record.text == self._header
            if record.text == self._header or not record.text.strip(blank):
                continue
            cells = block.dialect.cells(record.text)
            if misfit := self._misfit(record, cells):
                refused.append(Reject(record, misfit))
            else:
                records.append(record)
                rows.append(cells)
        names = self._names(max([len(self._columns.names), *map(len, rows)]))
        arrays = {
            name: pa.array([_cell(row, position) for row in rows], pa.string())
            for position, name in enumerate(names)
            if self._is_wanted(name)
        }
        return Table(pa.record_batch(arrays), records.__getitem__, refused)

    def _misfit(self, record: Record, cells: Cells) -> Misfit | None:
        width = len(self._columns.names)
        # Empty cells past the end are only idle if the other rows have them too. Otherwise a
        # stray delimiter may have pushed the values along.
        is_padded = len(cells) == self._usual_width and not any(cells[width:])
        fits = self._columns.fewest_cells <= len(cells) and (len(cells) <= width or is_padded)
        if not (fits or self._is_ragged) or len(cells) > MOST_COLUMNS:
            count = counted(len(cells), "cell")
            return Misfit(None, f"the row has {count}, not {width} (source.file.csv.ragged)")
        for cell, name in (
            () if record.text.isascii() else zip(cells, self._names(len(cells)), strict=True)
        ):
            try:
                if cell and self._is_wanted(name):
                    cell.decode()
            except UnicodeDecodeError:
                return Misfit(name, "not UTF-8 text, as the rest of the file is")
        return None

    def _names(self, width: int) -> list[str]:
        names = self._columns.names
        return [*names[:width], *map(unnamed, range(len(names), width))]


def _cell(row: Sequence[bytes | None], position: int) -> bytes | None:
    return row[position] if position < len(row) else None
