"""`icefeed erase`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from icefeed.api import Erased, Feed, Finding
from icefeed.cli.options import (
    EXIT_SET_ASIDE,
    FeedNames,
    JobStopped,
    Overrides,
    read_feeds_to_change,
    run_for_each_feed,
)
from icefeed.logs import counted, printable


def erase(
    conf: Annotated[Path, typer.Argument(metavar="CONF", help="A HOCON file.")],
    column: Annotated[
        str, typer.Argument(metavar="COLUMN", help="A column of the table, or a.b for a member.")
    ],
    values: Annotated[
        list[str], typer.Argument(metavar="VALUE...", help="The values whose rows are to go.")
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would go, and write nothing.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first, on a terminal.")] = False,
    job_stopped: JobStopped = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Remove the rows with these values for good, with every stored copy. They then stay out."""
    confirm = _ask if sys.stdin.isatty() and not yes else None

    def erase_in_feed(feed: Feed) -> int:
        erased = feed.erase(
            column, *values, dry_run=dry_run, confirm=confirm, job_stopped=job_stopped
        )
        print(f"{'Would erase' if dry_run else 'Erased'} {_describe(erased)}.")
        _print_findings("These stay, or may come back:", erased.kept)
        holding = [file for file in erased.files if file.kind == "holds"]
        if holding:
            print("These files still hold the values. Correct or delete them yourself:")
        for file in holding:
            print(f"  {printable(file.path or '')}")
        unsearched = [file for file in erased.files if file not in holding]
        _print_findings("These could not be searched:", unsearched)
        return EXIT_SET_ASIDE if erased.kept else 0

    run_for_each_feed(read_feeds_to_change(conf, overrides, names), erase_in_feed)


def _ask(erased: Erased) -> bool:
    print(f"This erases {_describe(erased)}.", file=sys.stderr)
    question = "All older snapshots go too, so nothing can be rolled back. Go on?"
    return typer.confirm(question, err=True)


def _describe(erased: Erased) -> str:
    parts = [counted(erased.rows, "row"), counted(erased.rejects, "reject")]
    if erased.remembered_deletes:
        parts.append(counted(erased.remembered_deletes, "remembered delete"))
    messages = counted(erased.messages, "message")
    return f"{', '.join(parts)} and {messages} of the ledger from {printable(erased.table)}"


def _print_findings(heading: str, findings: list[Finding]) -> None:
    if findings:
        print(heading)
    for finding in findings:
        print(f"  {printable(', '.join(filter(None, [finding.path, finding.detail])))}")
