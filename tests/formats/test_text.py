"""Lines, logs and fields of fixed width."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.schema.times import datetime_to_micros
from icefeed.storage.files import SourceFile
from tests.support import reading
from tests.support.reading import read, schema_of

VALUE = schema_of(value="string")
LOG = schema_of(level="string", message="string")
PATTERN = r"(?P<level>[A-Z]+) (?P<message>.*)"
ACCOUNTS = schema_of(id="int", name="string", amount="decimal(8,2)")


def fixed(data, schema=ACCOUNTS, **options):
    return read(data, schema, "text", **{"widths": (3, 6, 8)} | options)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_line_is_a_value_as_it_stands(end, encoding):
    lines = ['one, "two', "  NULL ", "007", "a\x0cb\u2028c"]
    got = read(end.join([*lines[:2], "", *lines[2:]]).encode(encoding), VALUE, "text")
    assert got.column("value") == lines
    assert "rows without a value, not loaded: 1, from line 3" in got.notes


def test_a_line_that_is_not_text_costs_only_itself_and_loads_with_its_encoding():
    got = read("a\nZoë\nb".encode("cp1252"), VALUE, "text")
    assert (got.column("value"), got.rejected) == (["a", "b"], [(2, None)])
    assert read("", VALUE, "text", kept=got.kept(), encoding="cp1252").column("value") == ["Zoë"]


@pytest.mark.parametrize("block_bytes", [7, 4096])
def test_a_line_that_does_not_match_continues_the_record(block_bytes, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    text = "cut off\nINFO a\r\nERROR b\r\n  at x\r\n\r\n  caused by y\n\nINFO c\n  last"
    got = read(text, LOG, "text", pattern=PATTERN, multiline=True)
    assert got.column("message") == ["a", "b\n  at x\n\n  caused by y", "c\n  last"]
    assert [(one.record.line, one.cause.code) for one in got.rejects] == [(1, "no_match")]
    padded = read(text + "\n  \n", LOG, "text", pattern=PATTERN, multiline=True)
    assert padded.rows == got.rows


@pytest.mark.parametrize("with_text", [True, False])
def test_the_whole_line_must_match_and_retry_takes_a_better_pattern(with_text):
    text = "INFO a\nINFO b c\n"
    got = read(text, LOG, "text", pattern=r"(?P<level>[A-Z]+) (?P<message>\w)")
    assert (got.column("message"), got.rejected) == (["a"], [(2, None)])
    assert read(text, LOG, "text", kept=got.kept(with_text), pattern=PATTERN).column("message") == [
        "b c"
    ]


@pytest.mark.parametrize(
    "top", ["", "ID NAME    AMOUNT\n", "ID NAME    AMOUNT\n--- ----- -------\n", "\n"]
)
def test_fields_of_fixed_width_lose_their_padding(top):
    got = fixed(top + "001Zoë   0012.50-\n002           7,5\n003 Al\n\x1a")
    assert [tuple(row.values()) for row in got.rows] == [
        (1, "Zoë", Decimal("-12.50")),
        (2, None, Decimal("7.50")),
        (3, "Al", None),
    ]


def test_a_line_that_is_too_long_or_padded_in_bytes_is_rejected():
    got = fixed("001Al       12.50\n002Al       12.507\n003Zoë  11112.50\n004Zoë     12.50\n")
    assert got.column("id") == [1, 4]
    assert [one.cause.code for one in got.rejects] == ["cell_count", "ambiguous"]


def test_a_title_a_comment_and_a_trailer_are_left_out_as_in_csv():
    text = "Accounts\n# none\n001Al        1.00\nEND 1\n"
    assert fixed(text, skip_rows=1, comment="#", trailer="END").column("id") == [1]


def test_each_field_needs_one_width():
    with pytest.raises(BrokenFile, match="has 2 fields and the schema 3"):
        fixed("001Al\n", widths=(3, 6))


def test_a_record_without_an_end_is_refused_until_the_pattern_finds_its_lines(monkeypatch):
    monkeypatch.setattr(streams, "LONGEST_RECORD_BYTES", 100)
    data, schema = "INFO 0\n" + "".join(f"warn {n}\n" for n in range(1, 50)), schema_of(id="int")
    with pytest.raises(BrokenFile, match=r"a record is longer.*; make source\.file\.text\.pattern"):
        read(data, schema, "text", pattern="INFO (?P<id>.*)", multiline=True)
    mended = read(data, schema, "text", pattern="(?:INFO|warn) (?P<id>.*)", multiline=True)
    assert mended.column("id") == list(range(50))


@pytest.mark.parametrize(
    ("format_", "options"),
    [("text", {}), ("text", {"trailer": "END"}), ("csv", {}), ("csv", {"delimiter": "||"})],
)
def test_an_overlong_line_is_refused_until_it_has_line_feeds(monkeypatch, format_, options):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(streams, "LONGEST_RECORD_BYTES", 5000)
    values, schema = [f"{n:0100}" for n in range(5000)], schema_of(value="string")
    with pytest.raises(BrokenFile, match=r"a record is longer.*a line feed after each record$"):
        read(" ".join(values), schema, format_, header=False, **options)
    lines = [*values, options.get("trailer", "")]
    assert (
        read("\n".join(lines), schema, format_, header=False, **options).column("value") == values
    )


PLACES = schema_of(id="int", name="string", town="string")


@pytest.mark.parametrize(
    ("encoding", "lines", "rows"),
    [
        ("cp932", "001山田  12345678\n002Bo    Rome\n", [("山田", "12345678"), ("Bo", "Rome")]),
        ("gbk", "001王小明北京\n002Bo    Rome\n", [("王小明", "北京"), ("Bo", "Rome")]),
        ("utf-8", "001Zoë  Oslo\n002Bo    Rome\n", [("Zoë", "Oslo"), ("Bo", "Rome")]),
    ],
)
def test_lines_that_are_padded_in_bytes_are_rejected_until_the_config_says_so(
    encoding, lines, rows
):
    data = lines.encode(encoding)
    got = fixed(data, PLACES, encoding=encoding)
    assert (got.column("id"), "text.widths_in" in got.rejects[0].cause.reason) == ([2], True)
    options = {"encoding": encoding, "widths_in": "bytes"}
    assert [(row["name"], row["town"]) for row in fixed(data, PLACES, **options).rows] == rows
    assert fixed(data, PLACES, kept=got.kept(), **options).column("town") == [rows[0][1]]


def test_trimmed_lines_that_are_padded_in_characters_load():
    got = fixed("001Zoë   Oslo\n002RenéeSOslo\n003Amélie\n", PLACES, widths_in="characters")
    assert got.column("name") == ["Zoë", "RenéeS", "Amélie"]
    assert fixed("001Zoë   Oslo\n003Amélie\n", PLACES).column("name") == ["Zoë", "Amélie"]


def test_a_line_that_is_padded_for_a_screen_is_cut_by_a_pattern():
    line = "001山田  12345678\n"
    assert "text.pattern" in fixed(line, PLACES).rejects[0].cause.reason
    got = read(line, PLACES, "text", pattern=r"(?P<id>\d{3})(?P<name>\S+) *(?P<town>.{8})")
    assert got.rows == [{"id": 1, "name": "山田", "town": "12345678"}]


def test_widths_in_bytes_never_cut_a_character():
    assert fixed("001Andreé Oslo\n", PLACES, widths_in="bytes").rejected == [(1, None)]


@pytest.mark.parametrize("block_bytes", [7, 4096])
@pytest.mark.parametrize(
    ("schema", "above", "last", "is_cut"),
    [
        (ACCOUNTS, "001Ann   00001250\n", "002Cy    00045", True),
        (ACCOUNTS, "001Ann   00001250\n", "002Cy", True),
        (ACCOUNTS, "001Ann   00001250\n003Bo\n", "002Cy    00045", True),
        (PLACES, "001Ann   Oslo    \n", "002Cy    Ro", True),
        (ACCOUNTS, "", "002Cy    00045", True),
        (ACCOUNTS, "001Ann   00001250\n", "002Cy    00004500", False),
        (ACCOUNTS, "001Ann   1250\n", "002Cy    45", False),
        (PLACES, "001Ann   Oslo\n", "002Cy", False),
        (PLACES, "001Ann   Helsinki\n", "002Cy    Rome", False),
    ],
)
def test_a_last_line_that_was_cut_off_is_rejected_and_a_trimmed_one_loads(
    schema, above, last, is_cut, block_bytes, monkeypatch
):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    got = fixed(above + last, schema)
    assert (2 not in got.column("id"), len(got.rejects)) == (is_cut, is_cut)
    assert 2 in fixed(f"{above}{last}\n", schema).column("id")


@pytest.mark.parametrize("block_bytes", [20, 4096])
@pytest.mark.parametrize(
    ("format_", "line", "options"),
    [
        ("text", "INFO %s\n", {"pattern": PATTERN}),
        ("text", "INFO %s\n", {"pattern": PATTERN, "multiline": True}),
        ("json", '{"message": "%s"}\n', {}),
    ],
)
def test_the_holes_that_truncation_leaves_in_a_log_are_passed_over(
    format_, line, options, block_bytes, monkeypatch
):
    monkeypatch.setattr(streams, "BLOCK_BYTES", block_bytes)
    hole = "\0" * 5000
    got = read(hole + line % "a" + hole + line % "b" + hole, LOG, format_, **options)
    assert (got.column("message"), got.rejects) == (["a", "b"], [])
    assert got.notes == ["NUL bytes, not loaded: those between lines"]


@pytest.mark.parametrize("multiline", [True, False])
def test_a_line_that_breaks_off_in_a_hole_is_rejected_alone(multiline):
    text = "INFO a\nINFO paid 4" + "\0" * 99 + "INFO b\n"
    got = read(text, LOG, "text", pattern=PATTERN, multiline=multiline)
    assert (got.column("message"), got.rejected) == (["a", "b"], [(2, None)])


def test_a_binary_file_is_no_log_for_starting_with_zeros():
    with pytest.raises(BrokenFile, match="it is binary"):
        read(bytes(5000) + b"\1CD001\1\0", VALUE, "text")


@pytest.mark.parametrize("format_", ["%b %d %Y", "%b %e %Y", "MMM d yyyy"])
def test_a_day_may_be_padded_with_a_space(format_):
    schema = schema_of(value={"type": "date", "format": format_})
    days = read("Jan  5 2026\nJan 15 2026\n", schema, "text").column("value")
    assert days == [date(2026, 1, 5), date(2026, 1, 15)]


@pytest.mark.parametrize("format_", ["text", "csv"])
def test_a_time_without_a_year_is_the_last_one_before_its_file_was_written(format_, monkeypatch):
    schema = schema_of(value={"type": "timestamp_ntz", "format": "MMM d HH:mm:ss"})
    text = "Dec 31 23:59:59\nJan  1 09:00:00\nFeb 29 00:00:00\n"
    written = datetime(2025, 12, 31, 23, tzinfo=UTC)  # It is already January in Tokyo.
    monkeypatch.setattr(
        reading, "SourceFile", lambda *file: SourceFile(*file[:2], datetime_to_micros(written))
    )
    got = read(text, schema, format_)
    assert list(map(str, got.column("value"))) == ["2025-12-31 23:59:59", "2026-01-01 09:00:00"]
    assert got.rejected == [(3, "value")]


def test_a_day_of_xml_schema_keeps_its_day_in_any_zone():
    got = read("2026-01-05+01:00\n2026-01-05-11:00\n2026-01-05Z\n", schema_of(value="date"), "text")
    assert got.column("value") == [date(2026, 1, 5)] * 3


@pytest.mark.parametrize("format_", ["text", "csv", "json"])
@pytest.mark.parametrize(("word", "encoding"), [("Müller", "cp1252"), ("東京都港区", "gbk")])
def test_utf_8_is_not_garbled_by_a_configured_code_page(format_, word, encoding):
    text = {"text": word, "csv": f"value\n{word}", "json": f'{{"value": "{word}"}}'}[format_]
    schema = schema_of(value="string")
    with pytest.raises(BrokenFile, match=r"source\.file\.encoding to utf-8"):
        read(text, schema, format_, encoding=encoding)
    assert read(text, schema, format_, encoding="utf-8").column("value") == [word]
    for saved_as in (encoding, "utf-8-sig"):
        got = read(text.encode(saved_as), schema, format_, encoding=encoding)
        assert got.column("value") == [word]
