"""Samples rows from the start of a CSV file, in whichever dialect is being tried."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress, islice

import pyarrow as pa

from icefeed.formats.bytes.encodings import is_text
from icefeed.formats.csv.conventions import loadable_mask
from icefeed.formats.csv.dialect import LINE, Cells, Dialect
from icefeed.formats.csv.exported_values import with_arrays
from icefeed.formats.csv.header import (
    HeaderColumns,
    SchemaNames,
    columns_by_name,
    columns_by_position,
)
from icefeed.formats.csv.nulls import with_nulls
from icefeed.formats.plan import FormatOptions

HEAD_BYTES = 4 * 1024**2
SAMPLED_BYTES = 256 * 1024
SAMPLED_ROWS = 50
_MOST_TITLE_ROWS = 1000


@dataclass(frozen=True)
class SampledRow:
    """A row of a file's head, with the offsets at which it starts and the next line starts."""

    start: int
    end: int
    text: bytes
    cells: Cells
    is_well_quoted: bool = True
    """Whether the text is a record. If it is not, the row is one line, and that its only cell."""

    @property
    def is_blank(self) -> bool:
        return not any(cell and cell.strip() for cell in self.cells)

    @property
    def filled(self) -> int:
        """The number of cells that are not blank."""
        return sum(bool(cell and cell.strip()) for cell in self.cells)


class Head:
    """The first HEAD_BYTES of a file, with the config and the schema that it is read under."""

    def __init__(self, text: bytes, options: FormatOptions, names: SchemaNames | None) -> None:
        self.size = len(text)
        self.is_whole_file = len(text) < HEAD_BYTES
        # The file's last line may lack its line end.
        self.text = text + b"\n" if self.is_whole_file else text
        self.options = options
        self.names = names

    def rows(self, dialect: Dialect, start: int, end: int = HEAD_BYTES + 1) -> Iterator[SampledRow]:
        """Yields the rows that begin between the two offsets, without blank rows and comments."""
        text = self.text
        comment = dialect.comment.encode()
        keeps_empty_rows = dialect.is_export or self.options.has_only_rows
        last_line_end = text.rfind(b"\n") + 1 or text.rfind(b"\r") + 1
        position = start
        while position < min(end, last_line_end):
            line = LINE.match(text, position)
            if not line:
                return
            if comment and line[1].startswith(comment):
                position = line.end()
                continue
            if record := dialect.record.match(text, position):
                row = SampledRow(position, record.end(), record[1], dialect.cells(record[1]))
            elif self.is_whole_file or not dialect.unfinished_record.match(text, position):
                row = SampledRow(position, line.end(), line[1], [line[1]], is_well_quoted=False)
            else:
                return  # The record goes on beyond the head.
            if not row.is_blank or (keeps_empty_rows and row.text):
                yield row
            position = row.end

    def first_rows(self, dialect: Dialect, start: int) -> list[SampledRow]:
        return list(islice(self.rows(dialect, start), SAMPLED_ROWS))

    def top_rows(self, dialect: Dialect, start: int) -> list[SampledRow]:
        """Returns the `key,value` lines with which a file may start, and a sample of the rest."""
        rows = []
        table_rows = 0
        for row in islice(self.rows(dialect, start), _MOST_TITLE_ROWS):
            rows.append(row)
            if table_rows or row.filled > 2:
                table_rows += 1
            if table_rows >= SAMPLED_ROWS:
                break
        return rows

    def loadable_rows(
        self, rows: list[SampledRow], columns: HeaderColumns | None = None
    ) -> list[SampledRow]:
        """Returns the rows that would load under these columns or, without any, by position.

        If there is no schema either, they are the rows with the commonest number of cells.
        """
        rows = [row for row in rows if row.is_well_quoted and is_text(row.text)]
        if not rows:
            return []
        widths = Counter(len(row.cells) for row in rows)
        if self.names is None and columns is None:
            usual_width, _ = widths.most_common(1)[0]
            return [row for row in rows if len(row.cells) == usual_width]
        loadable_starts: set[int] = set()
        for width in widths:
            row_columns = columns or columns_by_position(width, self.names)
            if width >= row_columns.fewest_cells:
                as_wide = [row for row in rows if len(row.cells) == width]
                loadable_starts.update(row.start for row in self._fitting(as_wide, row_columns))
        return [row for row in rows if row.start in loadable_starts]

    def _fitting(self, rows: list[SampledRow], columns: HeaderColumns) -> list[SampledRow]:
        """Returns those of some equally wide rows whose values all fit the columns' fields."""
        rows = [row for row in rows if not any(row.cells[len(columns.names) :])]
        if not rows:
            return []
        cells_by_column = zip(*(row.cells for row in rows), strict=True)
        batch = pa.record_batch(
            {
                name: pa.array(cells, pa.string())
                for name, cells in zip(columns.names, cells_by_column, strict=False)
            }
        )
        fields = columns.fields(self.names.schema if self.names else None)
        batch = with_arrays(with_nulls(batch, fields, self.options), fields)
        return list(compress(rows, loadable_mask(batch, fields, self.options)))


@dataclass(frozen=True)
class Body:
    """The data rows of a file's head, which start at the offset `start`, below any header."""

    head: Head
    header: bytes | None
    start: int
    _samples: dict[tuple[Dialect, bytes], list[SampledRow]] = field(default_factory=dict)

    def named_columns(self, dialect: Dialect) -> HeaderColumns | None:
        """Returns the columns that the header names, or None if they go by position."""
        names = self.head.names
        if self.header is None or (names and self.head.options.by_position):
            return None
        return columns_by_name(dialect.cells(self.header), names)

    def sample(self, dialect: Dialect, containing: bytes = b"") -> list[SampledRow]:
        """Returns the first rows that contain these bytes, and do not repeat the header."""
        if (dialect, containing) not in self._samples:
            rows = self.head.rows(dialect, self.start, self.start + SAMPLED_BYTES)
            wanted = (row for row in rows if containing in row.text and row.text != self.header)
            self._samples[dialect, containing] = list(islice(wanted, SAMPLED_ROWS))
        return self._samples[dialect, containing]

    def loadable_sample(self, dialect: Dialect, containing: bytes = b"") -> list[SampledRow]:
        """Returns the rows of `sample` that would load."""
        rows = self.sample(dialect, containing)
        return self.head.loadable_rows(rows, self.named_columns(dialect))
