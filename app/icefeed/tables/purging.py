"""What `icefeed erase` needs of a table: to remove rows, and then every stored copy of them.

Nothing here is given a value in a form that a log or a query's text could show.
"""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import unquote, unquote_plus

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from icefeed.schema.erased import ErasedValues, have_hashes, values_at
from icefeed.schema.rescue import RESCUED
from icefeed.schema.types import Field
from icefeed.storage.files import SourceFile, is_local, local_path
from icefeed.tables.table import Maintenance, Retention
from icefeed.tables.unused import Proof, delete_unused, is_own

ERASED_AT_KEY = "icefeed.erased-at-ms"
"""The property that each erasure sets anew, on each of the feed's tables."""

_PAGE_ROWS = 2**16
_EMPTY_PARQUET_BYTES = 4
_STALLED_SECONDS = 600

Path = tuple[Field, ...]
"""A column, after any structs that it lies in."""


@dataclass(frozen=True)
class RowMatch:
    """The rows that have a value with one of `hashes` at any of the `paths`."""

    paths: Sequence[Path]
    salt: str
    hashes: frozenset[str]
    rescued_hashes: frozenset[str] = frozenset()
    """A row with null there matches too, if its `_rescued_data` has one of these."""

    @property
    def columns(self) -> list[Field]:
        """The top-level columns that `matches` reads."""
        columns = [path[0] for path in self.paths]
        return list(dict.fromkeys([*columns, RESCUED] if self.rescued_hashes else columns))

    def matches(self, rows: pa.RecordBatch | pa.Table) -> NDArray[np.bool_]:
        found = np.zeros(len(rows), bool)
        for path in self.paths:
            values = values_at(rows, path)
            found |= have_hashes(values, self.salt, self.hashes)
            if self.rescued_hashes:
                is_rescued = have_hashes(rows[RESCUED.name], self.salt, self.rescued_hashes)
                found |= is_rescued & np.array(values.is_null(), bool)
        return found


@dataclass(frozen=True)
class Traces:
    """How to tell that a stored file of one table holds some erased values."""

    values: ErasedValues
    paths: Sequence[Path]
    """The table's columns that may hold them."""
    are_in_rows: Callable[[pa.Table], bool]
    """Judges rows that have those columns, under their dotted names."""
    are_in_bound: Callable[[str], bool]
    """Judges the least or greatest value of such a column, which may have been cut short."""
    started_micros: int
    """When the erasure began."""

    def are_in_folder_name(self, url: str) -> bool:
        """Whether the URL lies in the partition of one of the values."""
        for folder in url.split("/"):
            key, _, text = folder.partition("=")
            is_column = text and unquote(key) == self.values.column
            if is_column and any(map(self.values.has, (unquote(text), unquote_plus(text)))):
                return True
        return False


@dataclass(frozen=True)
class Cleaned:
    """A table whose present files hold none of the values."""

    files: Sequence[SourceFile]
    """The files that its folders had by then. A later one cannot have been made from the rows."""
    version: int = 0
    """On Delta, the version from which on the log is to stay."""


class Purger(Maintenance, Protocol):
    """Erases from one table. Each step is safe to repeat, and may lose a race like upkeep's."""

    def count_matching(self, match: RowMatch, by: Sequence[Field]) -> pa.Table:
        """Does what `Table.count_by` does, for the rows that match."""

    def delete_matching(self, match: RowMatch) -> None:
        """Deletes the rows that match, and commits at once. No marker moves."""

    def replace_rows(self, keys: pa.Table, rows: pa.RecordBatch) -> None:
        """Puts `rows` in place of those that equal one of `keys`, in one commit."""

    def clean(self, retention: Retention) -> Cleaned:
        """Writes again those files of the present version that still show deleted rows."""

    def purge(
        self, cleaned: Cleaned, traces: Traces, retention: Retention, spared: Collection[str]
    ) -> list[str]:
        """Removes the older versions, and the unused files that hold the values.

        No batch that was staged before `clean` may be able to land any more. It returns, as
        sentences, where the values had to stay.
        """


@dataclass
class FileSearch:
    """Looks for some values in the Parquet files of a table, in deleted rows too."""

    traces: Traces
    open_file: Callable[[SourceFile], Any]
    stored_names: Mapping[tuple[str, ...], tuple[str, ...]] | None = None
    """Each column's path in the files, on Delta. On Iceberg, its id finds it."""
    _answers: dict[str, bool | None] = field(default_factory=dict)

    def holds(self, file: SourceFile) -> bool | None:
        """Whether the file holds any of the values, or None if it cannot be read."""
        if file.url not in self._answers:
            self._answers[file.url] = self._search(file)
        return self._answers[file.url]

    def delete_holders(
        self, unused: Iterable[SourceFile], proof: Proof, delete: Callable[[str], object], tag: str
    ) -> list[SourceFile]:
        """Deletes the unused files that hold the values, and returns those that had to stay.

        A file that a killed writer has left half written counts as one. `tag` is in the names of
        those whose writer, if it lives, can no longer commit.
        """
        holders: list[SourceFile] = []
        unfinished: list[SourceFile] = []
        for file in unused:
            is_parquet = file.name.endswith(".parquet")
            if not (is_parquet or self.traces.are_in_folder_name(file.url)):
                continue
            if holds := self.holds(file):
                holders.append(file)
            elif holds is None and is_own(file, proof) and self._is_from_before(file):
                has_stalled = time.time() - file.modified_micros / 1e6 > _STALLED_SECONDS
                is_dead = has_stalled or bool(tag and tag in file.name)
                (holders if is_dead else unfinished).append(file)
        deleted: set[str] = set()

        def delete_and_note(url: str) -> None:
            delete(url)
            deleted.add(url)

        delete_unused(holders, proof, delete_and_note, at_any_age=True)
        return [file for file in holders if file.url not in deleted] + unfinished

    def _is_from_before(self, file: SourceFile) -> bool:
        has_content = file.size > _EMPTY_PARQUET_BYTES
        return has_content and file.modified_micros < self.traces.started_micros

    def _search(self, file: SourceFile) -> bool | None:
        if self.traces.are_in_folder_name(file.url):
            return True
        if not self.traces.paths:
            return False
        try:
            with self.open_file(file) as stream:
                return any(map(self.traces.are_in_rows, self._pages(pq.ParquetFile(stream))))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return None

    def _pages(self, parquet: pq.ParquetFile) -> Iterator[pa.Table]:
        """Yields the columns of `traces.paths`. One that the file lacks is null."""
        stored = {
            ".".join(field.name for field in path): self._stored_path(path, parquet.schema_arrow)
            for path in self.traces.paths
        }
        wanted = sorted({names[0] for names in stored.values() if names})
        if not wanted:
            return
        # To pyarrow, a dot means a member of a struct. So all columns are then read.
        columns = None if any("." in name for name in wanted) else wanted
        for page in parquet.iter_batches(_PAGE_ROWS, columns=columns):
            yield pa.table({name: _member(page, names) for name, names in stored.items()})

    def _stored_path(self, path: Path, fields: Any) -> list[str]:
        """Returns the names that lead to a column in a file with these fields, or none."""
        names = tuple(step.name for step in path)
        found = []
        for step, name in zip(path, (self.stored_names or {}).get(names, names), strict=True):
            by_id = [f for f in fields if self.stored_names is None and _field_id(f) == step.id]
            stored = next(iter(by_id or [f for f in fields if f.name in (name, step.name)]), None)
            if stored is None:
                return []
            found.append(stored.name)
            fields = stored.type if pa.types.is_struct(stored.type) else ()
        return found


def remove_empty_partitions(folder: str, traces: Traces) -> None:
    """Removes the empty folders on a disk that are named after one of the values."""
    if not is_local(folder):
        return
    for path, _folders, _files in os.walk(local_path(folder), topdown=False):
        if traces.are_in_folder_name(path):
            with suppress(OSError):  # What is still in it has been reported as a file.
                os.rmdir(path)


def describe_leftovers(table: str, files: Sequence[SourceFile]) -> list[str]:
    """Returns the sentence about unused files that had to stay. A folder's name may be a value."""
    if not files:
        return []
    return [
        f"The folder of {table} has {', '.join(sorted(file.name for file in files))}, which it "
        "does not use. Such a file is still being written, or cannot be shown to be the table's "
        "own: delete it yourself once no writer needs it."
    ]


def _member(page: pa.RecordBatch, names: Sequence[str]) -> pa.Array:
    if not names:
        return pa.nulls(len(page), pa.string())
    values = page[names[0]]
    for name in names[1:]:
        values = pc.struct_field(values, values.type.get_field_index(name))
    return values


def _field_id(stored: pa.Field) -> int | None:
    text = (stored.metadata or {}).get(b"PARQUET:field_id")
    return int(text) if text else None
