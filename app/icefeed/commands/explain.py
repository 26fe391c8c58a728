"""What happened to one file, or why nothing has."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from icefeed.commands import wording
from icefeed.commands.survey import Records, Scope, Survey
from icefeed.config.schemes import cloud_of
from icefeed.discovery.deliveries.grouping import Delivery
from icefeed.discovery.paths.globs import Naming
from icefeed.errors import FileGone
from icefeed.feed.archive import Archive
from icefeed.ledger import rejects
from icefeed.ledger.entries import Entry
from icefeed.ledger.skips import SKIPS, TOO_OLD
from icefeed.logs import log
from icefeed.schema.text import moment
from icefeed.storage.files import SourceFile, canonical, is_local, local_path

MOST_FILES = 20
_MOST_REJECTS = 5


@dataclass(frozen=True)
class FileEvent:
    """One batch's entry for a file."""

    batch: int
    action: str
    recorded_at: datetime
    verdict: str
    """Of the batch: `landed`, `void` or `in_doubt`."""
    outcome: str
    reason: str | None
    error: str | None
    size: int
    etag: str | None
    rows_loaded: int
    rows_rejected: int
    rows_filtered: int
    unknown_fields: tuple[str, ...]
    missing_fields: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class RejectedRow:
    """One of a file's first rejects."""

    line: int
    field: str | None
    reason: str
    record: str
    code: str | None
    member: str | None


@dataclass(frozen=True)
class Explanation:
    """What became of one file."""

    path: str
    state: str
    """An outcome of the ledger, or `waiting`, `left_out` or `not_found`."""
    summary: str
    in_source: bool = False
    history: tuple[FileEvent, ...] = ()
    rejects: tuple[RejectedRow, ...] = ()


def explanations(survey: Survey, name: str) -> list[Explanation]:
    """One for each file that has this name, up to MOST_FILES."""
    scope, histories = Scope([name]), dict[str, list[Entry]]()
    if records := survey.records:
        for entry in records.ledger.entries().history(survey.named(records, scope) or ()):
            histories.setdefault(entry.file.url, []).append(entry)
    present = survey.retry.call(lambda: _in_source(survey, name, list(histories)))
    names, found = survey.names(scope), survey.deliveries
    whole = {
        one.url: one
        for one in (found.deliveries if found else ())
        if not one.is_one_file and names(one.url.rstrip("/"))
    }
    urls = sorted({*histories, *present, *whole}, key=lambda url: (url not in whole, url))
    for warning in survey.rollbacks:
        log.warning("%s", warning)
    if len(urls) > MOST_FILES:
        log.warning("More than %d files match. `icefeed status` counts them all.", MOST_FILES)
    answers = [
        _of_delivery(survey, whole[url], histories.get(url, []))
        if url in whole
        else _explained(survey, url, present.get(url), histories.get(url, []))
        for url in urls[:MOST_FILES]
    ]
    return answers or [Explanation(name, "not_found", wording.not_found(survey))]


def _in_source(survey: Survey, name: str, recorded: list[str]) -> dict[str, SourceFile]:
    """Even files that the job leaves out, since that may be the answer."""
    store, selection = survey.source.store, survey.source.selection
    roots = survey.folders()
    is_whole = "://" in name or name.startswith(("/", "~", "file:"))
    guesses = [canonical(name)] if is_whole or not cloud_of(selection.root) else []
    guesses += [] if is_whole else [f"{root.rstrip('/')}/{name}" for root in roots]
    found = {}
    for url in dict.fromkeys([*guesses, *sorted(recorded)[: MOST_FILES + 1]]):
        is_folder = is_local(url) and os.path.isdir(local_path(url))
        if cloud_of(url) == cloud_of(selection.root) and not (is_folder or url.endswith("/")):
            with suppress(FileGone):  # It was only a guess, or the ledger will say what it was.
                found[url] = store.describe(url)
    if found:
        return found
    names = Naming([name], selection.root).names
    listed = (file for root in roots for file in store.list(root, lambda _folder: True))
    return {f.url: f for f in islice((f for f in listed if names(f.url)), MOST_FILES + 1)}


def _of_delivery(survey: Survey, delivery: Delivery, history: list[Entry]) -> Explanation:
    events = tuple(_event(survey, entry) for entry in history)
    return Explanation(delivery.url, *wording.of_delivery(delivery), True, events)


def _of_part(survey: Survey, file: SourceFile) -> tuple[str, str] | None:
    """The state of one that has not loaded, and that in words."""
    found = survey.deliveries
    if found is None or survey.source.selection.skip_reason(file.url, file.size):
        return None
    for one in found.deliveries:
        if file.identity in {part.identity for part in (*one.parts, one.marker) if part}:
            state, text = wording.of_delivery(one)
            return (
                state,
                text if one.is_one_file else f"It belongs to the delivery {one.url}. {text}",
            )
    return "left_out", "No delivery has it. See source.delivery."


def _explained(
    survey: Survey, url: str, present: SourceFile | None, history: list[Entry]
) -> Explanation:
    events = tuple(_event(survey, entry) for entry in history)
    landed = [e for e, event in zip(history, events, strict=True) if event.verdict == "landed"]
    if present:
        is_recorded = not survey.index.not_denied_before(survey.index.unrecorded([present]))
        landed = [e for e in landed if is_recorded and e.file.identity == present.identity]
    if landed and survey.records:
        # A batch that replaces one version also loads another, which is the one to tell of.
        last = max(landed, key=lambda entry: (entry.batch, entry.result.outcome != "replaced"))
        archive = Archive(survey.source.store, survey.records.ledger)
        copy = None if present else archive.copies([last]).get(last.file)
        summary = wording.of_entry(last, present is not None, copy)
        rows = _rejects(survey.records, last)
        return Explanation(url, last.result.outcome.value, summary, bool(present), events, rows)
    if present is None:
        return Explanation(url, "not_found", wording.not_found(survey), False, events)
    if of_part := _of_part(survey, present):
        return Explanation(url, *of_part, True, events)
    if why := _why_left_out(survey, present):
        return Explanation(url, "left_out", why, True, events)
    is_in_hand = any(event.verdict == "in_doubt" for event in events)
    age = time.time() - present.modified_micros / 1e6
    return Explanation(url, "waiting", wording.waiting(survey, age, is_in_hand), True, events)


def _why_left_out(survey: Survey, file: SourceFile) -> str | None:
    if skip_reason := survey.source.selection.skip_reason(file.url, file.size):
        return wording.of_skip_reason(survey, skip_reason, file)
    if survey.predates_backfill(file):
        return "It is older than source.queue.backfill.modified_after, and was not announced."
    reason = survey.source.left_out([file]).get(file) or survey.index.choose([file]).skip.get(file)
    newest = survey.records.ledger.state.newest_modified_micros if survey.records else None
    if file.modified_micros < survey.settings.source.file.oldest_micros(newest):
        reason = TOO_OLD
    return reason and f"It will be skipped: {SKIPS[reason]}."


def _event(survey: Survey, entry: Entry) -> FileEvent:
    assert survey.records
    entries, result = survey.records.ledger.entries(), entry.result
    verdict = "void" if entry.batch in entries.void else "landed"
    return FileEvent(
        entry.batch,
        entry.action,
        moment(entry.recorded_micros),
        "in_doubt" if entry.batch > entries.last else verdict,
        result.outcome.value,
        result.reason,
        result.error,
        entry.file.size,
        entry.file.etag,
        result.rows_loaded,
        result.rows_rejected,
        result.rows_filtered,
        result.unknown_fields,
        result.missing_fields,
        tuple(map(str, result.notes)),
    )


def _rejects(records: Records, entry: Entry) -> tuple[RejectedRow, ...]:
    if not entry.result.rows_rejected:
        return ()
    return tuple(
        RejectedRow(
            one.record.line,
            one.cause.field,
            one.cause.reason,
            one.record.text.decode(errors="replace"),
            one.cause.code or None,
            member,
        )
        for member, one in rejects.first_of(
            records.tables, records.ledger.job, entry, _MOST_REJECTS
        )
    )
