"""Rows with awkward values, and the answers that a simple condition gives for them."""

import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa

from icefeed.conditions.compiler import compile_condition
from icefeed.conditions.expressions import Not
from icefeed.conditions.session import SessionSettings
from icefeed.schema import types
from icefeed.schema.types import Field, Scalar, Struct, plain_arrow

_FRACTIONS = [0.0, -0.0, 0.1, 0.5, -1.5, 1.0, 2.0**24, *map(float, ("nan", "inf", "-inf"))]
_TEXTS = [
    *("", "a", "A", "a ", "ab", "aba", "a\n", "a\nb", "a_b", "a%b", "a.b", "a\\b", "a\\_b", "it's"),
    *("é", "e\u0301", "ß", "\uffee", "😀", "a😀b", "\0", "1"),
]
_TIMES = [
    datetime.fromisoformat(text)
    for text in (
        *("2026-01-05", "2026-01-05 00:00:00.000001", "2026-01-04 23:00", "2026-01-05 08:00"),
        *("2026-07-01 10:00", "2026-07-01 12:00", "1969-12-31 23:59:59.5", "1500-03-01"),
    )
]
_COLUMNS = {
    "i": (types.INT, [0, 1, -1, 2, 2**24 + 1, 2**31 - 1, -(2**31)]),
    "l": (types.BIGINT, [0, 1, -1, 2**31, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)]),
    "f": (types.FLOAT, _FRACTIONS),
    "d": (types.DOUBLE, [*_FRACTIONS, 2.0**53, 1e300]),
    "price": (Scalar("decimal", 9, 2), [*map(Decimal, ("0", "0.1", "0.5", "1", "-1.5", "1.01"))]),
    "wide": (Scalar("decimal", 38, 18), [*map(Decimal, ("0.1", "1", "1.000000000000000001"))]),
    "s": (types.STRING, _TEXTS),
    "Größe x": (types.STRING, _TEXTS),
    "b": (types.BOOLEAN, [True, False]),
    "bytes": (types.BINARY, [b"", b"a", b"\xff"]),
    "raw": (types.BINARY, [b"", b"a", b"\x80"]),
    "date": (types.DATE, [date(2026, 1, 5), date(2026, 1, 4), date(1500, 3, 1)]),
    "at": (types.TIMESTAMP, [time.replace(tzinfo=UTC) for time in _TIMES]),
    "local": (types.TIMESTAMP_NTZ, _TIMES),
    "user": (
        Struct((Field("id", types.INT), Field("Name", types.STRING))),
        [{"id": 1, "Name": "a"}, {"id": None, "Name": None}, {"id": 2, "Name": "é"}],
    ),
    "tags": (types.array_of(types.STRING), [[], ["a"]]),
}
SCHEMA = Struct(tuple(Field(name, type_) for name, (type_, _) in _COLUMNS.items()))


def drawn_rows(draw: random.Random, count: int) -> pa.Table:
    columns = {
        name: draw.choices([*values, None], k=count) for name, (_, values) in _COLUMNS.items()
    }
    return pa.table(columns, pa.schema(plain_arrow(SCHEMA)))


def compiled(text, zone="UTC"):
    return compile_condition("transform.where", text, {"batch": SCHEMA}, SessionSettings(zone))


def answers(condition, rows):
    """Returns True, False or None for each row."""
    is_true = condition.is_true({"batch": rows})
    is_false = Not(condition).is_true({"batch": rows})
    return [bool(yes) if yes or no else None for yes, no in zip(is_true, is_false, strict=True)]
