"""Orders DMS's files in the hour that comes twice, if `DatePartitionTimezone` names them."""

from datetime import datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo, available_timezones

_MOST_LAG = timedelta(minutes=30)
"""How far a file's own time may be from that in its name."""
_HOURS_THAT_MAY_REPEAT = (22, 23, 0, 1, 2, 3)
_WIDEST_OFFSET = timedelta(hours=15)


def repeated_hour(digits: str, modified: datetime) -> str | None:
    """Returns one time for the whole hour, if the time in a file's name is in a repeated hour.

    Both times are given as digits. An hour is repeated if the clocks went back in some zone, and
    the file's own time is that of its name in this zone. The files of such an hour all get the same
    time, and so go by their own times.

    A file that is named in UTC keeps its name's time. So the hour sorts before such files for zones
    to the east, where winter time may be UTC, and after them for zones to the west.
    """
    try:
        time_in_name = datetime.strptime(digits[:14], "%Y%m%d%H%M%S")  # noqa: DTZ007
    except ValueError:
        return None
    difference = time_in_name - modified.replace(tzinfo=None)
    if (
        time_in_name.hour not in _HOURS_THAT_MAY_REPEAT
        or not _MOST_LAG < abs(difference) < _WIDEST_OFFSET
    ):
        return None
    for offset in _offsets_of_zones_repeating(time_in_name.replace(minute=59, second=0)):
        if abs(difference - offset) < _MOST_LAG:
            return digits[:10] + ("0000000000" if offset > timedelta() else "5959999999")
    return None


@lru_cache(maxsize=64)
def _offsets_of_zones_repeating(local: datetime) -> set[timedelta]:
    """Returns both offsets from UTC of each zone that has this time twice."""
    all_offsets = set()
    for zone in _zones():
        offsets = {zone.utcoffset(local.replace(fold=fold)) or timedelta() for fold in (0, 1)}
        if len(offsets) > 1:
            all_offsets |= offsets
    return all_offsets


@lru_cache
def _zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in available_timezones()]
