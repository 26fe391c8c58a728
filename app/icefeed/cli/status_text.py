"""The lines and tables that show a `Status`, for the terminal and the HTML page alike.

To add a line, extend `facts`. To add a column, add its heading and its cell to one of the
`_COLUMNS` below; the page aligns a column of numbers if it is in `status_page._NUMBER_COLUMNS`.
The values come from `commands/status.py`.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import TypeVar

from icefeed.api import Backlog, Finding, OutcomeGroup, Status, format_time
from icefeed.cli.advice import pasteable
from icefeed.cli.output import Rows, print_rows
from icefeed.logs import counted, format_duration, log_prefix

_Item = TypeVar("_Item")

_MOST_PRINTED_FINDINGS = 50

_OVERVIEW_COLUMNS: dict[str, Callable[[Status], str]] = {
    # The page makes a link of the first column, and a badge of the second.
    "feed": lambda status: status.job,
    "state": lambda status: status.state,
    "newest file": lambda status: _newest_file_age(status),
    "files": lambda status: _total(g.files for g in status.outcomes if g.outcome != "delivered"),
    "rows": lambda status: _total(g.rows_loaded for g in status.outcomes),
    "rejected": lambda status: _total(g.rows_rejected for g in status.outcomes),
    "set aside": lambda status: _total(g.files for g in status.outcomes if g.is_left_out),
    "backlog": lambda status: _describe_backlog(status.backlog),
    "cause": lambda status: _cause_of_trouble(status),
}
_OUTCOME_COLUMNS: dict[str, Callable[[OutcomeGroup], str]] = {
    "outcome": lambda group: group.outcome,
    "reason": lambda group: group.reason or "",
    "files": lambda group: f"{group.files:,}",
    "bytes": lambda group: f"{group.bytes:,}",
    "rows": lambda group: f"{group.rows_loaded:,}",
    "rejected": lambda group: f"{group.rows_rejected:,}",
    "filtered": lambda group: f"{group.rows_filtered:,}",
}

_STOP_TEXTS = {
    "asked": "at {at}: it was asked to stop",
    "failed": "at {at}: {error}",
    "killed": "before {at}: it was killed, ran out of memory or lost its machine",
}
_FIELD_CHANGE_TEXTS = {"missing": "missing", "new": "new, not in the schema", "added": "new, added"}


def facts(status: Status) -> list[tuple[str, str]]:
    """Returns the labelled lines with which one feed's status starts."""
    lines = [
        ("job", status.job),
        ("source", status.source),
        ("table", status.table or "not created yet"),
        *_trouble_facts(status),
        *_run_facts(status),
        *_progress_facts(status),
    ]
    if status.rolls_back_to:
        lines.append(("rollback", f"as far back as {_time_and_age(status.rolls_back_to)}"))
    if status.metadata:
        lines.append(("metadata", status.metadata))
    return [(label, pasteable(text)) for label, text in lines]


def _trouble_facts(status: Status) -> Iterator[tuple[str, str]]:
    if failure := status.failure:
        since = f"since {format_time(failure.since)}: " if failure.since else ""
        yield "failing", since + _one_line(failure.error)
    if status.unresolved:
        last = shlex.quote((status.unresolved[-1].path or "").rstrip("/"))
        undo = f"`icefeed undo CONF {last} --keep-rows`"
        remedies = f"Mend each as said below, exclude it, or put it aside: {undo}"
        yield "unresolved", f"{_describe_unresolved(status)}. {remedies}"
    for why in status.unmet:
        yield "unmet", why
    for warning in status.warnings:
        yield "warning", warning


def _run_facts(status: Status) -> Iterator[tuple[str, str]]:
    if status.started:
        yield "started", f"{_time_and_age(status.started)}, and no stop is recorded since"
    stop = status.last_stop
    # A stop is left out if the line "failing" already has its error.
    if stop and not (status.failure and status.failure.error == stop.error):
        text = _STOP_TEXTS[stop.cause].format(at=format_time(stop.at), error=stop.error)
        yield "last stop", _one_line(text)


def _progress_facts(status: Status) -> Iterator[tuple[str, str]]:
    if batch := status.last_batch:
        files = counted(batch.files, "file")
        rows = counted(batch.rows_loaded, "row")
        rejects = counted(batch.rows_rejected, "reject")
        which = f"{batch.number} ({batch.action}) at {format_time(batch.recorded_at)}"
        yield "last batch", f"{which}: {files}, {rows}, {rejects}"
    else:
        yield "last batch", "none"
    if number := status.batch_in_doubt:
        yield "in doubt", f"batch {number}: it is being committed, or the next start voids it"
    if error := status.last_error:
        yield "last error", f"{format_time(error.recorded_at)} {error.path}: {error.error}"
    if status.newest_file:
        yield "newest file", _time_and_age(status.newest_file)
    backlog = _describe_backlog(status.backlog)
    if status.backlog and status.backlog.oldest:
        backlog += f"; the oldest from {_time_and_age(status.backlog.oldest)}"
    yield "backlog", backlog


def overview_table(statuses: list[Status]) -> Rows:
    """Returns a row for each of several feeds."""
    return _table(_OVERVIEW_COLUMNS, statuses)


def outcomes_table(groups: list[OutcomeGroup]) -> Rows:
    return _table(_OUTCOME_COLUMNS, groups)


def field_changes_table(status: Status) -> Rows:
    rows = (
        [f.field, _FIELD_CHANGE_TEXTS[f.change], format_time(f.since), f.path]
        for f in status.fields
    )
    return [["field", "is", "since", "file"], *rows]


def findings_table(first_heading: str, findings: list[Finding]) -> Rows:
    rows = [[first_heading, "file", "detail"]]
    for finding in findings:
        detail = ". ".join(filter(None, [finding.detail, finding.remedy]))
        rows.append([finding.kind, finding.path or "", pasteable(detail)])
    return rows


def print_findings(first_heading: str, findings: list[Finding]) -> None:
    """Prints the first findings as a table, and how many more there are."""
    print_rows(findings_table(first_heading, findings[:_MOST_PRINTED_FINDINGS]))
    if len(findings) > _MOST_PRINTED_FINDINGS:
        print(f"And {len(findings) - _MOST_PRINTED_FINDINGS:,} more, which --json lists.")


def resolved_set_aside(status: Status) -> list[Finding]:
    """Returns what is set aside, without what is shown as unresolved."""
    return [finding for finding in status.set_aside if finding not in status.unresolved]


def _table(columns: Mapping[str, Callable[[_Item], str]], items: Iterable[_Item]) -> Rows:
    return [list(columns), *([cell(item) for cell in columns.values()] for item in items)]


def _total(counts: Iterable[int]) -> str:
    return f"{sum(counts):,}"


def _newest_file_age(status: Status) -> str:
    return f"{_age(status.newest_file)} ago" if status.newest_file else "none"


def _cause_of_trouble(status: Status) -> str:
    """Says in one line why the feed is not well. A failure outweighs all other causes."""
    if status.failure:
        causes = [status.failure.error]
    else:
        causes = status.unmet + status.warnings
        if status.unresolved:
            causes.insert(0, _describe_unresolved(status))
    with log_prefix(status.job):
        return pasteable(_one_line("; ".join(causes)))


def _describe_unresolved(status: Status) -> str:
    path = status.unresolved[-1].path
    others = status.unresolved_files - 1
    return f"{path} and {others:,} more have not loaded" if others else f"{path} has not loaded"


def _describe_backlog(backlog: Backlog | None) -> str:
    if backlog is None:
        return "not known"
    if backlog.messages is not None:
        return f"about {counted(backlog.messages, 'message')}"
    return f"{counted(backlog.files or 0, 'file')}, {counted(backlog.bytes or 0, 'byte')}"


def _age(time: datetime) -> str:
    return format_duration((datetime.now(UTC) - time).total_seconds())


def _time_and_age(time: datetime) -> str:
    return f"{format_time(time)} ({_age(time)} ago)"


def _one_line(error: str) -> str:
    return error.replace("\n  ", " ")
