"""Converts the old dates and times in typed files from the calendar that their writer used.

Java's old classes, and so Hive and older Spark, count days by the Julian calendar before 1582.
Read by today's calendar, 0001-01-01, a common stand-in for no date, would be off by two days.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.times import EPOCH
from icefeed.schema.typed import PER_DAY, since_1970
from icefeed.schema.zones import parse_zone

_FIRST_GREGORIAN_DAY = -141_427  # 15 October 1582
_FIRST_DAY = -719_164  # 1 January of the year 1, in the Julian calendar
# Before 1900, Java's old classes know no local mean time.
_FIRST_DAY_OF_1900 = -25_567
_SECOND = timedelta(seconds=1)
_SPARK = "org.apache.spark."


@dataclass(frozen=True)
class Calendar:
    """Which of a file's values count days by the Julian calendar, and its writer's zone."""

    dates: bool = False
    times: bool = False
    int96: bool = False
    zone: tzinfo = UTC

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Calendar":
        """Reads the calendar from what Spark or Hive has put in a file's metadata."""
        if version := metadata.get(_SPARK + "version"):
            is_old = version < "3.0" or _SPARK + "legacyDateTime" in metadata
            return cls(
                dates=is_old,
                times=is_old,
                int96=version < "3.1" or _SPARK + "legacyINT96" in metadata,
                zone=parse_zone(metadata.get(_SPARK + "timeZone", "UTC")),
            )
        is_hives = "false" in (
            metadata.get("writer.date.proleptic"),
            metadata.get("writer.proleptic"),
        )
        return cls(dates=is_hives, times=is_hives, int96=is_hives)

    def gregorian(self, value: int, unit: str) -> int:
        """Returns the number that gives the same date and time of day in today's calendar."""
        per_day = PER_DAY[unit]
        if not (_FIRST_DAY - 1) * per_day <= value < _FIRST_DAY_OF_1900 * per_day:
            return value
        zone = UTC if unit == "D" else self.zone
        # The writer counted with the zone's standard offset, and a reader uses that of the day.
        now = datetime.now(zone)
        standard = (now.utcoffset() or timedelta()) - (now.dst() or timedelta())
        day, rest = divmod(value + standard // _SECOND * per_day // 86_400, per_day)
        day = _gregorian_day(day)
        noon = EPOCH + timedelta(days=max(day, _FIRST_DAY + 3), hours=12)
        offset = noon.replace(tzinfo=zone).utcoffset() or timedelta()
        return day * per_day + rest - offset // _SECOND * per_day // 86_400

    def rebased(self, column: pa.Array) -> pa.Array:
        """Applies `gregorian` to a column of dates or times."""
        numbers, unit = since_1970(column)
        is_old = pc.less(numbers, _FIRST_DAY_OF_1900 * PER_DAY[unit]).fill_null(False)
        if not is_old.true_count:
            return column
        old = numbers.filter(is_old).dictionary_encode()
        new = pa.array([self.gregorian(n, unit) for n in old.dictionary.to_pylist()], column.type)
        return pc.replace_with_mask(column, is_old, new.take(old.indices))


def _gregorian_day(day: int) -> int:
    if day >= _FIRST_GREGORIAN_DAY:
        return day
    # Years that start in March end with their leap day.
    year, day_of_year = divmod(4 * (day + 719_470) + 3, 1461)
    return int(np.datetime64(f"{year:04}-03-01").astype(int)) + day_of_year // 4
