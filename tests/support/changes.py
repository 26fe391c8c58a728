"""Events as Debezium's PostgreSQL connector sends them, in the shapes that its manual shows."""

import json
from itertools import count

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


class Database:
    """Gives the events of transactions in PostgreSQL, with REPLICA IDENTITY FULL."""

    def __init__(self, is_primary=True):
        """`is_primary` says whether `id` is the primary key, whose changes Debezium splits."""
        self._is_primary = is_primary
        self._clock = count(1)
        self._transaction = 0

    def begin(self):
        self._transaction += 1
        return self

    def event(self, op, id_, note):
        time = next(self._clock)
        one = event(op, time, time, id=id_, note=note)
        one["source"]["txId"] = self._transaction
        return one

    def inserts(self, **ids):
        return [self.begin().event("c", id_, note) for note, id_ in ids.items()]

    def moves(self, moves):
        """Returns the events of a transaction, given each row's old key, new key and note."""
        self.begin()
        events = []
        for old, new, note in moves:
            if self._is_primary:
                events += [self.event("d", old, note), self.event("c", new, note)]
            else:
                events.append(self.event("u", new, note) | {"before": {"id": old, "note": note}})
        return events

    def sent_again(self, events):
        return [one | {"ts_ms": next(self._clock)} for one in events]
