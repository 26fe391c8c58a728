"""The running job: a streaming query whose every micro-batch loads one trigger's candidates."""

import json
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from pathlib import Path

from pyspark import cloudpickle
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.streaming.query import StreamingQuery

from icefeed.discovery.candidates import Candidates
from icefeed.engines.spark.hadoop import HadoopFolder
from icefeed.engines.spark.jvm import JavaFailure, translated
from icefeed.engines.spark.versions import HAS_PYTHON_SOURCES
from icefeed.errors import IcefeedError
from icefeed.retry import Retry
from icefeed.tables.marker import written_by_newer

_WATCH_SECONDS = 0.5
_RESTARTS_IN_A_ROW = 3
_STAMP_PREFIX = "icefeed-format-"
_STAMP = f"{_STAMP_PREFIX}1"


class LoadingQuery:
    """Losing its checkpoint loses nothing: the ledger decides."""

    def __init__(
        self,
        spark: SparkSession,
        job: str,
        checkpoint: str,
        folder: Path,
        load: Callable[[Candidates], None],
        retry: Retry,
        is_alone: bool,
    ) -> None:
        """A source of ours takes a process, which is too much for each of several feeds."""
        self._is_alone = is_alone
        self._has_own_source = HAS_PYTHON_SOURCES and is_alone
        self._spark = spark
        self._job = job
        self._checkpoint = checkpoint
        self._folder = folder
        self._load = load
        self._context = copy_context()  # It has the feed's name, for the log.
        self._retry = retry
        self._unclaimed: dict[str, tuple[Candidates, Future[None]]] = {}
        self._query: StreamingQuery | None = None
        self._restarts = 0
        self._has_news = threading.Event()
        self._is_closing = False
        if self._has_own_source:
            from icefeed.engines.spark import spool_source

            cloudpickle.register_pickle_by_value(spool_source)  # type: ignore[no-untyped-call]
            spark.dataSource.register(spool_source.SpoolSource)

    def trigger(self, candidates: Candidates | None) -> None:
        if candidates is not None:
            self._pass_through(candidates)
        if self._is_alone:  # Of many feeds, those that stay idle need no query.
            self._keep_running()

    def _pass_through(self, candidates: Candidates) -> None:
        done: Future[None] = Future()
        self._unclaimed[candidates.id] = candidates, done
        self._has_news.set()
        while not done.done():
            # A query that fails may have passed the spool's name, so each start gets a new one.
            spool = _spooled(candidates, self._folder)
            self._keep_running()
            while not wait([done], _WATCH_SECONDS).done and self._is_active():
                continue
            spool.unlink()
        done.result()
        self._restarts = 0

    def _keep_running(self) -> None:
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
            self._retry.events.query_restarted(str(cause))
        self._query = self._retry.call(self._start)

    def _is_active(self) -> bool:
        return self._query is not None and self._query.isActive

    def close(self) -> None:
        self._is_closing = True
        self._has_news.set()
        if self._query is not None:
            self._query.stop()

    def _start(self) -> StreamingQuery:
        _stamp(self._checkpoint, self._spark)
        stream, checkpoint = self._spark.readStream, self._checkpoint
        if self._has_own_source:
            source = stream.format("icefeed").option("spool", str(self._folder))
        else:  # Its offsets are of another kind, so they are kept apart.
            source = stream.format("rate-micro-batch").option("rowsPerBatch", 1)
            checkpoint += "/ticks"
        with translated(f"start the streaming query (deleting {self._checkpoint} loses nothing)"):
            # The driver keeps the interval. A second timer here would only add to the delay.
            return (
                source.load()
                .writeStream.queryName(self._job)
                .option("checkpointLocation", checkpoint)
                .trigger(processingTime="0 seconds")
                .foreachBatch(self._on_batch if self._has_own_source else self._on_tick)
                .start()
            )

    def _on_batch(self, descriptors: DataFrame, _epoch: int) -> None:
        for first in descriptors.collect()[:1]:
            self._claim(json.loads(first[0])[0])

    def _on_tick(self, _tick: DataFrame, _epoch: int) -> None:
        """Without a source of ours, each micro-batch waits here for its files."""
        while not (self._unclaimed or self._is_closing):
            self._has_news.wait(_WATCH_SECONDS * 10)
            self._has_news.clear()
        for id_ in list(self._unclaimed):
            self._claim(id_)

    def _claim(self, id_: str) -> None:
        """Once, so that a replay never loads beside the batch that it repeats."""
        if (claimed := self._unclaimed.pop(id_, None)) is None:
            return
        candidates, done = claimed
        try:
            self._context.run(self._load, candidates)
        except Exception as failure:  # noqa: BLE001
            # `trigger` raises it; from here it would come back inside a Java stack trace.
            done.set_exception(failure)
        else:
            done.set_result(None)


def _spooled(candidates: Candidates, folder: Path) -> Path:
    """A line for each file, so that Spark's own figures count them."""
    urls = [file.url for file in candidates.to_read] or [""]
    draft = folder / uuid.uuid4().hex
    draft.write_text("\n".join(json.dumps([candidates.id, url]) for url in urls))
    return draft.rename(draft.with_suffix(".spool"))


def _stamp(location: str, spark: SparkSession) -> None:
    """Never write into another query's checkpoint: it is that job's only record."""
    folder = HadoopFolder(spark, location)
    names = folder.names()
    if _STAMP in names:
        return
    if any(name.startswith(_STAMP_PREFIX) for name in names):
        raise written_by_newer(f"The checkpoint {location}")
    if "offsets" in names:
        raise IcefeedError(
            f"{location} is the checkpoint of another streaming job. Set checkpoint_location to a "
            "folder of icefeed's own."
        )
    folder.touch(_STAMP)
