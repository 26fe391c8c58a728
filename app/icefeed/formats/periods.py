"""Spells pandas' periods as pandas does, without it.

A file holds a period as its ordinal, which counts periods from 1970, and names the frequency.
"""

import re
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile

# Such as "M", "15min" or "W-FRI". A multiple changes neither the ordinal nor the text.
_FREQUENCY = re.compile(r"\d*(?P<name>[A-Za-z]+)(?:-(?P<anchor>[A-Z]{3}))?")
_NAMES_BEFORE_PANDAS_2_2 = {
    "A": "Y",
    "H": "h",
    "T": "min",
    "S": "s",
    "L": "ms",
    "U": "us",
    "N": "ns",
}
_UNITS_OF_NUMPY = ("Y", "M", "D", "s", "ms", "us", "ns")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


def period_text(ordinals: pa.Array, frequency: str) -> pa.Array:
    """Returns the text of each period, such as `2026-01`, `2026Q1` or `2026-01-05 09:00`."""
    numbers = ordinals.fill_null(0).to_numpy()
    parts = _FREQUENCY.fullmatch(frequency)
    name, anchor = parts.groups("SUN") if parts else ("", "")
    name = _NAMES_BEFORE_PANDAS_2_2.get(name, name)
    if name in _UNITS_OF_NUMPY:
        text = _time_text(numbers, name)
    elif name in ("h", "min"):
        text = _time_text(numbers * 60 if name == "h" else numbers, "m")
    elif name == "B":
        text = _time_text(np.busday_offset([date(1970, 1, 1)], numbers), "D")
    elif name == "Q":
        years, quarters = np.divmod(numbers, 4)
        quarter_text = pa.array(quarters + 1).cast(pa.string())
        text = pc.binary_join_element_wise(_time_text(years, "Y"), quarter_text, "Q")
    elif name == "W" and anchor in _WEEKDAYS:
        last_days = 7 * numbers - 4 + _WEEKDAYS.index(anchor)  # 28 December 1969 was a Sunday.
        ends = _time_text(last_days - 6, "D"), _time_text(last_days, "D")
        text = pc.binary_join_element_wise(*ends, "/")
    else:
        raise BrokenFile(
            f"it has pandas periods of the unknown frequency {frequency!r}; write them as text"
        )
    return pc.if_else(ordinals.is_valid(), text, None)


def _time_text(since_1970: np.ndarray, unit: str) -> pa.Array:
    """Spells times down to the unit, with a space before the hour and no zeros before the year."""
    times = since_1970.astype(f"datetime64[{unit}]")
    text = pa.array(np.datetime_as_string(times).tolist(), pa.string())
    return pc.replace_substring_regex(pc.replace_substring(text, "T", " "), r"^(-?)0+(\d)", r"\1\2")
