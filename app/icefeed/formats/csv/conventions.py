"""Works out how a file writes its numbers and dates: the way to read each column.

`1,234` and `03/04/2026` can each be read in two ways (see `readings`). Such a value is settled by
the values of its column that fit only one way, else by those of the file's other columns, and is
otherwise refused. Only the values of rows that load count, wherever in the file they stand.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.csv.readings import DOUBT, OTHER_WAY, DateColumn, Mask, NumberColumn, to_mask
from icefeed.formats.plan import FormatOptions
from icefeed.formats.rows.years import with_year
from icefeed.schema.causes import quote_content
from icefeed.schema.conform import Conformer
from icefeed.schema.text import DoubtfulCell
from icefeed.schema.types import NUMBERS, TIMES, Field, Scalar, Struct

Doubts = dict[int, dict[str, DoubtfulCell]]
"""The cells that cannot be read for certain, by their row's position and their column's name."""
Ways = dict[str, str | None]
"""The decimal mark, or the order of day and month, of each column. None if nothing shows it."""
Readings = dict[str, NumberColumn | DateColumn]
"""The columns of a batch that may be read in two ways, by name."""

# The weight of evidence that proves a way. One row has it all, unless another of its cells is in
# doubt: such a row may yet be rejected, and so weighs only 1.
_PROOF = 20
_FIRST_TRIAL_ROWS = 64


class _Clue(NamedTuple):
    """What one cell, of a row that can load, says about its column."""

    column: str
    shows: str
    """A way, or DOUBT."""
    loads_with: frozenset[str | None]
    """The column's ways under which the cell fits its field. None stands for no way."""


_RowClues = frozenset[_Clue]


@dataclass(frozen=True)
class _Trial:
    """The outcome of fitting some rows to their fields in every way."""

    can_load: Mask
    """The rows that load in at least one way."""
    readings: Readings
    fitting: dict[str, dict[str | None, Mask]]
    """The cells that fit their field, by column and by way."""


def loadable_mask(
    batch: pa.RecordBatch, fields: Mapping[str, Field], options: FormatOptions
) -> Mask:
    """Returns, for each row, whether there is a way in which it would load."""
    return Conventions(fields, options, has_commas=True).trial(batch).can_load


class Conventions:
    """Gathers the evidence of one file's rows, and rewrites their numbers and dates by it.

    A caller shows each batch to `observe`, calls `choose_ways` once no column is `unsettled` or
    the file has ended, and then has each batch rewritten in those ways.
    """

    def __init__(
        self, fields: Mapping[str, Field], options: FormatOptions, has_commas: bool
    ) -> None:
        """`fields` are keyed by the names of the file's columns.

        `has_commas` says that the file may well have decimal commas. Otherwise 1.234 is taken for
        a fraction, until another value says otherwise.
        """
        self.fields = fields
        self.options = options
        self._decimal = options.decimal
        self._has_commas = has_commas
        self._whole_cell_fields = {
            name: field for name, field in fields.items() if not _may_read_inside(field, name)
        }
        self._kinds: dict[str, type[NumberColumn | DateColumn]] = {}
        for name, field in self._whole_cell_fields.items():
            if kind := _column_kind(field, options):
                self._kinds[name] = kind
        self._observed_rows: set[_RowClues] = set()
        # The weight of the rows in which a column shows a way, or DOUBT.
        self._evidence: Counter[tuple[str, str]] = Counter()
        self._contradicted: set[str] = set()
        self._used_ways: Ways = {}

    def readings(self, batch: pa.RecordBatch) -> Readings:
        """Returns the batch's columns of numbers and of dates."""
        present = set(batch.schema.names)
        return {name: kind(batch[name]) for name, kind in self._kinds.items() if name in present}

    def are_plain(self, readings: Readings) -> bool:
        """Whether each cell is read as it stands, unless other rows show something else."""
        return self._decimal != "," and all(
            column.is_plain and (self._presumes_point(name) or not column.in_doubt.any())
            for name, column in readings.items()
        )

    def observe(self, batch: pa.RecordBatch, readings: Readings) -> None:
        """Gathers evidence from the rows that show something which is not yet proven.

        Only a row that can load counts. Finding that out is costly, so the rows are tried in
        groups of doubling size, until all that they show is proven.
        """
        showing = self._rows_showing_unproven(readings)
        is_untried = np.ones(batch.num_rows, bool)
        count = _FIRST_TRIAL_ROWS
        while showing:
            is_wanted = is_untried & np.logical_or.reduce(list(showing.values()))
            positions = np.flatnonzero(is_wanted)[:count]
            if not len(positions):
                return
            is_untried[positions] = False
            count *= 2
            for clues in self._clues_by_row(batch.take(positions)):
                self._add_evidence(clues)
            showing = {key: rows for key, rows in showing.items() if self._is_unproven(*key)}

    def unsettled(self, names: Iterable[str]) -> set[str]:
        """Returns those of the columns with no proven way, for which later rows may bring one."""
        return {
            name
            for name in names
            if all(self._is_unproven(name, way) for way in self._kinds[name].ways)
        }

    def choose_ways(self) -> Ways:
        """Chooses each column's way from the rows observed so far.

        A row that would be rejected under the chosen ways has no say, so the choice is repeated
        without such rows until there are none.
        """
        rows = self._observed_rows
        while True:
            shown_ways = _ways_shown_by(rows)
            ways = {name: self._choose_way(name, shown_ways) for name in self._kinds}
            loading = {
                row for row in rows if all(ways[clue.column] in clue.loads_with for clue in row)
            }
            if loading == rows:
                break
            rows = loading
        self._contradicted = {name for name in shown_ways if len(shown_ways[name]) > 1}
        return ways

    def commit_to(self, ways: Ways, in_doubt: Iterable[str]) -> None:
        """Records that the columns with values in doubt are about to be read in these ways.

        Raises if such a column shows both ways, or has already been read in another.
        """
        for name in sorted(in_doubt):
            if name not in self._used_ways:
                self._used_ways[name] = ways[name]
            has_changed = self._used_ways[name] != ways[name]
            if self._evidence[name, DOUBT] and (has_changed or name in self._contradicted):
                raise BrokenFile(
                    f"its column {name} is written in two ways; set source.file.csv.decimal or "
                    "the field's `format`"
                )

    def deserves_note(self, name: str, way: str) -> bool:
        """Whether a column's way deserves a note, because a person might have read it otherwise."""
        if self._evidence[name, DOUBT]:
            return way != "." or not self._presumes_point(name)
        return bool(self._evidence[name, ","])

    def rewrite(
        self, batch: pa.RecordBatch, readings: Readings, ways: Ways
    ) -> tuple[pa.RecordBatch, Doubts]:
        """Returns the batch in the spelling that `conform` reads, and the cells left in doubt."""
        doubts: Doubts = defaultdict(dict)
        for name, column in readings.items():
            way = self._configured_way(name) or ways.get(name)
            refused, reason = self._refused_cells(name, column, way)
            for position in np.flatnonzero(refused).tolist():
                cell = DoubtfulCell(column.text[position].as_py().strip())
                cell.reason = f"{quote_content(cell)} {reason}"
                doubts[position][name] = cell
            batch = batch.set_column(batch.schema.get_field_index(name), name, column.read(way))
        return batch, doubts

    def trial(self, batch: pa.RecordBatch) -> _Trial:
        """Fits the rows to their fields in each way that could make a difference."""
        fields = self._whole_cell_fields
        readings = self.readings(batch)
        can_load = np.ones(batch.num_rows, bool)
        fitting: dict[str, dict[str | None, Mask]] = {}
        for name, column in readings.items():
            fitting[name] = {}
            for way in self._ways_to_try(name, column):
                fits = _fitting_cells(column.read(way), fields[name])
                refused, _ = self._refused_cells(name, column, way)
                fitting[name][way] = fits & ~refused
            can_load &= np.logical_or.reduce(list(fitting[name].values()))
        for name in (fields.keys() & set(batch.schema.names)) - readings.keys():
            can_load &= _fitting_cells(batch[name], fields[name])
        return _Trial(can_load, readings, fitting)

    def _ways_to_try(self, name: str, column: NumberColumn | DateColumn) -> list[str | None]:
        if way := self._configured_way(name):
            return [way]
        return [None, *column.ways] if column.in_doubt.any() else [None]

    def _rows_showing_unproven(self, readings: Readings) -> dict[tuple[str, str], Mask]:
        """Returns the rows that show each way, or DOUBT, that is not yet proven for a column."""
        showing = {}
        for name, column in readings.items():
            for way in (*column.ways, DOUBT):
                if self._is_unproven(name, way):
                    rows = column.showing(way)
                    if rows.any():
                        showing[name, way] = rows
        return showing

    def _clues_by_row(self, batch: pa.RecordBatch) -> list[_RowClues]:
        """Returns the clues of each row that has any and can load."""
        trial = self.trial(batch)
        clues = defaultdict(list)
        for name, column in trial.readings.items():
            if self._configured_way(name):
                continue
            any_way = frozenset((None, *column.ways))
            for way in column.ways:
                for row in np.flatnonzero(column.showing(way) & trial.can_load).tolist():
                    clues[row].append(_Clue(name, way, any_way))
            for row in np.flatnonzero(column.in_doubt & trial.can_load).tolist():
                ways = frozenset(way for way, fits in trial.fitting[name].items() if fits[row])
                clues[row].append(_Clue(name, DOUBT, ways))
        return list(map(frozenset, clues.values()))

    def _add_evidence(self, clues: _RowClues) -> None:
        self._observed_rows.add(clues)
        surely_loads = all(clue.shows != DOUBT for clue in clues)
        for clue in clues:
            weight = _PROOF if surely_loads or clue.shows == DOUBT else 1
            self._evidence[clue.column, clue.shows] += weight

    def _refused_cells(
        self, name: str, column: NumberColumn | DateColumn, way: str | None
    ) -> tuple[Mask, str]:
        """Returns the numbers that cannot be read in this way, and the reason.

        No date is among them, because `conform` itself refuses a date in doubt.
        """
        if way and self._configured_way(name):
            return column.showing(OTHER_WAY[way]), f'does not fit source.file.csv.decimal = "{way}"'
        if way is not None or isinstance(column, DateColumn):
            return np.zeros(len(column.text), bool), ""
        refused = column.in_doubt
        if refused.any() and self._presumes_point(name):
            refused = refused & to_mask(pc.match_substring(column.text, ","))
        reason = 'could have decimals or thousands; set source.file.csv.decimal to "." or ","'
        return refused, reason

    def _choose_way(self, name: str, shown_ways: Mapping[str, set[str]]) -> str | None:
        """Returns the one way that the column shows or, if it shows none, that its kind does."""
        ways = shown_ways.get(name)
        if not ways:
            same_kind = [other for other in shown_ways if self._kinds[other] is self._kinds[name]]
            ways = {way for other in same_kind for way in shown_ways[other]}
        return next(iter(ways)) if len(ways) == 1 else None

    def _configured_way(self, name: str) -> str | None:
        """Returns `csv.decimal` for a column of numbers. The config sets no way for dates here."""
        return self._decimal if self._kinds[name] is NumberColumn else None

    def _is_unproven(self, name: str, way: str) -> bool:
        return not self._configured_way(name) and self._evidence[name, way] < _PROOF

    def _presumes_point(self, name: str) -> bool:
        """Whether 1.234 is read as a fraction in this column if no other value shows a way."""
        is_integer = str(self._whole_cell_fields[name].type) in ("int", "bigint")
        return self._decimal == "." or not (is_integer or self._has_commas)


def _may_read_inside(field: Field, column_name: str) -> bool:
    """Whether the field's `from` has a dotted path, which may lead to a value inside the cell."""
    return any("." in source for source in field.sources if source != column_name)


def _column_kind(field: Field, options: FormatOptions) -> type[NumberColumn | DateColumn] | None:
    """Returns the class for a field's column, or None if that can only be read in one way."""
    type_name = field.type.name if isinstance(field.type, Scalar) else None
    if type_name in NUMBERS:
        # A database writes a point, and never separates thousands.
        return None if options.dialect and not options.decimal else NumberColumn
    return DateColumn if type_name in TIMES and not field.format else None


def _ways_shown_by(rows: Iterable[_RowClues]) -> dict[str, set[str]]:
    """Returns the ways that the rows show, for each column that shows any."""
    ways = defaultdict(set)
    for clues in rows:
        for clue in clues:
            if clue.shows != DOUBT:
                ways[clue.column].add(clue.shows)
    return ways


def _fitting_cells(text: pa.Array, field: Field) -> Mask:
    """Returns which cells `conform` accepts for the field."""
    text = with_year(text, field, datetime.now(UTC))
    schema = Struct((replace(field, name="cell", sources=()),))
    conformer = Conformer(UTC, set(), refuses_unknown=False, has_cells=True)
    result = conformer.conform(pa.record_batch({"cell": text}), schema, {})
    fits = np.ones(len(text), bool)
    fits[list(result.causes)] = False
    return fits
