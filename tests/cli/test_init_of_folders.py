"""`icefeed init` on a folder of tables."""

from datetime import date

import pytest

import icefeed
from tests.support.changes import event, lines, with_schema
from tests.support.processes import ROOT


def feeds_of(path):
    return icefeed.Feeds.from_string(icefeed.draft_config(str(path)))


def test_folders_with_different_files_load_as_tables(lone_feed, monkeypatch):
    monkeypatch.chdir(lone_feed.folder)
    lone_feed.write("Orders/2026/01/a.csv", "id;total\n1;2,50\n")
    lone_feed.write("users/a.csv", "name,city\nAda,Paris\n")
    lone_feed.write("items/a.csv", "sku,size\nx,1\n")
    lone_feed.write("clicks [old]/dt=1/a.json", '{"page": "/"}\n')
    results = feeds_of(lone_feed.source).run_once()
    assert {name: one.rows_loaded for name, one in results.items()} == {
        f"default.{table}": 1 for table in ("orders", "users", "items", "clicks__old_")
    }
    lone_feed.table = "orders"
    origin = f"file://{lone_feed.source}/Orders/2026/01/a.csv"
    assert lone_feed.by_id("total", "_source_file") == {1: (2.5, origin)}


def test_a_replicated_database_is_recognised_and_no_key_is_guessed(caplog):
    text = icefeed.draft_config(str(ROOT / "conf/data/database"))
    assert "of: order_id, line_no, item, quantity" in text
    assert "shop/order_lines will fail until" in caplog.text
    text = text.replace("# overrides", "overrides").replace(
        "keys = []", "keys = [order_id, line_no]"
    )
    feeds = icefeed.Feeds.from_string(text)
    assert {
        name: (f.settings.source.changes, f.settings.destination.keys) for name, f in feeds.items()
    } == {
        "shop.customers": ("dms", ("id",)),
        "shop.order_lines": ("dms", ("order_id", "line_no")),
    }
    assert feeds["customers"].preview().rows.num_rows == 6


@pytest.mark.parametrize("below", ["", "orders/partition=0/"])
def test_debezium_is_recognised_in_one_table_or_in_folders(lone_feed, below):
    lone_feed.write(f"{below}a.json", lines(with_schema(event("c", 1, id=1, note="a"))))
    (feed,) = feeds_of(lone_feed.source).values()
    assert feed.preview().rows.select(["_change_op", "note"]).to_pylist() == [
        {"_change_op": "I", "note": "a"}
    ]


def drafted(lone_feed, monkeypatch, files):
    monkeypatch.chdir(lone_feed.folder)
    for name, content in files.items():
        lone_feed.write(name, content)
    return icefeed.draft_config(str(lone_feed.source))


def previewed(text):
    return icefeed.Feed.from_string(text).preview().rows.to_pylist()


def test_each_table_has_its_fields_and_new_tables_and_columns_still_load(lone_feed, monkeypatch):
    files = {"users/1.csv": "id,zip,left_on\n1,10037,\n", "items/1.csv": "sku,size\n"}
    text = drafted(lone_feed, monkeypatch, files)
    assert "{ name: zip, type: bigint, exact: true }" in text
    lone_feed.write("users/2.csv", "id,zip,left_on,age\n2,10038,2026-01-05,7\n3,01067,,8\n")
    lone_feed.write("items/2.csv", "sku,size\nx,1\n")
    lone_feed.write("shops/1.csv", "id\n1\n")
    results = icefeed.Feeds.from_string(text).run_once()
    assert {name: (one.rows_loaded, one.rows_rejected) for name, one in results.items()} == {
        "default.users": (2, 1),
        "default.items": (1, 0),
        "default.shops": (1, 0),
    }
    lone_feed.table = "users"
    assert lone_feed.by_id("left_on", "age") == {1: (None, None), 2: (date(2026, 1, 5), 7)}


def test_a_column_without_a_value_waits_for_one_in_a_single_table(lone_feed, monkeypatch):
    text = drafted(lone_feed, monkeypatch, {"1.csv": "id,left_on\n1,\n"})
    lone_feed.write("2.csv", "id,left_on\n2,2026-01-05\n")
    assert [row["left_on"] for row in previewed(text)] == [None, date(2026, 1, 5)]


@pytest.mark.parametrize(
    ("content", "setting", "row"),
    [
        ("id\tnote\n1\ta\\tb\n2\t\\N\n", "csv.dialect = postgres", (1, "a\tb")),
        ("1\t\\\\x00\t{1,2}\tt\n2\t\\N\t{}\tf\n", "= postgres", (1, b"\0", [1, 2], True)),
        ("Ann\t\\N\nBo\t\n", "header = false", ("Ann", None)),
        ("1\ta\\\nb\n2\t\\N\n", "csv.dialect = mysql", (1, "a\nb")),
        (b"1\t\xc3\xa9\t\\0\xff\n2\tb\t\\N\n", "csv.dialect = mysql", (1, "é", b"\0\xff")),
        ('1,"a \\"b\\""\n2,\\N\n', "csv.dialect = mysql", (1, 'a "b"')),
        ('id,zip,ok\n1,"",t\n2,10037,f\n', "csv.dialect = postgres", (1, "", True)),
        ('1,\\N,"{1,2}"\n2,"",{}\n,,\n', "csv.dialect = postgres", (1, "\\N", [1, 2])),
        ("1|\\\\N|x\\ny\n2||\\N\n", "csv.dialect = postgres", (1, "\\N", "x\ny")),
        ("1||t\n2|\\N|f\n", "csv.dialect = postgres", (1, "", True)),
        ("id|path\n1|C:\\new\n2|\\N\n", "csv.null_values", (1, "C:\\new")),
        (",ok\n0,t\n1,f\n", "header = true", (0, True)),
        ('id,n,ok\n1,"",t\n2,"5",f\n', "header = true", (1, None, True)),
        ("1,a\\,b,\n2,\\N,c\n", "csv.dialect = mysql", (1, "a,b", "")),
        ("id\tpath\n1\tC:\\dir\n2\t\\N\n", "csv.null_values", (1, "C:\\dir")),
        ("id\tpath\n1\tC:\\new\n", "# If COPY", (1, "C:\\new")),
        ('id,data,tags\n1,\\x00,"{a,b}"\n', "type: binary", (1, b"\0", ["a", "b"])),
    ],
)
def test_a_databases_export_is_recognised(lone_feed, monkeypatch, content, setting, row):
    text = drafted(lone_feed, monkeypatch, {"a": content})
    assert setting in text
    assert tuple(previewed(text)[0].values())[: len(row)] == row


@pytest.mark.parametrize("header", [True, False])
def test_a_table_that_shows_neither_dialect_nor_header_has_those_of_the_others(
    lone_feed, monkeypatch, header
):
    tables = {"users": ("id\tnote\n", "1\t\\N\n"), "towns": ("Code\tName\n", "de\tbonn\n")}
    files = {f"{name}/a": top + rows if header else rows for name, (top, rows) in tables.items()}
    text = drafted(lone_feed, monkeypatch, files)
    feed = icefeed.Feeds.from_string(text)["towns"]
    assert feed.settings.source.file.csv.dialect == "postgres"
    assert [tuple(row.values())[:2] for row in feed.preview().rows.to_pylist()] == [("de", "bonn")]


@pytest.mark.parametrize("below", ["", "users/"])
@pytest.mark.parametrize(
    ("nights", "marked", "mode", "word"),
    [
        (["1\n2\n", "1\n2\n3\n"], True, "replace", "each replaces the table"),
        (["1\n2\n", "3\n4\n"], True, "replace_delivery", "If each is a full export"),
        (["1\n2\n"], True, "replace_delivery", "If each is a full export"),
        (["1\n2\n", "1\n2\n3\n"], False, "append", "repeats the rows"),
    ],
)
def test_marked_folders_are_deliveries_and_full_exports_are_not_appended_without_a_word(
    lone_feed, monkeypatch, caplog, below, nights, marked, mode, word
):
    files = (
        {"a/1.csv": "x,y\n1,2\n", "b/dt=1/1.csv": "z\n1\n", "b/dt=1/_SUCCESS": ""} if below else {}
    )
    files |= {"c/dt=1/1.csv": "w\n1\n", "c/dt=1/_SUCCESS": ""} if below else {}
    for night, rows in enumerate(nights):
        files[f"{below}dt={night}/a.csv"] = f"id\n{rows}"
        files |= {f"{below}dt={night}/_SUCCESS": ""} if marked else {}
    text = drafted(lone_feed, monkeypatch, files)
    feeds = icefeed.Feeds.from_string(text)
    settings = (feeds["users"] if below else icefeed.Feed.from_string(text)).settings
    assert settings.destination.mode == mode
    assert settings.source.delivery.folder == ("dt=*" if marked else None)
    assert (word in text, word in caplog.text) == (True, True)
    assert not below or not feeds["a"].settings.has_deliveries


def test_files_of_two_encodings_are_warned_of_and_both_load_ungarbled(feed, caplog):
    feed.write("a.csv", "id,name\n1,Müller aus Köln\n".encode("cp1252"))
    feed.write("b.csv", "id,name\n2,Müller\n")
    icefeed.draft_config(str(feed.source))
    assert "b.csv" in caplog.text
    assert "it is UTF-8" in caplog.text
    feed.set("source.file { format = csv, encoding = cp1252 }", "source.schema = infer").run()
    assert feed.ids() == [1]
    feed.set("source.file.encoding = utf-8").retry()
    assert feed.by_id("name") == {1: "Müller aus Köln", 2: "Müller"}
