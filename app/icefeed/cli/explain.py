"""`icefeed explain`"""

from typing import Annotated

import typer

from icefeed.api import Explanation, Feed, FileEvent, shown
from icefeed.cli.advice import pasteable
from icefeed.cli.options import (
    AsJson,
    FeedNames,
    Overrides,
    conf_and_globs,
    for_each,
    read_feeds,
)
from icefeed.cli.output import print_json, print_table
from icefeed.errors import ConfigError
from icefeed.logs import printable

_LONGEST_RECORD = 200


def explain(
    words: Annotated[
        list[str],
        typer.Argument(metavar="[CONF] FILE", help="A name, a path below the source, or a URL."),
    ],
    as_json: AsJson = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Say what happened to a file, when and why, or why it has not been picked up."""
    conf, files = conf_and_globs(words, is_required=True)
    if len(files) != 1:
        raise ConfigError("Name one file: icefeed explain CONF 2026-01-05/orders.csv.")

    def one(feed: Feed) -> None:
        for position, explanation in enumerate(feed.explain(files[0])):
            if position and not as_json:
                print()
            (print_json if as_json else _print)(explanation)

    for_each(read_feeds(conf, overrides, names).holding(files[0]), one, as_json)


def _print(found: Explanation) -> None:
    print(printable(found.path), printable(pasteable(found.summary)), sep="\n")
    if found.history:
        print()
        names = ["batch", "at", "action", "outcome", "bytes", "rows", "rejected", "notes"]
        print_table(names, map(_cells, found.history))
    if found.rejects:
        print()
        rows = (
            [
                f"{r.line} of {r.member}" if r.member else r.line,
                r.field or "",
                r.code or "",
                pasteable(r.reason),
                r.record[:_LONGEST_RECORD],
            ]
            for r in found.rejects
        )
        print_table(["line", "field", "code", "reason", "record"], rows)


def _cells(event: FileEvent) -> list[object]:
    notes = [event.error or event.reason, *event.notes]
    notes += [f"outside the schema: {', '.join(event.unknown_fields)}"] * bool(event.unknown_fields)
    notes += [f"lacks: {', '.join(event.missing_fields)}"] * bool(event.missing_fields)
    outcome = {"void": "batch voided", "in_doubt": "in doubt"}.get(event.verdict, event.outcome)
    counts = (f"{n:,}" for n in (event.size, event.rows_loaded, event.rows_rejected))
    return [
        event.batch,
        shown(event.recorded_at),
        event.action,
        outcome,
        *counts,
        pasteable("; ".join(filter(None, notes))),
    ]
