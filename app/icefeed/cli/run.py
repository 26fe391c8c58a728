"""`icefeed run`"""

from contextlib import nullcontext
from typing import Annotated

import typer

from icefeed.api import FeedsFailed, Result
from icefeed.cli.options import (
    SET_ASIDE,
    Conf,
    FeedNames,
    Overrides,
    read_feeds,
)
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
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Load files as they land."""
    if as_json and not once:
        raise ConfigError("--json goes with --once. For the log as JSON, set LOG_FORMAT=json.")
    feeds = read_feeds(conf, overrides, names)
    if feeds.is_single:
        name_job(*feeds)
    try:
        with nullcontext() if once else pid_file(), feeds.start(once=once) as running:
            stop_with_spark_submit(running.stop)
            with stop_on_signals(running.stop), progress_bar(running) if once else nullcontext():
                results = list(running.wait().values())
    except FeedsFailed as failed:
        _report(list(failed.results.values()), as_json)
        raise
    if once and _report(results, as_json):
        raise typer.Exit(SET_ASIDE)


def _report(results: list[Result], as_json: bool) -> bool:
    """Returns whether anything was set aside."""
    log.info(
        "Done: %s, %s, %s.",
        counted(sum(done.file_count for done in results), "new file"),
        counted(sum(done.rows_loaded for done in results), "row"),
        counted(sum(done.rows_rejected for done in results), "reject"),
    )
    for done in results if as_json else ():
        print_json(done)
    if jobs := [done.job for done in results if done.set_aside and done.batch]:
        log.warning(
            "Rows or files of %s were set aside. `icefeed status` and `icefeed rejects` say why.",
            ", ".join(jobs),
        )
    return any(done.set_aside for done in results)
