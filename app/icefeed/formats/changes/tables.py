"""Holds the events of one file to being those of one table."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.schema.text import shown

_NAMES = ("db", "schema", "table", "collection")
_FIRST_WORD = re.compile(r"[^\W\d_]+")
_REMEMBERED_KEYS = 100_000


class OneTable:
    """Fails a file whose events are of several tables.

    The partitions or shards of one table pass: their names begin with the same word, they have
    the same columns, and no key is in two of them at once.
    """

    def __init__(self) -> None:
        self._tables: set[tuple[str, ...]] = set()
        self._last: tuple[str, ...] = ()
        self._last_columns: Collection[str] = ()
        self._owners: dict[tuple[str, ...], tuple[str, ...]] = {}

    def check(
        self, source: Mapping[str, Any], row: dict[str, Any], key: tuple[str, ...], deletes: bool
    ) -> None:
        """Raises BrokenFile. The key is empty where the reader does not know it."""
        table = tuple([str(part) for name in _NAMES if (part := source.get(name))])
        if not table:
            return
        if self._last and table not in self._tables and not self._is_like_last(table, row):
            raise _several(self._last, table)
        self._tables.add(table)
        self._last = table
        self._last_columns = row.keys()
        owner = self._owners.pop(key, table)
        if owner != table:
            raise _several(owner, table)
        if key and not deletes and len(self._owners) < _REMEMBERED_KEYS:
            self._owners[key] = table

    def _is_like_last(self, table: tuple[str, ...], row: dict[str, Any]) -> bool:
        words = [_FIRST_WORD.findall(one[-1].lower())[:1] for one in (table, self._last)]
        fewer, more = sorted((set(row), set(self._last_columns)), key=len)
        return words[0] == words[1] and fewer <= more


def _several(first: tuple[str, ...], second: tuple[str, ...]) -> BrokenFile:
    return BrokenFile(
        f"it has events of two tables, {shown('.'.join(first))} and {shown('.'.join(second))}; "
        "have each table written to a topic or stream and a folder of its own, or split the file"
    )
