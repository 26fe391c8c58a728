"""The running job: a streaming query whose every micro-batch loads one spooled offer."""

import tempfile
import time
from concurrent.futures import Future, wait
from contextlib import closing
from pathlib import Path

from pyspark import cloudpickle
from pyspark.sql import DataFrame
from pyspark.sql.streaming.query import StreamingQuery

from icefeed.discovery.offer import Offer
from icefeed.errors import IcefeedError
from icefeed.job import spool_source
from icefeed.job.checkpoint import checkpoint_location, claim_checkpoint
from icefeed.job.job import Job
from icefeed.job.spool import read_spool, write_spool
from icefeed.logs import log
from icefeed.tables.jvm import JavaFailure, translated

_WATCH_SECONDS = 0.5
_RESTARTS_IN_A_ROW = 3


def run_stream(job: Job) -> None:
    """Until the job fails or is asked to stop; a batch in hand is finished first."""
    with (
        tempfile.TemporaryDirectory(prefix="icefeed-spool-") as folder,
        closing(_Query(job, Path(folder))) as query,
    ):
        while True:
            began = time.monotonic()
            if (offer := job.next_offer()) is not None:
                query.load(offer)
            query.keep_running()
            job.patience.metrics.succeeded()
            job.patience.rest(began + job.interval_seconds - time.monotonic())


class _Query:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job = job
        self._folder = folder
        self._checkpoint = checkpoint_location(job.settings, job.session)
        self._unclaimed: dict[str, Future[None]] = {}
        self._query: StreamingQuery | None = None
        self._restarts = 0
        cloudpickle.register_pickle_by_value(spool_source)  # type: ignore[no-untyped-call]
        job.session.spark.dataSource.register(spool_source.SpoolSource)

    def load(self, offer: Offer) -> None:
        done: Future[None] = Future()
        self._unclaimed[offer.id] = done
        while not done.done():
            # A query that fails may have passed the spool's name, so each start gets a new one.
            spool = write_spool(offer, self._folder)
            self.keep_running()
            while not wait([done], _WATCH_SECONDS).done and self._is_active():
                continue
            spool.unlink()
        done.result()
        self._restarts = 0

    def keep_running(self) -> None:
        """A query that trips over a deleted or shared checkpoint can simply start again."""
        if self._is_active():
            return
        if self._query is not None:
            cause = JavaFailure(self._query.exception() or Exception("it was stopped"))
            self._restarts += 1
            if self._restarts > _RESTARTS_IN_A_ROW:
                raise IcefeedError(
                    f"The streaming query keeps failing: {cause}. If a second driver runs this "
                    "job, stop one of the two. If the checkpoint is damaged, delete "
                    f"{self._checkpoint}; that loses nothing."
                )
            self._job.patience.metrics.count_error("query_restart")
            log.warning("Starting the streaming query again: %s", cause)
        self._query = self._job.patience.retry(self._start)

    def _is_active(self) -> bool:
        return self._query is not None and self._query.isActive

    def close(self) -> None:
        if self._query is not None:
            self._query.stop()

    def _start(self) -> StreamingQuery:
        claim_checkpoint(self._checkpoint, self._job.session)
        source = self._job.session.spark.readStream.format(spool_source.SpoolSource.name())
        with translated(f"start the streaming query (deleting {self._checkpoint} loses nothing)"):
            # The driver keeps the interval. A second timer here would only add to the delay.
            return (
                source.option("spool", str(self._folder))
                .load()
                .writeStream.queryName(self._job.settings.job)
                .option("checkpointLocation", self._checkpoint)
                .trigger(processingTime="0 seconds")
                .foreachBatch(self._on_batch)
                .start()
            )

    def _on_batch(self, descriptors: DataFrame, _epoch: int) -> None:
        lines = [row.descriptor for row in descriptors.collect()]
        offer = read_spool(lines) if lines else None
        # Claimed once, so that a replay never loads beside the batch that it repeats.
        if offer is None or (done := self._unclaimed.pop(offer.id, None)) is None:
            return
        try:
            self._job.load(offer)
        except Exception as failure:  # noqa: BLE001
            # `load` above raises it; from here it would come back inside a Java stack trace.
            done.set_exception(failure)
        else:
            done.set_result(None)
