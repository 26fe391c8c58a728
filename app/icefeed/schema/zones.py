"""Reads the name of a time zone, in the spellings that Spark takes for its session's zone."""

import re
from datetime import UTC, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

_OFFSET = re.compile(r"(?:UTC|GMT|UT)?([+-])([01]?\d|2[0-3])(?::?([0-5]\d))?", re.ASCII)


def parse_zone(name: str) -> tzinfo:
    if name.upper() in ("Z", "UTC", "GMT", "UT", "ETC/UTC"):
        return UTC
    if match := _OFFSET.fullmatch(name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise ValueError(
            f'{name!r} is not a time zone. Use a name such as "Europe/Berlin", or "+02:00".'
        ) from error
