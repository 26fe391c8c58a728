"""`icefeed run`"""

from contextlib import nullcontext
from typing import Annotated

import typer

from icefeed.cli.options import SET_ASIDE, Conf, Overrides, read_feed
from icefeed.cli.output import print_json
from icefeed.cli.progress import progress_bar
from icefeed.cli.stopping import pid_file, stop_on_signals, stop_with_spark_submit
from icefeed.errors import ConfigError
from icefeed.logs import counted, log, name_job


def run(
    conf: Conf = None,
    once: Annotated[
        bool, typer.Option("--once", help="Load all that is waiting, then exit.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="With --once, print what it did as JSON.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Load files as they land."""
    if as_json and not once:
        raise ConfigError("--json goes with --once. For the log as JSON, set LOG_FORMAT=json.")
    feed = read_feed(conf, overrides)
    name_job(feed.name)
    with nullcontext() if once else pid_file(), feed.start(once=once) as running:
        stop_with_spark_submit(running.stop)
        with stop_on_signals(running.stop), progress_bar(running) if once else nullcontext():
            done = running.wait()
    if not once:
        return
    log.info(
        "Done: %s, %s, %s.",
        counted(done.file_count, "new file"),
        counted(done.rows_loaded, "row"),
        counted(done.rows_rejected, "reject"),
    )
    if as_json:
        print_json(done)
    if done.set_aside and done.batch:
        table = f"{feed.settings.destination.namespace}.{feed.settings.destination.table}"
        log.warning(
            "Rows or files were set aside; `icefeed status` says why, as do %s_rejects and "
            "%s_files. Once the cause is mended, `icefeed retry` loads them.",
            table,
            table,
        )
    if done.set_aside:
        raise typer.Exit(SET_ASIDE)
