"""How a CSV file writes nulls, numbers and dates.

`1,234` and `03/04/2026` have two readings. Each is settled by the values of its column that have
only one, else by those of the file's other columns, and is otherwise refused. Only the values of
rows that load count, and they count wherever in the file they stand.
"""

import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.csv.header import NULL_WORDS
from icefeed.formats.plan import FormatOptions
from icefeed.formats.rows.years import with_year
from icefeed.schema.conform import Conformer
from icefeed.schema.text import Doubtful, shown
from icefeed.schema.typed import bytes_of, without
from icefeed.schema.types import NUMBERS, STRING, TIMES, Field, Scalar, Struct

DAY_FIRST, MONTH_FIRST = "dd/MM", "MM/dd"
DOUBT = "either"
Doubts = dict[int, dict[str, Doubtful]]
"""By row and column."""
Ways = dict[str, str | None]
"""By column: its decimal mark, or its order of day and month."""

_Sign = tuple[str, str, frozenset[str | None]]
"""A cell's column, what it shows, and the ways in which it fits its field; None for no way."""

_SPACES = " '\u00a0\u202f\u2009\u2019"
_MINUS = "\N{MINUS SIGN}"
_OTHER_MARK = {".": ",", ",": "."}
_DATE = r"^\s*(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.](?P<year>\d{4})(?P<rest>(?:[^\d].*)?)$"
# A row that hangs on another column's doubt may yet be rejected, so one is not enough.
_ROWS_THAT_PROVE = 20
_TRIED_ROWS = 64


def with_nulls(
    batch: pa.RecordBatch, fields: Mapping[str, Field], options: FormatOptions
) -> pa.RecordBatch:
    configured = options.null_values
    arrays: dict[str, pa.Array] = {}
    for name, text in zip(batch.schema.names, batch.columns, strict=True):
        words = configured or ()
        is_null = None
        # Only a string can be empty without being absent, or be the very word NULL.
        # A database's export has one spelling for null, which its dialect has read.
        is_typed = name in fields and (fields[name].type != STRING or fields[name].as_json)
        if is_typed and not options.dialect:
            words = ("", *(NULL_WORDS if configured is None else configured))
            if _may_start_alike(text, (*words, *string.whitespace)):
                is_null = pc.ascii_is_space(text)
            else:
                words = ()
        if words:
            is_word = pc.is_in(text, pa.array(words))
            is_null = is_word if is_null is None else pc.or_kleene(is_word, is_null)
        if is_null is not None and is_null.true_count:
            text = pc.if_else(is_null, None, text)
        own = fields[name].null_values if name in fields else ()
        arrays[name] = without(text, own) if own else text
    return pa.record_batch(arrays)


def _may_start_alike(text: pa.Array, words: Iterable[str]) -> bool:
    """Or be empty. It spares most columns a look at each value."""
    data, offsets = bytes_of(text)
    if text.null_count or not np.diff(offsets).all():
        return True
    is_first = np.zeros(256, bool)
    is_first[[word.encode()[0] for word in words if word]] = True
    return bool(is_first[data[offsets[:-1]]].any())


def _start_with_a_year(text: pa.Array) -> bool:
    data, offsets = bytes_of(text)
    starts = offsets[:-1][(lengths := np.diff(offsets)) > 0]
    if (lengths[lengths > 0] < 3).any():
        return False
    return all((data[starts + at] - np.uint8(ord("0")) < 10).all() for at in range(3))


class Numbers:
    """A column's cells, and in which ways each can be read."""

    ways = (".", ",")

    def __init__(self, text: pa.Array) -> None:
        self.text = text

    @cached_property
    def is_plain(self) -> bool:
        """Digits with at most a point and a leading sign, which is what keeps this cheap."""
        data, _ = self._bytes
        others = data.tobytes().translate(None, b"0123456789+eE.")
        if others and (others.strip(b"-") or pc.ends_with(self.text, "-").true_count):
            return False
        return bool(np.diff(self._rows_with_a_point).all())

    @cached_property
    def in_doubt(self) -> Any:
        if not self.is_plain:
            has_mark = _mask(pc.match_substring_regex(self.text, "[.,]"))
            return has_mark & self.fits["."] & self.fits[","]
        data, offsets = self._bytes
        if not (data[np.maximum(offsets[self._rows_with_a_point + 1] - 4, 0)] == ord(".")).any():
            return np.zeros(len(self.text), bool)
        return _mask(pc.match_substring_regex(self.text, r"^[+-]?[1-9]\d?\d?\.\d{3}$"))

    @cached_property
    def fits(self) -> dict[str, Any]:
        patterns = {mark: _number_pattern(mark) for mark in self.ways}
        return {m: _mask(pc.match_substring_regex(self._signed, p)) for m, p in patterns.items()}

    def showing(self, sign: str) -> Any:
        if sign == DOUBT:
            return self.in_doubt
        if not self.is_plain:
            return self.fits[sign] & ~self.fits[_OTHER_MARK[sign]]
        has_point = np.zeros(len(self.text), bool)
        if sign != ".":
            return has_point
        has_point[self._rows_with_a_point] = True
        return has_point & ~self.in_doubt

    def read(self, way: str | None) -> pa.Array:
        """As `conform` reads them. One that fits the other way alone is read in that."""
        first = way or "."
        if self.is_plain and (first == "." or not self.in_doubt.any()):
            return self.text
        text = self._signed
        for mark, rows in (
            (first, self.fits[first]),
            (other := _OTHER_MARK[first], self.showing(other)),
        ):
            if rows.any():
                bare = pc.replace_substring_regex(
                    self._signed, f"[{_OTHER_MARK[mark]}{_SPACES}]", ""
                )
                plain = pc.replace_substring(pc.replace_substring(bare, ",", "."), _MINUS, "-")
                text = pc.if_else(rows, plain, text)
        return text

    @cached_property
    def _signed(self) -> pa.Array:
        """Accounts write a negative number as (12) or 12-."""
        text = pc.utf8_trim_whitespace(self.text)
        return pc.replace_substring_regex(text, r"^\((\d[^()]*)\)$|^(\d[\d.,]*)-$", r"-\1\2")

    @cached_property
    def _bytes(self) -> tuple[Any, Any]:
        return bytes_of(self.text)

    @cached_property
    def _rows_with_a_point(self) -> Any:
        data, offsets = self._bytes
        points = np.flatnonzero(data == ord("."))
        is_one_each = len(points) == len(self.text) and (offsets[:-1] <= points).all()
        if is_one_each and (points < offsets[1:]).all():
            return np.arange(len(points))
        return np.searchsorted(offsets, points, "right") - 1


class Dates:
    """Like `Numbers`."""

    ways = (DAY_FIRST, MONTH_FIRST)

    def __init__(self, text: pa.Array) -> None:
        self.text = text
        self.is_plain = (
            _start_with_a_year(text)
            or not pc.match_substring_regex(text, r"^\s*\d\d?[-/.]").true_count
        )
        self.in_doubt = np.zeros(len(text), bool)
        self.fits = dict.fromkeys(self.ways, self.in_doubt)
        if not self.is_plain:
            self._parts = pc.extract_regex(text, _DATE).flatten()
            first, second = (part.cast(pa.int8()) for part in self._parts[:2])
            self.fits = {
                DAY_FIRST: _mask(pc.less_equal(second, 12)),
                MONTH_FIRST: _mask(pc.less_equal(first, 12)),
            }
            differ = _mask(pc.not_equal(first, second))
            self.in_doubt = differ & self.fits[DAY_FIRST] & self.fits[MONTH_FIRST]

    def showing(self, sign: str) -> Any:
        if sign == DOUBT:
            return self.in_doubt
        return self.fits[sign] & ~self.fits[DAY_FIRST if sign == MONTH_FIRST else MONTH_FIRST]

    def read(self, way: str | None) -> pa.Array:
        """The others stay as they are: `conform` reads those with one reading."""
        if way is None or self.is_plain:
            return self.text
        first, second, year, rest = self._parts
        month, day = (second, first) if way == DAY_FIRST else (first, second)
        date = pc.binary_join_element_wise(
            year, *(pc.utf8_lpad(n, 2, "0") for n in (month, day)), "-"
        )
        return pc.if_else(self.fits[way], pc.binary_join_element_wise(date, rest, ""), self.text)


Readings = dict[str, Numbers | Dates]


def loadable(batch: pa.RecordBatch, fields: Mapping[str, Field], options: FormatOptions) -> Any:
    """For each row, whether it would load in any reading."""
    return Conventions(fields, options, has_commas=True).trial(batch)[0]


class Conventions:
    def __init__(
        self, fields: Mapping[str, Field], options: FormatOptions, has_commas: bool
    ) -> None:
        """`fields` are by the names of the file's columns. `has_commas` if it may well have
        decimal commas; elsewhere 1.234 is what it seems, until a value says otherwise."""
        self._fields = {
            n: f for n, f in fields.items() if not any("." in s for s in f.sources if s != n)
        }
        self._kinds: dict[str, type[Numbers | Dates]] = {}
        for name, field in self._fields.items():
            kind = field.type.name if isinstance(field.type, Scalar) else None
            if kind in NUMBERS and options.dialect and not options.decimal:
                continue  # A database writes a point, and never separates thousands.
            if kind in NUMBERS or (kind in TIMES and not field.format):
                self._kinds[name] = Numbers if kind in NUMBERS else Dates
        self.fields = fields
        self.options = options
        self._decimal = options.decimal
        self._has_commas = has_commas
        self._rows: set[frozenset[_Sign]] = set()
        self._proof: Counter[tuple[str, str]] = Counter()
        self._contradicted: set[str] = set()
        self._used: Ways = {}

    def readings(self, batch: pa.RecordBatch) -> Readings:
        present = set(batch.schema.names)
        return {name: kind(batch[name]) for name, kind in self._kinds.items() if name in present}

    def are_plain(self, readings: Readings) -> bool:
        """Whether each cell is read as it stands, unless other rows show something else."""
        return self._decimal != "," and all(
            column.is_plain and (self._presumes(name) or not column.in_doubt.any())
            for name, column in readings.items()
        )

    def observe(self, batch: pa.RecordBatch, readings: Readings) -> None:
        """Tries the rows that show something new, until it is proven."""
        signs = {
            (name, sign): rows
            for name, column in readings.items()
            for sign in (*column.ways, DOUBT)
            if self._is_open(name, sign) and (rows := column.showing(sign)).any()
        }
        is_left, count = np.ones(batch.num_rows, bool), _TRIED_ROWS
        while signs := {key: rows for key, rows in signs.items() if self._is_open(*key)}:
            tried = np.flatnonzero(is_left & np.logical_or.reduce(list(signs.values())))[:count]
            if not len(tried):
                return
            is_left[tried], count = False, 2 * count
            for row in self._signs(batch.take(tried)):
                self._rows.add(row)
                is_sure = all(sign != DOUBT for _, sign, _ in row)
                for name, sign, _ in row:
                    self._proof[name, sign] += _ROWS_THAT_PROVE if is_sure or sign == DOUBT else 1

    def unsettled(self, names: Iterable[str]) -> set[str]:
        """Those of these columns for which later values are worth waiting."""
        return {n for n in names if all(self._is_open(n, way) for way in self._kinds[n].ways)}

    def ways(self) -> Ways:
        """As the rows so far show them. One that the outcome rejects has no say."""
        rows = self._rows
        while True:
            seen = defaultdict(set)
            for name, sign, _ in (cell for row in rows for cell in row if cell[1] != DOUBT):
                seen[name].add(sign)
            ways = {name: self._way(name, seen) for name in self._kinds}
            loading = {row for row in rows if all(ways[name] in fits for name, _, fits in row)}
            if loading == rows:
                break
            rows = loading
        self._contradicted = {name for name in seen if len(seen[name]) > 1}
        return ways

    def use(self, ways: Ways, in_doubt: Iterable[str]) -> None:
        """Raises if a value in doubt would be read, or has been, in a column with two ways."""
        for name in sorted(in_doubt):
            has_changed = self._used.setdefault(name, ways[name]) != ways[name]
            if self._proof[name, DOUBT] and (has_changed or name in self._contradicted):
                raise BrokenFile(
                    f"its column {name} is written in two ways; set source.file.csv.decimal or "
                    "the field's `format`"
                )

    def is_news(self, name: str, way: str) -> bool:
        """Whether a reader of the file might have read this column otherwise."""
        if self._proof[name, DOUBT]:
            return way != "." or not self._presumes(name)
        return bool(self._proof[name, ","])

    def applied(
        self, batch: pa.RecordBatch, readings: Readings, ways: Ways
    ) -> tuple[pa.RecordBatch, Doubts]:
        """The batch in the spelling that `conform` reads, and the cells that cannot be."""
        doubts: Doubts = defaultdict(dict)
        for name, column in readings.items():
            way = (self._decimal if isinstance(column, Numbers) else None) or ways.get(name)
            refused, why = self._refused(name, column, way)
            for position in np.flatnonzero(refused).tolist():
                doubts[position][name] = cell = Doubtful(column.text[position].as_py().strip())
                cell.reason = f"{shown(cell)} {why}"
            batch = batch.set_column(batch.schema.get_field_index(name), name, column.read(way))
        return batch, doubts

    def trial(
        self, batch: pa.RecordBatch
    ) -> tuple[Any, Readings, dict[str, dict[str | None, Any]]]:
        """Which rows can load; the readings; and by column and way, which cells fit."""
        can_load, readings = np.ones(batch.num_rows, bool), self.readings(batch)
        fitting: dict[str, dict[str | None, Any]] = {}
        for name, column in readings.items():
            given = self._decimal if isinstance(column, Numbers) else None
            ways = [given] if given else [None, *column.ways] if column.in_doubt.any() else [None]
            fitting[name] = {
                way: _fitting(column.read(way), self._fields[name])
                & ~self._refused(name, column, way)[0]
                for way in ways
            }
            can_load &= np.logical_or.reduce(list(fitting[name].values()))
        for name in self._fields.keys() & set(batch.schema.names) - readings.keys():
            can_load &= _fitting(batch[name], self._fields[name])
        return can_load, readings, fitting

    def _signs(self, batch: pa.RecordBatch) -> list[frozenset[_Sign]]:
        can_load, readings, fitting = self.trial(batch)
        rows = defaultdict(list)
        for name, column in readings.items():
            any_way = frozenset((None, *column.ways))
            for sign in () if self._is_given(name) else (*column.ways, DOUBT):
                for row in np.flatnonzero(column.showing(sign) & can_load).tolist():
                    ways = (way for way, fits in fitting[name].items() if fits[row])
                    rows[row].append((name, sign, frozenset(ways) if sign == DOUBT else any_way))
        return list(map(frozenset, rows.values()))

    def _refused(self, name: str, column: Numbers | Dates, way: str | None) -> tuple[Any, str]:
        """`conform` itself refuses a date in doubt."""
        if way and self._is_given(name):
            return column.showing(
                _OTHER_MARK[way]
            ), f'does not fit source.file.csv.decimal = "{way}"'
        refused = column.in_doubt & (way is None and isinstance(column, Numbers))
        if refused.any() and self._presumes(name):
            refused &= _mask(pc.match_substring(column.text, ","))
        return (
            refused,
            'could have decimals or thousands; set source.file.csv.decimal to "." or ","',
        )

    def _way(self, name: str, seen: Mapping[str, set[str]]) -> str | None:
        kin = (ways for other, ways in seen.items() if self._kinds[other] is self._kinds[name])
        ways = seen.get(name) or set().union(*kin)
        return next(iter(ways)) if len(ways) == 1 else None

    def _is_given(self, name: str) -> bool:
        return bool(self._decimal) and self._kinds[name] is Numbers

    def _is_open(self, name: str, sign: str) -> bool:
        return not self._is_given(name) and self._proof[name, sign] < _ROWS_THAT_PROVE

    def _presumes(self, name: str) -> bool:
        is_whole = str(self._fields[name].type) in ("int", "bigint")
        return self._decimal == "." or not (is_whole or self._has_commas)


def _fitting(text: pa.Array, field: Field) -> Any:
    text = with_year(text, field, datetime.now(UTC))
    schema = Struct((replace(field, name="cell", sources=()),))
    conformer = Conformer(UTC, set(), refuses_unknown=False, has_cells=True)
    fits = np.ones(len(text), bool)
    fits[list(conformer.conform(pa.record_batch({"cell": text}), schema, {}).causes)] = False
    return fits


def _number_pattern(mark: str) -> str:
    group = f"[{_OTHER_MARK[mark]}{_SPACES}]"
    grouped = rf"(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}})"
    plain = rf"(?:\d+(?:[{mark}]\d+)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    return rf"^[+\-{_MINUS}]?(?:{plain}|{grouped}(?:[{mark}]\d+)?)$"


def _mask(flags: pa.Array) -> Any:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)
