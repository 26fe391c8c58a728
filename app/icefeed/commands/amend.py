"""`reload` and `undo` of named files: batches that take back what earlier ones did."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from icefeed.commands.wording import as_gone
from icefeed.config.settings import DestinationSettings
from icefeed.discovery.paths.folder import is_in
from icefeed.discovery.paths.globs import Naming
from icefeed.errors import ConfigError, FileOverwritten, IcefeedError
from icefeed.feed.feed import OpenFeed
from icefeed.feed.originals import has_content_of
from icefeed.feed.plan import Outcomes, Plan
from icefeed.feed.removal import WITHOUT_LINEAGE, RowProof
from icefeed.feed.report import Result
from icefeed.ledger.entries import READ, Entry, latest, total
from icefeed.ledger.skips import MOVED, PUT_ASIDE, ROLLED_BACK
from icefeed.ledger.state import Accepted
from icefeed.logs import counted, log
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome, result_of


def check_usage(command: str, globs: Sequence[str], rolled_back: bool) -> None:
    if bool(globs) == rolled_back:
        raise ConfigError(
            f'Give either files or --rolled-back: icefeed {command} CONF "2026-01-05/*.csv".'
        )


def check_can_take_rows_back(command: str, destination: DestinationSettings) -> None:
    if destination.is_keyed:
        raise ConfigError(
            f"{command} cannot take rows back in the mode {destination.mode}, which has changed "
            "earlier ones. Send a correcting file, or roll the table back and use --rolled-back. "
            "To read all files with a corrected config, run `icefeed rebuild`."
        )
    if not destination.lineage:
        raise ConfigError(
            f"{command} must know each row's file. Set destination.lineage to true. For the files "
            "that have loaded already, run `icefeed rebuild` then."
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

    def _amendable(self, found: list[Entry]) -> list[Entry]:
        """A skipped file is left alone: an earlier job may have loaded it."""
        if not self._settings.has_deliveries:
            return [e for e in found if e.stands or e.is_lost or e.result.outcome == Outcome.FAILED]
        # A part cannot load without the others, nor beside the rows that it was to replace.
        to = self._settings.destination
        replaces = to.takes_snapshots or to.mode == "replace_delivery"
        return [e for e in found if e.stands and not (replaces and e.result.reason == ROLLED_BACK)]

    def _no_such_file(self, globs: Sequence[str], found: list[Entry]) -> IcefeedError:
        reasons = {entry.result.reason for entry in found}
        advice = f"Its paths are in {self._feed.tables.ledger.name}."
        if MOVED in reasons:
            advice = "Give the URL that it had under the job's earlier source path."
        if reasons & {PUT_ASIDE, ROLLED_BACK}:
            advice = "To load it, name it in `icefeed retry`."
        return IcefeedError(
            f"The job {self._settings.job!r} has loaded no file that matches "
            f"{' or '.join(globs)}. {advice}"
        )

    def _proven(self, entries: Sequence[Entry]) -> RowProof:
        """Refuses the command unless the rows of all these entries can be found."""
        proof = self._feed.gate.prove(entries)
        if old := [url for url, doubt in proof.doubts.items() if doubt == WITHOUT_LINEAGE]:
            raise IcefeedError(
                f"{counted(len(old), 'file')}, such as {old[0]}, loaded without "
                "destination.lineage, so those rows cannot be found. Nothing was changed. Name "
                "only later files, or run `icefeed rebuild` first."
            )
        for url, doubt in proof.doubts.items():
            raise IcefeedError(f"{url} {doubt}. Nothing was changed.")
        return proof

    def _reloading(self, globs: Sequence[str]) -> Plan:
        """A version that cannot be read keeps its rows and its entry."""
        recorded = self._ledger.entries().of_paths(self._named(globs))
        if not (entries := self._amendable(recorded)):
            raise self._no_such_file(globs, recorded)
        by_url = defaultdict(list)
        for entry in self._ledger.entries().in_order_of_arrival(entries):
            by_url[entry.file.url].append(entry)
        found, unreadable = self._feed.look_up(versions[-1].file for versions in by_url.values())
        present = self._without_put_aside(found, recorded)
        successors: dict[Entry, SourceFile] = {}
        wanted: dict[Entry, list[Entry]] = {}
        for url, versions in by_url.items():
            standing = [entry for entry in versions if entry.stands]
            if self._add_up(standing):
                wanted |= {entry: [entry] for entry in versions}
            elif url in present:
                successors |= dict.fromkeys(versions, present[url])
            else:
                wanted[(standing or versions)[-1]] = versions
        copies = self._feed.originals.find(list(wanted))
        causes, missed = {result.file.url: result for result in unreadable}, []
        for entry, versions in wanted.items():
            if entry.file in copies:
                successors |= dict.fromkeys(versions, entry.file)
            elif entry.stands or entry.file.url in causes:
                missed.append(self._missed(entry, causes.get(entry.file.url)))
        proof = self._proven(list(successors))

        def outcomes(results: list[FileResult]) -> Outcomes:
            return Outcomes(_in_place_of(successors, results), results + missed)

        files = list(dict.fromkeys(successors.values()))
        return Plan("reload", outcomes, files, proof.removal(successors), copies=copies)

    def _add_up(self, standing: list[Entry]) -> bool:
        """Whether each of a path's versions is wanted as it was. Otherwise the last one counts."""
        if self._settings.has_deliveries:
            return True
        if self._settings.source.file.on_overwrite == "append":
            return bool(standing)
        return sum(entry.result.outcome == Outcome.LOADED for entry in standing) > 1

    def _without_put_aside(
        self, files: list[SourceFile], recorded: list[Entry]
    ) -> dict[str, SourceFile]:
        """By their URLs."""
        present, store = {file.url: file for file in files}, self._feed.source.store
        for entry in recorded:
            file = present.get(entry.file.url) if entry.result.reason == PUT_ASIDE else None
            if file and has_content_of(entry, file, store):
                del present[file.url]
        return present

    def _missed(self, entry: Entry, cause: FileResult | None) -> FileResult:
        result = cause or result_of(entry.file, FileOverwritten())
        return as_gone(self._feed, replace(result, file=entry.file))

    def _undoing(self, globs: Sequence[str], keeps_rows: bool) -> Plan:
        urls = self._named(globs)
        recorded = self._ledger.entries().of_paths(urls)
        entries, unresolved = self._amendable(recorded), self._feed.trouble.unresolved(urls)
        loaded = [entry for entry in entries if entry.result.outcome in READ]
        aside = [entry.superseded(Outcome.SKIPPED, PUT_ASIDE) for entry in unresolved]
        if keeps_rows or (unresolved and self._came_before(loaded, unresolved)):
            if not recorded:
                raise self._no_such_file(globs, recorded)
            if loaded and not keeps_rows:
                log.warning(
                    "Only what has not loaded is put aside. The earlier rows of %s stay; to "
                    "remove them too, run this command again.",
                    loaded[0].file.url,
                )
            return Plan("undo", lambda _: Outcomes(aside, aside))
        if entries or not recorded:
            check_can_take_rows_back("undo", self._settings.destination)
        if not (entries or any(entry.result.reason == PUT_ASIDE for entry in recorded)):
            raise self._no_such_file(globs, recorded)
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
