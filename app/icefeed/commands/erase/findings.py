"""Looks for the values in each of a feed's tables, and tells what its stored files would show."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.commands.erase.values import NamedValues
from icefeed.commands.status import Finding
from icefeed.feed.feed import OpenFeed
from icefeed.feed.schema.erased import is_key
from icefeed.formats.notes import Note
from icefeed.formats.plan import ReadPlan
from icefeed.ledger.records import LEDGER_SCHEMA
from icefeed.ledger.rejects import original_bytes, to_stored_rejects
from icefeed.schema.erased import ErasedValues, have_hashes, salted_hash
from icefeed.schema.own_columns import SOURCE_FILE
from icefeed.schema.rescue import RESCUED
from icefeed.schema.types import Struct, fold_name
from icefeed.storage.files import SourceFile
from icefeed.tables.purging import Path, Purger, RowMatch, Traces
from icefeed.tables.table import Table
from icefeed.worker.erased import Relation, judge_rejects, relation_of
from icefeed.worker.rejects import REJECTS_SCHEMA

Row = dict[str, Any]

_MESSAGE_COLUMNS = ("error", "notes", "unknown_fields")
_REJECT_COLUMNS = [field for field in REJECTS_SCHEMA.fields if field.name != "etag"]
_WHY_KEPT = {
    Relation.MENTIONS: ("mentions", "another's record, which names one of the values"),
    Relation.UNPROVEN: ("unproven", "it may be another's, so it stays without its text"),
    Relation.UNREAD: ("unread", "its column cannot be read, and its text has one of the values"),
}


@dataclass(frozen=True)
class FoundRejects:
    erased: list[Row]
    unproven: list[Row]
    """Those that are to stay without their text."""
    kept: list[Finding]
    """Those that show a value, and cannot be proven to be its record."""


class Finder:
    """Finds some values in a feed's tables. It changes nothing."""

    def __init__(self, feed: OpenFeed, named: NamedValues, plan: ReadPlan) -> None:
        self._feed = feed
        self._tables = feed.tables
        self._named = named
        self._values = named.hashed
        self._plan = plan

    def rows(self) -> RowMatch:
        """Returns what the destination's rows to erase have."""
        values = self._values
        rescued = self._hashes_of_rescued(values.are_rescued_in)
        return RowMatch([values.path], values.salt, values.hashes, rescued)

    def unread_rows(self, destination: Purger) -> list[Finding]:
        """Finds the rows that lack the column, and have a value elsewhere in `_rescued_data`."""
        values = self._values
        rescued = self._hashes_of_rescued(
            lambda text: bool(values.words_in(text)) and not values.are_rescued_in(text)
        )
        match = RowMatch([values.path], values.salt, frozenset(), rescued)
        if not match.rescued_hashes:
            return []
        counts = destination.count_matching(match, [SOURCE_FILE])
        detail = f"its column is null, and its {RESCUED.name} has one of the values"
        return [Finding("unread", path, f"a row: {detail}") for path in counts[0].to_pylist()]

    def keys(self, destination: Purger, match: RowMatch) -> list[Finding]:
        """Finds the keys of a merge's rows to erase, unless it is a key that is erased."""
        settings = self._feed.settings.destination
        if not settings.is_keyed or is_key(self._values, settings):
            return []
        schema = self._tables.destination.info().schema
        fields = [field for name in settings.keys if (field := schema.find(name))]
        keys = destination.count_matching(match, fields).select(range(len(fields)))
        why = "its records with another value are not erased, and load in a rebuild; erase the key"
        named = (", ".join(f"{k} = {v}" for k, v in key.items()) for key in keys.to_pylist())
        return [Finding("key", None, f"the key {key}: {why}") for key in sorted(named)]

    def remembered_deletes(self) -> RowMatch:
        """Returns what the rows to erase from `<table>_deletes` have: the value, in their key."""
        keys = [fold_name(key) for key in self._feed.settings.destination.keys]
        column = fold_name(self._values.column)
        paths: list[Path] = []
        for field in self._tables.deletes.info().schema.fields if self._tables.deletes else ():
            if field.name.startswith("key") and isinstance(field.type, Struct):
                member = field.type.find(column)
                if not member and column in keys and len(keys) == len(field.type.fields):
                    member = field.type.fields[keys.index(column)]  # The column was renamed.
                if member:
                    paths.append((field, member))
        return RowMatch(paths, self._values.salt, self._values.hashes)

    def rejects(self) -> FoundRejects:
        found = FoundRejects([], [], [])
        for page in self._tables.rejects.scan(REJECTS_SCHEMA.fields, {}):
            for row, relation in self._judge(page):
                if relation == Relation.UNPROVEN:
                    found.unproven.append(row)
                if relation == Relation.ERASED:
                    found.erased.append(row)
                elif relation != Relation.NONE:
                    found.kept.append(self._kept_reject(row, relation))
        return found

    def batches_with_messages(self) -> list[tuple[str, int]]:
        """Returns the job and the batch of each row of the ledger that quotes a value."""
        columns = [LEDGER_SCHEMA.by_name[name] for name in ("job", "batch", *_MESSAGE_COLUMNS)]
        return [
            (row["job"], row["batch"])
            for page in self._tables.ledger.scan(columns, {})
            for row in self._quoting(page)
        ]

    def traces(self, table: Table, started_micros: int) -> Traces:
        """Returns how to tell that a stored file of this table holds the values."""
        schema = table.info().schema
        tables = self._tables
        paths: list[Path]
        if table.name == tables.destination.name:
            paths = [self._values.path, *_top_level(schema, [RESCUED.name])]
            are_in_rows = self._are_in_rows
        elif table.name == tables.ledger.name:
            paths = _top_level(schema, _MESSAGE_COLUMNS)
            are_in_rows = self._are_in_messages
        elif table.name == tables.rejects.name:
            paths = _top_level(schema, [field.name for field in _REJECT_COLUMNS])
            are_in_rows = self._are_in_rejects
        else:
            paths = list(self.remembered_deletes().paths)
            are_in_rows = self._are_in_any_column
        return Traces(self._values, paths, are_in_rows, self._named.are_in_bound, started_micros)

    def _hashes_of_rescued(self, is_wanted: Callable[[str], bool]) -> frozenset[str]:
        """Hashes each of the destination's `_rescued_data` that is wanted."""
        table = self._tables.destination
        if RESCUED.name not in table.info().schema.by_name:
            return frozenset()
        texts = table.count_by([RESCUED], {})[0].drop_null().to_pylist()
        return frozenset(salted_hash(self._values.salt, text) for text in texts if is_wanted(text))

    def _are_in_rows(self, rows: pa.Table) -> bool:
        column = rows[self._values.column]
        if RESCUED.name in rows.column_names:
            rescued = rows[RESCUED.name].filter(column.is_null()).drop_null()
            if any(map(self._values.are_rescued_in, rescued.to_pylist())):
                return True
        return self._are_in_any_column(rows.select([self._values.column]))

    def _are_in_any_column(self, rows: pa.Table) -> bool:
        values = self._values
        return any(have_hashes(column, values.salt, values.hashes).any() for column in rows.columns)

    def _are_in_messages(self, rows: pa.Table) -> bool:
        return any(self._quoting(rows))

    def _are_in_rejects(self, rows: pa.Table) -> bool:
        going = (Relation.ERASED, Relation.UNPROVEN)
        return any(relation in going for _, relation in self._judge(rows))

    def _quoting(self, ledger_rows: pa.Table) -> Iterator[Row]:
        for row in ledger_rows.to_pylist():
            if blanked(row, self._values) != row:
                yield row

    def _judge(self, rejects: pa.Table) -> Iterator[tuple[Row, Relation]]:
        """Yields each reject that has its text, with how it relates to the values."""
        rejects = rejects.filter(pc.field("record").is_valid())
        groups = defaultdict(list)
        for stored_row in rejects.to_pylist():
            row = dict.fromkeys(REJECTS_SCHEMA.by_name) | stored_row  # An older one lacks columns.
            if row["kind"] != "row":
                yield row, relation_of(self._values, row["record"].encode(), set())
            elif row["job"] != self._feed.settings.job:  # Only its own config can read it.
                has_value = self._values.words_in(row["record"])
                yield row, Relation.UNREAD if has_value else Relation.NONE
            else:
                key = row["batch"], row["path"], row["member"], original_bytes(row, "header")
                groups[key].append(row | {"record_key": None})
        detected = self._detected({batch for batch, *_ in groups})
        for (batch, path, member, header), rows in groups.items():
            stored = to_stored_rejects(detected.get((batch, path)), member, header, rows)
            file = SourceFile(path, size=0, modified_micros=0)
            relations = judge_rejects(self._values, self._plan, file, stored)
            yield from zip(rows, relations, strict=True)

    def _detected(self, batches: set[int]) -> Mapping[tuple[int, str], str]:
        """Returns how each file with rejects was read, by its batch and path."""
        rows = self._feed.ledger.reader.rows(("batch", "path", "detected"), batch=batches)
        return {
            (row["batch"], row["path"]): row["detected"] for row in rows.drop_null().to_pylist()
        }

    def _kept_reject(self, row: Row, relation: Relation) -> Finding:
        kind, why = _WHY_KEPT[relation]
        if row["kind"] != "row":
            return Finding(kind, None, f"the rejected message {row['message_id']}: {why}")
        if row["job"] != self._feed.settings.job:
            why = f"run `icefeed erase` with the config of its job, {row['job']!r}"
        return Finding(kind, row["path"], f"the reject of line {row['line']}: {why}")


def blanked(ledger_row: Row, values: ErasedValues) -> Row:
    """Returns a row of the ledger whose messages do not quote the values."""

    def blank_note(stored: str) -> str:
        note = Note.parse(stored)
        detail = values.blank(note.detail)
        return stored if detail == note.detail else str(replace(note, detail=detail))

    row = dict(ledger_row)
    if row.get("error"):
        row["error"] = values.blank(row["error"])
    if row.get("notes"):
        row["notes"] = list(map(blank_note, row["notes"]))
    if row.get("unknown_fields"):
        row["unknown_fields"] = list(map(values.blank, row["unknown_fields"]))
    return row


def _top_level(schema: Struct, names: Iterable[str]) -> list[Path]:
    return [(schema.by_name[name],) for name in names if name in schema.by_name]
