"""`type: variant` in Iceberg's and Delta's tables, beside the other features."""

import json
import os
import subprocess
import sys
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest

from icefeed.errors import ConfigError
from tests.support.platforms import OWN_ICEBERG, needs_variant

pytestmark = [
    pytest.mark.spark,
    pytest.mark.both_formats,
    needs_variant,
]

SCHEMA = "source.schema = [{ name: id, type: int }, { name: note, type: variant }]"
AS_JSON = SCHEMA.replace("variant", "json")
UPSERT = "destination { mode = upsert, keys = id }"


@pytest.fixture
def feed(feed):
    if feed.format == "iceberg" and os.environ.get(OWN_ICEBERG) == "4.0.5":
        with pytest.raises(ConfigError, match=r"Iceberg 1\.11 or later"):
            feed.set(SCHEMA).run()
        pytest.skip("Iceberg 1.10 is refused")
    return feed.set(SCHEMA)


def exact(text):
    return text and json.loads(text, parse_float=Decimal)


def send(feed, name, notes, modified=None):
    """Writes a record for each id, with this JSON text as its note."""
    lines = (f'{{"id": {id_}, "note": {note}}}\n' for id_, note in notes.items())
    feed.write(name, "".join(lines), modified)


def stored(feed, where="true"):
    """Returns each id's note, as Spark reads it."""
    rows = feed.sql(f"SELECT id, to_json(note) FROM {{t}} WHERE {where}")
    assert len(dict(rows)) == len(rows), rows
    return {id_: exact(text) for id_, text in rows}


def note_type(feed):
    return feed.sql("SELECT typeof(note) FROM {t}")[0][0]


def rejects(feed):
    """Returns the code of each rejected line."""
    return {row["line"]: row["code"] for row in feed.rows("_rejects")}


@pytest.mark.platform
def test_spark_and_duckdb_read_the_values_as_they_were_written(feed):
    kept = {
        1: '{"b": [1, "1", true, null, {}], "a": "\\u0000\\ud83d\\ude00", "": []}',
        2: "12345678901234567890123456789012345678",
        3: "[9007199254740993, 0.1234567890123456789012345678901234567, -1.5e300, 0.1]",
        4: '{"n": 1.2345678901234567890123e5, "text": "1e400"}',
        5: '"5"',
        6: "null",
    }
    refused = {7: "[1e400]", 8: "1" * 39, 9: '{"a": 1e-400}', 10: '{"a": 1, "a": 2}'}
    send(feed, "a", kept | refused)
    feed.run()

    expected = {id_: exact(text) for id_, text in kept.items()}
    assert (note_type(feed), stored(feed)) == ("variant", expected)
    assert rejects(feed) == {7: "inexact", 8: "inexact", 9: "inexact", 10: "duplicate_key"}
    if feed.format == "delta" and feed.spark.version.startswith("4.0"):
        return  # Its files do not say that the column is a variant; only Delta's log does.
    files = [str(path) for path in feed.place().rglob("*.parquet") if "_log" not in str(path)]
    rows = duckdb.sql("SELECT id, note::JSON FROM read_parquet(?)", params=[files]).fetchall()
    assert {id_: exact(text) for id_, text in rows} == expected


@pytest.mark.long
def test_the_commands_show_json_and_find_all_in_order(feed):
    feed.set("destination.lineage = true")
    send(feed, "a", {1: '{"a": 12345678901234567890}', 2: "null"})
    previewed = feed.api().preview().rows
    feed.run()

    rows = [{"id": 1, "note": '{"a":12345678901234567890}'}]
    assert previewed.select(["id", "note"]).to_pylist()[:1] == rows
    assert feed.scan("note IS NOT NULL").read_all().select(["id", "note"]).to_pylist() == rows
    query = f"SELECT note, array(note) AS many FROM {feed.sql_name()} WHERE id = 1"
    assert feed.api().sql(query, feed.spark).to_pylist() == [
        {"note": rows[0]["note"], "many": f"[{rows[0]['note']}]"}
    ]
    assert "fits the config" in feed.check()
    assert feed.verify().differences == []


@pytest.mark.long
def test_corrections_and_upkeep_keep_the_values(feed):
    feed.set("destination.lineage = true")
    send(feed, "a", {1: '{"a": 1}', 2: '{"name": "Ada Lovelace"}'})
    send(feed, "b", {3: "[3]"})
    send(feed, "c", {4: "4", 5: "12345678901234567890.5"})
    feed.run("source.file.max_files_per_trigger=1")
    send(feed, "b", {3: "[3, 3]"})
    feed.reload("b")
    feed.maintain()
    feed.erase("id", 2)
    expected = {1: {"a": 1}, 3: [3, 3], 4: 4, 5: Decimal("12345678901234567890.5")}
    assert stored(feed) == expected
    for path in feed.place().rglob("*.parquet"):
        assert "Lovelace" not in str(duckdb.read_parquet(str(path)).fetchall())

    feed.rebuild()
    feed.undo("a")
    del expected[1]
    assert (note_type(feed), stored(feed)) == ("variant", expected)
    assert feed.verify().differences == []


@pytest.mark.platform
def test_a_patch_replaces_a_variant_whole_or_keeps_it_with_its_types(feed):
    feed.set(UPSERT, "destination.partial = true")
    send(feed, "a", {1: '{"a": 1}', 2: "2", 3: "3"}, modified=1000)
    feed.run()
    feed.sql("UPDATE {t} SET note = CAST(DATE '2026-01-05' AS variant) WHERE id = 2")
    send(feed, "b", {1: '{"b": 2}', 2: "null", 4: "[4]"}, modified=2000)
    feed.run()
    assert stored(feed) == {1: {"b": 2}, 2: "2026-01-05", 3: 3, 4: [4]}
    assert stored(feed, "schema_of_variant(note) = 'DATE'").keys() == {2}


@pytest.mark.long
def test_a_history_gets_a_version_only_if_the_value_has_changed(feed):
    feed.set("destination { mode = history, keys = id }")
    send(feed, "a", {1: '{"a": 1, "b": 2}', 2: '{"a": 1}', 3: "null"}, modified=1000)
    feed.run()
    send(feed, "b", {1: '{"b": 2, "a": 1}', 2: '{"a": "1"}', 3: "3"}, modified=2000)
    feed.run()
    assert stored(feed, "_valid_to IS NOT NULL") == {2: {"a": 1}, 3: None}
    assert stored(feed, "_valid_to IS NULL") == {1: {"a": 1, "b": 2}, 2: {"a": "1"}, 3: 3}


@pytest.mark.long
def test_conditions_look_into_a_variant(feed):
    feed.set(
        UPSERT,
        'transform.where = "note IS NOT NULL"',
        """destination.delete_when = "variant_get(note, '$.gone', 'boolean')" """,
        """destination.update_when = "variant_get(new.note, '$.v', 'int') > variant_get(old.note, '$.v', 'int')" """,  # noqa: E501
    )
    send(feed, "a", {1: '{"v": 5}', 2: '{"v": 5}', 3: '{"v": 5}', 4: "null"}, modified=1000)
    feed.run()
    send(feed, "b", {1: '{"v": 6}', 2: '{"v": 4}', 3: '{"v": 9, "gone": true}'}, modified=2000)
    feed.run()
    assert stored(feed) == {1: {"v": 6}, 2: {"v": 5}}


@pytest.mark.long
def test_a_value_that_debezium_leaves_out_is_kept(feed):
    feed.set(UPSERT, "source.changes = debezium")

    def event(op, place, note):
        after = {"id": 1, "note": note}
        return {"op": op, "after": after, "source": {"ts_ms": 1000 * place, "lsn": place}}

    feed.send_records("a", event("c", 1, '{"large": true}'))
    feed.run()
    feed.send_records("b", event("u", 2, "__debezium_unavailable_value"))
    feed.run()
    assert (stored(feed), feed.rows("_rejects")) == ({1: {"large": True}}, [])


@pytest.mark.long
def test_a_query_reads_variants_and_makes_them(feed):
    query = """SELECT id, variant_get(note, '$.a', 'int') AS a, variant_get(note, '$.b') AS note
        FROM batch"""
    feed.set(f'transform.sql = """{query}"""', "destination.partitions = [a]")
    send(feed, "a", {1: '{"a": 7, "b": [12345678901234567890]}', 2: '{"a": "x"}'})
    previewed = feed.api().preview(spark=feed.spark).rows.to_pylist()
    feed.run()
    assert previewed == [{"id": 1, "a": 7, "note": "[12345678901234567890]"}]
    assert (note_type(feed), stored(feed)) == ("variant", {1: [12345678901234567890]})
    assert rejects(feed) == {2: "sql_error"}

    with pytest.raises(ConfigError, match="Select parse_json"):
        feed.run(AS_JSON, 'transform.sql = "SELECT id, 1 AS a, note FROM batch"')
    with pytest.raises(ConfigError, match="'many' has the type array<variant>"):
        feed.run('transform.sql = "SELECT id, 1 AS a, array(note) AS many FROM batch"')


def with_other_notes(batch):
    notes = pa.array(['"text"', "not JSON", "1e400", batch["note"][3].as_py()])
    return batch.set_column(1, "note", notes)


@pytest.mark.long
def test_a_function_gets_json_and_what_it_returns_is_checked(feed):
    feed.set(f'transform.python = "{__name__}:with_other_notes"')
    send(feed, "a", {1: "1", 2: "2", 3: "3", 4: '{"a": "4"}'})
    feed.run()
    assert (note_type(feed), stored(feed)) == ("variant", {1: "text", 2: "not JSON", 4: {"a": "4"}})
    assert rejects(feed) == {3: "inexact"}


@pytest.mark.long
def test_a_function_may_return_a_string_that_looks_like_json(feed):
    def with_strings(batch):
        return batch.set_column(1, "note", pa.array(['"[1]"', "[1]"]))

    send(feed, "a", {1: "1", 2: "2"})
    feed.api(transform=with_strings).run_once(spark=feed.spark)
    assert stored(feed) == {1: "[1]", 2: [1]}


@pytest.mark.long
def test_a_rebuild_as_json_brings_what_no_variant_keeps(feed):
    send(feed, "a", {1: "[1e400]", 2: "[1]"})
    feed.run()
    feed.set(AS_JSON).rebuild()
    assert dict(feed.sql("SELECT id, note FROM {t}")) == {1: "[1e400]", 2: "[1]"}


@pytest.mark.long
def test_a_value_that_no_variant_keeps_is_rescued(feed):
    send(feed, "a", {1: "[1e400]", 2: "[1]"})
    feed.run("source.bad_rows=rescue")
    assert stored(feed) == {1: None, 2: [1]}
    assert feed.sql("SELECT _rescued_data FROM {t} WHERE id = 1")[0][0] == '{"note":[1e400]}'


@pytest.mark.long
@pytest.mark.parametrize("command", ["run", "rebuild"])
def test_a_table_that_exists_gets_a_variant(feed, command):
    feed.set("source.schema = [{ name: id, type: int }]" if command == "run" else AS_JSON)
    send(feed, "a", {1: "null" if command == "run" else "[1]"})
    feed.run()
    feed.set(SCHEMA)
    if feed.format == "iceberg":
        with pytest.raises(ConfigError, match="needs format version 3") as refusal:
            getattr(feed, command)()
        feed.sql(str(refusal.value).partition("run: ")[2].removesuffix("."))
    getattr(feed, command)()
    send(feed, "b", {2: "[2]"})
    feed.run()
    first = None if command == "run" else [1]
    assert (note_type(feed), stored(feed)) == ("variant", {1: first, 2: [2]})


@pytest.mark.long
@pytest.mark.iceberg_only
def test_no_table_of_format_version_2_is_created_for_a_variant(feed):
    with pytest.raises(ConfigError, match="needs format-version 3"):
        feed.run("destination.properties.format-version=2")
    assert not feed.exists()


@pytest.mark.long
@pytest.mark.iceberg_only
def test_the_commands_start_spark_by_themselves_even_after_the_catalog_is_lost(feed):
    def icefeed(command, *options):
        line = [sys.executable, "-m", "icefeed", command, feed.conf, *options]
        return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout

    feed.set("engine = auto")
    send(feed, "a", {1: "[12345678901234567890]"})
    icefeed("run", "--once")
    (feed.warehouse / "catalog.db").unlink()
    icefeed("adopt", "--tables")
    assert json.loads(icefeed("show", "--json")) == {"id": 1, "note": "[12345678901234567890]"}


@pytest.mark.long
def test_a_schema_grows_beside_a_variant_even_in_a_rebuild(feed):
    feed.set("source { schema = infer, fields = [{ name: note, type: variant }] }")
    feed.set("destination.lineage = true")
    send(feed, "a", {1: '{"a": 1}'})
    feed.run()
    feed.send_records("a", {"id": 1, "note": {"b": 2}, "city": "Lima"})
    feed.reload("a")
    feed.send_records("b", {"id": 2, "note": "two", "city": "Oslo", "zip": 150})
    feed.run("source.new_fields=ignore")
    feed.rebuild()
    assert (note_type(feed), stored(feed)) == ("variant", {1: {"b": 2}, 2: "two"})
    assert dict(feed.sql("SELECT city, zip FROM {t}")) == {"Lima": None, "Oslo": 150}


@pytest.mark.long
@pytest.mark.parametrize("schema", ["source.schema = table", AS_JSON])
def test_the_variant_column_of_anothers_table_is_filled(feed, schema):
    send(feed, "a", {1: '"one"'})
    feed.run()
    send(feed, "b", {2: '"two"', 3: "1e400"})
    feed.set(schema).run()
    assert (stored(feed), rejects(feed)) == ({1: "one", 2: "two"}, {2: "inexact"})


@pytest.mark.long
def test_a_merge_keeps_a_variant_that_the_config_does_not_name(feed):
    feed.set(UPSERT)
    send(feed, "a", {1: "[1]"}, modified=1000)
    feed.run()
    feed.send_records("b", {"id": 1, "city": "Lima"}, {"id": 2, "city": "Oslo"}, modified=2000)
    feed.run("source.schema = [{ name: id, type: int }, { name: city, type: string }]")
    assert (stored(feed), stored(feed, "city = 'Lima'")) == ({1: [1], 2: None}, {1: [1]})


@pytest.mark.long
def test_a_merge_is_compacted_and_rebuilt(feed):
    feed.set(UPSERT, 'destination.delete_when = "note IS NULL"')
    send(feed, "a", {1: "[1]", 2: "[2]", 3: "[3]"}, modified=1000)
    feed.run()
    send(feed, "b", {2: '{"n": 12345678901234567890}', 3: "null"}, modified=2000)
    feed.run()
    expected = {1: [1], 2: {"n": 12345678901234567890}}
    feed.maintain()
    assert stored(feed) == expected
    feed.rebuild("source.file.max_files_per_trigger=1")
    assert stored(feed) == expected
