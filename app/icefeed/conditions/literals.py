"""The values that Spark gives to the literals of times, and to the patterns of LIKE."""

import re
from datetime import UTC, datetime, timedelta, tzinfo

from icefeed.conditions.session import ZONE_KEY, SessionSettings
from icefeed.conditions.syntax import Kind, Literal, NotSimple
from icefeed.schema.types import DATE, TIMESTAMP, TIMESTAMP_NTZ, Type
from icefeed.schema.zones import parse_zone

_DAY = r"\d{4}-\d\d-\d\d"
_TIME_OF_DAY = r"[ T]\d\d:\d\d:\d\d(\.\d{1,6})?"
_OFFSET = r"Z|[+-](0\d|1[0-7]):[0-5]\d"
_SPELLINGS: dict[Type, re.Pattern[str]] = {
    DATE: re.compile(_DAY, re.ASCII),
    TIMESTAMP_NTZ: re.compile(f"{_DAY}({_TIME_OF_DAY})?", re.ASCII),
    TIMESTAMP: re.compile(f"{_DAY}({_TIME_OF_DAY}({_OFFSET})?)?", re.ASCII),
}
TIME_TYPES: dict[Kind, Type] = {
    Kind.DATE: DATE,
    Kind.TIMESTAMP: TIMESTAMP,
    Kind.TIMESTAMP_LTZ: TIMESTAMP,
    Kind.TIMESTAMP_NTZ: TIMESTAMP_NTZ,
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LAST_CHARACTER_OF_ONE_UNIT = "\uffff"


def time_value(literal: Literal, type_: Type, session: SessionSettings) -> int:
    """Returns a time's days or microseconds since 1970, once Spark has cast it to this type."""
    own_type = TIME_TYPES.get(literal.kind, type_)
    try:
        if not _SPELLINGS[own_type].fullmatch(literal.text):
            raise ValueError(literal.text)
        time = datetime.fromisoformat(literal.text)
    except ValueError as error:
        raise NotSimple(f"has {literal}, which is no {own_type} in ISO's form") from error
    if time.tzinfo is None and TIMESTAMP in (type_, own_type):
        time = _in_session_zone(time, literal, session)
    elif time.tzinfo is None:
        time = time.replace(tzinfo=UTC)
    unit = timedelta(days=1) if type_ == DATE else timedelta(microseconds=1)
    return (time - _EPOCH) // unit


def session_zone(session: SessionSettings) -> tzinfo:
    if session.zone is None:
        raise NotSimple(f"has a time that depends on {ZONE_KEY}, which is not set")
    try:
        return parse_zone(session.zone)
    except ValueError as error:
        raise NotSimple(f"has a time in the zone {session.zone}") from error


def _in_session_zone(time: datetime, literal: Literal, session: SessionSettings) -> datetime:
    zone = session_zone(session)
    time = time.replace(tzinfo=zone)
    # Python's and Java's lists of zones differ on the years before 1970.
    is_early = zone != UTC and time.year <= _EPOCH.year
    if is_early or time.utcoffset() != time.replace(fold=1).utcoffset():
        raise NotSimple(f"has {literal}, which is no certain time in {session.zone}")
    return time


def like_regex(pattern: str, escape: str = "\\") -> str:
    """Returns the regular expression, for RE2, that matches just what a pattern of LIKE does."""
    if len(escape) != 1 or escape in "%_":
        raise NotSimple(f"has the escape character {escape!r}")
    # Java holds such a character as two, which some versions of Spark then match one by one.
    if max(pattern + escape) > _LAST_CHARACTER_OF_ONE_UNIT:
        raise NotSimple(f"has the pattern {pattern!r}")
    regex = ""
    characters = iter(pattern)
    for character in characters:
        if character == escape:
            escaped = next(characters, None)
            if escaped is None or escaped not in ("%", "_", escape):
                raise NotSimple(f"has a lone escape character in the pattern {pattern!r}")
            regex += _just(escaped)
        else:
            regex += {"%": ".*", "_": "."}.get(character) or _just(character)
    return rf"(?s)\A{regex}\z"


def _just(character: str) -> str:
    return rf"\x{{{ord(character):x}}}"
