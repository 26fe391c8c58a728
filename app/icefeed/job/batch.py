"""One batch from top to bottom. The streaming query and `--once` both call `load`."""

import time
import uuid
from dataclasses import replace
from functools import partial

from icefeed.discovery.offer import Offer
from icefeed.job.report import Reporter
from icefeed.job.stager import Stager
from icefeed.ledger.ledger import Ledger
from icefeed.ledger.protocol import StagedBatch
from icefeed.ledger.records import BatchRecord
from icefeed.retry import Patience
from icefeed.staging.receipts import FileResult, Outcome

NEWEST_KEY = "newest_modified_micros"


class Loader:
    def __init__(
        self, job: str, source: str, ledger: Ledger, stager: Stager, patience: Patience
    ) -> None:
        self.reporter = Reporter()
        self._job = job
        self._source = source
        self._ledger = ledger
        self._stager = stager
        self._patience = patience

    @property
    def owes_record(self) -> bool:
        """The first start and a void verdict are written down even when there is no file."""
        return self._ledger.last_is_void or self._ledger.job_state is None

    def load(self, offer: Offer, backlog: int) -> None:
        """Returns once every file of the offer is recorded, by this driver or another."""
        rest: Offer | None = offer
        while rest is not None:
            self._patience.pause(0)
            rest = self._patience.retry(partial(self._try, rest, backlog))

    def _try(self, offer: Offer, backlog: int) -> Offer | None:
        """Returns what is still to be loaded."""
        started = time.time()
        ledger = self._ledger
        ledger.catch_up()
        choice = ledger.index.choose(offer.files)
        skipped = {f: offer.skipped[f] for f in ledger.index.unrecorded(list(offer.skipped))}
        skipped |= choice.skip
        if not (choice.load or skipped or self.owes_record):
            return None

        number = ledger.last_batch + 1
        staged = self._stager.stage_files(choice.load, number)
        results = staged.results + [
            FileResult(f, Outcome.SKIPPED, why) for f, why in skipped.items()
        ]
        state = dict(ledger.job_state or {})
        if offer.newest_micros is not None and not choice.later:
            state[NEWEST_KEY] = max(offer.newest_micros, state.get(NEWEST_KEY, offer.newest_micros))
        record = BatchRecord(
            self._job,
            number,
            uuid.uuid4().hex,
            ledger.last_is_void,
            self._source,
            state,
            int(started * 1e6),
            results,
        )
        staged_record, rows = self._stager.stage_record(record)
        batch = StagedBatch(number, record.attempt, staged_record, staged.rejects, staged.rows)
        if not ledger.commit(batch, rows):
            return offer
        self.reporter.batch(number, results, time.time() - started, backlog + len(choice.later))
        return replace(offer, files=choice.later, skipped={}) if choice.later else None
