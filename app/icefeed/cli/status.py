"""`icefeed status`"""

from dataclasses import astuple
from typing import Annotated

import typer

from icefeed.api import Backlog, Finding, Group, Status, shown
from icefeed.cli.options import (
    AsJson,
    FeedNames,
    Overrides,
    SomeFiles,
    conf_and_globs,
    read_feeds,
    time_of,
)
from icefeed.cli.output import print_facts, print_json, print_table
from icefeed.logs import counted

_MOST_SHOWN = 50


def status(
    words: SomeFiles = None,
    since: Annotated[
        str | None, typer.Option(metavar="T", help="Only files recorded since: 2h, or a time.")
    ] = None,
    as_json: AsJson = False,
    names: FeedNames = None,
    overrides: Overrides = None,
) -> None:
    """Show files and rows by outcome, the last batch, the last error and the backlog."""
    conf, globs = conf_and_globs(words or [])
    start = time_of("--since", since)
    feeds = read_feeds(conf, overrides, names)
    found = list(feeds.status(*globs, since=start).values())
    if as_json or feeds.is_single or (names and len(found) == 1):
        for one in found:
            (print_json if as_json else _print)(one)
    else:
        columns = ["feed", "state", "last batch", "files", "rows", "rejected", "set aside"]
        print_table([*columns, "backlog", "cause"], map(_line, found))


def _line(found: Status) -> list[str]:
    groups, failure = found.outcomes, found.failure
    counts = (
        sum(group.files for group in groups if group.outcome != "delivered"),
        sum(group.rows_loaded for group in groups),
        sum(group.rows_rejected for group in groups),
        sum(group.files for group in groups if group.outcome in ("failed", "skipped", "gone")),
    )
    return [
        found.job,
        "failing" if failure else "warning" if found.warnings else "ok" if found.table else "new",
        shown(found.last_batch.recorded_at) if found.last_batch else "none",
        *(f"{count:,}" for count in counts),
        _in_words(found.backlog),
        failure.error.replace("\n  ", " ") if failure else " ".join(found.warnings),
    ]


def print_outcomes(groups: list[Group]) -> None:
    names = ["outcome", "reason", "files", "bytes", "rows", "rejected", "filtered"]
    if groups:
        print()
        print_table(
            names,
            ([g.outcome, g.reason or "", *(f"{n:,}" for n in astuple(g)[2:])] for g in groups),
        )


def print_findings(title: str, findings: list[Finding]) -> None:
    if findings:
        print()
        rows = ([f.kind, f.path or "", f.detail] for f in findings[:_MOST_SHOWN])
        print_table([title, "file", "detail"], rows)
    if len(findings) > _MOST_SHOWN:
        print(f"And {len(findings) - _MOST_SHOWN:,} more, which --json lists.")


def _print(found: Status) -> None:
    facts = [("job", found.job), ("source", found.source)]
    facts.append(("table", found.table or "not created yet"))
    if failure := found.failure:
        since = f"since {shown(failure.since)}: " if failure.since else ""
        facts.append(("failing", since + failure.error.replace("\n  ", " ")))
    if batch := found.last_batch:
        counts = zip(astuple(batch)[3:], ("file", "row", "reject"), strict=True)
        what = ", ".join(counted(*count) for count in counts)
        facts.append(
            ("last batch", f"{batch.number} ({batch.action}) at {shown(batch.recorded_at)}: {what}")
        )
    else:
        facts.append(("last batch", "none"))
    if found.batch_in_doubt:
        facts.append(
            (
                "in doubt",
                f"batch {found.batch_in_doubt}: it is being committed, or the next start voids it",
            )
        )
    error = found.last_error
    facts.append(
        (
            "last error",
            f"{shown(error.recorded_at)} {error.path}: {error.error}" if error else "none",
        )
    )
    facts.append(("backlog", _in_words(found.backlog)))
    print_facts([*facts, *(("warning", warning) for warning in found.warnings)])
    print_outcomes(found.outcomes)
    print_findings("waiting", found.waiting)
    print_findings("last set aside", found.set_aside)


def _in_words(backlog: Backlog | None) -> str:
    if backlog is None:
        return "not known"
    if backlog.messages is not None:
        return f"about {counted(backlog.messages, 'message')}"
    return f"{counted(backlog.files or 0, 'file')}, {counted(backlog.bytes or 0, 'byte')}"
