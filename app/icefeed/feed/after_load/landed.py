"""What a feed's ledger and table prove: which files have landed, and which belong together."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from icefeed.config.settings import Settings
from icefeed.discovery.deliveries.delivery import Delivery
from icefeed.errors import NeedsSpark
from icefeed.feed.source import Source
from icefeed.ledger.entries import READ, UNTRACED, Entry, latest, total
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.lineage import row_groups, rows_of_job
from icefeed.ledger.skips import EXISTING, REPEATS
from icefeed.ledger.tables import Tables
from icefeed.logs import counted, log
from icefeed.schema.own_columns import SOURCE_FILE
from icefeed.storage.files import SourceFile, resolved
from icefeed.tables.table import Table
from icefeed.worker.receipts import Outcome

# A larger table is searched for a file's rows only if it has fewer rows than it should.
_MOST_DATA_FILES_SEARCHED = 200

Identity = tuple[str, str]


@dataclass(frozen=True)
class ClearingGroup:
    """Files that are cleared together or not at all: one file, or all parts of a delivery.

    Deliveries that share a part are one group.
    """

    files: tuple[SourceFile, ...]
    deliveries: tuple[Delivery, ...] = ()

    @property
    def urls(self) -> set[str]:
        """Those under which the ledger records it."""
        return {file.url for file in self.files} | {one.url for one in self.deliveries}

    @property
    def is_settled(self) -> bool:
        """Whether each delivery is marked, has not failed, and is as the ledger last saw it."""
        return all(delivery.is_at_rest for delivery in self.deliveries)


@dataclass(frozen=True)
class MissingRows:
    """Why a file's rows cannot be taken to be in the table."""

    reason: str
    is_certain: bool
    """Otherwise the rows that are missing may be other files'."""


def clearing_groups(
    settings: Settings, source: Source, ledger: Ledger, files: Sequence[SourceFile]
) -> list[ClearingGroup]:
    """Returns the groups that these files or deliveries are in, as the source has them now.

    Where files come in deliveries, one that no delivery names is in no group.
    """
    layout = source.selection.layout
    deliveries = layout.held_against(source.store, ledger).deliveries if layout and files else []
    if not settings.source.delivery.is_of_folders:
        own = {one.url: (one,) for one in deliveries}
        return [ClearingGroup((file,), own.get(file.url, ())) for file in dict.fromkeys(files)]
    urls = {file.url for file in files}
    return [group for group in _joined(deliveries) if not urls.isdisjoint(group.urls)]


def last_entries(ledger: Ledger, files: Iterable[SourceFile]) -> dict[Identity, Entry]:
    """Returns what was last recorded of each version. An undo or a reload has the last word."""
    return {e.file.identity: e for e in ledger.entries().as_recorded(file.url for file in files)}


def needed_by(
    settings: Settings, source: Source, tables: Tables, ledger: Ledger, files: Sequence[SourceFile]
) -> set[SourceFile]:
    """Returns those of another feed's files that this feed still needs.

    `files` are all that are about to be cleared. If this feed clears files too, they wait for its
    time as well.
    """
    own = source.selection.under_own_urls(files)
    offered = {file.identity: file for some in own.values() for file in some}
    groups = clearing_groups(settings, source, ledger, list(offered.values()))
    last = last_entries(ledger, offered.values())
    after_load = settings.source.after_load
    wait_seconds = 0 if after_load.action == "keep" else after_load.after_seconds
    due_micros = (time.time() - wait_seconds) * 1e6
    lacking = missing_rows(settings, tables, ledger, list(last.values()))
    for entry, lack in list(lacking.items())[:1]:
        log.warning("%s stays for the feed %s, as %s.", entry.file.url, settings.job, lack.reason)

    def has_landed(file: SourceFile) -> bool:
        if (entry := last.get(file.identity)) is None or entry in lacking:
            return False
        result = entry.result
        is_whole = result.outcome in (*READ, Outcome.ADOPTED) and not result.rows_rejected
        is_done = is_whole or result.reason in (EXISTING, *REPEATS)
        return is_done and entry.recorded_micros <= due_micros

    def may_go(group: ClearingGroup) -> bool:
        if settings.source.delivery.is_of_folders and ledger.state.cleared_after_seconds is None:
            return False  # It would take a cleared part for one that the producer has withdrawn.
        still_wanted = set(group.files)
        if group.deliveries:
            wanted = (one for one in group.deliveries if not one.was_passed_over)
            still_wanted = {part for one in wanted for part in one.parts}
        is_whole = all(file.identity in offered for file in still_wanted)
        return group.is_settled and is_whole and all(map(has_landed, still_wanted))

    free = {file.identity for group in groups if may_go(group) for file in group.files}
    return {file for file in files if any(one.identity not in free for one in own[file])}


def missing_rows(
    settings: Settings, tables: Tables, ledger: Ledger, entries: Sequence[Entry]
) -> dict[Entry, MissingRows]:
    """Returns the entries whose rows the table is seen to lack, each with the reason.

    Without lineage, a table that is short of rows may lack those of any file. A merge or
    transform.sql changes the number of rows, so nothing can be seen there.
    """
    entries = [entry for entry in entries if entry.result.rows_loaded]
    if not entries or settings.destination.is_keyed or settings.transform.sql:
        return {}
    table = tables.destination
    table.refresh()
    now = ledger.entries().of_paths(entry.file.url for entry in entries)
    standing = [entry for entry in now if entry.stands]
    if not (entries := list(set(entries).intersection(standing))):
        return {}
    wanted = total(latest(ledger.entries().rows()), "rows_loaded") + ledger.state.accepted.rows
    shortfall = wanted - table.row_counts()[None]
    counts = None
    traced = _traced_urls(ledger, table, standing)
    if traced and (shortfall > 0 or table.file_count() <= _MOST_DATA_FILES_SEARCHED):
        counts = _rows_by_url(tables, ledger.job, traced)
    loaded = Counter[str]()
    for entry in standing:
        loaded[entry.file.url] += entry.result.rows_loaded
    lacking = {}
    for entry in entries:
        url = entry.file.url
        if counts is not None and url in traced:
            if (has := counts[url]) < loaded[url]:
                lacking[entry] = MissingRows(
                    f"{table.name} has only {has:,} of its {counted(loaded[url], 'row')}. "
                    "`icefeed reload` brings them back; or delete the file yourself",
                    is_certain=True,
                )
        elif shortfall > 0:
            lacking[entry] = MissingRows(
                f"{table.name} has {counted(shortfall, 'row')} fewer than were loaded, which may "
                "be this file's. If that is as it should be, run `icefeed verify --accept`",
                is_certain=False,
            )
    return lacking


def _traced_urls(ledger: Ledger, table: Table, standing: Sequence[Entry]) -> set[str]:
    """The paths all of whose rows name their file."""
    since = ledger.state.lineage_since_batch
    if since is None or SOURCE_FILE.name not in table.info().schema.by_name:
        return set()
    untraced = {e.file.url for e in standing if e.batch < since or e.result.reason == UNTRACED}
    return {entry.file.url for entry in standing} - untraced


def _rows_by_url(tables: Tables, job: str, urls: set[str]) -> Counter[str] | None:
    """The job's own rows of each file, or all of them where it cannot be told whose they are.

    Returns None if this engine cannot read the table.
    """
    try:
        found = row_groups(tables, urls)
    except NeedsSpark:
        return None
    counts = Counter[str]()
    for url, groups in found.items():
        own = rows_of_job(groups, job)
        counts[url] = sum(group.rows for group in groups) if own is None else own
    return counts


def _joined(deliveries: Sequence[Delivery]) -> list[ClearingGroup]:
    """Makes one group of the deliveries that share a part, by its name or through a link."""
    has_links = any(part.target for one in deliveries for part in one.parts)
    leaders = list(range(len(deliveries)))

    def leader_of(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    first_to_name: dict[str, int] = {}
    for number, delivery in enumerate(deliveries):
        for part in delivery.parts:
            other = first_to_name.setdefault(resolved(part.url) if has_links else part.url, number)
            leaders[leader_of(number)] = leader_of(other)
    members: dict[int, list[Delivery]] = {}
    for number, delivery in enumerate(deliveries):
        members.setdefault(leader_of(number), []).append(delivery)
    return [
        ClearingGroup(tuple(dict.fromkeys(part for one in some for part in one.parts)), tuple(some))
        for some in members.values()
    ]
