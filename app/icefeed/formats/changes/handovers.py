"""Marks the orders of the changes with which a row takes a key, or leaves one.

A statement that swaps or shifts keys gives a key to one row before it takes it from another. The
marks let merge/shared_keys.py tell which of the two rows a delete is of. A mark follows the order:

    IN@<transaction>#<digests>     an insert, or an update that gives the row this key
    OUT@<transaction>#<digests>    a delete, or an update that gives the row another key

Only Debezium's updates have digests. Its deletes cannot, since their values may be fillers.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from zlib import crc32

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.changes.placeholders import is_placeholder

IN = " IN@"
OUT = " OUT@"
DIGESTS = "#"
TRANSACTION = ("txId", "commit_lsn", "gtid", "ts_ms")
"""The first of these that an event's `source` has tells its transaction."""
UNKNOWN_TRANSACTION = "?"
"""Stands for any transaction of DMS, whose files name none."""
_MARK = f"({IN}|{OUT})([^ {DIGESTS}]*)(?:{DIGESTS}([0-9a-f,]+))?(?: [+])?$"
"""Matches the mark at the end of an order, which may be that of an incomplete event."""

_UNFIT_CHARACTER = "[^0-9A-Za-z:-]"


class Handover(NamedTuple):
    """What the mark of an order says. An order without a mark has empty members."""

    direction: str = ""
    """IN or OUT."""
    transaction: str = ""
    digests: frozenset[str] = frozenset()

    @classmethod
    def of(cls, order: str) -> "Handover":
        mark = re.search(_MARK, order)
        if not mark:
            return cls()
        return cls(mark[1], mark[2], frozenset(mark[3].split(",") if mark[3] else ()))


def event_mark(op: str, source: Mapping[str, Any]) -> str:
    """Returns the mark for Debezium's insert or delete, and nothing for another letter."""
    direction = {"c": IN, "d": OUT}.get(op)
    if direction is None:
        return ""
    transaction = next((source[name] for name in TRANSACTION if source.get(name) is not None), "")
    return direction + re.sub(_UNFIT_CHARACTER, "_", str(transaction))


def event_marks(ops: pa.Array, source: pa.StructArray) -> pa.Array:
    """Does as `event_mark` for many events, whose source has at least a time."""
    names = (name for name in TRANSACTION if name in source.type.names)
    transactions = pc.coalesce(*(pc.struct_field(source, name).cast(pa.string()) for name in names))
    transactions = pc.replace_substring_regex(transactions, _UNFIT_CHARACTER, "_")
    directions = pa.array([IN, OUT]).take(pc.index_in(ops, pa.array(["c", "d"])))
    return pc.binary_join_element_wise(directions, transactions, "").fill_null("")


def move_marks(
    source: Mapping[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]
) -> tuple[str, str]:
    """Returns the marks for the old key and the new key of Debezium's update.

    The new key's has a digest of each value. The old key's has those of the values that have not
    changed, which are certainly no fillers.
    """
    unchanged = {name: value for name, value in after.items() if before.get(name) == value}
    leaving = event_mark("d", source) + _digests(unchanged)
    return leaving, event_mark("c", source) + _digests(after)


def _digests(row: Mapping[str, Any]) -> str:
    known = [cell for cell in row.items() if cell[1] is not None and not is_placeholder(cell[1])]
    digests = ",".join(f"{crc32(ascii(cell).encode()):x}" for cell in known)
    return DIGESTS + digests if digests else ""
