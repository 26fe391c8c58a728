"""`icefeed check`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from icefeed.cli.options import AsJson, Conf, FeedNames, Overrides, read_feeds
from icefeed.errors import ConfigError, IcefeedError, Problem
from icefeed.logs import printable


def check(
    conf: Conf = None,
    connect: Annotated[
        bool, typer.Option("--connect", help="Also try the source, the queue and the catalog.")
    ] = False,
    as_json: AsJson = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Report every mistake in the config."""
    passed: dict[str, str] = {}

    def on_pass(key: str, summary: str) -> None:
        passed[key] = summary
        if not as_json:
            print(printable(f"{key}: {summary}"), flush=True)

    problems: list[Problem] = []
    try:
        feeds = read_feeds(conf, overrides, names)
        if problems := feeds.check():
            raise ConfigError("\n  ".join(map(str, problems)), problems)
        noun = "job" if feeds.is_single else "feeds"
        on_pass("config", f"no mistakes ({noun} {', '.join(feeds.entries)})")
        if connect:
            problems = feeds.check(connect, on_pass=on_pass)
    except ConfigError as error:
        problems = error.problems
        raise
    finally:
        if as_json:
            print(json.dumps({"passed": passed, "problems": list(map(asdict, problems))}))
    if problems:
        raise IcefeedError(
            "The job could not run:" + "".join(f"\n  {problem}" for problem in problems)
        )
