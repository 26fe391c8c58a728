"""The entries of some files, and which of them are the latest.

Questions are asked of `rows`, which hold no text; only their answers become entries.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.formats.notes import Note
from icefeed.ledger.keys import key_of
from icefeed.ledger.reader import LedgerReader, of_files
from icefeed.ledger.skips import EXISTING, NOTHING_LEFT_OUT, PUT_ASIDE, REPEATS, UNCOMMITTED
from icefeed.storage.declared import declared_in
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome

COUNTS = ("rows_loaded", "rows_rejected", "rows_filtered")
UNTRACED = "untraced"
"""Of a loaded file, some of whose rows came before lineage was on."""
WITHDRAWN = "withdrawn"
"""Of a replaced part, which is known to have left its delivery."""
REBUILD = "rebuild"
"""The action of a batch that has replaced all rows, and perhaps the schema."""
READ = (Outcome.LOADED, Outcome.EMPTY)

_STANDING = (*READ, Outcome.UNDONE, Outcome.ADOPTED)
UNREAD = (Outcome.FAILED, Outcome.GONE, Outcome.SKIPPED)
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_KEY = ("path_key", "version_key", "batch")
_TIMES = ("modified_at", "recorded_at")
_BRIEF = (*_KEY, "outcome", "reason", "action", "size", *COUNTS, *_TIMES)
_LISTS = ("unknown_fields", "missing_fields", "notes")
_TEXTS = ("detected", "checksum")
_WHOLE = (*_BRIEF, "path", "etag", "version_id", "error", *_LISTS, *_TEXTS)


@dataclass(frozen=True)
class Entry:
    """What one batch recorded of one version of a file."""

    batch: int
    result: FileResult
    action: str = "load"
    recorded_micros: int = 0

    @property
    def file(self) -> SourceFile:
        return self.result.file

    @property
    def stands(self) -> bool:
        """Whether the table shows this version, or is meant to lack it."""
        return self.result.outcome in _STANDING

    @property
    def is_lost(self) -> bool:
        """Whether a rollback has removed its rows, and its file could not be read again."""
        return self.result.outcome == Outcome.GONE and self.action == "reload"

    def superseded(self, outcome: Outcome, reason: str | None = None) -> FileResult:
        checksum = self.result.checksum
        return FileResult(self.file, outcome, reason, checksum=checksum, amends_batch=self.batch)

    def in_place_of(self, other: "Entry") -> FileResult:
        return replace(self.result, amends_batch=other.batch)


def superseding(results: Sequence[FileResult], earlier: Sequence[Entry]) -> list[FileResult]:
    """The ledger's rows for `results`, where each that was read takes the place of its path's."""
    read = {r.file.url for r in results if r.outcome in READ}
    old = {entry.file.identity: entry for entry in earlier if entry.file.url in read}
    rows = []
    for result in results:
        same = old.pop(result.file.identity, None)
        rows.append(replace(result, amends_batch=same.batch) if same else result)
    return rows + [entry.superseded(Outcome.REPLACED) for entry in old.values() if entry.stands]


def is_one_of(column: str, *values: str) -> pc.Expression:
    return pc.field(column).isin(list(map(str, values)))


HAS_TROUBLE = is_one_of("outcome", Outcome.FAILED) | (pc.field("rows_rejected") > 0)
IS_LOST = is_one_of("outcome", Outcome.GONE) & is_one_of("action", "reload")
IS_LEFT_OUT = is_one_of("outcome", *UNREAD) & ~is_one_of("reason", *NOTHING_LEFT_OUT)
"""The file has no rows in the table, though it may hold some that belong there."""


class Entries:
    """Those of the batches that had landed as of `last`. Times are microseconds."""

    def __init__(self, reader: LedgerReader, last: int, void: Collection[int]) -> None:
        self.job = reader.job
        self.last = last
        self.void = void
        self._reader = reader

    def last_landed(self) -> int:
        """The last batch that is not void, or 0."""
        return next((n for n in range(self.last, 0, -1) if n not in self.void), 0)

    def rows(
        self, urls: Iterable[str] | None = None, after: int = 0, with_lists: bool = False
    ) -> pa.Table:
        """By path, then version, then batch."""
        rows = self.of_batches(range(after + 1, self.last + 1), urls, with_lists)
        return rows.sort_by([(name, "ascending") for name in _KEY])

    def of_batches(
        self, batches: Collection[int], urls: Iterable[str] | None = None, with_lists: bool = False
    ) -> pa.Table:
        columns = (*_BRIEF, *_LISTS * with_lists)
        return of_files(self._read(columns, {"batch": batches} | _at(urls)), self.void)

    def collected(self, rows: pa.Table) -> list[Entry]:
        where = {name: set(rows[name].to_pylist()) for name in ("batch", "path_key")}
        wanted = set(zip(*(rows[name].to_pylist() for name in _KEY), strict=True))
        found = self._read(_WHOLE, where).to_pylist()
        return _entries(row for row in found if tuple(row[name] for name in _KEY) in wanted)

    def of_paths(self, urls: Iterable[str]) -> list[Entry]:
        return self.collected(latest(self.rows(urls)))

    def as_recorded(self, urls: Iterable[str]) -> list[Entry]:
        return self.collected(unreplaced(self.rows(urls)))

    def standing(self) -> list[Entry]:
        return self.collected(latest(self.rows()).filter(is_one_of("outcome", *_STANDING)))

    def paths_where(self, **where: Collection[Any]) -> set[str]:
        """The URLs of the ledger's rows whose columns each hold one of these values."""
        rows = self._reader.rows(("path", "path_key"), **where).drop_null()
        return {_url(row["path"], row["path_key"]) for row in rows.to_pylist()}

    def batches_of(self, action: str) -> set[int]:
        """The batches with this action that have landed."""
        batches = self._reader.rows(("batch",), action=[action])["batch"].unique().to_pylist()
        return {batch for batch in batches if batch <= self.last and batch not in self.void}

    def paths_read_in(self, batches: Collection[int]) -> set[str]:
        return self.paths_where(batch=batches, outcome=[outcome.value for outcome in READ])

    def in_order_of_arrival(self, entries: Sequence[Entry]) -> list[Entry]:
        """Sorts versions by when a load came across them. A correction does not make one newer."""
        urls = Counter(entry.file.url for entry in entries)
        if max(urls.values(), default=1) == 1:
            return sorted(entries, key=lambda entry: entry.batch)
        rows = self.rows(urls).filter(~is_one_of("outcome", Outcome.REPLACED))
        arrived: dict[tuple[bytes, bytes], int] = {}
        for row in rows.select([*_KEY, "action"]).to_pylist():
            version = row["path_key"], row["version_key"]
            if row["action"] == "load" or version not in arrived:
                arrived[version] = row["batch"]
        return sorted(entries, key=lambda e: arrived[key_of(e.file.url), key_of(e.file.version)])

    def after(self, batch: int) -> list[Entry]:
        return self.collected(latest(self.rows(after=batch)))

    def history(self, urls: Iterable[str]) -> list[Entry]:
        """Every entry, even of batches that are void or later than `last`."""
        return _entries(self._read(_WHOLE, _at(urls)).to_pylist())

    def named(
        self, hints: Sequence[str], picked: Callable[[Collection[str]], set[str]]
    ) -> set[str]:
        """The paths that are picked of those that hold a hint."""
        rows = self._reader.rows(("path", "path_key"))
        rows = rows.filter(reduce(pc.or_, (pc.match_substring(rows["path"], h) for h in hints)))
        return picked({_url(row["path"], row["path_key"]) for row in rows.to_pylist()})

    def retriable(self, urls: Iterable[str] | None, with_existing: bool) -> list[Entry]:
        """With rejects, failed or skipped. Files that were there at the start may be millions."""
        kept_out = [*REPEATS, UNCOMMITTED]
        if not with_existing:
            kept_out.append(EXISTING)
        if urls is None:
            kept_out.append(PUT_ASIDE)
        is_skip = is_one_of("outcome", Outcome.SKIPPED) & ~is_one_of("reason", *kept_out)
        return self.collected(present(self.rows(urls)).filter(is_skip | HAS_TROUBLE | IS_LOST))

    def uncommitted(self) -> list[Entry]:
        rows = present(self.rows(self.paths_where(reason=[UNCOMMITTED])))
        return self.collected(rows.filter(is_one_of("reason", UNCOMMITTED)))

    def last_loaded(self, count: int, batches: int) -> list[SourceFile]:
        """Of so many recent batches."""
        rows = self.rows(after=max(self.last - batches, 0))
        rows = rows.filter(is_one_of("outcome", Outcome.LOADED)).sort_by([("batch", "descending")])
        return [entry.file for entry in reversed(self.collected(rows[:count]))]

    def newest_loaded_micros(self) -> int:
        return newest_micros(self.rows().filter(pc.field("rows_loaded") > 0)) or 0

    def _read(self, columns: Sequence[str], where: dict[str, Any]) -> pa.Table:
        rows = self._reader.rows(columns, **where)
        return rows.cast(
            pa.schema(f.with_type(pa.int64()) if f.name in _TIMES else f for f in rows.schema)
        )


def latest(rows: pa.Table) -> pa.Table:
    """Of each version."""
    return rows.filter(_is_last_of(rows, "path_key", "version_key"))


def unreplaced(rows: pa.Table) -> pa.Table:
    """The latest of each version, before anything took its place."""
    return latest(rows.filter(~is_one_of("outcome", Outcome.REPLACED)))


def present(rows: pa.Table) -> pa.Table:
    """The latest, without what was left out where other content at its path has since been read."""
    if not rows:
        return rows

    def holds(column: str, *values: str) -> Any:
        return pc.is_in(rows[column], pa.array(map(str, values))).to_numpy()

    batch, is_latest = rows["batch"].to_numpy(), _is_last_of(rows, "path_key", "version_key")
    was_read_before = np.roll(holds("outcome", *READ, Outcome.UNDONE) & ~is_latest, 1)
    is_read_again = holds("action", "retry", "reload", REBUILD) & was_read_before
    is_read = holds("outcome", *READ, Outcome.DELIVERED) & ~is_read_again
    starts_path = np.roll(_is_last_of(rows, "path_key"), 1)
    last_read = np.maximum.reduceat(batch * is_read, np.flatnonzero(starts_path))
    is_outdated = holds("outcome", *UNREAD) & (batch <= last_read[np.cumsum(starts_path) - 1])
    return rows.filter(is_latest & ~is_outdated)


def arrivals(rows: pa.Table) -> pa.ChunkedArray:
    """The files' times, as far as those had come when they were recorded."""
    return pc.min_element_wise(*rows.select(_TIMES).columns)


def newest_micros(rows: pa.Table) -> int | None:
    newest: int | None = pc.max(arrivals(rows)).as_py()
    return newest


def total(rows: pa.Table, column: str) -> int:
    return int(pc.sum(rows[column], min_count=0).as_py())


def _is_last_of(rows: pa.Table, *columns: str) -> Any:
    """For each of the sorted rows, whether the next differs in these columns."""
    is_last = np.ones(len(rows), bool)
    if len(rows) > 1:
        differs = (pc.not_equal(rows[name][:-1], rows[name][1:]) for name in columns)
        is_last[:-1] = reduce(pc.or_, differs).to_numpy()
    return is_last


def _at(urls: Iterable[str] | None) -> dict[str, Any]:
    return {} if urls is None else {"path_key": set(map(key_of, urls))}


def _entries(rows: Iterable[dict[str, Any]]) -> list[Entry]:
    return sorted(map(_entry, rows), key=lambda entry: (entry.batch, entry.file.url))


def _url(path: str, path_key: bytes) -> str:
    """A local name that is not UTF-8 is stored spelled out."""
    if key_of(path) == path_key:
        return path
    return _ESCAPED_BYTE.sub(lambda escape: chr(int(escape[1], 16)), path)


def _entry(row: dict[str, Any]) -> Entry:
    url = _url(row["path"], row["path_key"])
    file = SourceFile(url, row["size"], row["modified_at"], row["etag"], row["version_id"])
    if declared := declared_in(row["detected"]):
        file = replace(file, declared=declared)
    details: dict[str, Any] = {name: row[name] for name in (*COUNTS, *_TEXTS)}
    details |= {name: tuple(row[name] or ()) for name in _LISTS}
    details["notes"] = tuple(map(Note.parse, details["notes"]))
    result = FileResult(file, Outcome(row["outcome"]), row["reason"], row["error"], **details)
    return Entry(row["batch"], result, row["action"], row["recorded_at"])
