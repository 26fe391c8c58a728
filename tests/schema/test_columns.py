from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import product
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefeed.schema import types
from icefeed.schema.causes import BadValue
from icefeed.schema.columns import convert_column
from icefeed.schema.types import Scalar, scalar_to_arrow
from icefeed.schema.values import parse_value
from icefeed.schema.zones import parse_zone

MONEY = Scalar("decimal", 6, 2)
BERLIN = ZoneInfo("Europe/Berlin")


def convert(text, type_, zone=UTC):
    """Returns the value that the text converts to, or the reason why it does not."""
    converted = convert_column(pa.array([text, None]), type_, zone)
    assert converted.array[1].as_py() is None
    return converted.causes[0].reason if converted.causes else converted.array[0].as_py()


@pytest.mark.parametrize(
    ("type_", "text", "value"),
    [
        (types.INT, "-2147483648", -(2**31)),
        (types.INT, " +12 ", 12),
        (types.INT, "12.0", 12),
        (types.INT, "1e3", 1000),
        (types.BIGINT, "9223372036854775807", 2**63 - 1),
        (types.DOUBLE, "0.1", 0.1),
        (types.DOUBLE, "-Infinity", float("-inf")),
        (types.DOUBLE, "123456789012345680000", 1.2345678901234568e20),
        (types.FLOAT, "0.5", 0.5),
        (MONEY, "9999.990", Decimal("9999.99")),
        (types.BOOLEAN, "Yes", True),
        (types.BOOLEAN, "0", False),
        (types.DATE, "2024-02-29", date(2024, 2, 29)),
        (types.DATE, "2024-02-29T00:00:00Z", date(2024, 2, 29)),
        (types.TIMESTAMP, "2026-01-05T10:00:00+0130", datetime(2026, 1, 5, 8, 30, tzinfo=UTC)),
        (
            types.TIMESTAMP,
            "2026-01-05 10:00:00.500000000 UTC",
            datetime(2026, 1, 5, 10, 0, 0, 500000, UTC),
        ),
        (types.BINARY, "aGk=", b"hi"),
    ],
)
def test_what_loses_nothing_is_converted(type_, text, value):
    assert convert(text, type_) == value


@pytest.mark.parametrize(
    ("type_", "text", "reason"),
    [
        (types.INT, "2147483648", "is out of range for int"),
        (types.INT, "0xFFFFFFFF", "is not a number"),
        (types.INT, "1.5", "has a fraction"),
        (types.INT, "1,234", "is not a number"),
        (types.INT, "", "is not a number"),
        (types.BIGINT, "1e999999999", "is out of range"),
        (types.BIGINT, "1e" + "9" * 30, "out of range"),
        (types.DOUBLE, "1e999", "is out of range for double"),
        (types.DOUBLE, "9007199254740993", "has more digits"),
        (types.FLOAT, "16777217", "has more digits"),
        (types.FLOAT, "1e39", "is out of range for float"),
        (MONEY, "1.005", "has more decimal places"),
        (MONEY, "10000", "is out of range for decimal(6,2)"),
        (types.BOOLEAN, "2", "neither true nor false"),
        (types.BOOLEAN, "true\nfalse", "neither true nor false"),
        (types.DATE, "2026-02-30", "not a real date"),
        (
            types.DATE,
            "03/04/2026",
            "could have its day or its month first; give the field a `format`",
        ),
        (types.DATE, "31/01/26", "is not a date such as"),
        (types.TIMESTAMP, "31 Jan 2026 13:00 PM", "not a real date"),
        (types.DATE, "2026-01-05 10:00:00", "has a time of day"),
        (types.TIMESTAMP, "2026-01-05T10:00:00.1234567891Z", "finer than a nanosecond"),
        (types.TIMESTAMP, "1767607200", "is not a time such as"),
        (types.TIMESTAMP_NTZ, "2026-01-05T10:00:00Z", "has a zone"),
        (types.BINARY, "no!", "is not base64"),
        (types.UUID, "abc", "is not a UUID"),
    ],
)
def test_what_would_lose_something_is_refused_with_the_reason(type_, text, reason):
    assert reason in convert(text, type_)


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("2026-01-05 12:00:00", "2026-01-05 11:00"),
        ("2026-07-05", "2026-07-04 22:00"),
        ("2090-07-05 12:00:00", "2090-07-05 10:00"),
        ("2026-10-25 02:30:00", "2026-10-25 00:30"),
        ("2026-07-05 12:00:00Z", "2026-07-05 12:00"),
    ],
)
def test_a_time_without_a_zone_is_in_the_sources(text, utc):
    assert f"{convert(text, types.TIMESTAMP, BERLIN):%Y-%m-%d %H:%M}" == utc


@pytest.mark.parametrize(
    ("text", "format_"),
    [
        *((text, None) for text in ("2026/1/31 15:04", "31.01.2026 15:04", "1/31/2026 3:04 PM")),
        *((text, None) for text in ("Sat, 31 Jan 2026 15:04:00 GMT", "January 31st, 2026 3:04pm")),
        *((text, None) for text in ("31/Jan/2026:16:04:00 +0100", "20260131T150400Z")),
        ("31-01-26 03:04 PM", "dd-MM-yy hh:mm a"),
        ("202601311504", "yyyyMMddHHmm"),
        ("31/1/2026 at 15.04", "d/M/yyyy[ 'at' HH.mm]"),
        ("31.01.2026 16:04 +01:00", "%d.%m.%Y %H:%M %z"),
        ("2026-01-31T15:04:00Z", "dd/MM/yyyy"),
        ("1769871840", "epoch_seconds"),
        ("1769871840.000", "epoch_seconds"),
        ("1769871840000", "epoch_millis"),
        ("1769871840000000", "epoch_micros"),
    ],
)
def test_spellings_of_one_time(text, format_):
    converted = convert_column(pa.array([text]), types.TIMESTAMP, UTC, format_)
    assert (converted.array.to_pylist(), converted.causes) == (
        [datetime(2026, 1, 31, 15, 4, tzinfo=UTC)],
        {},
    )


@pytest.mark.parametrize(
    ("text", "format_", "reason"),
    [
        ("01/31/2026", "dd/MM/yyyy", "not a real date"),
        ("2026111", "yyyyMMdd", "does not match the field's format"),
        ("1769871840000", "epoch_seconds", "check the unit"),
        ("1.0005", "epoch_micros", "finer than"),
    ],
)
def test_a_format_is_held_to(text, format_, reason):
    assert (
        reason in convert_column(pa.array([text]), types.TIMESTAMP, UTC, format_).causes[0].reason
    )


def test_a_time_that_the_clocks_skipped_is_refused():
    assert "does not exist in Europe/Berlin" in convert(
        "2026-03-29 02:30:00", types.TIMESTAMP, BERLIN
    )


NUMBERS = st.from_regex(
    r"[ +-]?(0x)?[0-9]{0,20}(\.[0-9]{0,4})?([eE][+-]?[0-9]{1,3})?", fullmatch=True
)
TIMES = st.from_regex(
    r"(0000|0001|1893|1969|2026|2090|9999)-(02|03|10|13)-(00|01|25|29|30)"
    r"([T ](00|02|23|24):(00|30|60):(00|59|60)(\.[0-9]{1,7})?(Z|[+-](00|14|19|24):(00|59))?)?",
    fullmatch=True,
)
WORDS = st.sampled_from(["true", "TRUE", "False", "0", "1", "no", "NaN", "-inf", "", "1\n"])
SCALARS = [types.INT, types.BIGINT, types.FLOAT, types.DOUBLE, types.BOOLEAN, MONEY]
SCALARS += [Scalar("decimal", 2, 2), Scalar("decimal", 38, 0)]
SCALARS += [types.DATE, types.TIMESTAMP, types.TIMESTAMP_NTZ]


@settings(max_examples=400)
@given(
    st.lists(st.none() | NUMBERS | TIMES | WORDS, max_size=6),
    st.sampled_from(["UTC", "Europe/Berlin", "-03:30"]).map(parse_zone),
)
def test_the_shortcuts_give_the_answers_of_the_definition(texts, zone):
    for type_ in SCALARS:
        assert_converts_as_defined(texts, type_, zone)


@pytest.mark.parametrize("exact", [False, True])
def test_each_short_spelling_of_a_number_gives_the_answer_of_the_definition(exact):
    for length in range(5):
        for characters in product("-./05", repeat=length):
            for type_ in (types.INT, types.DOUBLE, MONEY):
                assert_converts_as_defined(["7", "".join(characters), None], type_, UTC, exact)


@pytest.mark.parametrize("exact", [False, True])
def test_each_spelling_of_a_boolean_gives_the_answer_of_the_definition(exact):
    for word in ("true", "false", "yes", "no", "t", "n", "1", "0", "01", "-1", "2", "on", ""):
        for text in (word, word.upper(), word.title().swapcase(), f" {word}", f"{word}\0"):
            assert_converts_as_defined(["true", text, None], types.BOOLEAN, UTC, exact)


@pytest.mark.parametrize(
    "text",
    ["2147483648", "4294967297", "18446744073709551617", "9007199254740993", "10000", "9" * 39],
)
def test_a_number_that_is_too_long_for_a_cast_gives_the_answer_of_the_definition(text):
    for type_ in SCALARS:
        assert_converts_as_defined(["7", text], type_, UTC)


@pytest.mark.parametrize(
    "first", ["1000-01-01", "2026-03-29 01:30:00.5", "8000-12-31T23:00:00-05:30"]
)
def test_a_time_that_is_almost_like_the_first_gives_the_answer_of_the_definition(first):
    for at, character in product(range(len(first)), "029 :x"):
        texts = [first, None, first[:at] + character + first[at + 1 :]]
        for type_ in (types.DATE, types.TIMESTAMP, types.TIMESTAMP_NTZ):
            assert_converts_as_defined(texts, type_, BERLIN)


def assert_converts_as_defined(texts, type_, zone, exact=False):
    values = []
    bad_positions = set()
    for position, text in enumerate(texts):
        try:
            values.append(None if text is None else parse_value(text, type_, zone, exact=exact))
        except BadValue:
            values.append(None)
            bad_positions.add(position)
    a_slice = pa.array(["x", *texts], pa.string())[1:]
    converted = convert_column(a_slice, type_, zone, exact=exact)
    expected = pa.array(values, scalar_to_arrow(type_))
    assert converted.array.type == expected.type
    assert converted.array.cast(pa.string()) == expected.cast(pa.string()), (texts, type_)
    assert set(converted.causes) == bad_positions, (texts, type_)
