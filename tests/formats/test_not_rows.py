"""Titles, headers and totals never load as rows in silence, and rows are not taken for them."""

import pytest

import icefeed
from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from tests.support.reading import read, schema_of

SALES = schema_of(region="string", amount="decimal(8,2)")


def inferred(folder, text):
    (folder / "a.csv").write_text(text)
    config = f'source {{ file {{ format = csv, path = "{folder}" }}, schema = infer }}'
    preview = icefeed.Feed.from_string(f"{config}\ndestination.table = t").preview()
    return preview.rows.to_pylist(), len(preview.rejects)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (',,,\n,,"Spend in July\n",\nLine,Day,Item,\n1,14/07/2017,Pens,\n', ["1"]),
        ("Run 7,Sample A of Monday, May 4\nnm,level\n400.0,98.7\n", ["400.0"]),
        ("Run on,2026-01-05\n\nnm,level\n400.0,98.7\n", ["400.0"]),
        ("nm,level\nnone,given\n1,2\n", ["none", "1"]),
    ],
)
def test_by_position_a_title_is_not_taken_for_the_header(text, rows):
    width = text.splitlines()[-1].count(",") + 1
    schema = schema_of(**dict.fromkeys("abcd"[:width], "string"))
    got = read(text, schema, "csv", header=True, by_position=True)
    assert (got.column("a"), got.rejects) == (rows, [])


@pytest.mark.parametrize(
    ("text", "row", "rejects"),
    [
        ("Sales,,\nRun on,2026-01-05,\n,,\nid,name,n\n1,a,5\n", {"id": 1, "name": "a", "n": 5}, 0),
        ("Sales,,\nRun on,2026-01-05,\nid,name,n\n1,a,5\n", {"id": 1, "name": "a", "n": 5}, 0),
        ("country,2024,2025\nDE,15,25\n", {"country": "DE", "2024": 15, "2025": 25}, 0),
        ("Ann,2024,2025\nBo,2019,2023\n", {"_c0": "Ann", "_c1": 2024, "_c2": 2025}, 0),
        ("id,weight,price\n,kg,EUR\n1,2,3\n", {"id": 1, "weight": 2, "price": 3}, 1),
        ("item,weight\n,kg\na,2\n", {"item": "a", "weight": 2}, 1),
        ("id,name\n--,----\n1,a\n", {"id": 1, "name": "a"}, 1),
        ("name,a,b\nAnn,n/a,n/a\nBo,1,2\n", {"name": "Ann", "a": "n/a", "b": "n/a"}, 0),
        ("code,name\nAB,x\n12,y\n", {"code": "AB", "name": "x"}, 0),
        ("id,n\n1,5\n2,7\nTotal,12\n", {"id": 1, "n": 5}, 1),
        ("town,2024\nBonn,1.5\nRome,2.5\n", {"town": "Bonn", "2024": 1.5}, 0),
        ("Bonn,2024\nRome,15\nOslo,25\n", {"_c0": "Bonn", "_c1": 2024}, 0),
        ("vote,yes,no\na,5,6\n", {"vote": "a", "yes": 5, "no": 6}, 0),
        ("Ann,yes\nBo,no\n", {"_c0": "Ann", "_c1": True}, 0),
        ("name,n\na,5\nb,6\nTotal,11\n\nPrinted today,\n", {"name": "a", "n": 5}, 2),
        ("name,x,y\n,Q1,Q2\na,1,2\n", {"name": "a", "x": 1, "y": 2}, 1),
        ("item,1/2/26,2/2/26\na,1,2\n", {"item": "a", "1/2/26": 1, "2/2/26": 2}, 0),
        ("t,f\n1,2\n", {"t": 1, "f": 2}, 0),
    ],
)
def test_inference_begins_at_the_first_row_of_data(tmp_path, text, row, rejects):
    rows, rejected = inferred(tmp_path, text)
    assert (rows[0], rejected) == (row, rejects)


def test_a_second_header_row_that_is_data_loads_into_strings():
    text = "a,b\nlow,high\n1,2\n"
    got = read(text, schema_of(a="int", b="int"), "csv")
    assert "declare as strings" in got.rejects[0].cause.reason
    assert read(text, schema_of(a="string", b="string"), "csv").column("a") == ["low", "1"]


@pytest.mark.parametrize("block_bytes", [30, 4096])
@pytest.mark.parametrize("total", ["Total;1.012,50", "GRAND TOTAL:;1012,5", "Summe;1012,51"])
def test_a_total_is_rejected_until_the_trailer_says_what_it_is(total, block_bytes, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    text = f"region;amount\nNorth;1.005,25\nSouth;7,25\n{total}\n"
    got = read(text, SALES, "csv")
    assert (got.column("region"), got.rejected) == (["North", "South"], [(4, None)])
    assert "source.file.csv.trailer" in got.rejects[0].cause.reason
    assert read(text, SALES, "csv", kept=got.kept()).rows == []
    named = read(text, SALES, "csv", trailer=total[:3])
    assert (named.rows, named.rejects) == (got.rows, [])
    assert len(read(text, SALES, "csv", trailer="").rows) == 3


@pytest.mark.parametrize(
    "rows",
    ["Shell,5\nEsso,7\nTotal,9\n", "Total,1\nMen,2\nTotal,3\n", "Shell,5\nEsso,7\nSumatra,12\n"],
)
def test_a_row_that_only_looks_like_a_total_loads(rows):
    assert len(read(f"region,amount\n{rows}", SALES, "csv").rows) == 3


def test_the_count_that_a_client_prints_is_no_row():
    got = read("name\nAnn\nBo\n(2 rows)\n", schema_of(name="string"), "csv")
    assert (got.column("name"), got.rejected) == (["Ann", "Bo"], [(4, None)])


def test_a_total_is_found_among_small_files_that_are_read_together(lone_feed, monkeypatch):
    monkeypatch.chdir(lone_feed.folder)
    lone_feed.write("a.csv", "name,id\nAnn,1\n")
    lone_feed.write("b.csv", "name,id\nBo,2\nCy,3\nTotal,5\n")
    lone_feed.write("c.csv", "name,id\nDi,4\n")
    config = f"""
        source.file {{ format = csv, path = "{lone_feed.source}" }}
        source.schema = [{{ name: name, type: string }}, {{ name: id, type: int }}]
        destination.table = t
    """
    result = icefeed.Feed.from_string(config).run_once()
    assert (result.rows_loaded, result.rows_rejected) == (4, 1)


def test_a_row_that_was_taken_for_a_total_loads_by_its_remedy(feed):
    feed.set("source.file.format = csv", "source.schema = infer")
    feed.write("a.csv", "name,id\nShell,1\nEsso,2\nTotal,3\n")
    assert feed.run().rows_rejected == 1
    feed.set('source.file.csv.trailer = ""').rebuild()
    assert feed.by_id("name") == {1: "Shell", 2: "Esso", 3: "Total"}


@pytest.mark.parametrize(
    "text",
    [
        "name,score\r\r\nann,absent\r\r\nbob,1\r\r\ncy,2\r\r\n",
        "name,score\n\nann,absent\nbob,1\ncy,2\n",
        ",score\nann,absent\nbob,1\ncy,2\n",
    ],
)
@pytest.mark.parametrize("in_field", [False, True])
def test_a_first_row_with_a_null_word_is_not_taken_for_the_header(text, in_field):
    score = {"type": "int", "null_values": ["absent"]} if in_field else "int"
    options = {"header": True, "by_position": True, "null_values": () if in_field else ("absent",)}
    got = read(text, schema_of(n="string", s=score), "csv", **options)
    assert (got.column("n"), got.rejects) == (["ann", "bob", "cy"], [])


@pytest.mark.parametrize(
    "text",
    [
        "name,score\r\r\nann,absent\r\r\nbob,1\r\r\n",
        "name,score\n\nann,NA\nbob,1\n",
        "name,\nann,NA\nbob,1\n",
        "Report,Sales\nDate,Jan\n\nname,score\nann,2\nbob,1\n",
        "Run 7,Sample A, May 4\nname,score\nann,2\nbob,1\n",
    ],
)
def test_the_load_finds_the_header_that_inference_found(tmp_path, text):
    rows, rejected = inferred(tmp_path, text)
    assert ([row["name"] for row in rows], rejected) == (["ann", "bob"], 0)


def test_a_row_that_is_title_or_header_waits_for_skip_rows():
    text = "Report,Sales\n\nregion,amount\nNorth,1\n"
    schema = schema_of(a="string", b="int")
    options = {"header": True, "by_position": True}
    with pytest.raises(BrokenFile, match=r"csv\.skip_rows"):
        read(text, schema, "csv", **options)
    assert read(text, schema, "csv", skip_rows=1, **options).column("a") == ["North"]
    assert read(text, schema, "csv", skip_rows=0, **options).rejected == [(3, "b")]
    assert read(text, SALES, "csv").column("region") == ["North"]


@pytest.mark.parametrize(("format_", "options"), [("csv", {}), ("text", {"widths": (6, 1)})])
def test_a_header_whose_names_are_not_used_is_noted(format_, options):
    got = read("North,1\nSouth,2\n", SALES, format_, header=True, by_position=True, **options)
    assert "header, names not used: 'North,1'" in got.notes


@pytest.mark.parametrize("start", ["\f", "\f\n"])
def test_a_form_feed_moves_no_field_and_its_page_header_is_no_row(start):
    header = "region amount\n------ ------\n"
    text = f"{header}North    1.50\n{start}{header}South    2.50\n{start}East     3.50\n"
    got = read(text, schema_of(region="string", amount="string"), "text", widths=(7, 6))
    assert (got.column("amount"), got.rejects) == (["1.50", "2.50", "3.50"], [])


@pytest.mark.parametrize(
    ("rows", "loaded"),
    [
        (b"a,1\nM\xfcller,4\nTotal,5\n", ["a"]),
        (b"a,1\nb,2,3\nTotal sales,3\n", ["a"]),
        (b"a,1\nb,2\nc,1O\nTotal,13\n", ["a", "b"]),
        (b"a,0.1\nb,0.2\nTotal,0.30000000000000004\n", ["a", "b"]),
        (b"a,1e-05\nb,0.5\nTotal,0.50001\n", ["a", "b"]),
        (b"a,1\nb,2\nb Total,3\nGrand Total,3\n", ["a", "b", "b Total"]),
        (b"a,1\nb,3\nTotal,4\nAverage,2\n", ["a", "b"]),
        (b"a,1\nb,3\nAverage,2\nTotal,4\n", ["a", "b"]),
        (b"a,1\nb,-1\nTotal,0\n", ["a", "b"]),
        (b"Shell,1\nTotal Wine,1\n", ["Shell", "Total Wine"]),
        (b"Good,1\nAverage,2\n", ["Good", "Average"]),
        (b"Max,1\nTotal,1\n", ["Max"]),
    ],
)
def test_totals_as_programs_write_them(rows, loaded):
    got = read(b"region,amount\n" + rows, schema_of(region="string", amount="double"), "csv")
    assert got.column("region") == loaded
    assert len(got.rows) + len(got.rejects) == rows.count(b"\n")


@pytest.mark.parametrize(
    ("end", "options"),
    [
        ("Total,3", {}),
        ("(3 rows)", {}),
        ("Total général,3,", {}),
        ("Total,3,\nPrinted today", {}),
        ("EOF\nPrinted today", {"trailer": "EOF"}),
    ],
)
def test_retry_loads_no_footer_that_was_rejected_for_another_reason(end, options):
    schema = schema_of(name="string", n="int", note="string")
    data = f"name,n,note\na,1,x\nb,2\nc,0,y\n{end}\n".encode("cp1252")
    kept = read(data, schema, "csv").kept()
    got = read(data, schema, "csv", kept=kept, is_ragged=True, encoding="cp1252", **options)
    assert got.column("name") == ["b"]
    assert len(got.rejects) == 1 + end.count("\n")


def test_neither_rescue_nor_retry_makes_a_row_of_a_total_or_an_underline():
    text = "region,amount\n------,---\na,1\nb,2\nTotal,3\n"
    schema = schema_of(region="string", amount="string")
    got = read(text, schema, "csv", bad_rows="rescue")
    assert (got.column("region"), got.rejected) == (["a", "b"], [(2, None), (5, None)])
    assert read(text, schema, "csv", kept=got.kept(), bad_rows="rescue").rows == []


def test_a_reject_that_a_new_trailer_matches_loads_by_its_remedy(feed):
    feed.set("source.file.format = csv", "source.schema = infer")
    feed.write("a.csv", "name,id,note\nAnn,1,x\nEd,2\nBo,3,x\nE\n")
    feed.write("b.csv", "name,id,note\nCy,4,x\nEve,5\nDi,6,x\nEnd,0,x\n")
    feed.run()
    feed.set("source.file.csv { ragged = allow, trailer = E }").retry()
    assert sorted(feed.ids()) == [0, 1, 2, 3, 4, 6]
    feed.rebuild()
    assert sorted(feed.ids()) == [1, 2, 3, 4, 5, 6]
