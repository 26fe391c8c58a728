"""Finds the content that a rebuild reads, or refuses the rebuild because some of it is gone."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from icefeed.commands.rebuild.full_loads import find_new_full_load
from icefeed.commands.rebuild.replay import Replay, ReplayStep
from icefeed.discovery.candidates import Candidates
from icefeed.discovery.deliveries.delivery import Delivery
from icefeed.discovery.paths.folder import is_in
from icefeed.errors import IcefeedError
from icefeed.feed.deliveries.planning import DeliveryRequest
from icefeed.feed.engine import batch_limit
from icefeed.feed.feed import OpenFeed
from icefeed.feed.file_filter import before_full_load_row
from icefeed.feed.plan import Outcomes
from icefeed.formats.rows.path_fields import path_values
from icefeed.ledger.entries import READ, REBUILD, Entry, with_amendments
from icefeed.ledger.skips import SUPERSEDED
from icefeed.ledger.state import AcceptedDifference, State
from icefeed.logs import counted, log, printable
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome
from icefeed.worker.redirected import Copies

_MOST_NAMED = 20


@dataclass(frozen=True)
class RebuildInput:
    """What a rebuild reads, and what it then records."""

    replay: Replay
    steps: list[ReplayStep]
    copies: Copies
    """Where each file's content is now."""
    outcomes: Callable[[list[FileResult]], Outcomes]

    @property
    def files(self) -> list[SourceFile]:
        """The files of all steps, with each version once."""
        return list({file.identity: file for step in self.steps for file in step.files}.values())


class RebuildFiles:
    """Finds a rebuild's files. With `is_whole`, it does without snapshots that were rewritten."""

    def __init__(self, feed: OpenFeed, is_whole: bool) -> None:
        self._feed = feed
        self._settings = feed.settings
        self._ledger = feed.ledger
        self._is_whole = is_whole

    def find(self) -> RebuildInput:
        """Returns the files that the table was loaded from, or those that are to replace them."""
        replay = Replay(self._settings, self._ledger)
        if replay.mixes_snapshots:
            if newest := self._newest_snapshot_input(replay, may_have_loaded=True):
                return newest
            raise IcefeedError(
                "The table's files did not load as one snapshot, and the source has no complete "
                "one to take their place. Nothing was changed. Send a snapshot first."
            )
        if replay.may_keep_older_rows:
            full_replay = Replay(self._settings, self._ledger, with_old_snapshots=True)
            copies = self._feed.originals.find(full_replay.versions)
            if len(copies) == len(full_replay.versions):
                return self._replay_input(full_replay, copies)
        copies = self._feed.originals.find(replay.versions)
        if len(copies) < len(replay.versions) and (newest := self._newest_snapshot_input(replay)):
            return newest
        return self._replay_input(replay, copies)

    def not_yet_loaded(self) -> list[SourceFile]:
        """Returns the files that a wrong type may have kept from loading."""
        return [*self._failed_files(), *self._files_stopping_the_job()]

    def check_read(self, replay: Replay, results: Sequence[FileResult]) -> None:
        """Raises unless each file could be read, and had the content that had loaded."""
        if unread := [result for result in results if result.outcome not in READ]:
            lines = _indented_list([f"{result.file.url}: {result.error}" for result in unread])
            raise IcefeedError(
                f"{counted(len(unread), 'file')} that had loaded cannot be read with the present "
                f"config, so nothing was changed. Try it on one with `icefeed preview`.{lines}"
            )
        if changed := replay.changed_among(results):
            raise self._gone_error(changed)

    def _replay_input(self, replay: Replay, originals: Copies) -> RebuildInput:
        """Returns the input that repeats the replay's loads. `originals` says where files are now.

        Raises if content is gone that the rebuild cannot do without.
        """
        full_load = find_new_full_load(self._feed, replay.versions)
        obsolete = {entry.file for entry in full_load.obsolete}
        if obsolete:
            log.info("DMS's new full load takes the place of %s.", counted(len(obsolete), "file"))
        originals = {file: copy for file, copy in originals.items() if file not in obsolete}
        gone = [e for e in replay.versions if e.file not in originals and e.file not in obsolete]
        successors = self._successors(gone)
        # A file that had no rows, which after_load may well have deleted, is not missed.
        gone = [e for e in gone if e.file not in successors and e.result.outcome != Outcome.EMPTY]
        if gone and not replay.are_rewritten(gone):
            raise self._gone_error(gone)
        if gone and not self._is_whole:
            raise IcefeedError(
                "A snapshot was written again after it had loaded, so its first content is gone. "
                "Nothing was changed. With --whole, the table is rebuilt without that content."
                + _indented_list([entry.file.url for entry in gone])
            )

        copy_by_identity = {file.identity: copy for file, copy in originals.items()}
        new = {*successors.values(), *full_load.parts}
        copy_by_identity |= {file.identity: file for file in new}
        left_out = {entry.file.identity for entry in gone}
        steps = [ReplayStep(list(full_load.parts))] if full_load.parts else []
        limit = partial(batch_limit, self._settings.source.file, self._feed.engine)
        for step in replay.steps(limit):
            files = (successors.get(file, file) for file in step.files)
            present = [file for file in files if file.identity in copy_by_identity]
            if present and left_out.isdisjoint(file.identity for file in step.files):
                steps.append(replace(step, files=present))
        copies = {file: copy_by_identity[file.identity] for step in steps for file in step.files}
        self._check_paths(list(copies))
        replaced = {e: e.file for e in self._ledger.entries().latest_at(file.url for file in new)}
        only_obsolete = {file.url for file in obsolete} - {file.url for file in copies}
        superseded = [e for e in self._ledger.entries().latest_at(only_obsolete) if e.is_current]

        def outcomes(results: list[FileResult]) -> Outcomes:
            rows = replay.rows_for([result for result in results if result.file not in new])
            rows += with_amendments([result for result in results if result.file in new], replaced)
            rows += [entry.amended_to(Outcome.REPLACED, SUPERSEDED) for entry in superseded]
            rows += [
                replace(before_full_load_row(entry.file), amends_batch=entry.batch)
                for entry in full_load.unresolved
            ]
            state = self._state_after(steps, results)
            state = replace(state, full_load_starts={**state.full_load_starts, **full_load.starts})
            return Outcomes(rows, results, state, must_record=True)

        return RebuildInput(replay, steps, copies, outcomes)

    def _successors(self, gone: Sequence[Entry]) -> dict[SourceFile, SourceFile]:
        """Maps versions that are gone to the new content at their paths, if that replaces them."""
        if self._settings.source.file.on_overwrite != "replace" or self._settings.has_deliveries:
            return {}
        present, _ = self._feed.look_up(entry.file for entry in gone)
        unresolved = {entry.file.url for entry in self._feed.trouble.unresolved()}
        new = set(self._ledger.index.new_if_announced(present))
        by_url = {file.url: file for file in present if file in new or file.url in unresolved}
        return {entry.file: by_url[entry.file.url] for entry in gone if entry.file.url in by_url}

    def _newest_snapshot_input(
        self, replay: Replay, may_have_loaded: bool = False
    ) -> RebuildInput | None:
        """Returns the source's newest snapshot as the whole input, if there is one to read.

        A snapshot that has loaded already is taken only with `may_have_loaded`.
        """
        feed = self._feed
        layout = feed.source.selection.layout
        if not (layout and replay.keeps_only_newest):
            return None
        usable_outcomes = [Outcome.FAILED]
        if may_have_loaded:
            usable_outcomes += [*READ, Outcome.DELIVERED]

        def is_usable(delivery: Delivery) -> bool:
            if not delivery.parts or delivery.waits_for:
                return False
            if not delivery.is_settled:
                return True
            return delivery.last is not None and delivery.last.result.outcome in usable_outcomes

        def find_newest() -> list[Delivery]:
            listing = layout.find_with_states(feed.source.store, self._ledger)
            return list(filter(is_usable, listing.deliveries))[-1:]

        newest = feed.uploads.settled_deliveries(find_newest)
        asked = DeliveryRequest(REBUILD, is_chosen=may_have_loaded)
        plan = feed.deliveries.plan(Candidates(deliveries=newest), asked)
        if not plan.files:
            return None

        def outcomes(results: list[FileResult]) -> Outcomes:
            landing = plan.outcomes(results)
            if landing.discards_rows or landing.state is None:
                why = "; ".join(str(result.error) for result in landing.reported)
                raise IcefeedError(f"{newest[0].url} cannot load: {why}. Nothing was changed.")
            state = replace(self._state(), newest_delivery=landing.state.newest_delivery)
            return replace(landing, state=state)

        step = ReplayStep(list(plan.files), plan.time_micros)
        return RebuildInput(replay, [step], {file: file for file in plan.files}, outcomes)

    def _check_paths(self, files: Sequence[SourceFile]) -> None:
        """Raises if a folder that has filled a column is no longer below the source's path."""
        declared = self._settings.source.declared
        columns = self._feed.tables.destination.info().schema
        plan = replace(self._feed.source.plan(columns), path_pattern=None)
        pattern_fields = re.compile(self._settings.source.file.path_pattern or "").groupindex
        for root in self._feed.file_filter.former_roots():
            for url in (file.url for file in files if is_in(file.url, root)):
                filled_before = path_values(url, replace(plan, root=root)).keys()
                lost = filled_before - path_values(url, plan)
                for name in lost - pattern_fields.keys():
                    if columns.find(name) and (isinstance(declared, str) or declared.reads(name)):
                        raise IcefeedError(
                            f"The rows of {url} would lose {name!r}, whose folder is no longer "
                            "below source.file.path. Nothing was changed. Set the path back, or "
                            "fill that field with source.file.path_pattern."
                        )

    def _failed_files(self) -> list[SourceFile]:
        """Returns what is at the paths of the failed files, or the parts of failed deliveries."""
        feed = self._feed
        layout = feed.source.selection.layout
        unresolved = feed.trouble.unresolved()
        failed = [entry.file for entry in unresolved if entry.result.outcome == Outcome.FAILED]
        if not (failed and layout):
            present, _ = feed.look_up(failed)
            return present
        urls = {file.url for file in failed}
        deliveries = layout.find_with_states(feed.source.store, self._ledger).deliveries
        return [part for delivery in deliveries if delivery.url in urls for part in delivery.parts]

    def _files_stopping_the_job(self) -> list[SourceFile]:
        """Returns the next batch's files under `bad_rows = fail`.

        A bad row among them stops the job before the ledger has them.
        """
        source = self._feed.source
        settings = self._settings.source
        if settings.bad_rows != "fail" or not source.selection.folders:
            return []
        waiting = self._ledger.index.new_if_listed(list(source.selection.files(source.store)))
        waiting.sort(key=lambda file: file.modified_micros, reverse=settings.file.latest_first)
        return waiting[: settings.file.max_files_per_trigger]

    def _state(self) -> State:
        """Returns the job's state without any accepted difference in rows, which a rebuild ends."""
        state = self._feed.recorder.state()
        return replace(state, accepted=AcceptedDifference(state.accepted.batch))

    def _state_after(self, steps: Sequence[ReplayStep], results: Sequence[FileResult]) -> State:
        """Returns the state to record, with the number of rows that the newest snapshot has now.

        The next snapshot is measured against that number.
        """
        state = self._state()
        newest = state.newest_delivery
        if not (newest and steps and self._settings.destination.takes_snapshots):
            return state
        last = {result.file: result for result in results}
        rows = sum(last[file].rows_loaded for file in steps[-1].files)
        return replace(state, newest_delivery=replace(newest, rows=rows))

    def _gone_error(self, entries: Sequence[Entry]) -> IcefeedError:
        places = " or ".join(["the source", *self._feed.archive.folders])
        remedies = "Put them back"
        destination = self._settings.destination
        # Undoing a log's name would take the rows of every log that has had it.
        is_by_path = self._settings.source.file.identity == "path"
        if destination.lineage and is_by_path and not destination.is_keyed:
            remedies += ", remove their rows with `icefeed undo`"
        return IcefeedError(
            f"The table stands on {counted(len(entries), 'file')} whose content is no longer in "
            f"{places}, so nothing was changed. {remedies}, or load what there is into a new "
            f"destination.table.{_indented_list([entry.file.url for entry in entries])}"
        )


def _indented_list(lines: list[str]) -> str:
    if len(lines) > _MOST_NAMED:
        lines = [*lines[:_MOST_NAMED], f"and {len(lines) - _MOST_NAMED:,} more"]
    return "".join(f"\n  {printable(line)}" for line in lines)
