"""Finds the numbers in JSON text that have more digits than the doubles that Arrow made of them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.columns import exact_doubles
from icefeed.schema.values import DIGITS_OF_A_DOUBLE

# Matches an exponent of -290 or below.
_TINY = r"[eE]-0*(29\d|[3-9]\d\d|[1-9]\d{3,})[\s,\]}]"
# Whole numbers that are too long for a double never pass the fast parser, so a point counts too.
_MANY_DIGITS = rf"[\d.]{{{DIGITS_OF_A_DOUBLE + 2}}}|\d{{{DIGITS_OF_A_DOUBLE + 1}}}[eE]"
_NUMBER = r"^-?\d+(\.\d+)?([eE][+-]?\d+)?$"


def may_have_lost_digits(columns: Sequence[pa.Array], text: memoryview) -> bool:
    """Whether some double in these columns may differ from the number that the text has for it.

    It does not look at where in the text a number stands. A long one elsewhere, such as an id, only
    counts if its double is in one of the columns too.
    """
    whole = _slices(text, np.array([0, len(text)]))
    if not pc.match_substring_regex(whole, f"{_MANY_DIGITS}|{_TINY}").true_count:
        return False
    if pc.match_substring_regex(whole, _TINY).true_count:  # So near 0, doubles have fewer digits.
        return True
    numbers = _long_runs(text)
    try:
        doubles = exact_doubles(numbers)
    except pa.ArrowInvalid:  # Some are parts of strings, such as a UUID.
        numbers = numbers.filter(pc.match_substring_regex(numbers, _NUMBER))
        doubles = exact_doubles(numbers)
    rounded = numbers.filter(doubles.is_null()).cast(pa.float64())
    return len(rounded) > 0 and any(pc.is_in(column, rounded).true_count for column in columns)


def _long_runs(text: memoryview) -> pa.Array:
    """Returns the runs of characters that numbers have, where they are too long for a double.

    The text starts with a brace and ends with a line feed, so each run has both its edges.
    """
    data = np.frombuffer(text, np.uint8)
    is_in_run = data - np.uint8(ord("-")) <= ord("9") - ord("-")  # The point lies between them.
    is_in_run |= (data | 0x20 == ord("e")) | (data == ord("+"))
    runs = (np.flatnonzero(is_in_run[1:] != is_in_run[:-1]) + 1).reshape(-1, 2)
    long_runs = runs[runs[:, 1] - runs[:, 0] > DIGITS_OF_A_DOUBLE]
    if not len(long_runs):
        return pa.array([], pa.string())
    runs_and_gaps = _slices(text, long_runs.ravel())
    return runs_and_gaps.take(np.arange(0, len(runs_and_gaps), 2)).cast(pa.string())


def _slices(text: memoryview, offsets: np.ndarray) -> pa.Array:
    """Returns the parts of the text between these offsets, without copying it."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
