"""Finds the updates that change a row's key, and so imply a delete of the row with the old key.

Such a record gives two rows, the delete and then the update, as if its source had sent both.
"""

from collections.abc import Collection, Sequence
from typing import Any

from icefeed.formats.changes.deletes import top_level_fields
from icefeed.formats.changes.placeholders import is_placeholder
from icefeed.formats.plan import Deletes, Record, Reject
from icefeed.schema.causes import RejectCode
from icefeed.schema.names import match_members
from icefeed.schema.types import Struct


class ImpliedDelete(Record):
    """An update's record, as the original of the delete that it implies."""


class KeyColumns:
    """Knows which of a file's columns hold `destination.keys`."""

    def __init__(self, deletes: Deletes | None, schema: Struct | None) -> None:
        self._keys = Struct(())
        self._needed = Struct(())
        if deletes and schema:
            self._keys = top_level_fields(deletes.keys, schema)
            self._needed = top_level_fields(deletes.needs, schema)

    def among(self, names: Collection[str]) -> list[str]:
        """Returns those of the columns that hold the key, in the order of their names."""
        return sorted(name for name in names if self._keys.reads(name))

    def implied_delete(self, before: Any, after: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the values of the old row's delete, or None unless `before` has another key.

        The delete has the update's value of `order_by`, since that is when the old row went.
        """
        if not (isinstance(before, dict) and self._has_other_key(before, after)):
            return None
        delete = dict.fromkeys(after) | before
        for name, value in after.items():
            is_old_key = name in before and self._keys.reads(name)
            if self._needed.reads(name) and not is_old_key:
                delete[name] = value
        return delete

    def _has_other_key(self, before: dict[str, Any], after: dict[str, Any]) -> bool:
        old, _ = match_members(before, self._keys, "")
        new, _ = match_members(after, self._keys, "")
        if None in old.values():  # The log lacks it, or else no row of the table has such a key.
            return False
        pairs = ((value, new[name]) for name, value in old.items() if name in new)
        return any(pair[0] != pair[1] and not any(map(is_placeholder, pair)) for pair in pairs)


def without_needless_rejects(rejects: Sequence[Reject]) -> list[Reject]:
    """Leaves out the implied deletes whose update is rejected too, and those that are overtaken.

    A record is thus rejected only once. An overtaken delete has nothing left to do, as when `retry`
    reads an update whose delete has applied before.
    """
    implied = [reject for reject in rejects if isinstance(reject.record, ImpliedDelete)]
    if not implied:
        return list(rejects)
    kept = [reject for reject in rejects if not isinstance(reject.record, ImpliedDelete)]
    updates = {reject.record for reject in kept}
    for reject in implied:
        record = Record(reject.record.line, reject.record.text)
        if record not in updates and reject.cause.code != RejectCode.OVERTAKEN:
            kept.append(Reject(record, reject.cause))
    return sorted(kept, key=lambda reject: reject.record.line)
