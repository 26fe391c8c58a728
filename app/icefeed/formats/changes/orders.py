"""The order of Debezium's events, as text that sorts as the changes were made.

An order is `<lead>|<clock>|<ties>`. Its lead is the best that the event and its file tell:

    t                the connector's own time, which stands first in the clock
    p <position>     the place in the database's log
    o <stream> <n>   the offset in a partition of Kafka
    n                nothing but the database's time, or else the file's

A better lead sorts after a worse one, so that a connector may be told to add fields at any time.
The connector's time is best, because one task reads the log from start to end: it goes on rising
when a failover starts a new log, and it places a snapshot's rows. The database's own time is worst:
MySQL's is the start of the statement, and a snapshot's may be later than changes that it lacks.

The clock is a time, the place in the log and the database's time. Tables hold orders of earlier
releases that consist of a clock alone. engines/spark/sql/change_orders.py takes orders apart.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from icefeed.storage.files import SourceFile

BY_SENDING = "t"
BY_POSITION = "p"
BY_OFFSET = "o"
BY_CLOCK = "n"
INCOMPLETE = " +"
"""Ends the order of an event that has the placeholder, and so of a row that has kept a value."""
SNAPSHOT = " -"
"""Marks a snapshot's row. It sorts before a change at the same time or place."""
UNTIMED = " ?"
"""Marks an event without a time, whose clock is its file's."""

PLACE = (
    *("file", "pos", "row"),  # MySQL and MariaDB
    "lsn",  # PostgreSQL
    *("commit_lsn", "change_lsn", "event_serial_no"),  # SQL Server and Db2
    *("commit_scn", "scn"),  # Oracle
)
_POSITIONS = ("file", "lsn", "commit_lsn", "change_lsn", "commit_scn", "scn")
"""Each of these rises through the whole log. `pos` alone starts again with each binlog file."""
FINER_PLACE = ("ord", "txSeq", "total_order", "transaction_total_order")
"""These order the events of one second in MongoDB, or of one transaction."""

_OF_A_SINK = re.compile(r"(.+[+#]\d+)[+#](\d+)(?:\..*)?")
_DIGITS = re.compile(r"\d+")
_REMEMBERED_KEYS = 50_000
_FINER_TIMES = (("ts_us", 1000), ("ts_ns", 1_000_000))


class Provenance(NamedTuple):
    """What an event says of where it came from."""

    source: Mapping[str, Any]
    sent: Any = None
    """The connector's time in milliseconds."""
    is_snapshot: bool = False


class _Seen(NamedTuple):
    time: int
    place: str
    made: Any


class Orders:
    """Gives their orders to the events of one file, which must be asked for from first to last."""

    def __init__(self, file: SourceFile, member: str | None) -> None:
        path = f"{file.url}/{member}" if member else file.url
        name = path.rpartition("/")[2]
        self._modified = sortable(file.modified_micros // 1000)
        self._offset: str | None = None
        if named := _OF_A_SINK.fullmatch(name):
            self._offset = f"{_word(named[1])} {sortable(named[2])}"
            self._file = f"{sortable(named[2])} {self._modified}"
        else:
            self._file = f"{self._modified} {sortable_path(path)}"
        self._seen: dict[Any, _Seen] = {}
        self._seen_before: dict[Any, _Seen] = {}
        self._latest = ""

    def of(self, origin: Provenance, key: Any, line: int, kafka: Mapping[str, Any]) -> str:
        """Returns an event's order. `kafka` is the record around it, if that has its offset."""
        source = origin.source
        place = _words(source, PLACE)
        made = millis(source)
        made_word = "" if made is None else f" {sortable(made)}"
        snapshot = SNAPSHOT if origin.is_snapshot else ""
        ties = f"{_words(source, FINER_PLACE)} {self._ties(line, kafka)}"
        lead = BY_SENDING if origin.sent is not None else self._lead(origin, made, line, kafka)
        if lead == BY_SENDING:
            sent = self._steadied(origin.sent, key, place, made, origin.is_snapshot)
            clock = f"{sortable(sent)}{snapshot}{place}{made_word}"
        elif made is None:
            clock = self._modified + ("" if lead == BY_CLOCK else place)
            ties = UNTIMED + ties
        elif lead == BY_CLOCK:
            time = sortable(self._by_database(made, key, origin.is_snapshot))
            clock = f"{time}{snapshot} {time}"
        else:
            clock = f"{sortable(made)}{place}{made_word}"
        order = f"{lead}|{clock}|{ties}"
        self._latest = max(self._latest, order)
        return order

    def after_all(self, line: int) -> str | None:
        """Returns an order just after those so far, for a record that tells nothing of its own."""
        return f"{self._latest} {sortable(line)}" if self._latest else None

    def _lead(self, origin: Provenance, made: Any, line: int, kafka: Mapping[str, Any]) -> str:
        if position := _position(origin.source, made):
            return BY_POSITION + position + (SNAPSHOT if origin.is_snapshot else " .")
        if kafka.get("offset") is not None and kafka.get("partition") is not None:
            stream = _word(f"{kafka.get('topic')}+{kafka['partition']}")
            return f"{BY_OFFSET} {stream} {sortable(kafka['offset'])}"
        if self._offset:
            return f"{BY_OFFSET} {self._offset} {sortable(line)}"
        return BY_CLOCK

    def _ties(self, line: int, kafka: Mapping[str, Any]) -> str:
        offset = kafka.get("offset")
        return f"{self._file if offset is None else sortable(offset)} {sortable(line)}"

    def _steadied(self, sent: Any, key: Any, place: str, made: Any, is_snapshot: bool) -> Any:
        """Returns the connector's time, or that of the key's last event if its clock went back."""
        if is_snapshot or not isinstance(sent, int):
            return sent
        last = self._last(key)
        if last and sent < last.time and place > last.place and not _is_before(made, last.made):
            sent = last.time
        self._remember(key, _Seen(sent, place, made))
        return sent

    def _by_database(self, made: Any, key: Any, is_snapshot: bool) -> Any:
        """Returns the time that stands for the database's, in a file that tells nothing better.

        MySQL gives a change the second in which its statement began, and a snapshot's row its
        millisecond. Such a change comes after the key's earlier lines, whatever their times.
        """
        if not isinstance(made, int):
            return made
        if is_snapshot:
            made -= made % 1000
        if made % 1000 == 0:
            last = self._last(key)
            made = max(made, last.time) if last else made
            self._remember(key, _Seen(made, "", made))
        return made

    def _last(self, key: Any) -> _Seen | None:
        return self._seen.get(key) or self._seen_before.get(key)

    def _remember(self, key: Any, seen: _Seen) -> None:
        if len(self._seen) >= _REMEMBERED_KEYS:
            self._seen_before = self._seen
            self._seen = {}
        self._seen[key] = seen


def millis(fields: Mapping[str, Any]) -> Any:
    """Returns `ts_ms`, or a finer time in its place: a number, unless it was written otherwise."""
    if (time := fields.get("ts_ms")) is not None:
        return int(time) if _is_count(time) else time
    for name, per_milli in _FINER_TIMES:
        if _is_count(time := fields.get(name)):
            return int(str(time)) // per_milli
    return None


def sortable(value: object) -> str:
    """Returns the value with a letter for the length of its last number, so that it sorts by it."""
    text = str(value)
    if text.isdigit():
        return _counted(text)
    if ":" in text:  # SQL Server's are hexadecimal, and all of one length.
        return text.replace("|", "_")
    start = text.rstrip("0123456789")
    number = text[len(start) :]
    return start.replace("|", "_") + (_counted(number) if number else "")


def sortable_path(path: str) -> str:
    """Returns two words by which files of one time sort: their folders' numbers, and their name."""
    folder, _, name = path.rpartition("/")
    numbers = "".join(map(_counted, _DIGITS.findall(folder)))
    return f"{numbers} {_word(name)}"


def _position(source: Mapping[str, Any], made: Any) -> str:
    """Returns the place in the log as words, each after a space. It is empty if that is unknown."""
    # PostgreSQL's `sequence` has the last commit before the change, and then the change. One that
    # was made before a snapshot and committed after it is placed only by the former.
    numbers = [*_DIGITS.findall(str(source.get("sequence") or "")), source.get("lsn")]
    if lsns := [int(str(number)) for number in numbers if _is_count(number)]:
        return f" {sortable(max(lsns))} {sortable(lsns[-1])}"
    if any(source.get(name) is not None for name in _POSITIONS):
        return _words(source, PLACE)
    if made is not None and source.get("ord") is not None:  # MongoDB's log goes by its time.
        return f" {sortable(made)} {sortable(source['ord'])}"
    return ""


def _words(source: Mapping[str, Any], names: tuple[str, ...]) -> str:
    return "".join([f" {sortable(one)}" for name in names if (one := source.get(name)) is not None])


def _word(name: str) -> str:
    """Returns a name as one word, in which numbers sort by their values."""
    return _DIGITS.sub(lambda found: "0" + _counted(found[0]), re.sub(r"[^!-{]", "_", name))


def _counted(digits: str) -> str:
    digits = digits.lstrip("0") or "0"
    return chr(96 + min(len(digits), 26)) + digits


def _is_count(value: Any) -> bool:
    return isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20


def _is_before(time: Any, other: Any) -> bool:
    return isinstance(time, int) and isinstance(other, int) and time < other
