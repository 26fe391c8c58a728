"""`icefeed run`"""

from contextlib import ExitStack
from typing import Annotated

import typer

from icefeed.api import Feeds, FeedsFailed, Result
from icefeed.cli.options import (
    EXIT_SET_ASIDE,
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
        results = _run_until_stopped(feeds, once)
    except FeedsFailed as failed:
        _report(list(failed.results.values()), as_json)
        raise
    if once:
        _report(results, as_json)
        if any(result.set_aside for result in results):
            raise typer.Exit(EXIT_SET_ASIDE)


def _run_until_stopped(feeds: Feeds, once: bool) -> list[Result]:
    with ExitStack() as contexts:
        if not once:
            contexts.enter_context(pid_file())
        running = contexts.enter_context(feeds.start(once=once))
        stop_with_spark_submit(running.stop)
        contexts.enter_context(stop_on_signals(running.stop))
        if once:
            contexts.enter_context(progress_bar(running))
        return list(running.wait().values())


def _report(results: list[Result], as_json: bool) -> None:
    log.info(
        "Done: %s, %s, %s.",
        counted(sum(result.file_count for result in results), "new file"),
        counted(sum(result.rows_loaded for result in results), "row"),
        counted(sum(result.rows_rejected for result in results), "reject"),
    )
    if as_json:
        for result in results:
            print_json(result)
    if jobs := [result.job for result in results if result.set_aside and result.batch]:
        log.warning(
            "Rows or files of %s were set aside. `icefeed status` and `icefeed rejects` say why.",
            ", ".join(jobs),
        )
