"""Debezium's JSON, read in bulk, gives what it gives when it is read event by event."""

import base64
import json
import random

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.formats.changes.bulk import EventParser
from icefeed.formats.changes.debezium import DebeziumDecoder
from icefeed.formats.plan import Deletes
from tests.support.changes import PLACEHOLDER, column
from tests.support.reading import read, schema_of
from tests.support.seeds import seed_count

TIME = "io.debezium.time."
AS_BYTES = base64.b64encode(PLACEHOLDER.encode()).decode()
VARIABLE = column("", "struct", "io.debezium.data.VariableScaleDecimal") | {
    "fields": [column("scale", "int32"), column("value", "bytes")]
}
# For each column: its schema, the types that its field may have, usual values and odd ones.
COLUMNS = {
    "n": (column("", "int64"), ["bigint", "int", "decimal(20,0)"], [0, -7, 12], [2**40, 1.5, "3"]),
    "ratio": (column("", "double"), ["double", "float"], [0.5, -2.0], [2**60, "NaN", 1e-320]),
    "flag": (column("", "boolean"), ["boolean"], [True, False], [1, "yes"]),
    "note": (
        column("", "string"),
        ["string", "json", {"type": "string", "null_values": ["-"]}],
        ["", "é\n", "-", '{"a": 1.50}', PLACEHOLDER],
        [7, {"a": 1}, AS_BYTES, "\ud800", f'["{PLACEHOLDER}"]'],
    ),
    "doc": (
        column("", "string", "io.debezium.data.Json"),
        ["json", "variant", "string"],
        ['{"a": 1.50}', " [1]", PLACEHOLDER],
        ["5", '"5"', "null", "", "{", 5],
    ),
    "tags": (
        column("", "array") | {"items": {"type": "string"}},
        [{"type": "array", "items": {"type": "string"}}],
        [[], ["a", None], [PLACEHOLDER], [PLACEHOLDER, "b"]],
        ["a", [1], [AS_BYTES], [str(byte) for byte in PLACEHOLDER.encode()]],
    ),
    "blob": (column("", "bytes"), ["binary"], ["", "AAE=", AS_BYTES], ["A", "AA=\n", PLACEHOLDER]),
    "price": (
        column("", "bytes", "org.apache.kafka.connect.data.Decimal", scale="2"),
        ["decimal(10,2)", "decimal(3,1)", "string", "double"],
        ["AA==", "/w==", "MDk="],
        ["?", 12.5, AS_BYTES],
    ),
    "amount": (
        VARIABLE,
        ["string", "decimal(12,3)"],
        [{"scale": 0, "value": "+Q=="}, {"scale": 9, "value": "AQ=="}],
        [{"scale": None, "value": "AQ=="}, {}, "1"],
    ),
    "day": (
        column("", "int32", TIME + "Date"),
        ["date", "string", {"type": "date", "null_values": ["infinity"]}],
        [0, -400, 20_000],
        [-2147472692, 4_000_000, -800_000, "2026-01-05"],
    ),
    "seen": (
        column("", "int64", TIME + "MicroTimestamp"),
        ["timestamp_ntz", "timestamp", "string"],
        [0, -1, 1_700_000_000_123_456],
        [9223372036825200000, -(2**63), 2**62, 2**63],
    ),
    "fine": (column("", "int64", TIME + "NanoTimestamp"), ["timestamp_ntz"], [1000, 1001], [-1]),
    "made": (
        column("", "string", TIME + "ZonedTimestamp"),
        ["timestamp", "string"],
        ["2026-01-05T10:00:00.5Z", "2026-01-05T10:00:00+02:00"],
        ["infinity", "soon", 5],
    ),
    "opens": (column("", "int64", TIME + "MicroTime"), ["string"], [0, 61_500_000_001], [-5]),
}
SOURCE = {"db": "string", "table": "string", "ts_ms": "int64", "lsn": "int64", "file": "string"}


def envelope(names):
    fields = [column("id", "int32"), *(COLUMNS[name][0] | {"field": name} for name in names)]
    source = [column(name, type_) for name, type_ in SOURCE.items()]
    members = [
        column("before", "struct") | {"fields": fields},
        column("after", "struct") | {"fields": fields},
        column("source", "struct") | {"fields": source},
        column("transaction", "struct") | {"fields": [column("total_order", "int64")]},
        column("op", "string"),
        column("ts_ms", "int64"),
    ]
    return {"type": "struct", "fields": members}


def drawn_line(draw, names, number, oddness):
    def usually(usual, *odd):
        return draw.choice(odd) if draw.random() < oddness else usual

    def row(key):
        values = {n: usually(draw.choice([None, *COLUMNS[n][2]]), *COLUMNS[n][3]) for n in names}
        return usually({"id": key} | values, {"id": key}, {"id": key, "more": 1} | values, None)

    if draw.random() < 0.1:
        return usually("null", "", '{"schema":null,"payload":null}', "nul", "[1]")
    op = usually(draw.choice("rcuuud"), "t", "m", "x", None)
    key = usually(draw.randrange(12), None, "7")
    payload = {
        "before": row(usually(key, 99)) if op == "d" or draw.random() < 0.3 else None,
        "after": None if op == "d" else row(key),
        "source": {
            "db": "shop",
            "table": usually("orders", "orders_2", None),
            "ts_ms": usually(number, None, -1),
            "lsn": usually(draw.choice([number, number * 7, None]), -3),
            "file": draw.choice([None, "bin.000009", "bin|10"]),
        },
        "transaction": draw.choice([None, {"total_order": number}]),
        "op": op,
        "ts_ms": usually(990 + number - draw.randrange(20), None, -1, "12"),  # It steps back.
    }
    schema = usually(envelope(names), envelope(names[1:]), None)
    text = json.dumps({"schema": schema, "payload": payload})
    return usually(text, text[:-1], text + text, text.replace('"op": "u"', '"op": "u", "op": "c"'))


def outcome(data, schema, options):
    try:
        found = read(data, schema, "json", changes="debezium", **options)
    except BrokenFile as error:
        return repr(error)
    rejects = sorted((r.record.line, r.record.text, r.cause.args) for r in found.rejects)
    # A record of which only the text is rescued comes last in its chunk, however long that is.
    rows = sorted(map(repr, found.rows))
    findings = found.found
    return (
        *(rows, rejects, sorted(found.notes), findings.truncated_at),
        *(findings.present_fields, findings.unknown_fields, findings.stated_schema),
    )


def own_schema(**types):
    own = {"type": "string", "optional": True}
    return schema_of(id="int", **types, _change_order=own, _change_op=own)


@pytest.mark.parametrize("seed", range(seed_count(30)))
def test_events_in_bulk_give_what_they_give_one_by_one(seed, monkeypatch):
    draw = random.Random(seed)
    names = draw.sample(list(COLUMNS), 5)
    oddness = draw.choice([0, 0.002, 0.01])
    data = "".join(drawn_line(draw, names, number, oddness) + "\n" for number in range(150))
    declared = names if draw.random() < 0.7 else names[1:]
    schema = own_schema(**{name: draw.choice(COLUMNS[name][1]) for name in declared})
    options = {
        "deletes": Deletes(("id",), "_change_order", False, draw.random() < 0.3, False),
        "new_fields": draw.choice(["ignore", "add", "reject", "rescue"]),
        "bad_rows": draw.choice(["reject", "reject", "rescue"]),
    }
    monkeypatch.setattr(streams, "BLOCK_BYTES", draw.choice([30_000, 1_000_000]))
    in_bulk = outcome(data, schema, options)
    monkeypatch.setattr(EventParser, "parse", lambda *_: None)
    assert in_bulk == outcome(data, schema, options)


def test_usual_events_tombstones_and_placeholders_are_all_read_in_bulk(monkeypatch):
    draw = random.Random(1)
    lines = [drawn_line(draw, list(COLUMNS), number, oddness=0) for number in range(200)]
    schema = own_schema(**{name: types[0] for name, (_, types, _, _) in COLUMNS.items()})
    monkeypatch.delattr(DebeziumDecoder, "rows")
    deletes = Deletes(("id",), "_change_order", False, False, False)
    found = read("\n".join(lines), schema, "json", changes="debezium", deletes=deletes)
    assert len(found.rows) == len(lines) - lines.count("null")


@pytest.mark.parametrize("type_", ["json", "variant", "string"])
def test_a_column_of_json_gives_its_values_of_any_kind(type_):
    texts = ['{"a":1}'] * 5 + ["5", '"5"', "true", "null", '"[1]"', None]
    source = {"db": "shop", "table": "orders", "ts_ms": 1, "lsn": 1}
    payloads = (
        {"after": {"id": n, "doc": text}, "source": source, "op": "c", "ts_ms": n}
        for n, text in enumerate(texts, 1)
    )
    lines = [json.dumps({"schema": envelope(["doc"]), "payload": one}) for one in payloads]
    deletes = Deletes(("id",), "_change_order", False, False, False)
    schema = own_schema(doc=type_)
    found = read("\n".join(lines), schema, "json", changes="debezium", deletes=deletes)
    assert found.column("doc") == texts
