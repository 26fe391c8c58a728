"""The columns and types that `rebuild` gives a table."""

from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.types import DateType, StringType

from icefeed import IcefeedError


def test_an_inferred_type_gives_way_to_the_values_that_it_rejected(feed):
    feed.set("source.schema = infer")
    feed.send_records("1.json", {"id": 1, "zip": 10037})
    feed.run()
    feed.send_records("2.json", {"id": 2, "zip": "01067"}, {"id": 3, "zip": 10115})
    feed.send_records("3.json", {"id": 4, "zip": "SW1A 1AA"})
    assert feed.run().set_aside
    assert {kind.command for kind in feed.api().rejects()} == {("rebuild",)}

    rebuilt = feed.rebuild()

    assert feed.by_id("zip") == {1: "10037", 2: "01067", 3: "10115", 4: "SW1A 1AA"}
    assert not rebuilt.set_aside
    assert feed.rows("_rejects") == []
    assert feed.status().is_well


@pytest.mark.parametrize("schema", ["[{ name: id, type: int }]", "table"])
def test_the_type_of_a_column_that_a_file_has_added_gives_way_too(feed, schema):
    feed.set("source { schema = [{ name: id, type: int }], new_fields = add }")
    feed.send_records("1.json", {"id": 1, "zip": 10037})
    feed.run()
    feed.set(f"source.schema = {schema}")
    feed.send_records("2.json", {"id": 2, "zip": "01067"}, {"id": 3, "zip": "SW1A 1AA"})
    assert feed.run().set_aside

    feed.rebuild("source.file.max_files_per_trigger = 1")

    assert feed.by_id("zip") == {1: "10037", 2: "01067", 3: "SW1A 1AA"}


@pytest.mark.parametrize(
    ("later", "values"),
    [
        ("bob,\ncy,6\n", {"ann": 5, "bob": None, "cy": 6}),
        ("id,v,2026\ncy,07,1\n", {"ann": "5", "cy": "07"}),
        ("id,zip\ncy,7\n", {"ann": 5}),
    ],
    ids=["no header", "a header with a number", "a renamed column"],
)
def test_files_are_read_under_the_names_that_the_table_has(feed, later, values):
    feed.set("source.schema = infer", "source.file.format = csv")
    for name, text in enumerate(["id,v\nann,5\n", later]):
        feed.write(f"{name}.csv", text)
        feed.run()

    feed.rebuild()

    assert feed.by_id("v") == values
    assert set(feed.arrow().column_names) <= {"id", "v", "2026"}


def test_a_config_that_reads_the_files_in_another_way_gives_other_columns_and_types(feed):
    feed.set("source.schema = infer", "source.file { format = csv, header = false }")
    feed.write("a.csv", "id,v\n1,5\n2,NA\n")
    feed.run()

    feed.set("source.file.header = true").rebuild()
    assert feed.rows() == [{"id": 1, "v": "5"}, {"id": 2, "v": "NA"}]
    feed.rebuild("source.file.csv.null_values = [NA]")
    assert feed.by_id("v") == {1: 5, 2: None}


def test_what_the_user_has_decided_of_an_inferred_table_stands(feed):
    feed.set(
        "source { schema = infer, new_fields = ignore, file.format = csv }",
        "source.file.header = true",
    )
    feed.write("1.csv", "id,secret\n1,a\n")
    feed.run()
    with feed.iceberg().update_schema() as update:
        update.delete_column("secret")
        update.add_column("version", StringType())
        update.add_column("due", DateType())
    feed.set("source.missing_fields = allow").write("2.csv", "id,version\n2,1.10\n")
    feed.run()

    assert feed.rebuild().changes == []

    assert feed.by_id("version") == {1: None, 2: "1.10"}


@pytest.mark.parametrize(
    ("before", "files", "rows"),
    [
        ("header = auto", ["ann,x\nbob,y\n", "cy,x\n"], [("ann", "x"), ("bob", "y"), ("cy", "x")]),
        ('header = false, csv.delimiter = "|"', ["ann,x\n"], [("ann", "x")]),
    ],
)
def test_without_a_header_the_cells_get_names_by_their_positions(feed, before, files, rows):
    feed.set("source { schema = infer, missing_fields = allow }")
    for name, text in enumerate(files):
        feed.write(f"{name}.csv", text)
    feed.set(f"source.file {{ format = csv, {before} }}").run()

    feed.set('source.file { header = false, csv.delimiter = "," }').rebuild()

    assert sorted(tuple(row.items()) for row in feed.rows()) == [
        (("_c0", first), ("_c1", second)) for first, second in rows
    ]


def test_a_type_that_the_config_no_longer_names_gives_way_to_what_it_has_changed(feed):
    amount = Decimal("17934876136.64876512")
    feed.set("source.schema = infer", "source.file.format = csv")
    feed.write("a.csv", f"id,zip,amount\n1,01067,{amount}\n")
    feed.run("source.fields = [{ name: zip, type: int }, { name: amount, type: double }]")

    feed.rebuild()

    assert feed.by_id("zip", "amount") == {1: ("01067", amount)}


def test_files_that_spell_a_type_each_in_its_own_way_leave_the_type_as_it_is(feed):
    feed.set("source.schema = infer", "source.file.format = csv")
    for name, text in enumerate(["id;day;v\n1;13/04/2026;1,5\n", "id,day,v\n2,04/14/2026,2.5\n"]):
        feed.write(f"{name}.csv", text)
        feed.run()

    assert feed.rebuild().changes == []

    assert feed.by_id("day", "v") == {1: (date(2026, 4, 13), 1.5), 2: (date(2026, 4, 14), 2.5)}


def test_bytes_stay_bytes_beside_a_file_that_has_text(feed):
    feed.set("source.schema = infer", "source.file.format = parquet")
    for id_, value in enumerate([b"\xff\x00", "text"]):
        pq.write_table(pa.table({"id": [id_], "v": [value]}), feed.source / f"{id_}.parquet")
        feed.run()

    feed.rebuild()

    assert feed.by_id("v") == {0: b"\xff\x00", 1: b"text"}


def test_the_type_suits_a_file_that_stops_the_job(feed):
    feed.set("source { schema = infer, bad_rows = fail }")
    feed.send_records("1.json", {"id": 1, "zip": 10037})
    feed.run()
    feed.send_records("2.json", {"id": 2, "zip": "01067"})
    with pytest.raises(IcefeedError, match="icefeed rebuild"):
        feed.run()

    feed.rebuild()
    feed.run()

    assert feed.by_id("zip") == {1: "10037", 2: "01067"}


def test_the_types_that_a_rebuild_infers_lose_nothing_later_either(feed):
    feed.set("source.schema = infer", "source.file.format = csv")
    feed.write("1.csv", "id,zip\n1,10037\n")
    feed.run()
    feed.rebuild()
    feed.write("2.csv", "id,zip\n2,01067\n3,10115\n")
    feed.run()

    assert feed.by_id("zip") == {1: 10037, 3: 10115}


def test_another_transform_gives_other_columns_and_a_records_schema_of_its_own(feed):
    feed.set("source.schema = infer")
    feed.send_records("1.json", {"id": 1, "zip": 10037})
    feed.api(transform=lambda rows: rows.append_column("old", rows["zip"])).run_once()
    feed.send_records("2.json", {"id": 2, "zip": "01067"}, {"id": 3, "zip": 10115})
    feed.api(transform=lambda rows: rows.append_column("old", rows["zip"])).run_once()
    mended = feed.api(transform=lambda rows: rows.rename_columns(["id", "code"]))

    mended.rebuild()
    feed.send_records("3.json", {"id": 4, "zip": "02134"})
    mended.run_once()

    assert feed.arrow().column_names == ["id", "code"]
    assert feed.by_id("code") == {1: "10037", 2: "01067", 3: "10115", 4: "02134"}


def test_a_function_that_raises_on_every_row_leaves_the_table_as_it_is(feed):
    feed.upload("a.json", [1])
    feed.run()

    with pytest.raises(IcefeedError, match="gives no row"):
        feed.api(transform=lambda rows: rows["absent"]).rebuild()

    assert feed.ids() == [1]


@pytest.mark.both_formats
def test_a_column_that_a_file_adds_during_the_rebuild_may_have_any_name(feed):
    feed.send_records("a.json", {"id": 1, "Unit Price": 5})
    feed.run()

    feed.rebuild("source.new_fields = add")

    assert feed.by_id("Unit Price") == {1: 5}


def test_of_another_owners_table_only_what_the_config_names_changes(feed):
    feed.warehouse.mkdir()
    feed.reader().create_namespace("default")
    columns = pa.schema({"region": pa.string(), "id": pa.int32(), "note": pa.string()})
    table = feed.reader().create_table(f"default.{feed.table}", columns, f"file://{feed.place()}")
    with table.update_schema() as update:
        update.update_column("id", doc="The order's number")
    with table.update_spec() as update:
        update.add_identity("region")
    feed.upload("a.json", [1])
    feed.run()

    feed.rebuild("source.schema = [{ name: id, type: string }, { name: note, type: string }]")

    table = feed.iceberg()
    assert feed.rows() == [{"region": None, "id": "1", "note": None}]
    assert table.schema().find_field("id").doc == "The order's number"
    assert [field.name for field in table.spec().fields] == ["region"]
