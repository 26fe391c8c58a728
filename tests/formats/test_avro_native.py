"""The native decoder gives fastavro's answer or none."""

import io
from unittest import mock

import fastavro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefeed.errors import BrokenFile
from icefeed.formats.avro import reader as avro
from tests.support.reading import read, schema_of

LONGS = st.sampled_from([0, -1, 7, 20_000, 2**31, 2**53 + 1, 1767607200000, -(2**63), 2**63 - 1])
FLOATS = st.sampled_from([0.0, 0.1, 7.0, 1e20, 1e-9, 2.0**53, float("inf"), float("nan")])
TEXTS = st.sampled_from(["", "7", "é", "true", "2026-01-05", '{"n":1}', "[1]"])
INNER = {"type": "record", "name": "inner", "fields": [{"name": "n", "type": ["long", "null"]}]}
KINDS = [
    ("long", LONGS),
    ("int", st.integers(-(2**31), 2**31 - 1)),
    ("float", FLOATS),
    ("double", FLOATS),
    ("boolean", st.booleans()),
    ("string", TEXTS),
    ({"type": "enum", "name": "e", "symbols": ["A", "t"]}, st.sampled_from("At")),
    ({"type": "int", "logicalType": "date"}, st.sampled_from([0, -1, 20_000, 2**31 - 1])),
    *(
        ({"type": "long", "logicalType": f"{local}timestamp-{unit}"}, LONGS)
        for local in ("", "local-")
        for unit in ("millis", "micros")
    ),
    ({"type": "array", "items": ["null", "long"]}, st.lists(LONGS | st.none(), max_size=2)),
    ({"type": "map", "values": "string"}, st.dictionaries(st.sampled_from("nm"), TEXTS)),
    (INNER, st.fixed_dictionaries({"n": LONGS | st.none()})),
]
TYPES = ["string", "int", "bigint", "float", "double", "decimal(20,2)", "boolean", "binary", "json"]
TYPES += ["date", "timestamp", "timestamp_ntz", "map", {"type": "array", "items": "int"}]
TYPES += [{"type": "struct", "properties": [{"name": "n", "type": "int"}]}]
TYPES += [{"type": "timestamp", "format": "epoch_millis"}]


def written(kind, values, **options):
    fields = [{"name": "id", "type": "long"}, {"name": "v", "type": ["null", kind]}]
    rows = [{"id": id_, "v": value} for id_, value in enumerate(values)]
    schema = {"type": "record", "name": "row", "fields": fields}
    file = io.BytesIO()
    fastavro.writer(file, schema, rows, sync_marker=b"-" * 16, **options)
    return file.getvalue()


def answer(data, type_):
    try:
        result = read(data, schema_of(id="bigint", v=type_), "avro")
    except BrokenFile as error:
        return str(error).partition(" at 0x")[0]
    return repr(result.rows), [(reject.record, reject.cause.field) for reject in result.rejects]


def assert_both_decoders_agree(data, type_):
    with mock.patch.object(avro, "_native_decoder", return_value=None):
        careful = answer(data, type_)
    assert answer(data, type_) == careful


@pytest.mark.parametrize(("kind", "values"), KINDS, ids=lambda value: str(value)[:60])
@settings(max_examples=8)
@given(data=st.data())
def test_any_column_fills_any_field_alike(kind, values, data):
    file = written(kind, data.draw(st.lists(values | st.none(), max_size=8)), sync_interval=8)
    for type_ in TYPES:
        assert_both_decoders_agree(file, type_)


@pytest.mark.parametrize("kind", ["string", "int", "boolean", {"type": "map", "values": "int"}])
def test_a_changed_byte_gives_the_same_answer(kind):
    value = {"string": "ab", "int": 2**30, "boolean": True}.get(str(kind), {"a": 1, "b": 2})
    file = written(kind, [value, None, value])
    for at in range(file.index(b"-" * 16) + 16, len(file) - 16):
        for byte in (0, 1, 2, 8, 0x61, 0x7E, 0xFF):
            assert_both_decoders_agree(file[:at] + bytes([byte]) + file[at + 1 :], "string")


def test_ordinary_records_are_not_decoded_one_at_a_time():
    file = written(INNER, [{"n": n} for n in range(50_000)], codec="deflate")
    with mock.patch.object(avro._Decoder, "records", side_effect=AssertionError):
        result = read(file, schema_of(id="bigint", v=TYPES[-2]), "avro")
    assert result.rows == [{"id": n, "v": {"n": n}} for n in range(50_000)]
