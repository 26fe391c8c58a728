"""One batch from top to bottom. The streaming query and `--once` both call `load`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from icefeed.discovery.offer import NEWEST_KEY, Offer
from icefeed.errors import IcefeedError
from icefeed.job.denials import Denials
from icefeed.job.existing import check_adoption
from icefeed.job.partitioning import PartitionWatch
from icefeed.job.recording import Recorder
from icefeed.job.report import Reporter
from icefeed.job.screening import Screening
from icefeed.job.stager import Order, Stager
from icefeed.ledger.entries import superseding
from icefeed.ledger.ledger import Ledger
from icefeed.retry import Patience
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.staging.rejects import BadMessage


class Loader:
    def __init__(
        self,
        ledger: Ledger,
        stager: Stager,
        recorder: Recorder,
        screening: Screening,
        denials: Denials,
        reporter: Reporter,
        partitions: PartitionWatch,
        patience: Patience,
    ) -> None:
        self.reporter = reporter
        self.screening = screening
        self._ledger = ledger
        self._stager = stager
        self._recorder = recorder
        self._denials = denials
        self._partitions = partitions
        self._patience = patience

    @property
    def owes_record(self) -> bool:
        """The first start and a void verdict are written down even when there is no file."""
        return self._ledger.last_is_void or self._ledger.job_state is None

    def load(self, offer: Offer, backlog: int) -> None:
        """Returns once all of the offer is recorded, by this driver or another."""
        rest: Offer | None = offer
        while rest is not None:
            self._patience.pause(0)
            rest = self._patience.retry(partial(self._try, rest, backlog))
        messages = offer.bad_messages
        while messages and not self._patience.retry(partial(self._try_messages, messages)):
            self._patience.pause(0)

    def _try(self, offer: Offer, backlog: int) -> Offer | None:
        """Returns what is still to be loaded."""
        started = time.time()
        ledger = self._ledger
        ledger.catch_up()
        check_adoption(ledger)
        choice, unread, earlier = self.screening.choose(ledger.index.new_among(offer.files))
        unread += self._unread(offer)
        if not (choice.load or unread or offer.job_state or self.owes_record):
            return None

        order = Order(ledger.last_batch + 1, choice.load, {entry.file.url for entry in earlier})
        if returning := {file.identity for file in ledger.index.returning(choice.load)}:
            entries = ledger.entries().of_paths(url for url, _ in returning)
            earlier += [entry for entry in entries if entry.file.identity in returning]
        with self._stager.stage_files(order) as staged:
            state = self._recorder.state() if choice.later else self._state_after(offer)
            try:
                results = self._denials.to_record(staged.results + unread, state)
            except IcefeedError:
                self._stager.discard(staged)
                raise
            if results or state != ledger.job_state or self.owes_record:
                if not self._recorder.commit(staged, superseding(results, earlier), state, started):
                    return offer
                backlog += len(choice.later)
                self.reporter.batch(ledger.last_batch, results, time.time() - started, backlog)
                self._partitions.after_batch(results)
        return replace(offer, files=choice.later, skipped={}, failures=[]) if choice.later else None

    def _try_messages(self, messages: Sequence[BadMessage]) -> bool:
        """They get a batch of their own, which has rejects and no file."""
        started = time.time()
        self._ledger.catch_up()
        # One comes again if the driver died between keeping it and deleting it.
        kept = self._ledger.kept_messages([message.id for message in messages])
        if new := [message for message in messages if message.id not in kept]:
            staged = self._stager.stage_messages(new, self._ledger.last_batch + 1)
            if not self._recorder.commit(staged, [], self._recorder.state(), started):
                return False
            self.reporter.messages(self._ledger.last_batch, new)
        return True

    def _unread(self, offer: Offer) -> list[FileResult]:
        """What is to be recorded without being read: each file once, and none that also loads."""
        index = self._ledger.index
        failures = {result.file: result for result in offer.failures}
        results = [failures[file] for file in index.unsettled(list(failures))]
        for file in index.unrecorded(list(offer.skipped)):
            results.append(FileResult(file, Outcome.SKIPPED, offer.skipped[file]))
        distinct = {result.file.identity: result for result in results}
        for file in offer.files if distinct else ():
            distinct.pop(file.identity, None)
        return list(distinct.values())

    def _state_after(self, offer: Offer) -> dict[str, Any]:
        state = self._recorder.state() | offer.job_state
        state = {key: value for key, value in state.items() if value is not None}
        if offer.newest_micros is not None:
            state[NEWEST_KEY] = max(offer.newest_micros, state.get(NEWEST_KEY, offer.newest_micros))
        return state
