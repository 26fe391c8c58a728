"""`rebuild`: one batch that replaces a table's rows, schema and partitioning from its files."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from icefeed.commands.retry import Retrier
from icefeed.commands.shape import changes_to, shape_of
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.existing import check_adoption
from icefeed.errors import IcefeedError
from icefeed.feed.deliveries import Asked
from icefeed.feed.drafts import Drafts, Shape
from icefeed.feed.feed import OpenFeed
from icefeed.feed.ownership import Ownership
from icefeed.feed.plan import Outcomes, Plan
from icefeed.feed.replay import Replay, Step
from icefeed.feed.report import Result
from icefeed.ledger.entries import READ, REBUILD, Entry, superseding
from icefeed.ledger.protocol import StagedRows
from icefeed.ledger.state import Accepted, State
from icefeed.logs import counted, log, printable
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.storage.files import SourceFile
from icefeed.tables.staged import OLDEST_STAGING_SECONDS

_MOST_TRIES = 3
_MOST_NAMED = 20


@dataclass
class Rebuilt(Result):
    """What a rebuild did. After a dry run it has only `file_count` and `changes`."""

    changes: list[str] = field(default_factory=list)
    """To the schema and the partitioning, in words."""


@dataclass(frozen=True)
class _Reading:
    """What a rebuild reads, and what it then records."""

    steps: list[Step]
    copies: Mapping[SourceFile, SourceFile]
    """Where each file's content is now."""
    outcomes: Callable[[list[FileResult]], Outcomes]

    @property
    def files(self) -> list[SourceFile]:
        return list({file.identity: file for step in self.steps for file in step.files}.values())


class Rebuilder:
    """With `is_whole`, the user has said that other writers' rows are to go."""

    def __init__(self, feed: OpenFeed, is_whole: bool = False) -> None:
        self._feed = feed
        self._settings = feed.settings
        self._ledger = feed.ledger
        self._is_whole = is_whole
        self._ownership = Ownership(feed.settings, feed.tables, feed.ledger, feed.recorder)
        self._tries = 0
        self._changes: list[str] = []

    def rebuild(self) -> Rebuilt:
        """Rebuilds the table, and then tries the files that had failed."""
        feed = self._feed
        result = feed.correct(self.plan)
        if any(entry.result.outcome == Outcome.FAILED for entry in feed.trouble.unresolved()):
            result = Retrier(feed.reopened()).retry_failed()
        return Rebuilt(**vars(result), changes=self._changes)

    def dry_run(self) -> Rebuilt:
        """Says what would change, or why nothing can. It writes nothing."""
        feed = self._feed
        with feed.tables.explaining(self._ledger.job):
            feed.retry.call(self._ledger.look)
        feed.recorder.look_at(feed.tables.destination)
        _, reading, shape = feed.retry.call(self._prepared)
        changes = changes_to(feed.tables.destination.info(), shape.schema, shape.partitions)
        return Rebuilt(len(reading.files), job=self._ledger.job, changes=changes)

    def plan(self) -> Plan:
        """Is asked again whenever another writer's commit has spent what was staged."""
        if self._tries == _MOST_TRIES:
            raise IcefeedError(
                f"{self._feed.tables.destination.name} or its ledger changed during each of "
                f"{_MOST_TRIES} tries to rebuild it. Nothing was changed. Stop the job and the "
                "table's other writers, and run `icefeed rebuild` again."
            )
        replay, reading, shape = self._prepared()
        return Plan(REBUILD, reading.outcomes, stage=partial(self._stage, replay, reading, shape))

    def _prepared(self) -> tuple[Replay, _Reading, Shape]:
        check_adoption(self._ledger)
        self._ownership.check_other_jobs()
        replay = Replay(self._settings, self._ledger)
        if not self._is_whole:
            self._ownership.check_other_writers(replay.loads)
        reading = self._reading(replay)
        # A type that was wrong may be why they have failed, so the new one must suit them too.
        failed = self._failed_files()
        return replay, reading, shape_of(self._feed, [*reading.files, *failed], reading.copies)

    def _reading(self, replay: Replay) -> _Reading:
        found = self._feed.originals.find(replay.versions)
        gone = [entry for entry in replay.versions if entry.file not in found]
        if gone and (newer := self._of_newest_snapshot()):
            return newer
        successors = self._successors(gone)
        gone = [entry for entry in gone if entry.file not in successors]
        # A file that had no rows, which after_load may well have deleted, is not missed.
        if missed := [entry for entry in gone if entry.result.outcome != Outcome.EMPTY]:
            raise self._gone(missed)

        places = {file.identity: place for file, place in found.items()}
        places |= {file.identity: file for file in successors.values()}
        steps = []
        for step in replay.steps():
            files = (successors.get(file, file) for file in step.files)
            if present := [file for file in files if file.identity in places]:
                steps.append(replace(step, files=present))
        copies = {file: places[file.identity] for step in steps for file in step.files}
        replaced = self._ledger.entries().of_paths(file.url for file in successors)

        def outcomes(results: list[FileResult]) -> Outcomes:
            new = set(successors.values())
            rows = replay.rows_for([result for result in results if result.file not in new])
            rows += superseding([result for result in results if result.file in new], replaced)
            state = self._with_newest_rows(self._state(), steps, results)
            return Outcomes(rows, results, state, is_owed=True)

        return _Reading(steps, copies, outcomes)

    def _successors(self, gone: Sequence[Entry]) -> dict[SourceFile, SourceFile]:
        """The new content at their paths, where the config has that replace their rows."""
        if self._settings.source.file.on_overwrite != "replace" or self._settings.has_deliveries:
            return {}
        present, _ = self._feed.look_up(entry.file for entry in gone)
        unresolved = {entry.file.url for entry in self._feed.trouble.unresolved()}
        new = set(self._ledger.index.unsettled(present))
        by_url = {file.url: file for file in present if file in new or file.url in unresolved}
        return {entry.file: by_url[entry.file.url] for entry in gone if entry.file.url in by_url}

    def _of_newest_snapshot(self) -> _Reading | None:
        """Reads a snapshot that has not landed, since the one that it is to replace is gone."""
        feed, layout = self._feed, self._feed.source.selection.layout
        to = self._settings.destination
        if not (layout and to.keeps_newest) or to.soft_delete or to.partial:
            return None
        found = layout.held_against(feed.source.store, self._ledger).deliveries
        ready = [one for one in found if one.parts and not one.waits_for]
        plan = feed.deliveries.plan(Candidates(deliveries=ready[-1:]), Asked(REBUILD))
        if not plan.files:
            return None

        def outcomes(results: list[FileResult]) -> Outcomes:
            landing = plan.outcomes(results)
            if landing.is_withdrawn or landing.state is None:
                why = "; ".join(str(result.error) for result in landing.reported)
                raise IcefeedError(
                    f"The table's snapshot is gone, and {ready[-1].url} cannot take its place: "
                    f"{why}. Nothing was changed."
                )
            state = replace(self._state(), newest_delivery=landing.state.newest_delivery)
            return replace(landing, state=state)

        copies = {file: file for file in plan.files}
        return _Reading([Step(list(plan.files), plan.time_micros)], copies, outcomes)

    def _failed_files(self) -> list[SourceFile]:
        """What is at the paths of the failed files now, and the parts of failed deliveries."""
        feed, layout = self._feed, self._feed.source.selection.layout
        unresolved = feed.trouble.unresolved()
        failed = [entry.file for entry in unresolved if entry.result.outcome == Outcome.FAILED]
        if not (failed and layout):
            return feed.look_up(failed)[0]
        urls = {file.url for file in failed}
        found = layout.held_against(feed.source.store, self._ledger).deliveries
        return [part for one in found if one.url in urls for part in one.parts]

    @contextmanager
    def _stage(
        self, replay: Replay, reading: _Reading, shape: Shape, batch: int, now_micros: int
    ) -> Iterator[StagedRows]:
        feed = self._feed
        feed.tables.migrate()
        before = feed.tables.destination.info()
        with ExitStack() as until:
            drafts = Drafts(feed.engine, feed.source, feed.tables, shape, until)
            results: list[FileResult] = []
            for number, step in enumerate(reading.steps, 1):
                read = drafts.load(step, reading.copies, batch, now_micros)
                self._check_all_were_read(read)
                self._check_in_time(now_micros)
                results += read
                if len(reading.steps) > 1:
                    log.info("Rebuilding: step %d of %d is done.", number, len(reading.steps))
            table = drafts.destination.table
            if not self._is_whole:
                self._ownership.check_other_writers(replay.loads, partial(self._keys_left, drafts))
            feed.recorder.look_at(table)
            self._changes = changes_to(before, table.info().schema, shape.partitions)
            staged = drafts.staged(results, batch)
        self._tries += 1
        yield staged

    def _keys_left(self, drafts: Drafts) -> list[str]:
        feed = self._feed
        assert feed.engine.sql
        return feed.engine.sql.keys_not_in(feed.tables.destination, drafts.destination.table)

    def _state(self) -> State:
        """What others had added or deleted is gone too."""
        state = self._feed.recorder.state()
        return replace(state, accepted=Accepted(state.accepted.batch))

    def _with_newest_rows(
        self, state: State, steps: Sequence[Step], results: Sequence[FileResult]
    ) -> State:
        """The next snapshot is measured against the rows that the newest one has now."""
        newest = state.newest_delivery
        if not (newest and steps and self._settings.destination.takes_snapshots):
            return state
        last = {result.file: result for result in results}
        rows = sum(last[file].rows_loaded for file in steps[-1].files)
        return replace(state, newest_delivery=replace(newest, rows=rows))

    def _check_all_were_read(self, results: Sequence[FileResult]) -> None:
        if unread := [result for result in results if result.outcome not in READ]:
            lines = _listed([f"{result.file.url}: {result.error}" for result in unread])
            raise IcefeedError(
                f"{counted(len(unread), 'file')} that had loaded cannot be read with the present "
                f"config, so nothing was changed. Try it on one with `icefeed preview`.{lines}"
            )

    def _check_in_time(self, started_micros: int) -> None:
        if time.time() - started_micros / 1e6 > OLDEST_STAGING_SECONDS:
            raise IcefeedError(
                "The rebuild has taken over 12 hours, after which a clean-up may take its files "
                "for unused. Nothing was changed. Run it on more cores, or load the files into a "
                "new destination.table."
            )

    def _gone(self, entries: Sequence[Entry]) -> IcefeedError:
        places = " or ".join(["the source", *self._feed.archive.folders])
        ways = "Put them back"
        if self._settings.destination.lineage and not self._settings.destination.is_keyed:
            ways += ", remove their rows with `icefeed undo`"
        return IcefeedError(
            f"The table stands on {counted(len(entries), 'file')} whose content is no longer in "
            f"{places}, so nothing was changed. {ways}, or load what there is into a new "
            f"destination.table.{_listed([entry.file.url for entry in entries])}"
        )


def _listed(lines: list[str]) -> str:
    if len(lines) > _MOST_NAMED:
        lines = [*lines[:_MOST_NAMED], f"and {len(lines) - _MOST_NAMED:,} more"]
    return "".join(f"\n  {printable(line)}" for line in lines)
