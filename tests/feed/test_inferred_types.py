"""A type that icefeed chose loses nothing, on the first night or later, in real tables."""

from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from icefeed.commands.rebuild.retyping import Retyper
from icefeed.errors import ConfigError
from icefeed.feed.schema.inferred import INFERRED_KEY
from icefeed.formats.rows import sample
from icefeed.job.wiring import Wiring
from icefeed.schema.types import named_fields
from tests.support.feed import retry
from tests.support.writing import written


def csv_feed(feed, *lines):
    return feed.set("source.file { format = csv, header = true }", "source.schema = infer", *lines)


@pytest.mark.both_engines
@pytest.mark.both_formats
def test_a_later_code_is_rejected_until_the_config_declares_the_type(either_way):
    feed = csv_feed(either_way)
    feed.write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    feed.write("2.csv", "id,zip\n2,01067\n3,+49301\n4,20095\n")
    feed.run()
    assert feed.by_id("zip") == {1: 10037, 4: 20095}
    assert feed.rejects("line", "code") == [(2, "inexact"), (3, "inexact")]
    assert all("`icefeed rebuild`" in reason for (reason,) in feed.rejects("reason"))
    feed.set("source.fields = [{ name: zip, type: bigint }]").retry()
    assert feed.by_id("zip") == {1: 10037, 2: 1067, 3: 49301, 4: 20095}


def test_an_added_member_is_exact_even_after_a_rename_and_a_declared_one_is_not(feed):
    feed.set("source.new_fields = add")
    feed.send_records("1", {"id": 1, "to": [{"zip": 10037}]})
    feed.run()
    with feed.iceberg().update_schema() as change:
        change.rename_column("to", "places")
    feed.send_records("2", {"id": 2, "places": [{"zip": "01067"}]}, {"id": "03"})
    feed.run()
    assert feed.ids() == [1, 3]
    assert feed.rejects("field") == [("places.zip",)]


def test_a_column_that_the_owner_adds_is_declared(feed):
    csv_feed(feed).write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    table = feed.iceberg()
    with table.update_schema() as change:
        change.add_column("floor", table.schema().find_type("zip"))
    feed.write("2.csv", "id,zip,floor\n2,20095,07\n")
    feed.run()
    assert feed.by_id("floor") == {1: None, 2: 7}


def test_without_a_record_what_the_config_does_not_type_counts_as_inferred(feed):
    csv_feed(feed, "source.fields = [{ name: id, type: bigint }]")
    feed.write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    feed.iceberg().transaction().remove_properties(INFERRED_KEY).commit_transaction()
    feed.write("2.csv", "id,zip\n02,20095\n3,01067\n")
    feed.run()
    assert feed.by_id("zip") == {1: 10037, 2: 20095}


def test_the_records_of_a_transform_stay_exact(feed):
    csv_feed(feed, 'transform.python = "copy:copy"').write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    feed.write("2.csv", "id,zip\n2,01067\n3,20095\n")
    feed.run()
    assert feed.by_id("zip") == {1: 10037, 3: 20095}


def test_exact_in_a_field_list_holds_for_all_that_the_field_contains(feed):
    feed.set(
        "source.schema = [{ name: id, type: int }, "
        "{ name: zips, type: array, items: int, exact: true }]"
    )
    feed.send_records("1", {"id": "01", "zips": ["10037"]}, {"id": 2, "zips": ["01067"]})
    feed.run()
    assert feed.by_id("zips") == {1: [10037]}
    feed.set("source.schema = [{ name: id, type: int }, { name: zips, type: array }]").rebuild()
    assert feed.by_id("zips") == {1: ["10037"], 2: ["01067"]}


def test_a_rebuild_keeps_what_was_rejected_and_its_table_is_exact_and_waits_again(feed):
    csv_feed(feed, "source.new_fields = ignore")
    feed.write("1.csv", "id,zip,amount,day\n1,10037,0.5,\n")
    feed.run()
    feed.write("2.csv", "id,zip,amount,day\n2,01067,17934876136.64876512,\n")
    feed.run()
    feed.rebuild()
    feed.write("3.csv", "id,zip,amount,day\n3,9,1,2026-01-05\n04,9,1,\n")
    feed.run()
    assert feed.by_id("zip", "amount", "day") == {
        1: ("10037", Decimal("0.5"), None),
        2: ("01067", Decimal("17934876136.64876512"), None),
        3: ("9", 1, date(2026, 1, 5)),
    }


def types_of(feed):
    return {field.name: str(field.field_type) for field in feed.iceberg().schema().fields}


def test_money_keeps_every_digit_on_later_nights_too(feed):
    csv_feed(feed).write("1.csv", "id,amount\n1,17934876136.64876512\n")
    feed.run()
    feed.write("2.csv", "id,amount\n2,999999999999999.12345678\n")
    feed.run()
    assert feed.by_id("amount") == {
        1: Decimal("17934876136.64876512"),
        2: Decimal("999999999999999.12345678"),
    }


@pytest.mark.parametrize(
    ("column", "declared"), [("double", '"numeric(20,8)"'), ("float", '"decimal(9,0)"')]
)
def test_a_declared_type_that_the_column_cannot_hold_is_refused(feed, column, declared):
    feed.set(f"source.schema = [{{ name: amount, type: {column} }}]").write("1", '{"amount": 5}')
    feed.run()
    feed.set(f"source.schema = [{{ name: amount, type: {declared} }}]")
    assert "`icefeed rebuild`" in feed.check()
    with pytest.raises(ConfigError, match=f"but {column} in the table"):
        feed.run()
    feed.rebuild()
    feed.write("2", '{"amount": 123456789}')
    feed.run()
    assert sorted(row["amount"] for row in feed.rows()) == [5, 123456789]
    assert types_of(feed)["amount"].startswith("decimal")


@pytest.mark.parametrize("new_fields", ["add", "ignore", "rescue", "reject"])
def test_a_column_without_a_value_waits_for_its_first(feed, new_fields):
    csv_feed(feed, f"source.new_fields = {new_fields}").write("dt=1/1.csv", "id,refunded_at,note\n")
    assert not feed.run().set_aside
    assert not feed.exists()
    feed.write("dt=2/2.csv", "id,refunded_at,note\n1,,a\n")
    feed.run()
    feed.write("dt=3/3.csv", "id,refunded_at\n2,\n")  # It lacks a column, and renames none.
    feed.run()
    assert "refunded_at" not in types_of(feed)
    feed.write("dt=4/4.csv", "id,refunded_at,note,other\n3,2026-01-05,c,\n4,,d,x\n")
    feed.run()
    dates = {1: None, 2: None, 3: date(2026, 1, 5)}
    assert feed.by_id("refunded_at") == dates | ({} if new_fields == "reject" else {4: None})
    assert ("other" in types_of(feed)) == (new_fields == "add")


def test_a_member_without_a_value_waits_too_but_not_a_column_that_the_config_names(feed):
    feed.set("source { schema = infer, new_fields = ignore }", "destination.partitions = [shop]")
    feed.send_records("1", {"id": 1, "shop": None, "lines": [{"sku": "a", "qty": None}]})
    feed.run()
    feed.send_records("2", {"id": 2, "shop": 7, "lines": [{"sku": "b", "qty": 3, "other": 1}]})
    feed.run()
    assert feed.by_id("shop", "lines") == {
        1: (None, [{"sku": "a", "qty": None}]),
        2: ("7", [{"sku": "b", "qty": 3}]),
    }


def test_without_a_header_a_column_without_a_value_keeps_its_place(feed):
    csv_feed(feed, "source.file.header = false").write("1.csv", "1,,a\n")
    feed.run()
    feed.write("2.csv", "2,7,b\n")
    feed.run()
    assert sorted(tuple(row.values()) for row in feed.rows()) == [(1, None, "a"), (2, "7", "b")]


def test_a_new_column_is_added_but_a_renamed_one_fails_its_file_until_the_config_says_so(feed):
    csv_feed(feed).write("1.csv", "id,phone\n1,a\n")
    feed.run()
    feed.write("2.csv", "id,phone,channel\n2,b,web\n")
    feed.run()
    feed.write("3.csv", "id,mobile,channel\n3,c,app\n")
    assert "renamed" in feed.run().files[0].error
    feed.set("source.fields = [{ name: phone, from: [phone, mobile] }]").retry()
    assert feed.by_id("phone", "channel") == {1: ("a", None), 2: ("b", "web"), 3: ("c", "app")}
    assert list(types_of(feed)) == ["id", "phone", "channel"]


def test_files_that_add_one_column_together_give_it_a_type_that_holds_both(feed):
    feed.set("source.new_fields = add")
    feed.write("1", '{"id": 1, "n": 9007199254740993}')
    feed.write("2", '{"id": 2, "n": 0.5}')
    feed.run()
    assert feed.by_id("n") == {1: 9007199254740993, 2: Decimal("0.5")}


def test_an_exact_column_widens_only_where_nothing_is_lost(feed):
    feed.set("source { schema = infer, file.format = parquet }")
    first = pa.table({"id": pa.array([1], pa.int32()), "n": [2**53 + 1]})
    feed.write("1", written(first, "parquet"))
    feed.run()
    feed.write("2", written(pa.table({"id": [2**40, 3], "n": [2.0, 2.5]}), "parquet"))
    feed.run()
    assert feed.by_id("n") == {1: 2**53 + 1, 2**40: 2}


def test_a_typed_row_that_is_rejected_again_is_not_said_to_lack_its_columns(feed, caplog):
    feed.set("source.file.format = parquet")
    feed.write("1", written([{"id": 1.0, "note": "a"}, {"id": 2.5, "note": "b"}], "parquet"))
    feed.run()
    assert feed.retry().rows_rejected == 1
    assert "lacks" not in caplog.text


def test_inference_from_all_files_fits_the_values_that_a_sample_misses(feed, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLED_FILES", 1)
    feed.set("source { schema = infer, fields = [{ name: id, type: int }] }")
    feed.write(
        "1", '{"id":1,"zip":1,"n":[1],"amount":0.5,"day":"2026-01-05","o":{"a":"x"},"same":1}'
    )
    feed.write(
        "2",
        '{"id":2,"zip":"01067","n":[1.5],"amount":17934876136.64876512,"day":"2026-01-05 10:00"}\n'
        '{"id":3,"amount":0.30000000000000004,"o":7}\n'
        '{"id":"x"}\n',
    )
    settings, engine = feed.settings(), feed.engine()
    source = Wiring(settings, None, retry()).source(engine)
    files = sorted(source.selection.files(source.store), key=lambda file: file.url)
    retyper = Retyper(engine, source, files, {})
    schema = retyper.widen_to_fit(retyper.sampled).schema
    assert {path: str(field.type) for path, field in named_fields(schema)} == {
        "id": "int",
        "zip": "string",
        "n": "double",
        "amount": "decimal(38,17)",
        "day": "timestamp_ntz",
        "o": "string",
        "same": "bigint",
    }


@pytest.mark.with_sql
def test_on_delta_a_column_stays_exact_after_a_rename(feed):
    csv_feed(feed.in_way("delta")).write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    feed.sql("ALTER TABLE {t} SET TBLPROPERTIES ('delta.columnMapping.mode' = 'name')")
    feed.sql("ALTER TABLE {t} RENAME COLUMN zip TO code")
    feed.write("2.csv", "id,code\n2,01067\n3,20095\n")
    feed.run()
    assert sorted(map(tuple, feed.sql("SELECT id, code FROM {t}"))) == [(1, 10037), (3, 20095)]
