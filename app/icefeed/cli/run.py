"""`icefeed run`"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from icefeed.cli.options import SET_ASIDE, Conf, Overrides, read_settings, spark_conf
from icefeed.cli.stopping import pid_file, stop_on_signals, stop_with_spark_submit
from icefeed.cli.writing import GIVES_UP_SECONDS
from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError, JvmEnded, Stopped
from icefeed.logs import counted, log, name_job
from icefeed.retry import Patience

if TYPE_CHECKING:
    from icefeed.job.monitor import Monitor


def run(
    conf: Conf = None,
    once: Annotated[
        bool, typer.Option("--once", help="Load all that is waiting, then exit.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Load files as they land."""
    settings = read_settings(conf, overrides)
    patience = Patience(GIVES_UP_SECONDS if once else None)
    name_job(settings.job)
    stop_with_spark_submit(patience.stop)
    try:
        with nullcontext() if once else pid_file(), _monitor(settings, patience, once) as monitor:
            _run(settings, patience, once, monitor)
    except (Stopped, JvmEnded):
        if not patience.stop.is_set():  # A signal to the whole process group also ends the JVM.
            raise
        if once:
            raise IcefeedError(
                "Stopped before all files were loaded. Run again to go on."
            ) from None
        log.info("Stopped.")


def _run(settings: Settings, patience: Patience, once: bool, monitor: "Monitor | None") -> None:
    from icefeed.cli.progress import progress_bar
    from icefeed.job.job import Job
    from icefeed.job.opening import NothingToInfer
    from icefeed.job.session import open_session
    from icefeed.job.source import Source
    from icefeed.job.stream import run_stream
    from icefeed.job.workers import warming_workers
    from icefeed.storage.files import is_local

    is_folder = settings.source.queue is None and is_local(settings.source.file.path or "")
    if is_folder:  # A mistyped path need not wait for Spark.
        patience.retry(Source(settings, spark_conf(settings)).check)
    with (
        open_session(settings, creates=True, ui=not once, loads_once=once) as session,
        warming_workers(session.spark.sparkContext, needs_s3=not is_folder),
    ):
        stop_on_signals(patience.stop)
        if monitor:
            monitor.watch_tasks(session.spark.sparkContext.statusTracker())
        try:
            job = Job(settings, session, patience, once)
        except NothingToInfer as nothing:
            log.info("No record to infer a schema from yet, so no table was created.")
            raise typer.Exit(SET_ASIDE if nothing.has_content else 0) from None
        with closing(job):
            if monitor:
                monitor.watch(job)
            if not once:
                run_stream(job)
            with progress_bar(job) as on_offer:
                job.drain(on_offer)
    totals = job.totals
    log.info(
        "Done: %s, %s, %s.",
        counted(totals.files, "new file"),
        counted(totals.rows, "row"),
        counted(totals.rejects, "reject"),
    )
    if totals.set_aside:
        table = f"{settings.destination.namespace}.{settings.destination.table}"
        log.warning(
            "Rows or files were set aside; `icefeed status` says why, as do %s_rejects and "
            "%s_files. Once the cause is mended, `icefeed retry` loads them.",
            table,
            table,
        )
        raise typer.Exit(SET_ASIDE)


@contextmanager
def _monitor(settings: Settings, patience: Patience, once: bool) -> Iterator["Monitor | None"]:
    """Not for `--once`, which may run beside the job that has the port."""
    if once or settings.metrics.port is None:
        yield None
        return
    from icefeed.job.monitor import Monitor

    with closing(Monitor(settings, patience.metrics)) as monitor:
        yield monitor
