"""What a batch is to do. Loading, and each command that writes, only makes such plans."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from icefeed.discovery.candidates import Candidates
from icefeed.discovery.preexisting import check_adoption
from icefeed.feed.batch import Recorder
from icefeed.feed.denials import Denials
from icefeed.feed.file_filter import FileFilter
from icefeed.feed.removal import NO_ROWS, Removal
from icefeed.formats.rows.stored_rejects import StoredRejects
from icefeed.ledger.entries import superseding
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.protocol import StagedRows
from icefeed.ledger.state import State
from icefeed.storage.files import SourceFile
from icefeed.worker.receipts import FileResult, Outcome
from icefeed.worker.rejects import BadMessage

LOAD = "load"


@dataclass(frozen=True)
class Outcomes:
    """What a batch records, once its files have been read."""

    rows: list[FileResult]
    """For the ledger."""
    reported: list[FileResult]
    state: State | None = None
    """The job's state after it, if that changes."""
    is_owed: bool = False
    """Whether the batch must land even without a row."""
    is_withdrawn: bool = False
    """Whether what was read must stay out of the tables."""


@dataclass(frozen=True)
class Plan:
    """It holds only for the ledger that it was made from."""

    action: str
    outcomes: Callable[[list[FileResult]], Outcomes]
    """Given what became of `files`."""
    files: Sequence[SourceFile] = ()
    removal: Removal = NO_ROWS
    stored: Mapping[SourceFile, tuple[StoredRejects, ...]] = field(default_factory=dict)
    """Those of `files` of which only these rejects are to be read."""
    retried: Collection[SourceFile] = ()
    """Those of `files` whose records came before, and may have been overtaken since."""
    unordered_micros: int = 0
    messages: Sequence[BadMessage] = ()
    """To be kept as rejects, in a batch without files."""
    rest: Candidates | None = None
    """Left for the next batch."""
    time_micros: int | None = None
    """The time of all its files, where they are one delivery."""
    is_snapshot: bool = False
    """Whether the keys that its files lack are to be deleted."""
    copies: Mapping[SourceFile, SourceFile] = field(default_factory=dict)
    """Where those of `files` are that have been moved."""
    stage: Callable[[int, int], AbstractContextManager[StagedRows]] | None = None
    """For a batch that replaces the table's schema: stages it, given its number and its start."""

    @classmethod
    def recording(
        cls, action: str, rows: list[FileResult], state: State | None = None, is_owed: bool = False
    ) -> "Plan":
        """For a batch that reads nothing."""
        return cls(action, lambda _results: Outcomes(rows, [], state, is_owed))


class LoadPlanner:
    """Plans the batches that load what discovery has found."""

    def __init__(
        self, ledger: Ledger, recorder: Recorder, file_filter: FileFilter, denials: Denials
    ) -> None:
        self._ledger = ledger
        self._recorder = recorder
        self._file_filter = file_filter
        self._denials = denials

    @property
    def owes_record(self) -> bool:
        """The first start and a void verdict are written down even when there is no file."""
        return self._ledger.last_is_void or self._ledger.is_new

    def plan(self, candidates: Candidates) -> Plan:
        ledger = self._ledger
        check_adoption(ledger)
        choice = self._file_filter.choose(ledger.index.new_among(candidates.files))
        unread = choice.unread + self._unread(candidates)
        if not (choice.load or unread or candidates.backfill or self.owes_record):
            return Plan.recording(LOAD, [])
        earlier = list(choice.replaced)
        if returning := {file.identity for file in ledger.index.returning(choice.load)}:
            entries = ledger.entries().of_paths(url for url, _ in returning)
            earlier += [entry for entry in entries if entry.file.identity in returning]

        def outcomes(read: list[FileResult]) -> Outcomes:
            state = self._recorder.state()
            state = state if choice.later else candidates.state_after(state)
            results, state = self._denials.results_to_record(read + unread, state)
            is_owed = state != ledger.state or self.owes_record
            return Outcomes(superseding(results, earlier), results, state, is_owed)

        rest = replace(candidates, files=choice.later, skipped={}, failures=[])
        return Plan(
            LOAD, outcomes, choice.load, choice.removal, rest=rest if choice.later else None
        )

    def _unread(self, candidates: Candidates) -> list[FileResult]:
        """What is to be recorded without being read: each file once, and none that also loads."""
        index = self._ledger.index
        failures = {result.file: result for result in candidates.failures}
        results = [failures[file] for file in index.unsettled(list(failures))]
        for file in index.unrecorded(list(candidates.skipped)):
            results.append(FileResult(file, Outcome.SKIPPED, candidates.skipped[file]))
        distinct = {result.file.identity: result for result in results}
        for file in candidates.files if distinct else ():
            distinct.pop(file.identity, None)
        return list(distinct.values())
