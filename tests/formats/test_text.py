"""Lines, logs and fields of fixed width."""

from decimal import Decimal

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats import streams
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
    assert "rows without a value, not loaded: 1, from line 3" in got.found.notes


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
