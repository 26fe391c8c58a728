"""Records whose keys recur from file to file, and the rows that they are to give."""

from dataclasses import dataclass
from itertools import count

RECURRING_KEYS = range(900_000, 900_006)
PEOPLE = range(800_000, 900_000)
"""The ids of the rows that may be erased. Each file has one."""
TOO_WIDE = 2**40
"""A quantity that is rejected until the config's type is widened."""
FILTERED = "test"
"""The note of a record that `transform.where` leaves out, if the config has that."""
REFUSED = "bad"
"""The note of a record that a check rejects, if the config has one."""


@dataclass(frozen=True)
class Record:
    key: int
    at: int
    """The value for `order_by`. No other record has the same."""
    note: str | None
    qty: int = 1
    is_delete: bool = False

    def as_json(self):
        values = {"qty": self.qty, "at": self.at, "note": self.note}
        return {"id": self.key, "twin": -self.key, "op": "D" if self.is_delete else "U", **values}


class RecordSource:
    """Draws records. Most are newer than all before them, and some are late."""

    def __init__(self, random, has_deletes):
        self._random = random
        self._has_deletes = has_deletes
        self._numbers = count(1)

    def draw(self, key, notes=("a", "b", None), qty=1):
        number = next(self._numbers)
        age = self._random.randrange(number) if self._random.random() < 0.3 else 0
        at = (number - age) * 10**6 + number
        if self._has_deletes and self._random.random() < 0.3:
            return Record(key, at, None, is_delete=True)
        return Record(key, at, self._random.choice(notes), qty)


def versions(records):
    """Returns the history of one key's ordered records: each version's first record and its end.

    The end is the record that has closed the version, or None.
    """
    found, first = [], None
    for record in records:
        if first and (record.is_delete or (record.note, record.qty) != (first.note, first.qty)):
            found.append((first, record))
            first = None
        if not first and not record.is_delete:
            first = record
    return [*found, (first, None)] if first else found
