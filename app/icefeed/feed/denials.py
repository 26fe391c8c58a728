"""Tells a file that may not be read from a job that may read nothing.

One such file must not block the others, so it is recorded as failed, but only while others can
still be read. It is tried again whenever it is found again.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from icefeed.errors import AccessDenied, FileGone
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.state import State
from icefeed.storage.files import SourceFile, bucket_and_key
from icefeed.storage.store import Store
from icefeed.worker.receipts import DENIED, FILE_FAULTS, FileResult, Outcome

MOST_IN_A_ROW = 25

# To see whether the job can still read, so many loaded files of the recent batches are opened.
_RECENT_BATCHES = 1000
_WITNESSES = 5


class Denials:
    """Decides whether a batch's denied files are recorded as failed, or stop the job."""

    def __init__(self, store: Store, ledger: Ledger, clears_files: bool = False) -> None:
        """`clears_files` says that loaded files are taken away, so none may be left to open."""
        self._clears_files = clears_files
        self._store = store
        self._ledger = ledger

    def results_to_record(
        self, results: Sequence[FileResult], state: State
    ) -> tuple[list[FileResult], State]:
        """Returns the results without denials that are recorded already, and the new state.

        Raises if the fault is the job's. The count of denials in a row is kept in the state, to
        outlast a restart.
        """
        denied = {result.file: result for result in results if result.reason == DENIED}
        newly_denied = [denied[file] for file in self._ledger.index.not_denied_before(list(denied))]
        loaded = [result.file for result in results if result.outcome == Outcome.LOADED]
        in_a_row = Counter[str](state.denied_in_a_row)
        for bucket in set(map(_bucket, loaded)):
            del in_a_row[bucket]
        in_a_row.update(_bucket(result.file) for result in newly_denied)

        for result in newly_denied:
            if in_a_row[_bucket(result.file)] > MOST_IN_A_ROW:
                raise _job_denied(result, f"So it is for over {MOST_IN_A_ROW} files in a row.")
        if newly_denied and not self._can_read_any(self._witnesses(loaded)):
            raise _job_denied(newly_denied[0], "No other file could be read either.")
        state = replace(state, denied_in_a_row=dict(in_a_row))
        return [result for result in results if result.reason != DENIED] + newly_denied, state

    def _witnesses(self, loaded: list[SourceFile]) -> Iterator[SourceFile]:
        """Yields files that have loaded, and so show whether the job can still read.

        Even this batch's are opened again, since access may have ended in the middle of it.
        """
        yield from loaded[-_WITNESSES:]
        yield from self._ledger.entries().last_loaded(_WITNESSES, _RECENT_BATCHES)

    def _can_read_any(self, files: Iterable[SourceFile]) -> bool:
        """Whether one of the files can be opened, or all of them have been cleared away."""
        faults = []
        for file in files:
            try:
                with self._store.open(file):
                    return True
            except FILE_FAULTS as fault:  # It proves nothing; the next may.
                faults.append(fault)
        are_all_gone = bool(faults) and all(isinstance(fault, FileGone) for fault in faults)
        return self._clears_files and are_all_gone


def _bucket(file: SourceFile) -> str:
    return bucket_and_key(file.url)[0]


def _job_denied(denied: FileResult, evidence: str) -> AccessDenied:
    return AccessDenied(
        f"{denied.error}. {evidence} Nothing is lost. If it is not meant to load, name it in "
        "source.file.exclude."
    )
