"""Events as Debezium's PostgreSQL connector sends them, in the shapes that its manual shows."""

import json

PLACEHOLDER = "__debezium_unavailable_value"
COLUMNS = [
    {"type": "int32", "optional": False, "field": "id"},
    {"type": "string", "optional": True, "field": "note"},
]


def event(op, time, lsn=None, **row):
    source = {"connector": "postgresql", "ts_ms": 5, "snapshot": "false", "lsn": lsn}
    before, after = (row, None) if op == "d" else (None, row or None)
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": time}


def with_schema(payload, *more):
    row = {"type": "struct", "optional": True, "name": "db.t.Value", "fields": [*COLUMNS, *more]}
    fields = [
        row | {"field": "before"},
        row | {"field": "after"},
        {"type": "string", "field": "op"},
    ]
    return {
        "schema": {"type": "struct", "name": "db.t.Envelope", "fields": fields},
        "payload": payload,
    }


def column(name, type_, semantic=None, **parameters):
    named = {"name": semantic} if semantic else {}
    return {"field": name, "type": type_, "optional": True, "parameters": parameters} | named


def lines(*events):
    return "".join(json.dumps(one) + "\n" for one in events)


def flattened(id_, note, op="u", **added):
    """Returns an event as `rewrite` flattens it, with these `add.fields`."""
    fields = {"op": op, "deleted": str(op == "d").lower()} | added
    return {"id": id_, "note": note} | {f"__{name}": value for name, value in fields.items()}
