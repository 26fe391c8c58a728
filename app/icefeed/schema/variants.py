"""Checks that JSON text can be stored as a variant, with every value as it was written.

Workers hold a variant as JSON text, which Spark's `parse_json` then encodes. That keeps a number of
up to 38 digits without an exponent, makes a double of any other, and fails on what is too large.
"""

import json
import re
from decimal import Decimal, InvalidOperation

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.causes import BadRow, BadValue, RejectCode

_MOST_DIGITS = 38
# The limits of Spark's parser. Spark 4.1 takes larger values, which Spark 4.0 could not read.
_LONGEST_NUMBER = 1000
_LONGEST_KEY_BYTES = 50_000
_MOST_BYTES = 16 * 1024**2
_BYTES_FOR_EACH_VALUE = 16
"""The most by which a key or a value is longer in a variant than in JSON."""

_MAY_BECOME_DOUBLE = rf"(^|[:,\[])-?([\d.]+[eE]|[\d.]{{{_MOST_DIGITS + 1}}})"
_MAY_BE_NEGATIVE_ZERO = r"(^|[:,\[])-0(\.0+)?($|[,\]}])"
_TOKEN = re.compile(r'(?P<text>"(?:[^"\\]++|\\.)*+")(?P<colon>:)?|(?P<number>-?\d[\d.eE+-]*)')


def storable_variants(texts: pa.Array, path: str) -> tuple[pa.Array, dict[int, BadRow]]:
    """Applies `storable_variant` to a column, and returns a cause for each value that it refuses.

    Only the values that are long, or seem to have such a number, are looked at one by one.
    """
    is_doubtful = pc.or_(
        pc.match_substring_regex(texts, f"{_MAY_BECOME_DOUBLE}|{_MAY_BE_NEGATIVE_ZERO}"),
        pc.greater(pc.binary_length(texts), _LONGEST_KEY_BYTES),
    ).fill_null(False)
    positions = pc.indices_nonzero(is_doubtful).to_pylist()
    checked: list[str | None] = []
    causes = {}
    for position, text in zip(positions, texts.filter(is_doubtful).to_pylist(), strict=True):
        try:
            checked.append(storable_variant(text, path))
        except BadRow as cause:
            checked.append(None)
            causes[position] = cause.with_traceback(None)
    return pc.replace_with_mask(texts, is_doubtful, pa.array(checked, pa.string())), causes


def storable_variant(text: str, path: str) -> str:
    """Returns compact JSON with each number spelled so that it is kept, or raises BadRow."""

    def checked(token: re.Match[str]) -> str:
        if token["colon"] and len(json.loads(token["text"]).encode()) > _LONGEST_KEY_BYTES:
            reason = f"it has a key of over {_LONGEST_KEY_BYTES:,} bytes; a json field keeps that"
            raise BadRow(path, reason, RejectCode.TOO_LARGE)
        return _kept_number(token[0], path) if token["number"] else token[0]

    text, token_count = _TOKEN.subn(checked, text)
    value_count = token_count + text.count("{") + text.count("[")
    if len(text.encode()) + value_count * _BYTES_FOR_EACH_VALUE > _MOST_BYTES:
        reason = f"it may take over {_MOST_BYTES // 1024**2} MB as a variant; a json field keeps it"
        raise BadRow(path, reason, RejectCode.TOO_LARGE)
    return text


def _kept_number(text: str, path: str) -> str:
    """Returns a spelling of the number that reads back as the same number, or raises BadRow."""
    unkept = BadValue(
        f"needs over {_MOST_DIGITS} digits, which a variant cannot keep; a json field does",
        RejectCode.INEXACT,
    )
    try:
        number = Decimal(text)
    except InvalidOperation:  # Its exponent has some twenty digits.
        raise unkept.as_bad_row(text, path) from None
    if number.is_zero() and number.is_signed():
        return "-0e0"  # Only a double has a zero with a sign.
    if len(text) <= _LONGEST_NUMBER and Decimal(repr(float(text))) == number:
        return text
    _, digits, exponent = number.as_tuple()
    if max(len(digits) + max(int(exponent), 0), -int(exponent)) > _MOST_DIGITS:
        raise unkept.as_bad_row(text, path)
    return f"{number:f}"
