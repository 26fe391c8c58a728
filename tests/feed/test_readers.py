"""Other engines read the same rows as Spark: after appends, a merge, growth and upkeep."""

import json
from contextlib import chdir
from datetime import UTC, date, datetime
from decimal import Decimal

import chdb
import pytest

pytestmark = pytest.mark.both_formats

SCHEMA = """source.schema = [
    { name: id, type: bigint }, { name: note, type: string }, { name: day, type: date }
    { name: at, type: timestamp }, { name: price, type: "decimal(9,2)" }
    { name: ok, type: boolean }, { name: tags, type: array, items: string }
    { name: user, type: struct, properties: [{ name: score, type: double }] }
]"""


def record(id_, note):
    return {
        "id": id_,
        "note": note,
        "day": f"2026-01-0{id_ % 2 + 1}",
        "at": f"2026-01-05T10:00:0{id_}.123456Z",
        "price": f"{id_}.50",
        "ok": id_ > 2,
        "tags": ["a", "é"][:id_],
        "user": {"score": id_ / 4},
    }


def by_clickhouse(feed, where=""):
    function = "deltaLakeLocal" if feed.format == "delta" else "icebergLocal"
    query = f"""SELECT * FROM {function}('{feed.place()}') {where} ORDER BY id
        SETTINGS date_time_output_format = 'iso', output_format_json_quote_decimals = 1"""
    with chdir(feed.place()):  # It reads only below the working directory.
        rows = map(json.loads, chdb.query(query, "JSONEachRow").bytes().splitlines())
    parsers = {"id": int, "day": date.fromisoformat, "at": datetime.fromisoformat, "price": Decimal}
    parsers["_source_modified_at"] = datetime.fromisoformat
    return [row | {n: parse(row[n]) for n, parse in parsers.items() if row.get(n)} for row in rows]


@pytest.mark.with_sql
def test_pyiceberg_deltalake_and_clickhouse_agree_with_spark(either_way, way):
    feed = either_way.set(SCHEMA, "destination.partitions = [day]", "source.new_fields = add")

    def check(ids):
        spark = feed.through_spark().sort_by("id").to_pylist()
        assert [row["id"] for row in spark] == ids
        assert spark[0]["at"] == datetime(2026, 1, 5, 10, 0, ids[0], 123456, UTC)
        assert sorted(feed.rows(), key=lambda row: row["id"]) == spark
        assert by_clickhouse(feed) == spark

    feed.send_records("a", record(1, "it's"), record(2, None), record(3, ""))
    feed.run()
    check([1, 2, 3])
    feed.send_records("b", record(1, "gone"), record(2, "new") | {"more": "x"}, record(4, "x"))
    feed.in_way("spark" if feed.way == "local" else feed.way).run(
        "destination.mode=upsert", "destination.keys=id", "destination.delete_when=note='gone'"
    )
    check([2, 3, 4])
    feed.in_way(way).maintain("destination.maintenance.max_snapshots=1")
    check([2, 3, 4])
