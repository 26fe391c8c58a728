"""The order that the reader gives to changes, and the deletes that it finds or misses."""

import io
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import pytest

from icefeed.formats.plan import Findings, FormatOptions, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.schema.own_columns import CHANGE_OP, CHANGE_ORDER
from icefeed.schema.types import INT, STRING, Field, Struct
from icefeed.storage.files import SourceFile
from tests.support.changes import PLACEHOLDER, event, flattened, lines

KEY = Field("id", INT, demanded=True)
SCHEMA = Struct((KEY, Field("note", STRING), CHANGE_OP, replace(CHANGE_ORDER, optional=True)))
NOW = 1_767_600_000_000


@dataclass
class File:
    name: str
    text: str
    modified_millis: int = NOW


def read(file, tool="debezium", format_="json"):
    """Returns the rows, the rejects and the notes."""
    plan = ReadPlan(FormatOptions(format_, changes=tool), SCHEMA, UTC, "file:///in")
    data = file.text.encode()
    piece = Piece(SourceFile(f"file:///in/{file.name}", len(data), file.modified_millis * 1000))
    found = Findings()
    parts = list(Reader(plan).parts(piece, io.BytesIO(data), found))
    rows = [row for part in parts for row in part.rows.to_pylist()]
    return rows, [reject for part in parts for reject in part.rejects], list(map(str, found.notes))


def assert_rising(*files, **options):
    """Asserts that the orders rise from each line to the next, and from each file to the next."""
    orders = []
    for file in files:
        rows, rejects, _ = read(file, **options)
        assert rows
        assert not rejects
        orders += [row["_change_order"] for row in rows]
    assert orders == sorted(set(orders))


def against_names_and_times(*records):
    """Returns a file for each record, whose name and time both suggest the reverse order."""
    return [File(f"{99 - n}", lines(one), NOW - n * 1000) for n, one in enumerate(records)]


PLACES = {
    "mysql": [
        {"op": "r", "source_file": "b.000009", "source_pos": 90, "source_row": 0},
        {"source_file": "b.000009", "source_pos": 90, "source_row": 0},
        {"source_file": "b.000009", "source_pos": 100, "source_row": 9},
        {"source_file": "b.000009", "source_pos": 100, "source_row": 10},
        {"source_file": "b.000010", "source_pos": 4, "source_row": 0},
    ],
    "postgres": [{"source_snapshot": "last", "lsn": 99}, {"lsn": 99}, {"lsn": 100}],
    "postgres, in a transaction that was open during the snapshot": [
        {"op": "r", "source_sequence": '[null,"500"]', "source_lsn": 500},
        {"source_sequence": '["510","400"]', "source_lsn": 400},
        {"source_sequence": '["510","410"]', "source_lsn": 410},
        {"source_sequence": '["520","530"]', "source_lsn": 530},
    ],
    "sql server": [
        {"op": "r", "commit_lsn": "00000027:00000758:0003"},
        {"commit_lsn": "00000027:00000ac0:0007", "change_lsn": "00000027:00000ac0:0002"},
        {"commit_lsn": "00000027:00000ac0:0007", "change_lsn": "00000027:00000ac0:000a"},
        {"commit_lsn": "00000028:00000010:0001", "change_lsn": "00000027:00000a00:0001"},
    ],
    "oracle": [
        {"op": "r", "source_scn": "990"},
        {"source_commit_scn": "999", "source_scn": "980"},
        {"source_commit_scn": "1005", "source_scn": "1001"},
    ],
}


@pytest.mark.parametrize("clock", [True, False])
@pytest.mark.parametrize("database", PLACES)
def test_the_place_in_the_log_goes_before_the_databases_clock_and_the_files(database, clock):
    records = [
        flattened(1, "a", **place, **({"source_ts_ms": NOW - n * 1000} if clock else {}))
        for n, place in enumerate(PLACES[database])
    ]
    assert_rising(*against_names_and_times(*records))


def test_mongodbs_events_go_by_their_second_and_their_number_in_it():
    places = [(NOW, 9), (NOW, 10), (NOW + 1000, 1)]
    records = (flattened(1, "a", source_ts_ms=time, source_ord=number) for time, number in places)
    assert_rising(*against_names_and_times(*records))


def test_a_position_without_its_binlog_file_is_no_place():
    records = (flattened(1, "a", source_ts_ms=NOW + n, source_pos=900 - n) for n in range(2))
    assert_rising(*against_names_and_times(*records))


@pytest.mark.parametrize("added", [{}, {"source_ts_ms": NOW}])
def test_the_offsets_in_a_sinks_names_go_before_any_clock(added):
    earlier = {key: time - 1000 for key, time in added.items()}
    assert_rising(
        File("t+0+8.json", lines(flattened(2, "a", **added), flattened(1, "a", **added))),
        File("t+0+10.json", lines(flattened(1, "b", **earlier)), NOW - 5000),
    )


def test_the_offset_of_a_record_of_kafka_goes_before_its_file():
    records = ({"partition": 0, "offset": n, "value": flattened(1, "a")} for n in (9, 10))
    assert_rising(*against_names_and_times(*records))


@pytest.mark.parametrize("added", [{}, {"source_ts_ms": NOW}, {"ts_ms": NOW}])
def test_files_of_one_second_go_by_their_names_and_a_placeholder_changes_no_order(added):
    two = lines(flattened(1, PLACEHOLDER, **added), flattened(1, "b", **added))
    names = ["hour=9/part-9", "hour=9/part-10", "hour=10/part-0"]
    assert_rising(*(File(name, two) for name in names))


def test_the_second_of_a_mysql_statement_puts_no_change_before_an_earlier_line():
    times = [("r", NOW + 1900), ("u", NOW + 1000), ("u", NOW), ("u", NOW + 2000)]
    events = (flattened(1, "a", op=op, source_ts_ms=time) for op, time in times)
    assert_rising(File("a", lines(*events)))


def test_the_log_goes_before_a_connectors_clock_that_steps_back():
    times = [NOW, NOW - 5000, NOW - 4000, NOW + 1]
    assert_rising(File("a", lines(*(event("u", t, n, id=1) for n, t in enumerate(times)))))


def test_a_snapshots_row_goes_before_a_change_of_the_same_millisecond():
    assert_rising(*against_names_and_times(event("r", NOW, id=1), event("u", NOW, 7, id=1)))


def test_a_finer_time_of_the_connectors_serves_too():
    records = (flattened(1, "a", ts_us=(NOW + n) * 1000, lsn=9 - n) for n in range(2))
    assert_rising(*against_names_and_times(*records))


def test_events_that_tell_more_come_after_those_from_before_the_connector_was_told_to():
    assert_rising(
        File("a", lines(flattened(1, "a"))),
        File("t+0+0", lines(flattened(1, "a"))),
        File("a", lines(flattened(1, "a", lsn=5))),
        File("a", lines(flattened(1, "a", lsn=1, ts_ms=NOW))),
    )


def dms_file(name, written):
    modified = datetime.fromisoformat(f"{name[:8]}T{written}Z")
    return File(f"{name}00000.csv", "U,1,a\n", int(modified.timestamp()) * 1000)


@pytest.mark.parametrize(
    ("day", "files"),
    [
        ("20261101", "0055 04:55, 0155 05:55, 0105 06:05, 0156 06:57, 0200 07:00"),  # New York
        ("20261025", "0155 00:55, 0105 01:05, 0200 02:00"),  # London
        ("20261025", "0255 00:55, 0205 01:06, 0300 02:00"),  # Berlin
        ("20261101", "0105 01:55, 0110 01:10, 0155 23:00, 0157 01:57"),  # UTC, and copied late
    ],
)
def test_dms_files_stay_in_order_when_the_clocks_go_back(day, files):
    pairs = map(str.split, files.split(", "))
    named = (dms_file(f"{day}-{name}", written) for name, written in pairs)
    assert_rising(*named, tool="dms", format_="csv")


def test_dms_files_of_one_second_without_a_time_in_their_names_go_by_their_names():
    files = (File(f"changes-{number}.csv", "U,1,a\nU,1,b\n") for number in (9, 10))
    assert_rising(*files, tool="dms", format_="csv")


def test_the_changes_of_one_transaction_in_a_dms_stream_go_by_their_number():
    about = {"record-type": "data", "operation": "update", "timestamp": "2026-01-05T10:00:00Z"}
    records = (
        {"data": {"id": 1}, "metadata": about | {"transaction-record-id": n}} for n in (9, 10)
    )
    assert_rising(*against_names_and_times(*records), tool="dms")


def without_deleted(id_, **added):
    return {"id": id_, "note": "a", "__op": "c"} | {f"__{k}": v for k, v in added.items()}


@pytest.mark.parametrize("tombstone", [None, {"schema": None, "payload": None}, {"value": None}])
def test_a_delete_that_the_flattening_made_a_tombstone_is_rejected(tombstone):
    rows, rejects, notes = read(File("a", lines(tombstone, without_deleted(1), tombstone)))
    assert ([row["id"] for row in rows], [one.record.line for one in rejects]) == ([1], [1, 3])
    assert all("handling.mode = rewrite" in one.cause.reason for one in rejects)
    assert [note.partition(":")[0] for note in notes] == ["deletes, not loaded"]


@pytest.mark.parametrize("added", [{}, {"ts_ms": NOW}, {"lsn": 5}])
def test_such_a_tombstone_deletes_its_row_if_it_has_the_key(added):
    values = [without_deleted(1, **added), None, without_deleted(1, **added)]
    file = File("a", lines(*({"key": {"id": 1}, "value": value} for value in values)))
    changes = [(row["_change_op"], row["id"]) for row in read(file)[0]]
    assert changes == [("I", 1), ("D", 1), ("I", 1)]
    assert_rising(file)


@pytest.mark.parametrize("other", [event("c", 1, id=1), flattened(1, "a")])
def test_a_tombstone_is_passed_over_only_beside_events_that_would_carry_its_delete(other):
    assert read(File("a", lines(None, other)))[1] == []
    (reject,) = read(File("a", lines(None)))[1]
    assert "tombstones.on.delete = false" in reject.cause.reason


def test_a_delete_without_its_row_takes_the_key_of_kafka_or_says_what_is_missing():
    delete = event("d", 1) | {"before": None}
    (row,) = read(File("a", lines({"key": {"id": 7}, "value": delete})))[0]
    assert (row["_change_op"], row["id"]) == ("D", 7)
    (reject,) = read(File("a", lines(delete)))[1]
    assert "REPLICA IDENTITY" in reject.cause.reason
