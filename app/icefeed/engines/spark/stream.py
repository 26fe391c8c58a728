"""The streaming query of a running job, in which each micro-batch loads one trigger's files."""

import json
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from pathlib import Path
from typing import NamedTuple

from pyspark import cloudpickle
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.streaming.query import StreamingQuery

from icefeed.discovery.candidates import Candidates
from icefeed.engines.spark.hadoop import HadoopFolder
from icefeed.engines.spark.jvm import JavaFailure, translating_errors
from icefeed.engines.spark.versions import HAS_PYTHON_SOURCES
from icefeed.errors import IcefeedError
from icefeed.retry import Retry
from icefeed.tables.marker import newer_format_error

_WATCH_SECONDS = 0.5
_RESTARTS_IN_A_ROW = 3
_STAMP_PREFIX = "icefeed-format-"
_STAMP = f"{_STAMP_PREFIX}1"


class _Pending(NamedTuple):
    """A trigger's candidates that no micro-batch has taken yet, and the result of loading them."""

    candidates: Candidates
    done: Future[None]


class LoadingQuery:
    """Runs each trigger's load inside a micro-batch of a streaming query, and waits for it.

    Losing the query's checkpoint loses nothing, since the ledger decides what is loaded.
    """

    def __init__(
        self,
        spark: SparkSession,
        job: str,
        checkpoint: str,
        spool_folder: Path,
        load: Callable[[Candidates], None],
        retry: Retry,
        is_alone: bool,
    ) -> None:
        """`is_alone` says that the process has no other feed.

        Only then is `spool_source` used: it takes a process, which is too much for each of several
        feeds. Without it, a built-in source ticks, and each micro-batch waits for its files.
        """
        self._is_alone = is_alone
        self._uses_spool_source = HAS_PYTHON_SOURCES and is_alone
        self._spark = spark
        self._job = job
        self._checkpoint = checkpoint
        self._spool_folder = spool_folder
        self._load = load
        self._context = copy_context()  # It has the feed's name, for the log.
        self._retry = retry
        self._unclaimed: dict[str, _Pending] = {}
        self._query: StreamingQuery | None = None
        self._restarts = 0
        self._wake_up = threading.Event()
        self._is_closing = False
        if self._uses_spool_source:
            from icefeed.engines.spark import spool_source

            cloudpickle.register_pickle_by_value(spool_source)  # type: ignore[no-untyped-call]
            spark.dataSource.register(spool_source.SpoolSource)

    def trigger(self, candidates: Candidates | None) -> None:
        """Loads the candidates, if there are any, and raises what the load has raised."""
        if candidates is not None:
            self._load_through_query(candidates)
        if self._is_alone:  # Of many feeds, those that stay idle need no query.
            self._keep_running()

    def _load_through_query(self, candidates: Candidates) -> None:
        done: Future[None] = Future()
        self._unclaimed[candidates.id] = _Pending(candidates, done)
        self._wake_up.set()
        while not done.done():
            # A query that fails may have passed the spool's name, so each start gets a new one.
            spool = _write_spool(candidates, self._spool_folder)
            self._keep_running()
            self._wait_while_active(done)
            spool.unlink()
        done.result()
        self._restarts = 0

    def _wait_while_active(self, done: Future[None]) -> None:
        """Waits until the load is done or the query has ended."""
        while True:
            wait([done], _WATCH_SECONDS)
            if done.done() or not self._is_active():
                return

    def _keep_running(self) -> None:
        """Starts the query unless it is active. Raises if it keeps failing.

        A query that trips over a deleted or shared checkpoint can simply start again.
        """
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
            self._retry.events.query_restarted(str(cause))
        self._query = self._retry.call(self._start)

    def _is_active(self) -> bool:
        return self._query is not None and self._query.isActive

    def close(self) -> None:
        self._is_closing = True
        self._wake_up.set()
        if self._query is not None:
            self._query.stop()

    def _start(self) -> StreamingQuery:
        _claim_checkpoint(self._checkpoint, self._spark)
        stream = self._spark.readStream
        checkpoint = self._checkpoint
        if self._uses_spool_source:
            source = stream.format("icefeed").option("spool", str(self._spool_folder))
        else:  # Its offsets are of another kind, so they are kept apart.
            source = stream.format("rate-micro-batch").option("rowsPerBatch", 1)
            checkpoint += "/ticks"
        with translating_errors(
            f"start the streaming query (deleting {self._checkpoint} loses nothing)"
        ):
            # The driver keeps the interval. A second timer here would only add to the delay.
            return (
                source.load()
                .writeStream.queryName(self._job)
                .option("checkpointLocation", checkpoint)
                .trigger(processingTime="0 seconds")
                .foreachBatch(self._on_batch if self._uses_spool_source else self._on_tick)
                .start()
            )

    def _on_batch(self, descriptors: DataFrame, _epoch: int) -> None:
        """Loads the candidates that a micro-batch of `spool_source` names in each of its rows."""
        if rows := descriptors.collect():
            candidates_id, _url = json.loads(rows[0][0])
            self._load_once(candidates_id)

    def _on_tick(self, _tick: DataFrame, _epoch: int) -> None:
        """Waits for candidates, in a micro-batch of the built-in source, and loads them."""
        while not (self._unclaimed or self._is_closing):
            self._wake_up.wait(_WATCH_SECONDS * 10)
            self._wake_up.clear()
        for candidates_id in list(self._unclaimed):
            self._load_once(candidates_id)

    def _load_once(self, candidates_id: str) -> None:
        """Loads candidates that no micro-batch has taken, so that a replay never loads them too."""
        pending = self._unclaimed.pop(candidates_id, None)
        if pending is None:
            return
        candidates, done = pending
        try:
            self._context.run(self._load, candidates)
        except Exception as failure:  # noqa: BLE001
            # `trigger` raises it; from here it would come back inside a Java stack trace.
            done.set_exception(failure)
        else:
            done.set_result(None)


def _write_spool(candidates: Candidates, folder: Path) -> Path:
    """Writes a spool file with a line for each file, so that Spark's own figures count them."""
    urls = [file.url for file in candidates.to_read] or [""]
    draft = folder / uuid.uuid4().hex
    draft.write_text("\n".join(json.dumps([candidates.id, url]) for url in urls))
    return draft.rename(draft.with_suffix(".spool"))


def _claim_checkpoint(location: str, spark: SparkSession) -> None:
    """Stamps a checkpoint folder as icefeed's, or raises if it is another query's.

    Another query's checkpoint must never be written to: it is that job's only record.
    """
    folder = HadoopFolder(spark, location)
    names = folder.names()
    if _STAMP in names:
        return
    if any(name.startswith(_STAMP_PREFIX) for name in names):
        raise newer_format_error(f"The checkpoint {location}")
    if "offsets" in names:
        raise IcefeedError(
            f"{location} is the checkpoint of another streaming job. Set checkpoint_location to a "
            "folder of icefeed's own."
        )
    folder.touch(_STAMP)
