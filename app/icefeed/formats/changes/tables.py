"""Checks that the events of one file all belong to one table."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.schema.causes import quote_content

NAME_PARTS = ("db", "schema", "table", "collection")
_FIRST_WORD = re.compile(r"[^\W\d_]+")
_REMEMBERED_KEYS = 100_000

_Table = tuple[str, ...]
"""The parts of a table's full name."""


class SingleTableCheck:
    """Fails a file whose events are of several tables.

    The partitions or shards of one table pass: their names begin with the same word, they have
    the same columns, and no key is in two of them at once.
    """

    def __init__(self) -> None:
        self._tables: set[_Table] = set()
        self._last_table: _Table = ()
        self._last_columns: Collection[str] = ()
        self._table_by_key: dict[tuple[str, ...], _Table] = {}

    @property
    def has_shards(self) -> bool:
        """Whether the events so far are of several partitions or shards."""
        return len(self._tables) > 1

    @property
    def names(self) -> set[str]:
        """The full names of the tables that the events so far are of."""
        return {".".join(table) for table in self._tables}

    def check(
        self, source: Mapping[str, Any], row: dict[str, Any], key: tuple[str, ...], is_delete: bool
    ) -> None:
        """Raises BrokenFile if an event is of another table. An unknown key is empty."""
        self.check_all(source, row, [(key, is_delete)])

    def check_all(
        self,
        source: Mapping[str, Any],
        row: dict[str, Any],
        events: Iterable[tuple[tuple[str, ...], bool]],
    ) -> None:
        """Checks events that name the same table. Each is given as its key, and if it deletes."""
        table = tuple([str(source[part]) for part in NAME_PARTS if source.get(part)])
        if not table:
            return
        if self._last_table and table not in self._tables and not self._is_like_last(table, row):
            raise _two_tables_error(self._last_table, table)
        self._tables.add(table)
        self._last_table = table
        self._last_columns = row.keys()
        for key, is_delete in events:
            owner = self._table_by_key.pop(key, table)
            if owner != table:
                raise _two_tables_error(owner, table)
            if key and not is_delete and len(self._table_by_key) < _REMEMBERED_KEYS:
                self._table_by_key[key] = table

    def _is_like_last(self, table: _Table, row: dict[str, Any]) -> bool:
        """Whether the table could be a shard of the last one, by its name and its columns."""
        fewer, more = sorted((set(row), set(self._last_columns)), key=len)
        return _first_word(table) == _first_word(self._last_table) and fewer <= more


def _first_word(table: _Table) -> str | None:
    word = _FIRST_WORD.search(table[-1].lower())
    return word[0] if word else None


def _two_tables_error(first: _Table, second: _Table) -> BrokenFile:
    return BrokenFile(
        f"it has events of two tables, {quote_content('.'.join(first))} and "
        f"{quote_content('.'.join(second))}; "
        "have each table written to a topic or stream and a folder of its own, or split the file"
    )
