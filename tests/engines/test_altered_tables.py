"""A table that Spark has altered is loaded rightly by the local engine, or handed to Spark.

The cases follow Iceberg's pages on Spark's DDL, writes and procedures, and on table properties.
After each, a job appends, replaces a file, undoes a file and maintains. Spark is the only reader.
"""

import base64
import json
import math
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import reduce
from operator import and_

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import DataFrame
from pyspark.sql.functions import col, lit
from pyspark.sql.pandas.types import to_arrow_schema

from icefeed.errors import IcefeedError
from tests.support.metadata import delete_by_equality

pytestmark = pytest.mark.with_sql

COLUMNS = """
    id int NOT NULL, note string, n int, f float, price decimal(5,2), at timestamp, day date,
    raw binary, ok boolean, s struct<a: int, b: string>, items array<struct<x: int, y: string>>,
    tags map<string, struct<v: int, w: string>>"""


@dataclass
class Case:
    statements: tuple
    """Each is SQL, or a function of the feed."""
    made: str
    """The clauses with which the table is created."""
    spark_from: str | None
    """The first step that the local engine must hand over, if any."""


def case(*statements, made="", spark_from=None):
    return Case(statements, made, spark_from)


def alter(*clauses):
    return [f"ALTER TABLE {{t}} {clause}" for clause in clauses]


def properties(settings):
    return f"TBLPROPERTIES ({', '.join(f'{key!r} = {value!r}' for key, value in settings.items())})"


def setting(settings):
    return f"ALTER TABLE {{t}} SET {properties(settings)}"


def call(procedure, *arguments):
    return f"CALL icefeed.system.{procedure}({', '.join(['table => {name}', *arguments])})"


def partitioned_by(*fields):
    return [*alter(*(f"ADD PARTITION FIELD {field}" for field in fields)), INSERT]


def adding_files(with_ids):
    """Returns a step that adds files whose partition's value is only in their folder's name."""

    def add(feed):
        metadata = {"PARQUET:field_id": "1"} if with_ids else None
        schema = pa.schema([pa.field("id", pa.int32(), False, metadata)])
        folder = feed.folder / "theirs" / "note=x"
        folder.mkdir(parents=True)
        for id_ in (901, 902):
            pq.write_table(pa.table({"id": [id_]}, schema), folder / f"{id_}.parquet")
        run_sql(feed, call("add_files", f"source_table => '`parquet`.`{folder.parent}`'"))

    return add


def staged_for_audit(feed):
    feed.session.conf.set("spark.wap.id", "audit")
    try:
        feed.sql(INSERT)
    finally:
        feed.session.conf.unset("spark.wap.id")


def cherry_picked(feed):
    (staged,) = (one for one in feed.iceberg().snapshots() if one.summary["wap.id"])
    run_sql(feed, call("cherrypick_snapshot", f"snapshot_id => {staged.snapshot_id}"))


def rolled_back(feed):
    run_sql(
        feed,
        call("rollback_to_snapshot", f"snapshot_id => {feed.iceberg().history()[-2].snapshot_id}"),
    )


def loaded_again(feed):
    with pytest.raises(IcefeedError, match="was rolled back"):
        feed.run()
    feed.reload()
    assert sorted(read(feed)) == [1, 2, 3, 4, 5, 6]


def not_loaded_again(feed):
    """The table may still hold the rows, so `reload` refuses, and names the way back."""
    with pytest.raises(IcefeedError, match="Undo the rollback"):
        feed.reload()
    with pytest.raises(IcefeedError, match="was rolled back") as refusal:
        feed.run()
    feed.sql(re.search(r"CALL .*?\)", str(refusal.value))[0])
    assert sorted(read(feed)) == [1, 2, 3, 4, 5, 6]


def with_a_new_field(feed):
    feed.run("source.schema = [{ name: id, type: int }, { name: added, type: bigint }]")


INSERT = "INSERT INTO {t} (id, note, n, at) VALUES (900, 'theirs', 9, timestamp '2020-02-02')"
DELETE = "DELETE FROM {t} WHERE id = 5"
DELETE_FROM_TWO_FILES = "DELETE FROM {t} WHERE id % 100 IN (4, 6)"
UPDATE = "UPDATE {t} SET note = 'updated', n = -1 WHERE id IN (2, 3, 6)"
MERGE = """MERGE INTO {t} t USING (SELECT 4 AS id UNION SELECT 900) u ON t.id = u.id
    WHEN MATCHED THEN UPDATE SET note = 'merged' WHEN NOT MATCHED THEN INSERT (id) VALUES (u.id)"""
MERGE_ON_READ = {f"write.{kind}.mode": "merge-on-read" for kind in ("delete", "update", "merge")}
DELETES_BY_PARTITION = MERGE_ON_READ | {"write.delete.granularity": "partition"}
VERSION_1 = properties({"format-version": "1"})
BY_NOTE = "PARTITIONED BY (note)"
DROP_NOTE = alter("DROP PARTITION FIELD note", "DROP COLUMN note")
REWRITE_ALL = "options => map('rewrite-all', 'true')"

IN_CI = {
    "columns are renamed, moved, widened, dropped and added again": case(
        *alter(
            "RENAME COLUMN note TO remark",
            "RENAME COLUMN s.b TO c",
            "ALTER COLUMN day FIRST",
            "ALTER COLUMN n TYPE bigint",
            "ALTER COLUMN items.element.x TYPE bigint",
            "DROP COLUMNS price, tags.value.w",
            "ADD COLUMNS (price string, tags.value.w date)",
        )
    ),
    "a partition and its column are dropped, beside delete files in snappy manifests": case(
        setting(MERGE_ON_READ | {"write.manifest.compression-codec": "snappy"}),
        DELETE,
        *DROP_NOTE,
        made=BY_NOTE,
    ),
    "files with field ids are added": case(adding_files(with_ids=True), made=BY_NOTE),
    "equality deletes": case(lambda feed: delete_by_equality(feed, 5), spark_from="append"),
}

LONG = {
    "nested columns are added": case(
        *alter(
            "ADD COLUMNS (s.c struct<d: date> FIRST, items.element.z double, tags.value.u bigint)",
            "ADD COLUMNS (more array<map<string, int>> COMMENT 'new' AFTER id, ntz timestamp_ntz)",
        )
    ),
    "two columns swap names": case(
        *alter("RENAME COLUMN n TO x", "RENAME COLUMN note TO n", "RENAME COLUMN x TO note")
    ),
    "nested columns are renamed and moved": case(
        *alter(
            "RENAME COLUMN s TO t",
            "ALTER COLUMN t.b FIRST",
            "RENAME COLUMN items.element.y TO z",
            "ALTER COLUMN tags.value.v AFTER w",
        )
    ),
    "names need quotes": case(
        *alter("RENAME COLUMN note TO `a.b c`", "RENAME COLUMN n TO `1st-é`"),
        *alter("ADD PARTITION FIELD `1st-é`"),
        UPDATE.replace("note =", "`a.b c` =").replace(" n =", " `1st-é` ="),
    ),
    "every type is widened": case(
        *alter(
            "ALTER COLUMN id TYPE bigint",
            "ALTER COLUMN f TYPE double",
            "ALTER COLUMN price TYPE decimal(30,2)",
            "ALTER COLUMN s.a TYPE bigint",
            "ALTER COLUMN tags.value.v TYPE bigint",
        )
    ),
    "partition columns are widened": case(
        setting({"commit.manifest.min-count-to-merge": "2"}),
        *alter("ALTER COLUMN n TYPE bigint", "ALTER COLUMN price TYPE decimal(30,2)"),
        made="PARTITIONED BY (n, price, bucket(4, n), truncate(10, price))",
    ),
    "a struct loses all that its files hold": case(
        *alter("ADD COLUMNS (s.c int, items.element.z int)"),
        *alter("DROP COLUMNS s.a, s.b, items.element.x, items.element.y"),
    ),
    "NOT NULL and comments change": case(
        *alter("ALTER COLUMN id DROP NOT NULL", "ALTER COLUMN note COMMENT 'a note'"),
        with_a_new_field,
    ),
    "identifier fields": case(*alter("SET IDENTIFIER FIELDS id"), with_a_new_field),
    "identifier fields are dropped": case(
        *alter("SET IDENTIFIER FIELDS id", "DROP IDENTIFIER FIELDS id")
    ),
    "identity partitions": case(*partitioned_by("note", "n", "price", "at", "day", "ok")),
    "a binary partition": case(*partitioned_by("raw", "truncate(2, raw)", "bucket(2, raw)")),
    "nested partitions": case(*partitioned_by("s.a", "truncate(1, s.b)")),
    "buckets": case(
        *partitioned_by(*(f"bucket(7, {c})" for c in ("id", "note", "price", "at", "day")))
    ),
    "truncations": case(
        *partitioned_by("truncate(2, note)", "truncate(4, n)", "truncate(50, price)")
    ),
    "years and months": case(*partitioned_by("year(at)", "month(day) AS m")),
    "days": case(*partitioned_by("day(at)", "day(day) AS d")),
    "hours": case(*partitioned_by("hour(at)", "year(day)")),
    "partitions by lineage": case(*partitioned_by("_source_file")),
    "a float partition": case(*partitioned_by("f"), spark_from="append"),
    "a float partition is dropped": case(
        *partitioned_by("f"), UPDATE, *alter("DROP PARTITION FIELD f")
    ),
    "a partition field is replaced": case(
        *alter("REPLACE PARTITION FIELD at_day WITH hour(at) AS h"),
        INSERT,
        made="PARTITIONED BY (day(at))",
    ),
    "a partition's column is renamed": case(*alter("RENAME COLUMN note TO remark"), made=BY_NOTE),
    "a dropped partition's name comes back": case(
        *DROP_NOTE, *alter("ADD COLUMN note int"), with_a_new_field, made=BY_NOTE
    ),
    "a dropped partition's schema has expired": case(
        *DROP_NOTE,
        "INSERT INTO {t} (id) VALUES (900)",
        call(
            "expire_snapshots",
            "older_than => timestamp '2999-01-01'",
            "clean_expired_metadata => true",
        ),
        made=BY_NOTE,
    ),
    "a sort order": case(*alter("WRITE ORDERED BY n DESC NULLS LAST"), spark_from="append"),
    "a local sort order": case(
        *alter("WRITE DISTRIBUTED BY PARTITION LOCALLY ORDERED BY n"),
        made=BY_NOTE,
        spark_from="append",
    ),
    "a sort order and its column are dropped": case(
        *alter("WRITE ORDERED BY f"), INSERT, *alter("WRITE UNORDERED", "DROP COLUMN f")
    ),
    "a distribution": case(*alter("WRITE DISTRIBUTED BY PARTITION"), made=BY_NOTE),
    "version 1": case(UPDATE, with_a_new_field, made=f"{BY_NOTE} {VERSION_1}"),
    "version 1 keeps dropped partitions as void": case(
        *alter("DROP PARTITION FIELD id", "DROP PARTITION FIELD note", "ADD PARTITION FIELD ok"),
        made=f"PARTITIONED BY (id, note) {VERSION_1}",
    ),
    "version 1 drops a partition's column": case(*DROP_NOTE, made=f"{BY_NOTE} {VERSION_1}"),
    "version 1 becomes 2": case(
        INSERT,
        setting({"format-version": "2", "commit.manifest.min-count-to-merge": "2"} | MERGE_ON_READ),
        DELETE,
        made=VERSION_1,
    ),
    "version 3": case(
        setting({"format-version": "3"} | MERGE_ON_READ), DELETE, spark_from="append"
    ),
    "branches and tags": case(
        *alter(
            "CREATE TAG kept RETAIN 7 DAYS",
            "CREATE BRANCH work WITH SNAPSHOT RETENTION 2 SNAPSHOTS",
            "CREATE OR REPLACE BRANCH main WITH SNAPSHOT RETENTION 100 SNAPSHOTS 365 DAYS",
        ),
        INSERT.replace("{t}", "{t}.branch_work"),
    ),
    "a branch is published": case(
        *alter("CREATE BRANCH work"),
        INSERT.replace("{t}", "{t}.branch_work"),
        call("fast_forward", "branch => 'main'", "to => 'work'"),
        *alter("DROP BRANCH work"),
    ),
    "a write waits for its audit": case(setting({"write.wap.enabled": "true"}), staged_for_audit),
    "a write is cherry-picked": case(
        setting({"write.wap.enabled": "true"}), staged_for_audit, DELETE, cherry_picked
    ),
    "a write is published, and orphans are removed": case(
        setting({"write.wap.enabled": "true"}),
        staged_for_audit,
        call("publish_changes", "wap_id => 'audit'"),
        call("remove_orphan_files"),
    ),
    "another's write is rolled back": case(UPDATE, rolled_back),
    "a batch is rolled back": case(rolled_back, loaded_again),
    "copy-on-write": case(DELETE, UPDATE, MERGE),
    "merge-on-read": case(setting(MERGE_ON_READ), DELETE, UPDATE, MERGE),
    "delete files of a whole partition are rewritten": case(
        setting(DELETES_BY_PARTITION),
        DELETE,
        UPDATE,
        call("rewrite_position_delete_files", REWRITE_ALL),
        made="PARTITIONED BY (ok)",
    ),
    "rows are deleted in a partition whose column is then dropped": case(
        setting(DELETES_BY_PARTITION),
        DELETE_FROM_TWO_FILES,
        *alter("DROP PARTITION FIELD ok", "DROP COLUMN ok"),
        made="PARTITIONED BY (ok)",
    ),
    "Java forgets a dropped partition's values for data files, but not for a delete file": case(
        setting(DELETES_BY_PARTITION),
        DELETE_FROM_TWO_FILES,
        *alter("DROP PARTITION FIELD ok", "DROP COLUMN ok"),
        "INSERT INTO {t} (id) VALUES (900)",
        made="PARTITIONED BY (ok)",
    ),
    "rows are deleted in a partition of NaN": case(
        *alter("ADD PARTITION FIELD f"),
        "UPDATE {t} SET f = float('nan') WHERE id IN (3, 4)",
        "UPDATE {t} SET f = float('nan') WHERE id IN (5, 6)",
        setting(DELETES_BY_PARTITION),
        DELETE_FROM_TWO_FILES,
        *alter("DROP PARTITION FIELD f"),
    ),
    "delete files in Avro": case(
        setting(MERGE_ON_READ | {"write.delete.format.default": "avro"}),
        UPDATE,
        spark_from="replace",
    ),
    "rows are overwritten": case("INSERT OVERWRITE {t} SELECT * FROM {t} WHERE id <> 5"),
    "the table is truncated": case("TRUNCATE TABLE {t}"),
    "the table is replaced by an empty one": case(
        f"REPLACE TABLE {{t}} ({COLUMNS}) USING iceberg PARTITIONED BY (ok)", loaded_again
    ),
    "the table is replaced by its own rows": case(
        "REPLACE TABLE {t} USING iceberg PARTITIONED BY (ok) AS SELECT * FROM {t}",
        not_loaded_again,
    ),
    "files without field ids are added": case(
        adding_files(with_ids=False), with_a_new_field, made=BY_NOTE, spark_from="replace"
    ),
    "data files are rewritten": case(call("rewrite_data_files", REWRITE_ALL)),
    "data files are sorted": case(
        call(
            "rewrite_data_files", "strategy => 'sort'", "sort_order => 'zorder(n, id)'", REWRITE_ALL
        )
    ),
    "manifests are rewritten": case(call("rewrite_manifests"), made=BY_NOTE),
    "snapshots expire": case(
        INSERT, call("expire_snapshots", "older_than => timestamp '2999-01-01'")
    ),
    "statistics": case(call("compute_table_stats"), call("compute_partition_stats"), made=BY_NOTE),
    "ORC is the default": case(
        setting({"write.format.default": "orc"}), UPDATE, spark_from="append"
    ),
    **{
        f"some files are {kind}": case(
            setting({"write.format.default": kind}),
            UPDATE,
            *alter("UNSET TBLPROPERTIES ('write.format.default')"),
            spark_from="replace",
        )
        for kind in ("orc", "avro")
    },
    **{
        f"the codec {codec}": case(
            setting(
                {
                    "write.parquet.compression-codec": codec,
                    "write.avro.compression-codec": codec,
                    "write.manifest.compression-codec": codec,
                }
            ),
            UPDATE,
        )
        for codec in ("gzip", "zstd", "snappy", "uncompressed")
    },
    "the codec lz4": case(setting({"write.parquet.compression-codec": "lz4"}), spark_from="append"),
    "small pages, bloom filters and few metrics": case(
        setting(
            {
                "write.parquet.page-version": "v2",
                "write.parquet.compression-level": "3",
                "write.parquet.page-row-limit": "1",
                "write.parquet.row-group-size-bytes": "100",
                "write.target-file-size-bytes": "1000",
                "write.parquet.stats-enabled.column.n": "false",
                "write.metadata.metrics.default": "none",
                "write.metadata.metrics.column.note": "truncate(1)",
                "write.metadata.metrics.column.s.a": "counts",
                **{
                    f"write.parquet.bloom-filter-enabled.column.{column}": "true"
                    for column in ("id", "note", "price", "at", "raw", "ok", "s.b")
                },
            }
        ),
    ),
    "metadata is compressed and pruned": case(
        setting(
            {
                "write.metadata.compression-codec": "gzip",
                "write.metadata.previous-versions-max": "1",
                "write.metadata.delete-after-commit.enabled": "true",
                "commit.manifest-merge.enabled": "false",
                "compatibility.snapshot-id-inheritance.enabled": "true",
                "write.summary.partition-limit": "10",
                "gc.enabled": "false",
            }
        ),
        INSERT,
    ),
    "files go to other folders": case(
        setting(
            {
                "write.object-storage.enabled": "true",
                "write.data.path": "{folder}/elsewhere/data",
                "write.metadata.path": "file://{folder}/elsewhere/metadata",
            }
        ),
        setting(MERGE_ON_READ),
        UPDATE,
        made=BY_NOTE,
    ),
    "the table's location changes": case(*alter("SET LOCATION 'file://{folder}/moved'"), INSERT),
}


def value_of(kind, id_):
    """Returns a value of this Arrow type that depends on the row's id."""
    if pa.types.is_struct(kind):
        return {field.name: value_of(field.type, id_ + n) for n, field in enumerate(kind)}
    if pa.types.is_map(kind):
        return {f"k{id_}": value_of(kind.item_type, id_)}
    if pa.types.is_list(kind):
        return [value_of(kind.value_type, id_), None]
    if pa.types.is_timestamp(kind):
        moment = datetime(1969, 12, 28, 1, 2, 3, 4, UTC) + timedelta(hours=25 * id_)
        return moment if kind.tz else moment.replace(tzinfo=None)
    if pa.types.is_decimal(kind):
        return Decimal(id_ * 25 - 101).scaleb(-2)
    return {
        pa.int32(): id_ - 5,
        pa.int64(): id_ * 2**33,
        pa.float32(): id_ / 4,
        pa.float64(): id_ / 10,
        pa.bool_(): id_ % 2 == 0,
        pa.string(): f"é/{id_ % 3}",
        pa.binary(): bytes([255, id_, 0]),
        pa.date32(): date(1969, 12, 28) + timedelta(id_),
    }[kind]


def send(feed, name, *ids, modified=None):
    """Writes a file for the table's columns, and returns the rows that it must become."""
    columns = to_arrow_schema(feed.session.table(feed.name).schema)
    schema = pa.schema(field for field in columns if not field.name.startswith("_"))
    records = [
        {field.name: value_of(field.type, id_) for field in schema} | {"id": id_} for id_ in ids
    ]

    def as_text(value):
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    feed.write(name, "".join(json.dumps(one, default=as_text) + "\n" for one in records), modified)
    return {row["id"]: row for row in pa.Table.from_pylist(records, schema).to_pylist()}


def read(feed):
    rows = feed.through_spark().to_pylist()
    by_id = {row["id"]: {k: v for k, v in row.items() if not k.startswith("_")} for row in rows}
    for row in by_id.values():
        if row.get("f") and math.isnan(row["f"]):
            row["f"] = "NaN"  # So that it equals itself.
    assert len(by_id) == len(rows), "an id is in the table twice"
    return by_id


def found_by_their_values(feed, *rows):
    """Returns the ids that Spark finds when it filters on each row's values.

    It then passes over files by their partitions, bounds and bloom filters.
    """
    table = feed.session.table(feed.name)
    found = []
    for row in rows:
        equal = [
            col(f"`{name}`") == lit(value).cast(table.schema[name].dataType)
            for name, value in row.items()
            if value is not None and not isinstance(value, dict | list)
        ]
        found.append(table.where(reduce(and_, equal)).select("id"))
    return sorted(one.id for one in reduce(DataFrame.union, found).collect())


def run_sql(feed, text):
    return feed.sql(text.replace("{name}", f"'{feed.name}'").replace("{folder}", str(feed.folder)))


@pytest.mark.parametrize(
    "name", [*IN_CI, *(pytest.param(name, marks=pytest.mark.long) for name in LONG)]
)
def test_a_job_goes_on_rightly_after(feed, caplog, name):
    chosen = (IN_CI | LONG)[name]
    feed.set(
        "engine = auto",
        "source { schema = table, file { include_existing = true, on_overwrite = replace } }",
        "destination.lineage = true",
    )
    feed.sql(f"CREATE TABLE {{t}} ({COLUMNS}) USING iceberg {chosen.made}")
    send(feed, "replaced", 1, 2, modified=1)
    send(feed, "kept", 5, 6)
    feed.run()
    send(feed, "undone", 3, 4)
    feed.run()
    for statement in chosen.statements:
        if callable(statement):
            statement(feed)
        else:
            run_sql(feed, statement)
    expected = read(feed)
    on_spark = []

    def step(label, action):
        caplog.clear()
        action()
        if "The engine is Spark" in caplog.text:
            on_spark.append(label)

    expected |= send(feed, "appended", 7, 8)
    step("append", feed.run)
    expected |= send(feed, "replaced", 9)
    step("replace", feed.run)
    step("undo", lambda: feed.undo("undone"))
    expected = {id_: row for id_, row in expected.items() if id_ not in (1, 2, 3, 4)}
    assert read(feed) == expected

    step("maintain", lambda: feed.maintain("destination.maintenance.max_snapshots=1"))
    assert read(feed) == expected
    ids = [id_ for id_ in (6, 7) if id_ in expected]
    assert found_by_their_values(feed, *(expected[id_] for id_ in ids)) == ids
    assert next(iter(on_spark), None) == chosen.spark_from
    feed.sql("INSERT INTO {t} (id) VALUES (1000)")  # Java's writer, too, accepts what was left.
