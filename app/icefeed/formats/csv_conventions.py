"""How a CSV file writes numbers and dates, as its own values show.

`1,234` and `03/04/2026` have two readings. Each is settled by the values of its column that have
only one, else by those of the file's other columns, and is otherwise refused.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile
from icefeed.formats.plan import FormatOptions
from icefeed.schema.text import Doubtful, shown
from icefeed.schema.types import Field

DAY_FIRST, MONTH_FIRST = "dd/MM", "MM/dd"
Doubts = dict[int, dict[str, Doubtful]]
"""By row and column."""

_NUMBERS = {"int", "bigint", "float", "double", "decimal"}
_TIMES = {"date", "timestamp", "timestamp_ntz"}
_SPACES = " '\u00a0\u202f\u2009\u2019"
_MINUS = "\N{MINUS SIGN}"
_OTHER_MARK = {".": ",", ",": "."}
_DATE = r"^\s*(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.](?P<year>\d{4})(?P<rest>(?:[^\d].*)?)$"


def _number_pattern(mark: str) -> str:
    group = f"[{_OTHER_MARK[mark]}{_SPACES}]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}})"
    return rf"^[+\-{_MINUS}]?(?:{whole}(?:[{mark}]\d+)?|[{mark}]\d+)(?:[eE][+-]?\d+)?$"


@dataclass(frozen=True)
class _Readings:
    """For each value, whether it can be read in each of the two ways, and whether those differ."""

    text: pa.Array
    fits: dict[str, pa.Array]
    is_in_doubt: pa.Array


def number_readings(text: pa.Array) -> _Readings:
    text = pc.utf8_trim_whitespace(text)
    # Accounts write a negative number as (12) or 12-.
    text = pc.replace_substring_regex(text, r"^\((\d[^()]*)\)$|^(\d[\d.,]*)-$", r"-\1\2")
    fits = {m: pc.match_substring_regex(text, _number_pattern(m)).fill_null(False) for m in ".,"}
    has_mark = pc.match_substring_regex(text, "[.,]").fill_null(False)
    return _Readings(text, fits, pc.and_(has_mark, pc.and_(*fits.values())))


def date_readings(text: pa.Array) -> _Readings:
    first, second = (part.cast(pa.int8()) for part in pc.extract_regex(text, _DATE).flatten()[:2])
    fits = {
        DAY_FIRST: pc.less_equal(second, 12).fill_null(False),
        MONTH_FIRST: pc.less_equal(first, 12).fill_null(False),
    }
    differ = pc.not_equal(first, second).fill_null(False)
    return _Readings(text, fits, pc.and_(differ, pc.and_(*fits.values())))


class Conventions:
    def __init__(self, fields: Mapping[str, Field], options: FormatOptions, delimiter: str) -> None:
        """`fields` are by the names of the file's columns."""
        self._numbers = {
            n: f for n, f in fields.items() if str(f.type).partition("(")[0] in _NUMBERS
        }
        self._dates = {n: f for n, f in fields.items() if str(f.type) in _TIMES and not f.format}
        self._decimal = options.decimal
        self._is_excerpt = options.is_excerpt
        self._may_have_commas = delimiter == ";" or options.is_excerpt
        self._seen: dict[str, set[str]] = defaultdict(set)
        self.has_work = False
        self._in_doubt: set[str] = set()
        self._used: dict[str, str | None] = {}

    @property
    def is_undecided(self) -> bool:
        """Then later values are worth waiting for."""
        return any(not self._seen[name] and not self.reading(name) for name in self._in_doubt)

    def observe(self, batch: pa.RecordBatch) -> None:
        for name, readings in self._readings(batch).items():
            self.has_work = True
            one, other = readings.fits.items()
            for (way, fits), (_, fits_other) in ((one, other), (other, one)):
                if pc.and_not(fits, fits_other).true_count:
                    self._seen[name].add(way)
            if self._doubtful(name, readings).true_count:
                self._in_doubt.add(name)

    def reading(self, name: str) -> str | None:
        """The decimal mark or the order of day and month, if that is settled."""
        if name in self._numbers and self._decimal:
            return self._decimal
        kin = self._numbers if name in self._numbers else self._dates
        seen = self._seen[name] or set().union(*(self._seen[other] for other in kin))
        return next(iter(seen)) if len(seen) == 1 and not self._is_excerpt else None

    def applied(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, Doubts]:
        """An observed batch in the spelling that `conform` reads, and the cells in doubt."""
        doubts: Doubts = defaultdict(dict)
        for name, readings in self._readings(batch).items() if self.has_work else ():
            way = self.reading(name)
            if self._used.get(name) not in (None, way):
                raise BrokenFile(
                    f"its column {shown(name)} is written in two ways; set source.file.csv.decimal "
                    "or the field's `format`"
                )
            if readings.is_in_doubt.true_count:
                self._used[name] = way
            if name in self._dates:
                text = _iso_dates(readings, way)
            else:
                text, refused = self._plain_numbers(name, readings, way)
                for position, cell in refused.items():
                    doubts[position][name] = cell
            batch = batch.set_column(batch.schema.get_field_index(name), name, text)
        return batch, doubts

    def _readings(self, batch: pa.RecordBatch) -> dict[str, _Readings]:
        """None for ordinary numbers and dates, which is what keeps this cheap."""
        present = set(batch.schema.names)
        numbers = [name for name in self._numbers if name in present]
        has_comma = self._decimal == "," or any("," in self._seen[name] for name in self._numbers)
        if not has_comma and all(self._is_plain(name, batch[name]) for name in numbers):
            numbers = []
        found = {name: number_readings(batch[name]) for name in numbers}
        for name in self._dates.keys() & present:
            if pc.match_substring_regex(batch[name], r"^\s*\d\d?[-/.]").true_count:
                found[name] = date_readings(batch[name])
        return found

    def _is_plain(self, name: str, text: pa.Array) -> bool:
        data = text.buffers()[2]
        allowed = b"0123456789+eE" + b"." * (not self._doubts_points(name))
        others = data.to_pybytes().translate(None, allowed) if data else b""
        return not others or not (others.strip(b"-") or pc.ends_with(text, "-").true_count)

    def _doubts_points(self, name: str) -> bool:
        """Elsewhere 1.234 is what it seems, until a decimal comma says otherwise."""
        is_whole = str(self._numbers[name].type) in ("int", "bigint")
        return not self._decimal and (is_whole or self._may_have_commas or "," in self._seen[name])

    def _doubtful(self, name: str, readings: _Readings) -> pa.Array:
        if name in self._dates or self._doubts_points(name):
            return readings.is_in_doubt
        return pc.and_(
            readings.is_in_doubt, pc.match_substring(readings.text, ",").fill_null(False)
        )

    def _plain_numbers(
        self, name: str, readings: _Readings, mark: str | None
    ) -> tuple[pa.Array, dict[int, Doubtful]]:
        fits, first = readings.fits, mark or "."
        other = _OTHER_MARK[first]
        only_other = pc.and_not(fits[other], fits[first])
        text = readings.text
        for way, rows in ((first, fits[first]), (other, only_other)):
            if rows.true_count:
                bare = pc.replace_substring_regex(
                    readings.text, f"[{_OTHER_MARK[way]}{_SPACES}]", ""
                )
                plain = pc.replace_substring(pc.replace_substring(bare, ",", "."), _MINUS, "-")
                text = pc.if_else(rows, plain, text)
        if self._decimal:
            refused, why = only_other, f'does not fit source.file.csv.decimal = "{mark}"'
        elif mark is None:
            refused = self._doubtful(name, readings)
            why = 'could have decimals or thousands; set source.file.csv.decimal to "." or ","'
        else:
            return text, {}
        pairs = zip(
            pc.indices_nonzero(refused).to_pylist(),
            readings.text.filter(refused).to_pylist(),
            strict=True,
        )
        cells = {position: Doubtful(value) for position, value in pairs}
        for cell in cells.values():
            cell.reason = f"{shown(cell)} {why}"
        return text, cells


def _iso_dates(readings: _Readings, order: str | None) -> pa.Array:
    """The others stay as they are: `conform` reads those with one reading, and refuses the rest."""
    if order is None:
        return readings.text
    first, second, year, rest = pc.extract_regex(readings.text, _DATE).flatten()
    month, day = (second, first) if order == DAY_FIRST else (first, second)
    date = pc.binary_join_element_wise(year, *(pc.utf8_lpad(n, 2, "0") for n in (month, day)), "-")
    return pc.if_else(
        readings.fits[order], pc.binary_join_element_wise(date, rest, ""), readings.text
    )
