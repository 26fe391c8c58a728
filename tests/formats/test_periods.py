"""pandas' periods load as the text that pandas gives them."""

import pandas as pd
import pyarrow as pa
import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.periods import period_text

FREQUENCIES = [
    *("Y-DEC", "Y-JUN", "Q-DEC", "Q-MAR", "M", "3M", "B", "D", "h", "15min", "s", "ms", "us", "ns"),
    *("W", "W-SUN", "W-MON", "W-TUE", "W-WED", "W-THU", "W-FRI", "2W-SAT"),
    *("A-DEC", "H", "T", "S", "L", "U", "N"),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")  # Of the frequencies that pandas has renamed.
@pytest.mark.parametrize("frequency", FREQUENCIES)
def test_a_period_is_spelled_as_by_pandas(frequency):
    times = ["1969-12-31 23:59:59.999999999", "2026-01-05", "2026-10-31 09:08:07.006005004"]
    if frequency not in ("ns", "N"):
        times += ["0001-01-01", "0987-06-05", "9999-12-31"]
    ordinals = [*range(-8, 9), *(pd.Period(time, frequency).ordinal for time in times)]
    expected = pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).astype(str)
    assert period_text(pa.array([*ordinals, None]), frequency).to_pylist() == [*expected, None]


@pytest.mark.parametrize("frequency", ["", "fortnight", "W-JAN"])
def test_an_unknown_frequency_fails_the_file(frequency):
    with pytest.raises(BrokenFile, match="unknown frequency"):
        period_text(pa.array([1]), frequency)
