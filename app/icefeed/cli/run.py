"""`icefeed run`"""

import signal
from contextlib import closing
from typing import Annotated

import typer

from icefeed.cli.options import SET_ASIDE, Conf, Overrides, read_settings, spark_conf
from icefeed.cli.writing import GIVES_UP_SECONDS
from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError, JvmEnded, Stopped
from icefeed.logs import counted, log
from icefeed.retry import Patience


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
    try:
        _run(settings, patience, once)
    except (Stopped, JvmEnded):
        if not patience.stop.is_set():  # A signal to the whole process group also ends the JVM.
            raise
        if once:
            raise IcefeedError(
                "Stopped before all files were loaded. Run again to go on."
            ) from None
        log.info("Stopped.")


def _run(settings: Settings, patience: Patience, once: bool) -> None:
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
        _stop_on_signals(patience)
        try:
            job = Job(settings, session, patience, once)
        except NothingToInfer as nothing:
            log.info("No record to infer a schema from yet, so no table was created.")
            raise typer.Exit(SET_ASIDE if nothing.has_content else 0) from None
        with closing(job):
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
        log.warning("Rows or files were set aside; see %s_rejects and %s_files.", table, table)
        raise typer.Exit(SET_ASIDE)


def _stop_on_signals(patience: Patience) -> None:
    """The first signal lets the batch in hand finish. A second ends the process, which is safe."""

    def stop(*_: object) -> None:
        patience.stop.set()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
