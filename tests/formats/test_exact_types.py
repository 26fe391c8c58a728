"""What loads into an inferred column reads back as the same number, date or text."""

import json
import random
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa
import pytest

from icefeed.formats.json import lines
from icefeed.formats.plan import FormatOptions, Policy, ReadPlan
from icefeed.formats.rows.inference import infer
from icefeed.formats.rows.sample import take_sample
from icefeed.schema import columns
from icefeed.schema.causes import BadValue
from icefeed.schema.types import BIGINT, BOOLEAN, DOUBLE, FLOAT, INT, Scalar
from icefeed.schema.values import parse_value
from icefeed.storage.local import LocalStore
from tests.support.reading import read, schema_of
from tests.support.seeds import seed_count
from tests.support.writing import written

SEEDS = seed_count(24)
JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")


def inferred(folder, files, format_, **options):
    """Writes these files, given by their names, and returns the schema that is inferred of them."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    store = LocalStore()
    listed = list(store.list(folder.as_uri(), lambda _folder: True))
    policy = Policy(names_zone=options.pop("names_zone", False))
    plan = ReadPlan(
        FormatOptions(format_, **options), schema_of(a="int"), UTC, folder.as_uri(), policy
    )
    return infer(take_sample(listed, lambda _url: store, plan), lambda _url: store, plan).schema


def digits(rng, fewest, most):
    return str(rng.randint(1, 9)) + "".join(
        rng.choices("0123456789", k=rng.randint(fewest, most) - 1)
    )


def a_time(rng):
    day = f"2026-0{rng.randint(1, 9)}-1{rng.randint(0, 9)}"
    return f"{day}{rng.choice('T ')}10:{rng.randint(10, 59)}:07"


KINDS = [
    lambda rng: rng.choice(["", "-"]) + digits(rng, 1, 6),
    lambda rng: digits(rng, 15, 21),
    lambda rng: rng.choice(["0", "00", "+", "-0"]) + digits(rng, 1, 5) + rng.choice(["", ".5"]),
    lambda rng: f"{digits(rng, 1, 4)}.{rng.randint(0, 99):02}",
    lambda rng: f"{digits(rng, 1, 12)}.{digits(rng, 8, 8)}",
    lambda rng: f"-{digits(rng, 1, 9)}.{digits(rng, 5, 32)}",
    lambda rng: repr(rng.random() * 10 ** rng.randint(-8, 8)),
    lambda rng: f"{rng.random():.17g}",
    lambda rng: f"{digits(rng, 1, 18)}e{rng.choice([-400, -330, -310, -20, -3, 2, 25, 400])}",
    lambda rng: rng.choice(["true", "false"]),
    lambda rng: rng.choice(["t", "f"]),
    lambda rng: rng.choice(["1", "0", "y", "N", "F", "yes"]),
    lambda rng: a_time(rng)[:10],
    lambda rng: a_time(rng)[:10].replace("-", ""),
    lambda rng: (
        a_time(rng)[:10] + rng.choice(["+01:00", "Z", "T00:00:00", "T00:00:00Z", "T00:00:00+01:00"])
    ),
    lambda rng: a_time(rng) + rng.choice(["", ".5", ".123456", ".123456000"]),
    lambda rng: a_time(rng) + rng.choice(["", ".25"]) + rng.choice(["Z", "+01", "-05:30"]),
    lambda rng: f"{a_time(rng)}.{digits(rng, 7, 9)}{rng.choice(['', 'Z'])}",
    lambda rng: rng.choice(["SW1A 1AA", "0x1F", "1_000", "١٢٣"]),
]


def says_the_same(text, stored):
    """Whether a stored value means what the text did, by Python's parsers and none of icefeed's."""
    match stored:
        case str():
            return stored == text
        case bool():
            return text in (("true", "t", "yes") if stored else ("false", "f", "no"))
        case int() | float() | Decimal():
            return bool(JSON_NUMBER.fullmatch(text)) and Fraction(text) in (
                Fraction(str(stored)),
                Fraction(stored),
            )
        case date():
            if "-" not in text or re.search(r"\.\d{6}0*[1-9]", text):
                return False
            moment = datetime.fromisoformat(text)
            if not isinstance(stored, datetime):
                return moment == datetime.fromisoformat(str(stored))
            return moment == (stored if moment.tzinfo else stored.replace(tzinfo=None))
    return False


def in_json(text):
    return text if JSON_NUMBER.fullmatch(text) or text in ("true", "false") else json.dumps(text)


def rows_of(line, texts):
    return "".join(line.replace("ID", str(at)).replace("V", text) for at, text in enumerate(texts))


def as_json(line):
    return lambda texts: {"f": rows_of(line + "\n", map(in_json, texts))}


# The format and its options, the files that hold some texts, and the value in a loaded row.
PLACES = {
    "cell": ("csv", {}, lambda texts: {"f": "id,v\n" + rows_of("ID,V\n", texts)}, lambda v: v),
    "json": ("json", {}, as_json('{"id":ID,"v":V}'), lambda v: v),
    "nested": (
        "json",
        {},
        as_json('{"id":ID,"v":{"a":[V]},"key":"1234-5678-9012-3456"}'),
        lambda v: v["a"][0],
    ),
    "careful": ("json", {}, as_json('{"id":ID,"v":V} '), lambda v: v),
    "xml": (
        "xml",
        {"row_tag": "r"},
        lambda texts: {"f": "<t>" + rows_of('<r id="ID"><v><a>V</a></v></r>', texts) + "</t>"},
        lambda v: v["a"],
    ),
    "path": (
        "json",
        {},
        lambda texts: {f"v={text}/{at}": f'{{"id":{at}}}' for at, text in enumerate(texts)},
        lambda v: v,
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_what_loads_into_an_inferred_column_reads_back_the_same(tmp_path, place):
    format_, options, files_of, value_in = PLACES[place]

    def loaded(texts, schema):
        files = files_of(texts).items()
        reads = [read(content, schema, format_, name, **options) for name, content in files]
        rows = {row["id"]: value_in(row["v"]) for result in reads for row in result.rows}
        assert len(rows) + sum(len(result.rejects) for result in reads) == len(texts)
        for at, stored in rows.items():
            assert says_the_same(texts[at], stored), (texts[at], stored)
        return rows

    later_kinds = set()
    for seed in range(SEEDS):
        rng = random.Random(f"{place} {seed}")
        kinds = [KINDS[seed % len(KINDS)], *rng.sample(KINDS, seed // len(KINDS) % 2)]
        first = [kind(rng) for kind in kinds for _ in range(3)]
        schema = inferred(tmp_path / str(seed), files_of(first), format_, **options)
        assert len(loaded(first, schema)) == len(first), first
        later = [kind(rng) for kind in KINDS]
        later_kinds.update(map(type, loaded(later, schema).values()))
        # Alone among values that fit, a number is not sent the careful way by its neighbours.
        if format_ == "json" and place != "path":
            for kind in KINDS[4:9]:
                loaded([*first, kind(rng)], schema)
    assert later_kinds == {str, bool, int, float, Decimal, date, datetime}


@pytest.mark.parametrize(
    "type_", [INT, BIGINT, FLOAT, DOUBLE, BOOLEAN, Scalar("decimal", 20, 8)], ids=str
)
def test_the_shortcuts_for_exact_columns_agree_with_the_definition(type_):
    rng = random.Random(1)
    for kind in KINDS:
        texts = [kind(rng) for _ in range(SEEDS)]
        expected = []
        for text in texts:
            try:
                expected.append(parse_value(text, type_, UTC, exact=True))
            except BadValue:
                expected.append(None)
        assert (
            columns.convert_column(pa.array(texts), type_, UTC, exact=True).array.to_pylist()
            == expected
        )


@pytest.mark.parametrize("format_", ["csv", "json"])
def test_ordinary_values_of_exact_columns_are_not_read_one_by_one(monkeypatch, format_):
    rng = random.Random(1)
    types = {"id": "bigint", "x": "double", "price": "decimal(38,8)", "at": "timestamp"}
    schema = schema_of(**{name: {"type": type_, "exact": True} for name, type_ in types.items()})
    doubles = [rng.random() * 10 ** rng.randint(-9, 9) for _ in range(200)]
    line = {
        "csv": "{},{},17934876136.64876512,2026-01-05 10:00:00+01\n",
        "json": '{{"id":{},"x":{},"price":17934876136.64876512,"at":"2026-01-05T10:00:00Z"}}\n',
    }[format_]
    text = "".join(line.format(2**60 + at, x) for at, x in enumerate(doubles))
    monkeypatch.delattr(columns, "parse_value")
    monkeypatch.delattr(lines, "parse_record")
    header = "id,x,price,at\n" if format_ == "csv" else ""
    assert read(header + text, schema, format_).column("x") == doubles


def test_a_stated_type_outlasts_a_bad_value_but_not_nanoseconds(tmp_path):
    table = pa.table(
        {
            "until": pa.array([0, 2**63 - 1], pa.timestamp("us")),
            "at": pa.array([1, 0], pa.timestamp("ns")),
            "whole": pa.array([0, 1000], pa.timestamp("ns")),
        }
    )
    schema = inferred(tmp_path, {"f": written(table, "parquet")}, "parquet")
    assert [str(field.type) for field in schema.fields] == [
        "timestamp_ntz",
        "string",
        "timestamp_ntz",
    ]
    later = pa.table({"whole": pa.array([1000, 1001], pa.timestamp("ns"))})
    assert read(written(later, "parquet"), schema, "parquet").rejected == [(2, "whole")]


def test_a_time_without_a_zone_is_an_instant_only_if_the_config_names_one(tmp_path):
    files = {"f": "at\n2026-01-05 10:00:00\n"}
    assert str(inferred(tmp_path, files, "csv").fields[0].type) == "timestamp_ntz"
    assert str(inferred(tmp_path, files, "csv", names_zone=True).fields[0].type) == "timestamp"
