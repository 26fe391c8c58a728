"""`Feed.scan` and `icefeed show` give the table's rows."""

import json
import random
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icefeed import ConfigError, IcefeedError
from icefeed.storage.files import local_path
from icefeed.tables.iceberg import schemas
from icefeed.tables.partitions import with_ids
from tests.support.conditions import SCHEMA, drawn_rows
from tests.support.drawn_conditions import simple_conditions


def scanned_ids(feed, where=None):
    return sorted(feed.scan(where).read_all()["id"].to_pylist())


def load_three_files(feed):
    """Returns the path of each batch's data file. They have the ids 1 to 2, 11 to 12, 21 to 22."""
    paths = []
    for first in (1, 11, 21):
        feed.send_records(str(first), {"id": first, "note": f"n{first}"}, {"id": first + 1})
        feed.run()
        (new,) = {Path(local_path(url)) for url in feed.data_files()} - {*paths}
        paths.append(new)
    return paths


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_scan_has_the_rows_that_merges_have_left(feed):
    feed.set("""destination { mode = upsert, keys = [id], delete_when = "note = 'gone'" }""")
    feed.send_records("a", *({"id": id_, "note": "old"} for id_ in (1, 2, 3)))
    feed.run()
    feed.send_records("b", {"id": 1, "note": "gone"}, {"id": 2, "note": "${new}"})
    feed.run()
    rows = feed.scan().read_all().sort_by("id")
    assert rows.select(["id", "note"]).to_pylist() == [
        {"id": 2, "note": "${new}"},
        {"id": 3, "note": "old"},
    ]
    assert scanned_ids(feed, "note = '${new}' -- a comment") == [2]
    assert feed.scan("id > 3").read_all() == rows.schema.empty_table()


@pytest.mark.spark
def test_spark_scans_a_table_that_the_local_engine_cannot_read(feed):
    feed.send_records("a", {"id": 1, "note": "${x}"}, {"id": 2}, {"id": 3, "note": "${x}"})
    feed.run()
    feed.sql("ALTER TABLE {t} SET TBLPROPERTIES ('write.format.default' = 'avro')")
    feed.sql("INSERT INTO {t} VALUES (4, concat('$', '{x}'))")
    reader = feed.api("engine = auto").scan("note = '${x}' AND id > 1")
    assert sorted(reader.read_all()["id"].to_pylist()) == [3, 4]


@pytest.mark.parametrize(
    ("where", "ids"),
    [("id = 12", [12]), ("NOT (id < 3 OR 20 < id)", [11, 12]), ("note IN ('n11', 'n12')", [11])],
)
def test_files_that_statistics_rule_out_are_not_opened(feed, where, ids):
    first, _, last = load_three_files(feed)
    first.unlink()
    last.unlink()
    assert scanned_ids(feed, where) == ids


def test_row_groups_that_statistics_rule_out_are_not_read(feed):
    feed.upload("a", [0])
    feed.run()
    table = feed.iceberg()
    table.transaction().set_properties({"write.parquet.row-group-limit": 2}).commit_transaction()
    table.overwrite(pa.Table.from_pylist([{"id": n} for n in range(4)], table.schema().as_arrow()))
    path = local_path(*feed.data_files())
    with open(path, "r+b") as file:
        file.seek(pq.read_metadata(path).row_group(0).column(0).dictionary_page_offset)
        file.write(b"\xff" * 8)
    assert scanned_ids(feed, "id >= 3") == [3]


def test_a_scan_reads_a_file_only_when_its_rows_are_asked_for(feed):
    *_, last = load_three_files(feed)
    last.unlink()
    reader = feed.scan()
    assert [reader.read_next_batch()["id"].to_pylist() for _ in range(2)] == [[1, 2], [11, 12]]
    with pytest.raises(IcefeedError, match=last.name):
        reader.read_next_batch()


def test_a_scan_keeps_to_the_version_that_it_began_with(feed):
    load_three_files(feed)
    reader = feed.scan()
    feed.upload("later", [99])
    feed.run()
    feed.maintain()
    assert duckdb.from_arrow(reader).aggregate("list(id ORDER BY id)").fetchall()[0] == (
        [1, 2, 11, 12, 21, 22],
    )


def test_skipping_loses_no_row_of_drawn_conditions(feed):
    feed.upload("a", [0])
    feed.run()
    feed.drop()
    table = feed.reader().create_table(
        f"default.{feed.table}", schemas.to_iceberg(with_ids(SCHEMA)), str(feed.place())
    )
    draw = random.Random(1)
    for count in (1, 1, 1, 2, 2, 3, 5):
        table.append(drawn_rows(draw, count).cast(table.schema().as_arrow()))
    api = feed.api()
    rows = api.scan().read_all()
    for text, condition in simple_conditions(draw, 40, "UTC").items():
        expected = rows.filter(condition.is_true({"batch": rows}))
        found = api.scan(text.replace("batch.", "").replace("BATCH.", "")).read_all()
        assert repr(found.to_pylist()) == repr(expected.to_pylist()), text  # NaN is not NaN.


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("abs(id) = 1", r"calls abs\(\).*icefeed sql"),
        ("idd = 1", "Did you mean `id`"),
        ("", "form"),
    ],
)
def test_a_condition_that_is_not_simple_is_refused(feed, where, message):
    feed.upload("a", [1])
    feed.run()
    with pytest.raises(ConfigError, match=message):
        feed.scan(where)


def test_show_says_how_to_get_a_table_that_does_not_exist(icefeed, feed):
    status, _, err = icefeed("show", feed.conf)
    assert status == 1
    assert f"does not exist yet. `icefeed run {feed.conf} --once`" in err
    assert not feed.warehouse.exists()


def test_show_prints_twenty_rows_or_all_as_json(icefeed, feed):
    feed.send_records("a", *({"id": id_, "note": "[b]\x1b[2J"} for id_ in range(21)))
    feed.run()
    status, out, err = icefeed("show", feed.conf)
    assert (status, [line.split() for line in out.splitlines()[2:]]) == (
        0,
        [[str(id_), r"[b]\x1b[2J"] for id_ in range(20)],
    )
    assert "There are more rows" in err

    def ids(*options):
        _, out, err = icefeed("show", feed.conf, "--json", *options)
        return [json.loads(line)["id"] for line in out.splitlines()], "more rows" in err

    assert ids() == ([*range(21)], False)
    assert ids("--where", "id > 18", "--limit", 2) == ([19, 20], False)
    assert ids("--where", "id > 18", "--limit", 1) == ([19], True)
