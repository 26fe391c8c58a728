"""`icefeed rejects`"""

from dataclasses import asdict
from typing import Annotated

import typer

from icefeed.api import Feed, RejectKind, shown
from icefeed.cli.advice import pasteable
from icefeed.cli.facts import command_of, sample_of
from icefeed.cli.options import AsJson, Conf, FeedNames, Overrides, for_each, read_feeds, time_of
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
    start, feeds = time_of("--since", since), read_feeds(conf, overrides, names)

    def one(feed: Feed) -> None:
        kinds = feed.rejects(start)
        for kind in kinds if as_json else kinds[:_MOST_SHOWN]:
            command = command_of(kind, conf, None if feeds.is_single else feed.name)
            if as_json:
                print_json(asdict(kind) | {"command": command})
            else:
                _print(kind, command)
        if not as_json:
            total = counted(sum(kind.count for kind in kinds), "reject")
            more = " --json lists them all." * (len(kinds) > _MOST_SHOWN)
            print(f"{total} of {counted(len(kinds), 'kind')}.{more}" if kinds else "No rejects.")

    for_each(feeds, one, as_json)


def _print(kind: RejectKind, command: str | None) -> None:
    what = " in the field ".join(filter(None, [kind.code or "without a code", kind.field]))
    facts = {
        counted(kind.count, "reject"): what,
        "first seen": shown(kind.first_seen),
        "sample": sample_of(kind),
        "record": kind.sample.record,
        "to mend": kind.remedy and pasteable(kind.remedy),
        "then run": command,
    }
    print_facts([(label, text) for label, text in facts.items() if text])
    print()
