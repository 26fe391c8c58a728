"""`icefeed explain`"""

from typing import Annotated

import typer

from icefeed.api import Explanation, Feed, FileEvent, format_time
from icefeed.cli.advice import pasteable
from icefeed.cli.options import (
    AsJson,
    FeedNames,
    Overrides,
    read_feeds,
    run_for_each_feed,
    split_conf_and_globs,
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
    conf, files = split_conf_and_globs(words, needs_glob=True)
    if len(files) != 1:
        raise ConfigError("Name one file: icefeed explain CONF 2026-01-05/orders.csv.")

    def explain_in_feed(feed: Feed) -> None:
        for position, explanation in enumerate(feed.explain(files[0])):
            if as_json:
                print_json(explanation)
                continue
            if position:
                print()
            _print_explanation(explanation)

    run_for_each_feed(
        read_feeds(conf, overrides, names).holding(files[0]), explain_in_feed, as_json
    )


def _print_explanation(explanation: Explanation) -> None:
    print(printable(explanation.path), printable(pasteable(explanation.summary)), sep="\n")
    if explanation.history:
        print()
        names = ["batch", "at", "action", "outcome", "bytes", "rows", "rejected", "notes"]
        print_table(names, map(_history_row, explanation.history))
    if explanation.rejects:
        print()
        rows = (
            [
                f"{reject.line} of {reject.member}" if reject.member else reject.line,
                reject.field or "",
                reject.code or "",
                pasteable(reject.reason),
                reject.record[:_LONGEST_RECORD],
            ]
            for reject in explanation.rejects
        )
        print_table(["line", "field", "code", "reason", "record"], rows)


def _history_row(event: FileEvent) -> list[object]:
    notes = [event.error or event.reason, *event.notes]
    if event.unknown_fields:
        notes.append(f"outside the schema: {', '.join(event.unknown_fields)}")
    if event.missing_fields:
        notes.append(f"lacks: {', '.join(event.missing_fields)}")
    outcome = {"void": "batch voided", "in_doubt": "in doubt"}.get(event.verdict, event.outcome)
    counts = (f"{n:,}" for n in (event.size, event.rows_loaded, event.rows_rejected))
    return [
        event.batch,
        format_time(event.recorded_at),
        event.action,
        outcome,
        *counts,
        pasteable("; ".join(filter(None, notes))),
    ]
