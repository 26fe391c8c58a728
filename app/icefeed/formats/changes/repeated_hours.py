"""The hour that comes twice in the names of DMS's files when `DatePartitionTimezone` is set."""

from datetime import datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo, available_timezones

_LAG = timedelta(minutes=30)
"""How far a file's own time may be from that in its name."""
_NIGHT = (22, 23, 0, 1, 2, 3)
_WIDEST_OFFSET = timedelta(hours=15)


def repeated_hour(digits: str, modified: datetime) -> str | None:
    """Returns the digits of a time that stands for the whole hour, if the name's is repeated.

    That is so if clocks went back in some zone, and the file's own time is that of its name in this
    zone. Files of that hour are then in the order of their own times. A file that is named in UTC
    keeps its name's time: so the hour sorts before those for zones to the east, where a winter may
    be UTC, and after them for zones to the west.
    """
    try:
        named = datetime.strptime(digits[:14], "%Y%m%d%H%M%S")  # noqa: DTZ007
    except ValueError:
        return None
    ahead = named - modified.replace(tzinfo=None)
    if named.hour not in _NIGHT or not _LAG < abs(ahead) < _WIDEST_OFFSET:
        return None
    for offset in _offsets_of_repeated(named.replace(minute=59, second=0)):
        if abs(ahead - offset) < _LAG:
            return digits[:10] + ("0000000000" if offset > timedelta() else "5959999999")
    return None


@lru_cache(maxsize=64)
def _offsets_of_repeated(local: datetime) -> set[timedelta]:
    """Returns both offsets from UTC of each zone that has this time twice."""
    found = set()
    for zone in _zones():
        offsets = {zone.utcoffset(local.replace(fold=fold)) or timedelta() for fold in (0, 1)}
        if len(offsets) > 1:
            found |= offsets
    return found


@lru_cache
def _zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in available_timezones()]
