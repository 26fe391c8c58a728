"""`icefeed rejects`"""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from icefeed.api import Feed, RejectKind, format_time
from icefeed.cli.advice import pasteable
from icefeed.cli.options import (
    AsJson,
    Conf,
    FeedNames,
    Overrides,
    parse_time,
    read_feeds,
    run_for_each_feed,
)
from icefeed.cli.output import print_facts, print_json
from icefeed.logs import counted

_MOST_SHOWN = 20


def rejects(
    conf: Conf = None,
    since: Annotated[
        str | None, typer.Option(metavar="T", help="Only rows rejected since: 2h, or a time.")
    ] = None,
    as_json: AsJson = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Show the rejected rows by field and code, the commonest first, and how to mend them."""
    start = parse_time("--since", since)
    feeds = read_feeds(conf, overrides, names)

    def show_rejects(feed: Feed) -> None:
        kinds = feed.rejects(start)
        feed_name = None if feeds.is_single else feed.name
        if as_json:
            for kind in kinds:
                print_json(asdict(kind) | {"command": mending_command(kind, conf, feed_name)})
            return
        for kind in kinds[:_MOST_SHOWN]:
            _print_kind(kind, mending_command(kind, conf, feed_name))
        print(_summary(kinds))

    run_for_each_feed(feeds, show_rejects, as_json)


def mending_command(kind: RejectKind, conf: Path | None, feed: str | None) -> str | None:
    """Returns the command to run after the remedy, as a shell takes it, if there is one."""
    if not kind.command:
        return None
    name, *files = kind.command
    words = ["icefeed", name]
    if conf:
        words.append(str(conf))
    words += files
    if feed:
        words += ["--feed", feed]
    return shlex.join(words)


def describe_sample(kind: RejectKind) -> str:
    """Says where the kind's first reject came from, and why it was rejected."""
    sample = kind.sample
    line = None if sample.line is None else f"line {sample.line}"
    place = ", ".join(filter(None, [sample.path, sample.member, line])) or "a notification"
    return f"{place}: {pasteable(sample.reason)}"


def _summary(kinds: list[RejectKind]) -> str:
    if not kinds:
        return "No rejects."
    total = counted(sum(kind.count for kind in kinds), "reject")
    more = " --json lists them all." if len(kinds) > _MOST_SHOWN else ""
    return f"{total} of {counted(len(kinds), 'kind')}.{more}"


def _print_kind(kind: RejectKind, command: str | None) -> None:
    what = " in the field ".join(filter(None, [kind.code or "without a code", kind.field]))
    facts = {
        counted(kind.count, "reject"): what,
        "first seen": format_time(kind.first_seen),
        "sample": describe_sample(kind),
        "record": kind.sample.record,
        "to mend": kind.remedy and pasteable(kind.remedy),
        "then run": command,
    }
    print_facts([(label, text) for label, text in facts.items() if text])
    print()
