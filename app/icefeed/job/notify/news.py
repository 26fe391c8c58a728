"""Finds the trouble with files, rows and fields that the webhook has not heard of.

It is read from the ledger, after the last batch that was told. So neither a quiet time, a failed
post nor a killed process loses any.
"""

import re
import time
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from icefeed.feed.expectations import IS_ARRIVAL, last_batch_rows, too_small_reasons
from icefeed.feed.feed import OpenFeed
from icefeed.feed.plan import LOAD
from icefeed.formats.notes import Note, NoteKind
from icefeed.job.notify.memory import read_record, write_record
from icefeed.job.notify.posts import MOST_NAMED, Kind, Post, bullets, literal
from icefeed.ledger.entries import is_one_of
from icefeed.ledger.keys import hash_key
from icefeed.ledger.skips import LOSSES
from icefeed.logs import counted
from icefeed.storage.files import escape_surrogates
from icefeed.worker.receipts import FileResult, Outcome

NEWS_KINDS = (Kind.FILES_FAILED, Kind.ROWS_REJECTED, Kind.FIELDS_CHANGED, Kind.TOO_FEW_ROWS)

_KEY_PREFIX = "icefeed.notify.progress."
# Storing the progress takes a commit, and reading a few batches again costs less.
_STORED_AFTER_BATCHES = 20
# A field that only some files have must not be news each time that it goes.
_FIELD_KNOWN_SECONDS = 12 * 3600
_MOST_KNOWN_FIELDS = 1000
# JSON's keys may be data, such as addresses and numbers.
_COLUMN_NAME = re.compile(r"(?!\d)\w[\w .-]{0,99}")
_CHANGES = {"missing": "Missing", "unknown": "Outside the schema", "added": "Added to the schema"}
_HAS_NOT_LOADED = (
    is_one_of("outcome", Outcome.FAILED)
    | (is_one_of("outcome", Outcome.SKIPPED) & is_one_of("reason", *LOSSES))
    | (is_one_of("outcome", Outcome.GONE) & is_one_of("reason", "deleted"))
)

_Change = tuple[str, str]
"""One of _CHANGES, and the field's name."""


class Progress(BaseModel):
    """How far the webhook has been told. The names of the fields are stored."""

    batches: dict[str, int]
    """For each kind, the last batch that has nothing more to tell."""
    fields: dict[str, float] = {}
    """When each change of a field was told, by its hash."""


class News:
    """Follows one feed's ledger. The first time, it starts after the batches that are there."""

    def __init__(self, feed: OpenFeed) -> None:
        """The feed's ledger must have caught up."""
        self._feed = feed
        self._key = _KEY_PREFIX + feed.ledger.job
        last = feed.ledger.last_batch
        stored = read_record(feed.tables.ledger, self._key, Progress) or Progress(batches={})
        batches = {kind.value: min(stored.batches.get(kind, last), last) for kind in NEWS_KINDS}
        self._progress = Progress(batches=batches, fields=stored.fields)
        self._stored = stored
        if self._progress != stored:
            self._store()

    def tell(self, kinds: Sequence[Kind], post: Callable[[Post], bool]) -> None:
        """Gives `post` the news of these kinds. It returns whether the webhook has taken them."""
        entries = self._feed.ledger.entries()
        told = self._progress.batches
        kinds = [kind for kind in kinds if told[kind] < entries.last]
        if not kinds:
            return
        rows = entries.rows(after=min(told[kind] for kind in kinds), with_lists=True)
        rows = rows.filter(is_one_of("action", LOAD))
        must_store = False
        for kind in kinds:
            untold = rows.filter(pc.field("batch") > told[kind])
            news = self._news_in(untold, kind)
            if news and not post(news):
                continue
            told[kind] = entries.last
            if kind == Kind.FIELDS_CHANGED:
                self._remember_fields(untold)
            if news or entries.last - self._stored.batches[kind] >= _STORED_AFTER_BATCHES:
                must_store = True
        if must_store or self._progress.fields != self._stored.fields:
            self._store()

    def _store(self) -> None:
        self._stored = self._progress.model_copy(deep=True)
        write_record(self._feed.tables.ledger, self._key, self._stored)

    def _news_in(self, rows: pa.Table, kind: Kind) -> Post | None:
        find = {
            Kind.FILES_FAILED: self._failed_files,
            Kind.ROWS_REJECTED: self._rejected_rows,
            Kind.FIELDS_CHANGED: self._changed_fields,
            Kind.TOO_FEW_ROWS: self._small_files,
        }
        return find[kind](rows)

    def _failed_files(self, rows: pa.Table) -> Post | None:
        failed = rows.filter(_HAS_NOT_LOADED)
        if not failed:
            return None
        named = self._first_results(failed)
        lines = [f"{literal(r.file.url)}: {r.outcome}, {literal(r.reason or '')}" for r in named]
        return Post(
            Kind.FILES_FAILED,
            f"{counted(len(failed), 'file')} did not load. `icefeed status` says why."
            + bullets(lines, len(failed)),
            {"file_count": len(failed), "files": list(map(_file_details, named))},
        )

    def _rejected_rows(self, rows: pa.Table) -> Post | None:
        with_rejects = rows.filter(pc.field("rows_rejected") > 0)
        if not with_rejects:
            return None
        count = pc.sum(with_rejects["rows_rejected"]).as_py()
        named = self._first_results(with_rejects)
        lines = [f"{literal(r.file.url)}: {counted(r.rows_rejected, 'row')}" for r in named]
        return Post(
            Kind.ROWS_REJECTED,
            f"rejected {counted(count, 'row')}. `icefeed rejects` says why."
            + bullets(lines, len(with_rejects)),
            {
                "rows_rejected": count,
                "file_count": len(with_rejects),
                "files": list(map(_file_details, named)),
            },
        )

    def _changed_fields(self, rows: pa.Table) -> Post | None:
        changes = [one for one in _field_changes(rows) if _hash(one) not in self._progress.fields]
        if not changes:
            return None
        text = "the files' fields have changed. `icefeed status` says since when."
        details = {}
        for change, heading in _CHANGES.items():
            names = [name for how, name in changes if how == change]
            named = list(filter(_COLUMN_NAME.fullmatch, names))[:MOST_NAMED]
            details[f"{change}_fields"] = named
            if names:
                text += f"\n{heading}:{bullets(list(map(literal, named)), len(names))}"
        return Post(Kind.FIELDS_CHANGED, text, details)

    def _small_files(self, rows: pa.Table) -> Post | None:
        feed = self._feed
        causes = too_small_reasons(feed.settings, feed.ledger.entries(), rows.filter(IS_ARRIVAL))
        if not causes:
            return None
        text = f"`expect.min_rows` is not met.{bullets(list(map(literal, causes)), len(causes))}"
        return Post(Kind.TOO_FEW_ROWS, text, {"causes": list(map(escape_surrogates, causes))})

    def _remember_fields(self, rows: pa.Table) -> None:
        """Notes the changes in these rows as told, and forgets old ones that have ended."""
        loaded = rows.filter(is_one_of("outcome", Outcome.LOADED))
        now = time.time()
        known = self._progress.fields
        for change in _field_changes(rows):
            known.setdefault(_hash(change), now)
        if loaded:
            lasting = set(map(_hash, _field_changes(last_batch_rows(loaded))))
            known = {
                key: told_at
                for key, told_at in known.items()
                if key in lasting or now - told_at < _FIELD_KNOWN_SECONDS
            }
        self._progress.fields = dict(list(known.items())[-_MOST_KNOWN_FIELDS:])

    def _first_results(self, rows: pa.Table) -> list[FileResult]:
        first = rows.sort_by("batch")[:MOST_NAMED]
        return [entry.result for entry in self._feed.ledger.entries().to_entries(first)]


def _file_details(result: FileResult) -> dict[str, object]:
    """Returns what programs are told of a file. Its error is left out, as it may quote a row."""
    return {
        "path": escape_surrogates(result.file.url),
        "outcome": result.outcome.value,
        "reason": result.reason,
        "rows_rejected": result.rows_rejected,
    }


def _field_changes(rows: pa.Table) -> list[_Change]:
    def distinct(column: str) -> set[str]:
        return set(pc.list_flatten(rows[column]).unique().to_pylist())

    notes = map(Note.parse, distinct("notes"))
    added = {note.detail for note in notes if note.kind == NoteKind.ADDED_FIELD}
    names = {
        "missing": distinct("missing_fields") - added,
        "unknown": distinct("unknown_fields"),
        "added": added,
    }
    return [(change, name) for change in _CHANGES for name in sorted(names[change])]


def _hash(change: _Change) -> str:
    return hash_key(repr(change)).hex()[:12]
