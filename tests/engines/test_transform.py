"""`transform.where` and `transform.sql`."""

import json
import re

import pytest

from icefeed.errors import ConfigError

pytestmark = [pytest.mark.spark, pytest.mark.both_formats]

COUNTS = ("file", "rows_loaded", "rows_filtered", "rows_rejected")


def with_sql(feed, query):
    return feed.set(f'transform.sql = """{query}"""')


def test_where_leaves_rows_out_and_the_ledger_counts_them(feed, caplog):
    feed.set("""transform.where = "id % 2 = 0 AND note IS DISTINCT FROM '${x}' -- even" """)
    feed.upload("a", [1, 2, 3, 4, "x", None])
    feed.upload("b", [5])
    feed.send_records("c", {"id": 6, "note": "${x}"}, {"id": 8, "note": "kept"})
    feed.run()
    assert (feed.ids(), feed.rejected_ids()) == ([2, 4, 8], ["x"])
    assert feed.ledger(*COUNTS) == [("a", 2, 3, 1), ("b", 0, 1, 0), ("c", 1, 1, 0)]
    assert "3 rows (5 more filtered out)" in caplog.text
    assert feed.run().file_count == 0


@pytest.mark.platform
def test_sql_joins_a_table_as_it_stands_at_each_batch(feed):
    feed.sql("CREATE TABLE {t}_names (id INT, name STRING) USING {format}")
    feed.sql("INSERT INTO {t}_names VALUES (1, 'one'), (1, 'uno')")
    with_sql(feed, f"SELECT b.id * 10 AS id, name FROM batch b JOIN {feed.table}_names USING (id);")
    job = feed.set("destination.lineage = true").job()
    first = feed.upload("a", [1, 2])
    job.drain()
    feed.sql("INSERT INTO {t}_names VALUES (3, 'three')")
    second = feed.upload("b", [3])
    job.drain()
    assert feed.arrow().column_names == ["id", "name", "_source_file", "_loaded_at"]
    assert sorted((row["id"], row["name"], row["_source_file"]) for row in feed.rows()) == [
        (10, "one", f"file://{first}"),
        (10, "uno", f"file://{first}"),
        (30, "three", f"file://{second}"),
    ]
    assert feed.ledger(*COUNTS) == [("a", 1, 1, 0), ("b", 1, 0, 0)]


@pytest.mark.platform
@pytest.mark.long
@pytest.mark.iceberg_only
@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("SELECT DISTINCT id FROM batch", [(1, "b"), (2, "a")]),
        ("SELECT sum(id) AS id FROM batch GROUP BY id HAVING count(*) > 1", [(2, "b")]),
        ("SELECT count(*) AS id FROM batch WHERE id > 9", []),
        (
            "WITH x AS (SELECT id FROM batch WHERE id = 2) SELECT * FROM x UNION ALL "
            "SELECT id + 1 FROM x ORDER BY id",
            [(2, "a"), (3, "a")],
        ),
        ("SELECT explode(array(id, -id)) AS id FROM batch WHERE id = 2", [(-2, "a"), (2, "a")]),
        (
            "SELECT id FROM (SELECT *, row_number() OVER (PARTITION BY id ORDER BY _source_file) n "
            "FROM batch) WHERE n = 1",
            [(1, "a"), (2, "a")],
        ),
        ("SELECT x.id FROM batch x JOIN batch y ON x.id = y.id + 1", [(2, "a"), (2, "a")]),
        (
            "SELECT b.id FROM VALUES (2) v(id) RIGHT JOIN batch b ON v.id = b.id "
            "WHERE b.id NOT IN (SELECT 1)",
            [(2, "a")],
        ),
    ],
)
def test_each_row_of_a_query_is_traced_to_its_file(feed, query, rows):
    with_sql(feed, query).set("destination.lineage = true")
    feed.upload("a", [1, 2], modified=1)
    feed.upload("b", [1], modified=2)
    feed.run()
    assert sorted((row["id"], row["_source_file"][-1]) for row in feed.rows()) == rows


@pytest.mark.iceberg_only
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("transform.where=idd > 1", r"transform\.where: .*`idd` cannot be resolved.*`id`"),
        ("transform.where=id >", r"transform\.where: .*Syntax error"),
        ("transform.where=id", r"transform\.where: .*BOOLEAN|transform\.where: .*boolean"),
        ("transform.where=true) OR (false", r"transform\.where: .*Syntax error"),
        (
            "transform.sql=SELECT * FROM batch JOIN nope",
            r"transform\.sql: .*`nope` cannot be found",
        ),
        ("transform.sql=DROP TABLE x", r"transform\.sql: .*Syntax error"),
        ("transform.sql=FROM batch INSERT INTO x SELECT *", r"transform\.sql: .*Syntax error"),
        ("transform.sql=WITH b AS (SELECT 1) INSERT INTO x TABLE b", "Syntax error"),
        ("transform.sql=SELECT 1 AS id", "does not select from `batch`"),
        ("transform.sql=SELECT *, id FROM batch", "2 columns named 'id'"),
        ("transform.sql=SELECT id FROM batch UNION SELECT 1", "UNION with a part that does not"),
        ("transform.sql=SELECT id FROM batch FULL JOIN range(1) USING (id)", "FULL OUTER JOIN"),
        ("transform.sql=SELECT id FROM batch EXCEPT SELECT id FROM batch", "uses EXCEPT"),
        ("transform.sql=SELECT INTERVAL 1 DAY AS i FROM batch", "'i' has the type interval"),
        ("transform.sql=SELECT id, NULL AS n FROM batch", "a NULL needs a CAST"),
    ],
)
def test_a_mistake_is_reported_at_the_start_and_nothing_is_created(feed, setting, message):
    with pytest.raises(ConfigError, match=message):
        feed.job(setting)
    assert re.search(message, feed.check(setting))
    assert not feed.exists()


@pytest.mark.platform
@pytest.mark.parametrize("is_ansi", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_result_that_the_table_cannot_hold_rejects_its_record_with_the_original_text(
    feed, is_ansi
):
    feed.set(f"spark.sql.ansi.enabled = {str(is_ansi).lower()}")
    feed.sql("CREATE TABLE {t} (ID INT, note STRING NOT NULL, other DATE) USING {format}")
    feed.set("source { schema = table, fields = [{ name: factor, type: bigint }] }")
    with_sql(feed, "SELECT id * factor AS id, upper(note) AS note FROM batch WHERE factor > 0")
    lines = [
        '{"id": 1, "factor": 2, "note": "a"}',
        '{"id": "x"}',
        '{"id": 3,   "factor": 3000000000, "note": "b"}',
        '{"id": 4, "factor": 1}',
        '{"id": 5, "factor": 0}',
    ]
    feed.write("a", "\n".join(lines))
    feed.run("destination.rejects.keep_text=true")
    assert feed.rows() == [{"ID": 2, "note": "A", "other": None}]
    assert sorted((r["line"], r["field"], r["record"]) for r in feed.rows("_rejects")) == [
        (2, "ID", lines[1]),
        (3, "ID", lines[2]),
        (4, "note", lines[3]),
    ]
    assert feed.ledger(*COUNTS) == [("a", 1, 1, 3)]
    with pytest.raises(ConfigError, match=r"'ID' is string .* CAST it in transform\.sql"):
        feed.job("transform.sql=SELECT note AS id, note FROM batch")


def test_an_inferred_schema_is_kept_apart_from_the_tables_and_can_grow(feed):
    feed.set("source { schema = infer, new_fields = add, bad_rows = rescue }")
    with_sql(feed, "SELECT * EXCEPT (secret, _rescued_data), length(secret) AS n FROM batch")
    first = feed.send_records("a", {"id": 1, "secret": "abc"})
    feed.run()
    first.unlink()
    feed.send_records("b", {"id": 2, "secret": 12, "a.b`${c}": "new"}, {"id": "x", "secret": ""})
    feed.run()
    assert feed.by_id("n", "a.b`${c}", "_rescued_data") == {
        1: (3, None, None),
        2: (2, "new", None),
        None: (0, None, json.dumps({"id": "x"}, separators=(",", ":"))),
    }
    assert "secret" not in feed.arrow().column_names
