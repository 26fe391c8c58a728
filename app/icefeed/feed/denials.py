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

_RECENT_BATCHES = 1000
_WITNESSES = 5


class Denials:
    """Judges each batch's denied files."""

    def __init__(self, store: Store, ledger: Ledger, are_cleared: bool = False) -> None:
        """If loaded files `are_cleared` away, there may be none to compare with."""
        self._are_cleared = are_cleared
        self._store = store
        self._ledger = ledger

    def results_to_record(
        self, results: Sequence[FileResult], state: State
    ) -> tuple[list[FileResult], State]:
        """Raises if the fault is the job's. The count is kept in `state`, to outlast a restart."""
        denied = {result.file: result for result in results if result.reason == DENIED}
        new = [denied[file] for file in self._ledger.index.not_denied_before(list(denied))]
        read = [result.file for result in results if result.outcome == Outcome.LOADED]
        in_a_row = Counter[str](state.denied_in_a_row)
        for bucket in set(map(_bucket, read)):
            del in_a_row[bucket]
        in_a_row.update(_bucket(result.file) for result in new)

        for result in new:
            if in_a_row[_bucket(result.file)] > MOST_IN_A_ROW:
                raise _stop(result, f" So it is for over {MOST_IN_A_ROW} files in a row.")
        if new and not self._can_read_any(self._witnesses(read)):
            raise _stop(new[0], " No other file could be read either.")
        state = replace(state, denied_in_a_row=dict(in_a_row))
        return [result for result in results if result.reason != DENIED] + new, state

    def _witnesses(self, read: list[SourceFile]) -> Iterator[SourceFile]:
        """Even this batch's are read again, since access may have ended in the middle of it."""
        yield from read[-_WITNESSES:]
        yield from self._ledger.entries().last_loaded(_WITNESSES, _RECENT_BATCHES)

    def _can_read_any(self, files: Iterable[SourceFile]) -> bool:
        were_gone = set[bool]()
        for file in files:
            try:
                with self._store.open(file):
                    return True
            except FILE_FAULTS as fault:  # It proves nothing; the next may.
                were_gone.add(isinstance(fault, FileGone))
        return self._are_cleared and were_gone == {True}


def _bucket(file: SourceFile) -> str:
    return bucket_and_key(file.url)[0]


def _stop(denied: FileResult, evidence: str) -> AccessDenied:
    return AccessDenied(
        f"{denied.error}.{evidence} Nothing is lost. If it is not meant to load, name it in "
        "source.file.exclude."
    )
