"""Recognises two kinds of line that look like rows and are none: a second header, and a total."""

import re
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum, auto

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.csv.header import MISSING_VALUE, is_typed_text
from icefeed.formats.csv.readings import NumberColumn
from icefeed.formats.plan import FormatOptions
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.types import NUMBERS, TIMES, Field, Scalar

SECOND_HEADER = BadRow(
    None,
    "it seems to be a second row of the header; if it is data, declare as strings the fields in "
    "which it has words, and run `icefeed rebuild`",
    RejectCode.NOT_A_ROW,
)
TOTAL = BadRow(
    None,
    "it seems to be the total of the rows above, or its footer; set source.file.csv.trailer "
    'to a pattern for it. If it is data, set that to "" and run `icefeed rebuild`',
    RejectCode.NOT_A_ROW,
)

_TOTAL_WORDS = (
    "(?:grand |sub-?)?totals?|totale|totaal|sum|summe|summa|gesamt(?:summe)?|insgesamt|razem"
    "|итого|всего|合計|合计|总计"
)
_LABEL = re.compile(rf"(?:{_TOTAL_WORDS})(?:\W.{{0,40}})?", re.IGNORECASE)
_BARE_LABEL = re.compile(rf"(?:{_TOTAL_WORDS}|total g[eé](?:n[eé])?ral) ?:?", re.IGNORECASE)
_STATISTICS = "average|avg|mean|median|count|minimum|maximum|durchschnitt|mittelwert|moyenne"
_STATISTIC = re.compile(rf"(?:{_STATISTICS}|min|max) ?:?", re.IGNORECASE)
_SUMMARY = re.compile(rf"(?:{_STATISTICS}|{_TOTAL_WORDS}) ?:?", re.IGNORECASE)
_SUBTOTAL = rf"(?i)(?:^|\PL)(?:{_TOTAL_WORDS}|{_STATISTICS}|zwischensumme)(?:\PL|$)"
_ROW_COUNT = re.compile(r"\((\d+) rows?(?: affected)?\)|(\d+) rows? selected\.")
_TOTAL_OR_ROW_COUNT = f"(?i)(?:[\n,;|\t][\"' ]*(?:{_TOTAL_WORDS})|\\d rows?)[^a-z]"
_NO_VALUE = re.compile(rf"\W*|#.*|{MISSING_VALUE.pattern}", re.IGNORECASE)
_UNDERLINE = re.compile("-{2,}")
_PLAIN_NUMBER = re.compile(r"[+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][+-]?\d\d?)?", re.ASCII)
_CURRENCY = r"^\s*[$€£¥]\s*|\s*[$€£¥]\s*$"
_SAMPLED_ROWS = 50
MOST_FOOTER_ROWS = 10
# The error that a sum of floats may have, relative to its terms.
_FLOAT_ERROR = Decimal("1e-6")


class RowsAbove(Enum):
    """Which of the rows above a total are at hand."""

    ALL = auto()
    """Every row of the file."""
    SOME = auto()
    """Some rows. The others could not be read, or have been loaded before."""
    LAST = auto()
    """Only the rows of the last block, since the file is long."""


def may_have_non_rows(options: FormatOptions) -> bool:
    """Whether the files may have totals and the like. A database writes none."""
    return not (options.dialect or options.changes or options.pattern or options.has_only_rows)


def is_second_header(columns: Mapping[str, pa.Array], fields: Mapping[str, Field]) -> bool:
    """Whether the first row underlines the header, or has words such as units above numbers."""
    first = {name: (cells[0].as_py() or "").strip() for name, cells in columns.items()}
    if all(map(_UNDERLINE.fullmatch, first.values())) and "---" in "".join(first.values()):
        return True
    words = {name: text for name, text in first.items() if not _NO_VALUE.fullmatch(text)}
    if any(character.isdigit() for text in words.values() for character in text[:1]):
        return False
    misplaced = [
        name
        for name, text in words.items()
        if not is_typed_text(text)
        and _holds_numbers(columns[name][1 : 1 + _SAMPLED_ROWS], fields, name)
    ]
    if len(misplaced) != 1:
        return bool(misplaced)
    # A single misplaced word counts only if it is the row's only one, and the first cell is empty.
    is_alone = len(words) == 1 and not next(iter(first.values()))
    return is_alone and not words[misplaced[0]][-1].isdigit()


def count_total_rows(columns: Mapping[str, pa.Array], above: RowsAbove) -> int:
    """Counts the last rows that are a total, with the statistics and the footer around it."""
    length = len(next(iter(columns.values()), ()))
    total_rows = 0
    # Going up from the last row: first past a footer to the total, then over further summaries.
    for count in range(1, min(length, MOST_FOOTER_ROWS + 1) + 1):
        top = {name: cells[: length - count + 1] for name, cells in columns.items()}
        texts = list(_last_row(top).values())
        if total_rows:
            if not (texts and _SUMMARY.fullmatch(texts[0])):
                break
            total_rows = count
        elif _ends_with_a_total(top, above):
            total_rows = count
        elif len(columns) < 2 or (len(texts) > 1 and not _STATISTIC.fullmatch(texts[0])):
            break
    return total_rows


def _last_row(columns: Mapping[str, pa.Array]) -> dict[str, str]:
    """Returns the cells of the last row that are not blank."""
    last = {name: (cells[-1].as_py() or "").strip() for name, cells in columns.items()}
    return {name: text for name, text in last.items() if text}


def _ends_with_a_total(columns: Mapping[str, pa.Array], above: RowsAbove) -> bool:
    """Whether the last row is labelled as a total, and has the sum of the others.

    Where no sum can be checked, the label must be the row's only text.
    """
    filled = _last_row(columns)
    count = _ROW_COUNT.fullmatch("".join(filled.values())) if len(filled) == 1 else None
    if count:
        rows = len(next(iter(columns.values()))) - 1
        return above != RowsAbove.ALL or int(count[1] or count[2]) == rows
    label = next(iter(filled), None)
    if label is None or not _LABEL.fullmatch(filled[label]):
        return False
    if pc.equal(columns[label], columns[label][-1]).true_count > 1:
        return False  # One that other rows have too is a category, or a name.
    is_bare = bool(_BARE_LABEL.fullmatch(filled[label]))
    others = [name for name in filled if name != label]
    if above != RowsAbove.LAST and any(_ends_with_its_sum(columns[n], is_bare) for n in others):
        return True
    if not (others and all(is_typed_text(filled[name].strip("$€£¥")) for name in others)):
        return False
    if above == RowsAbove.SOME:
        return True
    if above == RowsAbove.LAST or not is_bare:
        return is_bare
    has_subtotals = any(
        pc.match_substring_regex(cells[:-1], _SUBTOTAL).true_count for cells in columns.values()
    )
    return has_subtotals or any(_has_bad_numbers(columns[name]) for name in others)


def may_have_a_total(text: bytes) -> bool:
    """Whether a quick look finds a total's label in lines that may be those of several files.

    The first line is their header, and is not looked at.
    """
    rows = pa.array([text[max(text.find(b"\n"), 0) :]], pa.binary()).view(pa.string())
    return bool(pc.match_substring_regex(rows, _TOTAL_OR_ROW_COUNT)[0].as_py())


def _holds_numbers(cells: pa.Array, fields: Mapping[str, Field], name: str) -> bool:
    """Whether the column has numbers or dates, and its field, if there are fields, wants them."""
    if fields:
        type_ = fields[name].type if name in fields else None
        if not (isinstance(type_, Scalar) and type_.name in NUMBERS | TIMES):
            return False
    values = [text.strip() for text in cells.drop_null().to_pylist() if text.strip()]
    return bool(values) and all(is_typed_text(v) and not v.isalpha() for v in values)


def _has_bad_numbers(cells: pa.Array) -> bool:
    texts = (text.strip("$€£¥ ") for text in cells.drop_null().to_pylist())
    return not all(is_typed_text(text) or _NO_VALUE.fullmatch(text) for text in texts)


def _ends_with_its_sum(cells: pa.Array, may_be_trivial: bool) -> bool:
    """Whether the last number is the sum of the others. Zero, or one term, may be so by chance."""
    bare = pc.replace_substring_regex(cells, _CURRENCY, "")
    for way in NumberColumn.ways:
        texts = [(text or "").strip() for text in NumberColumn(bare).read(way).to_pylist()]
        if len(texts) < 2 or not _PLAIN_NUMBER.fullmatch(texts[-1]):
            continue
        *above, total = (Decimal(text) for text in texts if _PLAIN_NUMBER.fullmatch(text))
        is_trivial = not total or sum(map(bool, above)) < 2
        if not above or (is_trivial and not may_be_trivial):
            continue
        slack = Decimal(0)
        places = -int(total.as_tuple().exponent)
        if places > 0:
            # Each value may have been rounded to the places that the total shows.
            slack = Decimal(len(above) + 1).scaleb(-places) / 2
            slack += sum(map(abs, above)) * _FLOAT_ERROR
        if abs(sum(above) - total) <= slack:
            return True
    return False
