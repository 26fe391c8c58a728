"""`reload` and `undo` of named files: batches that take back what earlier ones did."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from icefeed.commands.wording import as_gone
from icefeed.config.settings import Destination
from icefeed.discovery.folder import is_in
from icefeed.discovery.naming import Naming
from icefeed.errors import ConfigError, FileOverwritten, IcefeedError
from icefeed.feed.feed import OpenFeed
from icefeed.feed.originals import originals
from icefeed.feed.plan import Outcomes, Plan
from icefeed.feed.removal import WITHOUT_LINEAGE, Proof
from icefeed.feed.report import Result
from icefeed.ledger.entries import READ, Entry, latest, total
from icefeed.ledger.skips import PUT_ASIDE
from icefeed.ledger.state import Accepted
from icefeed.logs import counted, log
from icefeed.staging.receipts import FileResult, Outcome, result_of
from icefeed.storage.files import SourceFile


def check_usage(command: str, globs: Sequence[str], rolled_back: bool) -> None:
    if bool(globs) == rolled_back:
        raise ConfigError(
            f'Give either files or --rolled-back: icefeed {command} CONF "2026-01-05/*.csv".'
        )


def check_can_take_rows_back(command: str, destination: Destination) -> None:
    if destination.is_keyed:
        raise ConfigError(
            f"{command} cannot take rows back in the mode {destination.mode}, which has changed "
            "earlier ones. Send a correcting file, or roll the table back and use --rolled-back."
        )
    if not destination.lineage:
        raise ConfigError(
            f"{command} must know each row's file. Set destination.lineage to true; it then works "
            "on the files that load from there on."
        )


class Amender:
    """Each command is one batch, however many files it takes, so it happens whole or not at all."""

    def __init__(self, feed: OpenFeed) -> None:
        self._feed = feed
        self._settings = feed.settings
        self._ledger = feed.ledger

    def reload(self, globs: Sequence[str]) -> Result:
        return self._feed.correct(lambda: self._reloading(globs))

    def undo(self, globs: Sequence[str], keeps_rows: bool) -> Result:
        """Removes the files' rows, and puts aside those that have failed or were skipped."""
        return self._feed.correct(lambda: self._undoing(globs, keeps_rows))

    def accept_rows(self) -> int:
        """Records by how many rows the table differs from the ledger, as after a user's DELETE."""

        def plan() -> Plan:
            loaded = total(latest(self._ledger.entries().rows()), "rows_loaded")
            rows = self._feed.tables.destination.row_counts()[None] - loaded
            accepted = Accepted(self._ledger.last_batch, rows)
            state = replace(self._feed.recorder.state(), accepted=accepted)
            return Plan.recording("accept", [], state, is_owed=True)

        self._feed.commit(plan)
        return self._ledger.state.accepted.rows

    def _named(self, globs: Sequence[str]) -> set[str]:
        naming = Naming(globs, self._feed.source.selection.root)
        return self._ledger.entries().named(naming.hints, naming.picked)

    def _amendable(self, urls: set[str]) -> list[Entry]:
        """A skipped file is left alone: an earlier job may have loaded it."""
        found = self._ledger.entries().of_paths(urls)
        if self._settings.has_deliveries:  # A part cannot load without the others.
            return [entry for entry in found if entry.stands]
        return [
            e
            for e in found
            if e.stands or e.result.outcome == Outcome.FAILED or e.result.reason == PUT_ASIDE
        ]

    def _no_such_file(self, globs: Sequence[str]) -> IcefeedError:
        return IcefeedError(
            f"The job {self._settings.job!r} has loaded no file that matches "
            f"{' or '.join(globs)}. Its paths are in {self._feed.tables.ledger.name}."
        )

    def _proven(self, entries: Sequence[Entry]) -> Proof:
        """Refuses the command unless the rows of all these entries can be found."""
        proof = self._feed.gate.prove(entries)
        if old := [url for url, doubt in proof.doubts.items() if doubt == WITHOUT_LINEAGE]:
            raise IcefeedError(
                f"{counted(len(old), 'file')}, such as {old[0]}, loaded without "
                "destination.lineage, so those rows cannot be found. Nothing was changed. Name "
                "only later files."
            )
        for url, doubt in proof.doubts.items():
            raise IcefeedError(f"{url} {doubt}. Nothing was changed.")
        return proof

    def _reloading(self, globs: Sequence[str]) -> Plan:
        """A version that cannot be read keeps its rows and its entry."""
        if not (entries := self._amendable(self._named(globs))):
            raise self._no_such_file(globs)
        by_url = defaultdict(list)
        for entry in self._ledger.entries().in_order_of_arrival(entries):
            by_url[entry.file.url].append(entry)
        found, unreadable = self._feed.look_up(versions[-1].file for versions in by_url.values())
        present = {file.url: file for file in found}
        successors = {
            entry: present[url]
            for url, versions in by_url.items()
            if url in present and self._is_corrected(versions)
            for entry in versions
        }
        others = [entry for entry in entries if entry not in successors]
        copies = originals(others, self._feed.source.store, self._feed.archive)
        successors |= {entry: entry.file for entry in others if entry.file in copies}
        causes = {result.file.url: result for result in unreadable}
        missed = [
            self._missed(entry, causes.get(entry.file.url))
            for entry in others
            if entry not in successors and (entry.stands or entry.file.url in causes)
        ]
        proof = self._proven([entry for entry in entries if entry in successors])

        def outcomes(results: list[FileResult]) -> Outcomes:
            return Outcomes(_in_place_of(successors, results), results + missed)

        files = list(dict.fromkeys(successors.values()))
        return Plan("reload", outcomes, files, proof.removal(successors), copies=copies)

    def _is_corrected(self, versions: list[Entry]) -> bool:
        """Whether a path's present content takes the place of its entries.

        Where versions add up, or belong to deliveries, each is read again as it was.
        """
        if self._settings.has_deliveries:
            return False
        standing = [entry for entry in versions if entry.stands]
        if self._settings.source.file.on_overwrite != "append" and len(standing) == 1:
            return True
        return not standing or self._are_undone_and_gone(standing)

    def _are_undone_and_gone(self, standing: list[Entry]) -> bool:
        if any(entry.result.outcome != Outcome.UNDONE for entry in standing):
            return False
        return not originals(standing, self._feed.source.store, self._feed.archive)

    def _missed(self, entry: Entry, cause: FileResult | None) -> FileResult:
        result = cause or result_of(entry.file, FileOverwritten())
        return as_gone(self._feed, replace(result, file=entry.file))

    def _undoing(self, globs: Sequence[str], keeps_rows: bool) -> Plan:
        urls = self._named(globs)
        entries, unresolved = self._amendable(urls), self._feed.trouble.unresolved(urls)
        loaded = [entry for entry in entries if entry.result.outcome in READ]
        aside = [entry.superseded(Outcome.SKIPPED, PUT_ASIDE) for entry in unresolved]
        if keeps_rows or (unresolved and self._came_before(loaded, unresolved)):
            if not (entries or unresolved):
                raise self._no_such_file(globs)
            if loaded and not keeps_rows:
                log.warning(
                    "Only what has not loaded is put aside. The earlier rows of %s stay; to "
                    "remove them too, run this command again.",
                    loaded[0].file.url,
                )
            return Plan("undo", lambda _: Outcomes(aside, aside))
        check_can_take_rows_back("undo", self._settings.destination)
        if not entries:
            raise self._no_such_file(globs)
        rows = [entry.superseded(Outcome.UNDONE) for entry in loaded] + aside
        return Plan(
            "undo", lambda _: Outcomes(rows, rows), removal=self._proven(entries).removal({})
        )

    def _came_before(self, loaded: list[Entry], unresolved: list[Entry]) -> bool:
        """Whether all that has loaded is an earlier version of something that now has not."""
        places = {entry.file.url for entry in unresolved}
        if not self._settings.source.delivery.is_of_folders:
            return all(entry.file.url in places for entry in loaded)
        folders = {url.rpartition("/")[0] for url in places}
        return all(any(is_in(e.file.url, folder) for folder in folders) for e in loaded)


def _in_place_of(
    successors: dict[Entry, SourceFile], results: list[FileResult]
) -> list[FileResult]:
    """The ledger's rows for the files that were read, and for the versions that they replace."""
    read = {result.file.identity: result for result in results if result.outcome in READ}
    replaced = []
    for entry, file in successors.items():
        if file.identity not in read:
            continue
        if file.identity == entry.file.identity:
            read[file.identity] = replace(read[file.identity], amends_batch=entry.batch)
        elif entry.stands:
            replaced.append(entry.superseded(Outcome.REPLACED))
    return [*read.values(), *replaced]
