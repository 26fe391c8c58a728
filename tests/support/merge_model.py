"""What upserts must come to: each record applied in turn to a plain dictionary."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    mode: str = "upsert"
    order_by: str | None = None
    partial: bool = False
    deletes: str | None = None
    """`hard` or `soft`."""
    rising: bool = False
    """With `update_when = new.n >= old.n`."""

    def config(self):
        lines = [
            f"mode = {self.mode}",
            "keys = [id, part]",
            f"partial = {str(self.partial).lower()}",
        ]
        lines += [f"order_by = {self.order_by}"] * bool(self.order_by)
        lines += ["delete_when = \"op = 'D'\""] * bool(self.deletes)
        lines += ["soft_delete = true"] * (self.deletes == "soft")
        lines += ['update_when = "new.n >= old.n"'] * self.rising
        return "destination {\n" + "\n".join(lines) + "\n}"


def apply_batch(table, records, rules):
    before, folded, deleted = dict(table), {}, set()
    for record in records:
        key = (record["id"], record["part"])
        if _apply(table, key, record, rules):
            keeps = rules.partial or (rules.deletes == "soft" and record["op"] == "D")
            folded[key] = _patched(folded.get(key), record) if keeps else record
            deleted |= set() if key in table else {key}
    for key in folded.keys() & before.keys() - deleted if rules.rising else ():
        old, new = before[key]["n"], folded[key]["n"]
        if not table[key].get("_deleted") and (None in (old, new) or new < old):
            table[key] = before[key]


def _apply(table, key, record, rules):
    stored = table.get(key)
    if stored and (rules.mode == "insert_missing" or _is_older(record, stored, rules.order_by)):
        return False
    is_delete = bool(rules.deletes) and record["op"] == "D"
    if is_delete and rules.deletes == "hard":
        table.pop(key, None)
        return True
    table[key] = _patched(stored, record) if rules.partial or is_delete else record
    if rules.deletes == "soft":
        table[key] = table[key] | {"_deleted": is_delete}
    return True


def _is_older(record, stored, order_by):
    new, old = (_at(row, order_by) for row in (record, stored))
    return old is not None and (new is None or new < old)


def _at(row, path):
    for name in path.split(".") if path else [None]:
        row = row and row.get(name)
    return row


def _patched(old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _patched(old[name], value) for name, value in new.items()}
    return old if new is None else new
