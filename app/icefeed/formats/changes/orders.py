"""Gives each of Debezium's events an order: text that sorts as the changes were made.

An order is `<lead>|<clock>|<ties>`. Its lead is the best that the event and its file tell:

    t                the connector's own time, which stands first in the clock
    p <position>     the place in the database's log
    o <stream> <n>   the offset in a partition of Kafka
    n                nothing but the database's time, or else the file's

A better lead sorts after a worse one, so that a connector may be told to add fields at any time.
The connector's time is best, because one task reads the log from start to end: it goes on rising
when a failover starts a new log, and it places a snapshot's rows. The database's own time is worst:
MySQL's is the start of the statement, and a snapshot's may be later than changes that it lacks.

The clock is a time, the place in the log and the database's time. The ties settle the rest: the
place within a transaction, the offset or else the file, and the line. The decoder adds the marks
of handovers.py.

Orders are stored in tables, which also hold those of earlier releases that consist of a clock
alone. merge/event_orders.py takes orders apart.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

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
EVERY_KEY = object()
"""Stands for the key of a truncation, which follows and precedes the events of any key."""

PLACE = (
    *("file", "pos", "row"),  # MySQL and MariaDB
    "lsn",  # PostgreSQL
    *("commit_lsn", "change_lsn", "event_serial_no"),  # SQL Server and Db2
    *("commit_scn", "scn"),  # Oracle
)
"""The fields of an event's `source` that tell its place in the database's log."""
_POSITIONS = ("file", "lsn", "commit_lsn", "change_lsn", "commit_scn", "scn")
"""Each of these rises through the whole log. `pos` alone starts again with each binlog file."""
FINER_PLACE = ("ord", "txSeq", "total_order", "transaction_total_order")
"""These order the events of one second in MongoDB, or of one transaction."""

# Kafka Connect's sink names a file by its topic, its partition and its first offset.
_SINK_FILE_NAME = re.compile(r"(.+[+#]\d+)[+#](\d+)(?:\..*)?")
_DIGITS = re.compile(r"\d+")
_REMEMBERED_KEYS = 50_000
_BEFORE_A = ord("a") - 1
_LENGTH_LETTERS = pa.array([chr(_BEFORE_A + length) for length in range(20)])
_FINER_TIMES = (("ts_us", 1000), ("ts_ns", 1_000_000))


class Provenance(NamedTuple):
    """What an event says of where it came from."""

    source: Mapping[str, Any]
    """The event's `source`: its table, the database's time and the place in the log."""
    sent: Any = None
    """The connector's time in milliseconds."""
    is_snapshot: bool = False


class _LastEvent(NamedTuple):
    """What is remembered of the last event of a key."""

    time: int
    """The time that its order has."""
    place: str
    db_time: Any


class EventOrders:
    """Gives their orders to the events of one file, which must be asked for from first to last."""

    def __init__(self, file: SourceFile, member: str | None) -> None:
        path = f"{file.url}/{member}" if member else file.url
        name = path.rpartition("/")[2]
        self._modified = sortable(file.modified_micros // 1000)
        self._file_offset: str | None = None
        if sink_name := _SINK_FILE_NAME.fullmatch(name):
            stream, first_offset = sink_name.groups()
            self._file_offset = f"{_sortable_name(stream)} {sortable(first_offset)}"
            self._file_order = f"{sortable(first_offset)} {self._modified}"
        else:
            self._file_order = f"{self._modified} {sortable_path(path)}"
        # Two generations of keys, so that the older can be forgotten at once.
        self._seen: dict[Any, _LastEvent] = {}
        self._seen_before: dict[Any, _LastEvent] = {}
        self._newest: _LastEvent | None = None
        self._truncation: _LastEvent | None = None
        self._latest = ""

    def next_order(
        self, provenance: Provenance, key: Any, line: int, kafka: Mapping[str, Any]
    ) -> str:
        """Returns an event's order. `kafka` is the record around it, if that has its offset."""
        source = provenance.source
        place = _sortable_fields(source, PLACE)
        db_time = time_in_millis(source)
        db_time_word = "" if db_time is None else f" {sortable(db_time)}"
        snapshot = SNAPSHOT if provenance.is_snapshot else ""
        ties = f"{_sortable_fields(source, FINER_PLACE)} {self._ties(line, kafka)}"
        if provenance.sent is None:
            lead = self._lead_without_sent_time(provenance, db_time, line, kafka)
        else:
            lead = BY_SENDING
        if lead == BY_SENDING:
            sent = self._monotonic_sent_time(
                provenance.sent, key, place, db_time, provenance.is_snapshot
            )
            clock = f"{sortable(sent)}{snapshot}{place}{db_time_word}"
        elif db_time is None:
            clock = self._modified + ("" if lead == BY_CLOCK else place)
            ties = UNTIMED + ties
        elif lead == BY_CLOCK:
            time = sortable(self._adjusted_db_time(db_time, key, provenance.is_snapshot))
            clock = f"{time}{snapshot} {time}"
        else:
            clock = f"{sortable(db_time)}{place}{db_time_word}"
        order = f"{lead}|{clock}|{ties}"
        self._latest = max(self._latest, order)
        return order

    def next_orders(
        self,
        source: pa.StructArray,
        sent: pa.Array,
        is_snapshot: pa.Array,
        keys: Sequence[Any],
        lines: pa.Array,
    ) -> pa.Array:
        """Does as `next_order` for many events, which have both times and no offset in Kafka."""
        places = _sortable_columns(source, PLACE)
        db_times = pc.struct_field(source, "ts_ms")
        sent_times = map(
            self._monotonic_sent_time,
            sent.to_numpy().tolist(),
            keys,
            places.to_numpy(zero_copy_only=False),
            db_times.to_numpy().tolist(),
            is_snapshot.to_numpy(zero_copy_only=False).tolist(),
        )
        clock = _joined(
            _sortable_column(pa.array(list(sent_times), pa.int64())),
            pc.if_else(is_snapshot, SNAPSHOT, ""),
            places,
            " ",
            _sortable_column(db_times),
        )
        ties = _joined(
            _sortable_columns(source, FINER_PLACE), f" {self._file_order} ", _sortable_column(lines)
        )
        orders = _joined(f"{BY_SENDING}|", clock, "|", ties)
        self._latest = max(self._latest, pc.max(orders).as_py())
        return orders

    def order_after_all(self, line: int) -> str | None:
        """Returns an order just after those so far, for a record that tells nothing of its own."""
        return f"{self._latest} {sortable(line)}" if self._latest else None

    def _lead_without_sent_time(
        self, provenance: Provenance, db_time: Any, line: int, kafka: Mapping[str, Any]
    ) -> str:
        if position := _log_position(provenance.source, db_time):
            return BY_POSITION + position + (SNAPSHOT if provenance.is_snapshot else " .")
        if kafka.get("offset") is not None and kafka.get("partition") is not None:
            stream = _sortable_name(f"{kafka.get('topic')}+{kafka['partition']}")
            return f"{BY_OFFSET} {stream} {sortable(kafka['offset'])}"
        if self._file_offset:
            return f"{BY_OFFSET} {self._file_offset} {sortable(line)}"
        return BY_CLOCK

    def _ties(self, line: int, kafka: Mapping[str, Any]) -> str:
        offset = kafka.get("offset")
        return f"{self._file_order if offset is None else sortable(offset)} {sortable(line)}"

    def _monotonic_sent_time(
        self, sent: Any, key: Any, place: str, db_time: Any, is_snapshot: bool
    ) -> Any:
        """Returns the connector's time, or that of the key's last event if its clock went back."""
        if is_snapshot or not isinstance(sent, int):
            return sent
        last = self._last_event(key)
        if (
            last
            and sent < last.time
            and place > last.place
            and not _is_before(db_time, last.db_time)
        ):
            sent = last.time
        self._remember(key, _LastEvent(sent, place, db_time))
        return sent

    def _adjusted_db_time(self, db_time: Any, key: Any, is_snapshot: bool) -> Any:
        """Returns the time that stands for the database's, in a file that tells nothing better.

        MySQL gives a change the second in which its statement began, and a snapshot's row its
        millisecond. Such a change comes after the key's earlier lines, whatever their times.
        """
        if not isinstance(db_time, int):
            return db_time
        if is_snapshot:
            db_time -= db_time % 1000
        if db_time % 1000 == 0 or key is EVERY_KEY:
            last = self._last_event(key)
            if last:
                db_time = max(db_time, last.time)
            self._remember(key, _LastEvent(time=db_time, place="", db_time=db_time))
        return db_time

    def _last_event(self, key: Any) -> _LastEvent | None:
        if key is EVERY_KEY:
            return self._newest
        return self._seen.get(key) or self._seen_before.get(key) or self._truncation

    def _remember(self, key: Any, seen: _LastEvent) -> None:
        if self._newest is None or seen.time >= self._newest.time:
            self._newest = seen
        if key is EVERY_KEY:
            self._truncation = seen
            self._seen = {}
            self._seen_before = {}
            return
        if len(self._seen) >= _REMEMBERED_KEYS:
            self._seen_before = self._seen
            self._seen = {}
        self._seen[key] = seen


def time_in_millis(fields: Mapping[str, Any]) -> Any:
    """Returns `ts_ms`, or a finer time in its place: a number, unless it was written otherwise."""
    time = fields.get("ts_ms")
    if time is not None:
        return int(time) if _is_digits(time) else time
    for name, per_milli in _FINER_TIMES:
        time = fields.get(name)
        if _is_digits(time):
            return int(str(time)) // per_milli
    return None


def sortable(value: object) -> str:
    """Returns a value as text in which the number at its end sorts by its size."""
    text = str(value)
    if text.isdigit():
        return _with_length_letter(text)
    if ":" in text:  # SQL Server's are hexadecimal, and all of one length.
        return text.replace("|", "_")
    start = text.rstrip("0123456789")
    number = text[len(start) :]
    return start.replace("|", "_") + (_with_length_letter(number) if number else "")


def sortable_path(path: str) -> str:
    """Returns two words by which files of one time sort: their folders' numbers, and their name."""
    folder, _, name = path.rpartition("/")
    numbers = "".join(map(_with_length_letter, _DIGITS.findall(folder)))
    return f"{numbers} {_sortable_name(name)}"


def _log_position(source: Mapping[str, Any], db_time: Any) -> str:
    """Returns the place in the log as words, each after a space. It is empty if that is unknown."""
    # PostgreSQL's `sequence` has the last commit before the change, and then the change. One that
    # was made before a snapshot and committed after it is placed only by the former.
    numbers = [*_DIGITS.findall(str(source.get("sequence") or "")), source.get("lsn")]
    lsns = [int(str(number)) for number in numbers if _is_digits(number)]
    if lsns:
        return f" {sortable(max(lsns))} {sortable(lsns[-1])}"
    if any(source.get(name) is not None for name in _POSITIONS):
        return _sortable_fields(source, PLACE)
    if db_time is not None and source.get("ord") is not None:  # MongoDB's log goes by its time.
        return f" {sortable(db_time)} {sortable(source['ord'])}"
    return ""


def _sortable_fields(source: Mapping[str, Any], names: tuple[str, ...]) -> str:
    """Returns the values that the source has for these names, each after a space."""
    words = ""
    for name in names:
        value = source.get(name)
        if value is not None:
            words += f" {sortable(value)}"
    return words


def _sortable_columns(source: pa.StructArray, names: tuple[str, ...]) -> pa.Array:
    """Does as `_sortable_fields` for many events."""
    columns = (pc.struct_field(source, name) for name in names if name in source.type.names)
    words = (_joined(" ", _sortable_column(column)).fill_null("") for column in columns)
    return _joined(pa.repeat("", len(source)), *words)


def _sortable_column(column: pa.Array) -> pa.Array:
    """Does as `sortable` for a column of text, or of whole numbers that are not negative."""
    if column.type == pa.string():
        encoded = column.dictionary_encode()
        words = pa.array(map(sortable, encoded.dictionary.to_pylist()), pa.string())
        return words.take(encoded.indices)
    digits = column.cast(pa.string())
    return _joined(_LENGTH_LETTERS.take(pc.binary_length(digits)), digits)


def _joined(*texts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*texts, "")


def _sortable_name(name: str) -> str:
    """Returns a name as one word, in which numbers sort by their values."""
    printable = re.sub(r"[^!-{]", "_", name)  # This leaves no space and no `|`.
    return _DIGITS.sub(lambda number: "0" + _with_length_letter(number[0]), printable)


def _with_length_letter(digits: str) -> str:
    """Puts a letter for its length before a number, so that `a9` sorts before `b10`."""
    digits = digits.lstrip("0") or "0"
    return chr(_BEFORE_A + min(len(digits), 26)) + digits


def _is_digits(value: Any) -> bool:
    return isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20


def _is_before(time: Any, other: Any) -> bool:
    return isinstance(time, int) and isinstance(other, int) and time < other
