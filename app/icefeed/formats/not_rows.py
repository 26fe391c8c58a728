"""Tells two kinds of line that look like rows and are none: a header's second row, and a total."""

import re
from collections.abc import Mapping
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.csv.conventions import Numbers
from icefeed.formats.csv.header import is_typed_text
from icefeed.schema.text import BadRow, Code
from icefeed.schema.types import NUMBERS, TIMES, Field, Scalar

SECOND_HEADER = BadRow(
    None,
    "it seems to be a second row of the header; if it is data, declare as strings the fields in "
    "which it has words, and run `icefeed rebuild`",
    Code.AMBIGUOUS,
)
TOTAL = BadRow(
    None,
    "it seems to be the total of the rows above, or its footer; set source.file.csv.trailer "
    'to a pattern for it. If it is data, set that to "" and run `icefeed rebuild`',
    Code.FRAGMENT,
)

_TOTAL_WORDS = (
    "(?:grand |sub-?)?totals?|totale|totaal|sum|summe|summa|gesamt(?:summe)?|insgesamt|razem"
    "|итого|всего|合計|合计|总计"
)
_LABEL = re.compile(rf"(?:{_TOTAL_WORDS})(?:\W.{{0,40}})?", re.IGNORECASE)
_BARE_LABEL = re.compile(rf"(?:{_TOTAL_WORDS}) ?:?", re.IGNORECASE)
_ROW_COUNT = re.compile(r"\((\d+) rows?(?: affected)?\)|(\d+) rows? selected\.")
_ANY_LABEL = f"(?i)(?:[\n,;|\t][\"' ]*(?:{_TOTAL_WORDS})|\\d rows?)[^a-z]"
_NO_VALUE = re.compile(
    r"\W*|n/?a|n\.a\.|nan|nil|none|null|\\N|unknown|missing|tbd|-?inf(inity)?|#.*", re.IGNORECASE
)
_RULE = re.compile("-{2,}")
_PLAIN_NUMBER = re.compile(r"[+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})", re.ASCII)
_CURRENCY = r"^\s*[$€£¥]\s*|\s*[$€£¥]\s*$"
_SAMPLED_ROWS = 50
_MOST_FOOTER_ROWS = 10


def is_second_header(columns: Mapping[str, pa.Array], fields: Mapping[str, Field]) -> bool:
    """Whether the first row underlines the header, or has words such as units above numbers."""
    first = {name: (cells[0].as_py() or "").strip() for name, cells in columns.items()}
    if all(map(_RULE.fullmatch, first.values())) and "---" in "".join(first.values()):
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
    is_alone = len(words) == 1 and not next(iter(first.values()))
    return is_alone and not words[misplaced[0]][-1].isdigit()


def rows_of_total(columns: Mapping[str, pa.Array], is_whole_file: bool) -> int:
    """Counts the last rows that are a total and the footer below it, which has one cell a row."""
    length = len(next(iter(columns.values()), ()))
    for count in range(1, min(length, _MOST_FOOTER_ROWS + 1) + 1):
        end = length - count + 1
        if _ends_with_a_total(
            {name: cells[:end] for name, cells in columns.items()}, is_whole_file
        ):
            return count
        if len(columns) < 2 or sum(cells[end - 1].is_valid for cells in columns.values()) > 1:
            break
    return 0


def _ends_with_a_total(columns: Mapping[str, pa.Array], is_whole_file: bool) -> bool:
    """Whether the last row is labelled as a total, and has the sum of the others.

    Of a long file only the end is at hand, so there the label must be the row's only text.
    """
    last = {name: (cells[-1].as_py() or "").strip() for name, cells in columns.items()}
    filled = {name: text for name, text in last.items() if text}
    if len(filled) == 1 and (count := _ROW_COUNT.fullmatch("".join(filled.values()))):
        rows = len(next(iter(columns.values()))) - 1
        return not is_whole_file or int(count[1] or count[2]) == rows
    label = next(iter(filled), None)
    if label is None or not _LABEL.fullmatch(filled[label]):
        return False
    if pc.equal(columns[label], columns[label][-1]).true_count > 1:
        return False  # One that other rows have too is a category, or a name.
    others = [name for name in filled if name != label]
    if is_whole_file:
        return any(_ends_with_its_sum(columns[name]) for name in others)
    are_numbers = all(is_typed_text(filled[name].strip("$€£¥")) for name in others)
    return bool(others and are_numbers and _BARE_LABEL.fullmatch(filled[label]))


def may_have_a_total(text: bytes) -> bool:
    """A quick look at lines that may be those of several files. The first is their header."""
    rows = pa.array([text[max(text.find(b"\n"), 0) :]], pa.binary()).view(pa.string())
    return bool(pc.match_substring_regex(rows, _ANY_LABEL)[0].as_py())


def _holds_numbers(cells: pa.Array, fields: Mapping[str, Field], name: str) -> bool:
    """Whether the column has numbers or dates, and its field, if there are fields, wants them."""
    if fields:
        type_ = fields[name].type if name in fields else None
        if not (isinstance(type_, Scalar) and type_.name in NUMBERS | TIMES):
            return False
    values = [text.strip() for text in cells.drop_null().to_pylist() if text.strip()]
    return bool(values) and all(is_typed_text(v) and not v.isalpha() for v in values)


def _ends_with_its_sum(cells: pa.Array) -> bool:
    bare = pc.replace_substring_regex(cells, _CURRENCY, "")
    for way in Numbers.ways:
        texts = [(text or "").strip() for text in Numbers(bare).read(way).to_pylist()]
        if len(texts) < 2 or not _PLAIN_NUMBER.fullmatch(texts[-1]):
            continue
        *above, total = (Decimal(text) for text in texts if _PLAIN_NUMBER.fullmatch(text))
        # Each value may have been rounded to the places that the total shows.
        places = len(texts[-1].partition(".")[2])
        slack = Decimal(len(above) + 1).scaleb(-places) / 2 if places else 0
        if above and total and abs(sum(above) - total) <= slack:
            return True
    return False
