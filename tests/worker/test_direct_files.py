"""Files written by Python, held against those that Spark writes from the same rows."""

import json
import math
import os
import re
from urllib.parse import unquote

import pyarrow.parquet as pq
import pytest

from icefeed.schema.types import UUID, Field, Struct
from icefeed.storage.files import local_path

pytestmark = pytest.mark.with_sql

COLUMNS = """(id INT, big BIGINT, f FLOAT, d DOUBLE, ok BOOLEAN, s STRING, raw BINARY, day DATE,
    ts TIMESTAMP, wall TIMESTAMP_NTZ, d9 DECIMAL(9,2), d18 DECIMAL(18,2), d38 DECIMAL(38,10),
    `Order ID` STRING, never INT, inner STRUCT<n: INT, x: DOUBLE>, list ARRAY<DOUBLE>,
    pairs MAP<STRING, INT>)"""
ROWS = [
    {
        "id": -7,
        "big": -(2**63),
        "f": "NaN",
        "d": "-0.0",
        "ok": False,
        "s": "a/b c%=é",
        "raw": "/////////////////////////w==",
        "day": "1969-12-31",
        "d9": "-1.28",
        "d18": "-0.01",
        "ts": "1969-12-31T23:59:59.999999Z",
        "wall": "1900-01-01 00:00:00",
        "d38": "-1e27",
        "inner": {"n": 1, "x": "NaN"},
        "list": [1.5, "NaN"],
        "pairs": {"a": 1},
    },
    {
        "id": 34,
        "big": 2**63 - 1,
        "f": 0.0,
        "d": 1.0,
        "ok": True,
        "s": "😀" * 20,
        "raw": "AAE=",
        "day": "2026-01-05",
        "d9": "1.28",
        "d18": "1e15",
        "d38": "0.0000000001",
        "ts": "2026-01-05T23:30:00-01:00",
        "wall": "2026-01-05 10:00:00.5",
        "Order ID": "null",
        "inner": {"n": None, "x": 2.5},
        "list": [],
        "pairs": {},
    },
    {"id": 35, "d": "NaN", "s": "", "ts": "9999-12-31T23:59:59-05:00"},
    {"id": None},
]
METRICS = ("value_counts", "null_value_counts", "nan_value_counts", "lower_bounds", "upper_bounds")


@pytest.fixture
def load_both(new_feed, tmp_path):
    def load(clauses="", rows=ROWS):
        feeds = []
        for writer in ("direct", "spark"):
            (tmp_path / writer).mkdir()
            feed = new_feed(folder=tmp_path / writer)
            feed.in_way("writer" if writer == "spark" else feed.way)
            feed.sql(f"CREATE TABLE {{t}} {COLUMNS} USING iceberg {clauses}")
            feed.write("a", "\n".join(map(json.dumps, rows)))
            assert not feed.run("source.schema=table").set_aside
            feeds.append(feed)
        assert all(re.search(r"[0-9a-f]{12}\.parquet$", path) for path in paths(feeds[0]))
        return feeds

    return load


def paths(feed):
    return [row.file_path for row in feed.sql("SELECT file_path FROM {t}.files")]


def same(feeds, query):
    direct, spark = (sorted(map(repr, feed.sql(query))) for feed in feeds)
    assert direct == spark
    return direct


def metrics(feed):
    (task,) = feed.iceberg().scan().plan_files()
    return {name: dict(getattr(task.file, name)) for name in METRICS}, set(task.file.column_sizes)


def footer(feed):
    return pq.read_metadata(local_path(paths(feed)[0]))


@pytest.mark.both_engines
def test_rows_field_ids_and_statistics_are_those_of_sparks_own_file(load_both):
    direct, spark = feeds = load_both()
    assert len(same(feeds, "SELECT to_json(struct(*)) FROM {t}")) == len(ROWS)
    assert repr(direct.iceberg().scan().to_arrow()) == repr(spark.iceberg().scan().to_arrow())
    assert metrics(direct) == metrics(spark)
    ids = [re.findall(r"(\w+) (\S+) field_id=(\d+)", str(footer(feed).schema)) for feed in feeds]
    assert ids[0] == ids[1] != []
    same(feeds, "SELECT min(f), max(f), min(d), count(d), max(d38), min(day) FROM {t}")
    assert math.isnan(direct.sql("SELECT max(d) AS top FROM {t}")[0].top)


@pytest.mark.both_engines
@pytest.mark.long
@pytest.mark.parametrize(
    "partitions",
    [
        "id, big, ok, s, raw, day, ts, wall, d9, d38, `Order ID`, inner.n",
        "year(day), year(ts), year(wall), bucket(16, id), bucket(7, big), truncate(10, id)",
        "month(day), month(ts), month(wall), bucket(5, s), bucket(5, raw), truncate(2, s)",
        "day(day), day(ts), day(wall), bucket(9, d9), bucket(9, d38), truncate(50, d9)",
        "hour(ts), hour(wall), bucket(3, day), bucket(3, ts), bucket(3, wall), truncate(1, raw)",
    ],
)
def test_partition_values_are_sparks_for_every_transform(load_both, partitions):
    feeds = load_both(f"PARTITIONED BY ({partitions})")
    assert len(same(feeds, "SELECT to_json(partition), record_count FROM {t}.files")) >= 3
    same(feeds, "SELECT to_json(struct(*)) FROM {t}")


def test_spark_and_pyiceberg_prune_by_partition_and_by_bounds(feed):
    feed.set("""
        source.file.max_files_per_trigger = 1
        source.schema += { name: at, type: timestamp }
        destination.partitions = [day(at), bucket(4, note)]
    """)
    for id_, day in enumerate(["05", "06", "06"]):
        feed.write(str(id_), json.dumps({"id": id_, "note": "n", "at": f"2026-01-{day} 10:00:00"}))
    feed.run()
    first = next(path for path in paths(feed) if "/at_day=2026-01-05/note_bucket=" in path)
    # With the file gone, only a query that prunes it can succeed.
    os.remove(local_path(first))
    for condition, ids in {"at >= '2026-01-06T00:00:00+00:00'": [1, 2], "id = 2": [2]}.items():
        scan = feed.iceberg().scan(condition)
        assert len(list(scan.plan_files())) == len(ids)
        assert sorted(scan.to_arrow()["id"].to_pylist()) == ids
        assert sorted(row.id for row in feed.sql(f"SELECT id FROM {{t}} WHERE {condition}")) == ids


def test_metrics_modes_codec_and_layout_follow_the_tables_properties(load_both, tmp_path):
    direct, spark = load_both(f"""TBLPROPERTIES (
        'write.metadata.metrics.default' = 'counts', 'write.metadata.metrics.column.s' = 'full',
        'write.metadata.metrics.column.raw' = 'truncate(1)',
        'write.metadata.metrics.column.d' = 'none',
        'write.parquet.compression-codec' = 'snappy', 'write.data.path' = '{tmp_path}/elsewhere',
        'write.object-storage.enabled' = 'true',
        'write.parquet.bloom-filter-enabled.column.s' = 'true')""")
    assert metrics(direct) == metrics(spark)
    group = footer(direct).row_group(0)
    columns = [group.column(index) for index in range(group.num_columns)]
    assert {column.compression for column in columns} == {"SNAPPY"}
    assert [c.path_in_schema for c in columns if c.bloom_filter_offset] == ["s"]
    assert re.match(rf"{tmp_path}/elsewhere/([01]{{4}}/){{3}}[01]{{8}}/default/", paths(direct)[0])
    assert [row.id for row in direct.sql("SELECT id FROM {t} WHERE s = 'a/b c%=é'")] == [-7]


def test_files_and_row_groups_keep_to_their_target_sizes(feed):
    feed.set("""destination.properties {
        write.parquet.page-version = v2
        write.target-file-size-bytes = 60000, write.parquet.row-group-size-bytes = 20000 }""")
    feed.upload("a", range(90_000))
    feed.run()
    files = [task.file for task in feed.iceberg().scan().plan_files()]
    assert len(files) > 2
    assert max(file.file_size_in_bytes for file in files) < 80_000
    assert max(len(file.split_offsets) for file in files) > 2
    assert [row.id for row in feed.sql("SELECT id FROM {t} ORDER BY id")] == list(range(90_000))


def test_a_value_too_long_for_the_footer_is_not_pruned_away(feed):
    feed.set("destination.properties.write.parquet.row-group-size-bytes = 1")
    feed.write("a", '{"id": 1, "note": "a"}\n' + json.dumps({"id": 2, "note": "€" * 9000}))
    feed.run()
    assert [row.id for row in feed.sql("SELECT id FROM {t} WHERE note > 'b'")] == [2]


@pytest.mark.spark
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("WRITE ORDERED BY id", "it has a sort order"),
        (
            "SET TBLPROPERTIES ('write.format.default' = 'avro')",
            "the table's files are not Parquet",
        ),
        ("ADD PARTITION FIELD x", "of the table's partition field x"),
    ],
)
def test_what_python_cannot_honour_goes_through_spark(feed, caplog, change, reason):
    feed.sql("CREATE TABLE {t} (id INT, note STRING, x DOUBLE) USING iceberg")
    feed.sql(f"ALTER TABLE {{t}} {change}")
    feed.upload("a", [2, 1])
    feed.run()
    assert sorted(row.id for row in feed.sql("SELECT id FROM {t}")) == [1, 2]
    assert f"because {reason}" in caplog.text


@pytest.mark.spark
def test_a_uuid_column_takes_only_uuids(feed):
    catalog = feed.engine().catalog
    catalog.create(feed.table, Struct((Field("id", UUID),)), (), {}, None)
    good = "0f8fad5b-d9cb-469f-a165-70867728950e"
    feed.upload("a", [good.upper(), "x"])
    feed.run("source.schema=table")
    assert ([row.id for row in feed.sql("SELECT id FROM {t}")], feed.rejected_ids()) == (
        [good],
        ["x"],
    )


@pytest.mark.parametrize(
    ("way", "version"), [("local", 1), ("spark", 1), ("spark", 3), ("writer", 1), ("writer", 3)]
)
def test_other_format_versions_and_a_dropped_partition_field(either_way, version):
    feed = either_way.set(
        f"destination {{ properties.format-version = {version}, partitions = [id] }}"
    )
    feed.upload("a", [1])
    feed.run()
    feed.sql("ALTER TABLE {t} DROP PARTITION FIELD id")
    feed.upload("b", [2])
    feed.run()
    assert sorted(row.id for row in feed.sql("SELECT id FROM {t}")) == [1, 2]
    assert feed.iceberg().format_version == version


def test_a_long_value_is_cut_between_its_characters_in_a_folders_name(feed):
    feed.set("destination.partitions = [note]").send_records("a", {"id": 1, "note": "東" * 14})
    feed.run()
    assert unquote(feed.data_files()[0].split("/")[-2], errors="strict") == "note=" + "東" * 12
