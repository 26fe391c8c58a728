"""What merges must come to: each record applied in turn to a plain dictionary."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby, pairwise

FILE_TIME = "_source_modified_at"


@dataclass(frozen=True)
class Rules:
    mode: str = "upsert"
    order_by: str | None = None
    partial: bool = False
    deletes: str | None = None
    """`hard` or `soft`."""
    rising: bool = False
    """With `update_when = new.n >= old.n`."""
    is_replica: bool = False
    """With `source.changes`. Such records must be given in their order."""

    def config(self):
        lines = [
            f"mode = {self.mode}",
            "keys = [id, part]",
            f"partial = {str(self.partial).lower()}",
        ]
        if self.order_by:
            lines.append(f"order_by = {self.order_by}")
        if self.deletes:
            lines.append("delete_when = \"op = 'D'\"")
        if self.deletes == "soft":
            lines.append("soft_delete = true")
        if self.rising:
            lines.append('update_when = "new.n >= old.n"')
        return "destination {\n" + "\n".join(lines) + "\n}"


class Model:
    def __init__(self, rules):
        self.rules = rules
        self.order_by = rules.order_by or FILE_TIME
        self.rows = {}
        self.deleted_as_of = {}

    def apply_batch(self, records):
        """Returns the records that came too late to apply."""
        rows, rules = self.rows, self.rules
        before, folded, deleted, late = dict(rows), {}, set(), []
        for record in records:
            key = _key(record)
            if self._is_late(record):
                late.append(record)
                continue
            keeps = self._keeps_values(record)
            self._apply(record)
            folded[key] = _patched(folded.get(key), record) if keeps else record
            deleted |= set() if key in rows else {key}
        for key in folded.keys() & before.keys() - deleted if rules.rising else ():
            if not rows[key].get("_deleted") and not _rises(before[key], folded[key]):
                rows[key] = before[key]
        for record in filter(self._is_delete, late):
            self._remember(record)
        return late

    def retry(self, records):
        """Returns the records that stay rejects."""
        staying, among_themselves = [], Model(Rules(self.rules.mode, self.rules.order_by))
        for record in records:
            if among_themselves.apply_batch([record]) or self._is_overtaken(record):
                staying.append(record)
        self.apply_batch([record for record in records if record not in staying])
        return staying

    def _is_overtaken(self, record):
        """A retried record may have come before one that it ties with."""
        stored, own = self.rows.get(_key(record)), _at(record, self.order_by)
        is_guarded = stored and self.rules.rising and not self._is_delete(record)
        if is_guarded and not _rises(stored, record):
            return True
        latest = self._latest(record)
        return self._is_late(record) or (own == latest and bool(stored or own is not None))

    def has_superseded(self, record):
        """Whether nothing is lost with this late record."""
        if not self.rules.partial or self._is_delete(record):
            return True
        own, as_of = _at(record, self.order_by), self.deleted_as_of.get(_key(record))
        is_deleted = as_of is not None and (own is None or own <= as_of)
        return is_deleted or _covers(self.rows.get(_key(record)), record)

    def _is_delete(self, record):
        return bool(self.rules.deletes) and record["op"] == "D"

    def _keeps_values(self, record):
        """A replica's row that was deleted is gone from its database, and so begins anew."""
        if self._is_delete(record):
            return self.rules.partial or self.rules.deletes == "soft"
        is_anew = self.rules.is_replica and self.rows.get(_key(record), {}).get("_deleted")
        return self.rules.partial and not is_anew

    def _latest(self, record):
        stored = self.rows.get(_key(record))
        return _at(stored, self.order_by) if stored else self.deleted_as_of.get(_key(record))

    def _is_late(self, record):
        if self.rules.mode == "insert_missing":
            return _key(record) in self.rows
        own, latest = _at(record, self.order_by), self._latest(record)
        return latest is not None and (own is None or own < latest)

    def _apply(self, record):
        rules, key, is_delete = self.rules, _key(record), self._is_delete(record)
        keeps = self._keeps_values(record)
        stored = self.rows.pop(key, None)
        if is_delete and rules.deletes == "hard":
            self._remember(record)
            return
        row = _patched(stored, record) if keeps else record
        self.rows[key] = row | ({"_deleted": is_delete} if rules.deletes == "soft" else {})

    def _remember(self, delete):
        times = (self.deleted_as_of.get(_key(delete)), _at(delete, self.order_by))
        if self.rules.deletes == "hard" and (known := [t for t in times if t is not None]):
            self.deleted_as_of[_key(delete)] = max(known)


def random_record(chance):
    def maybe(value):
        return None if chance.random() < 0.25 else value

    def number():
        return maybe(chance.randrange(4))  # Few values, so that ties are common.

    deep = maybe({"x": number(), "y": number()})
    return {
        "id": chance.randrange(150),
        "part": chance.choice("ab"),
        "op": chance.choice("IUUD"),
        "at": number(),
        "n": number(),
        "tags": maybe([number()]),
        "s": maybe({"at": number(), "deep": deep}),
    }


def random_history_records(dice, keys):
    """Returns up to twelve records of each key, shuffled, with ties and deletes."""
    records = [
        {"id": id_, "t": dice.randrange(12), "note": dice.choice(["a", "a", "b", None])}
        | {"aside": dice.randrange(99), "op": dice.choice("UUUD")}
        for id_ in keys
        for _ in range(dice.randint(1, 12))
    ]
    dice.shuffle(records)
    return records


def modelled_history(records):
    """Yields each version's id, start, end and note. Of two at one time, the later counts."""
    states = defaultdict(dict)
    for record in records:
        states[record["id"]][record["t"]] = () if record.get("op") == "D" else (record["note"],)
    for id_, by_time in sorted(states.items()):
        starts = [next(times) for _, times in groupby(sorted(by_time), by_time.get)]
        for start, end in pairwise([*starts, None]):
            yield from ((id_, start, end, note) for note in by_time[start])


def _key(record):
    return record["id"], record["part"]


def _rises(old, new):
    return None not in (old["n"], new["n"]) and new["n"] >= old["n"]


def _covers(row, record):
    if isinstance(record, dict):
        return all(_covers(row and row[name], value) for name, value in record.items())
    return record is None or row is not None


def _at(row, path):
    for name in path.split("."):
        row = row and row.get(name)
    return row


def _patched(old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _patched(old[name], value) for name, value in new.items()}
    return old if new is None else new
