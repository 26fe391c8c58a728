"""A feed's status and rejects in words, for the terminal and the page alike."""

import shlex
from dataclasses import astuple
from datetime import UTC, datetime
from pathlib import Path

from icefeed.api import Backlog, Finding, OutcomeGroup, RejectKind, Status, shown
from icefeed.cli.advice import pasteable
from icefeed.logs import counted, lasting, naming

Rows = list[list[str]]
"""A table, whose first row names the columns."""

_STOPS = {
    "asked": "at {at}: it was asked to stop",
    "failed": "at {at}: {error}",
    "killed": "before {at}: it was killed, ran out of memory or lost its machine",
}
_CHANGES = {"missing": "missing", "new": "new, not in the schema", "added": "new, added"}


def facts(found: Status) -> list[tuple[str, str]]:
    stop, failure, batch, error = found.last_stop, found.failure, found.last_batch, found.last_error
    said = [("job", found.job), ("source", found.source)]
    said.append(("table", found.table or "not created yet"))
    if failure:
        since = f"since {shown(failure.since)}: " if failure.since else ""
        said.append(("failing", since + _one_line(failure.error)))
    if found.unresolved:
        last = shlex.quote((found.unresolved[-1].path or "").rstrip("/"))
        undo = f"`icefeed undo CONF {last} --keep-rows`"
        ways = f"Mend each as said below, exclude it, or put it aside: {undo}"
        said.append(("unresolved", f"{_unresolved(found)}. {ways}"))
    said += [("unmet", why) for why in found.unmet]
    said += [("warning", warning) for warning in found.warnings]
    if found.started:
        said.append(("started", f"{_ago(found.started)}, and no stop is recorded since"))
    if stop and not (failure and failure.error == stop.error):
        text = _STOPS[stop.cause].format(at=shown(stop.at), error=stop.error)
        said.append(("last stop", _one_line(text)))
    if batch:
        counts = zip(astuple(batch)[3:], ("file", "row", "reject"), strict=True)
        what = ", ".join(counted(*count) for count in counts)
        when = shown(batch.recorded_at)
        said.append(("last batch", f"{batch.number} ({batch.action}) at {when}: {what}"))
    else:
        said.append(("last batch", "none"))
    if number := found.batch_in_doubt:
        said.append(
            ("in doubt", f"batch {number}: it is being committed, or the next start voids it")
        )
    if error:
        said.append(("last error", f"{shown(error.recorded_at)} {error.path}: {error.error}"))
    if found.newest_file:
        said.append(("newest file", _ago(found.newest_file)))
    oldest = found.backlog and found.backlog.oldest
    since = f"; the oldest from {_ago(oldest)}" if oldest else ""
    said.append(("backlog", _backlog(found.backlog) + since))
    if found.rolls_back_to:
        said.append(("rollback", f"as far back as {_ago(found.rolls_back_to)}"))
    if found.metadata:
        said.append(("metadata", found.metadata))
    return [(label, pasteable(text)) for label, text in said]


def overview(feeds: list[Status]) -> Rows:
    names = ["feed", "state", "newest file", "files", "rows", "rejected", "set aside"]
    return [[*names, "backlog", "cause"], *map(_line, feeds)]


def outcomes(groups: list[OutcomeGroup]) -> Rows:
    rows = ([g.outcome, g.reason or "", *(f"{n:,}" for n in astuple(g)[2:])] for g in groups)
    return [["outcome", "reason", "files", "bytes", "rows", "rejected", "filtered"], *rows]


def fields(found: Status) -> Rows:
    rows = ([f.field, _CHANGES[f.change], shown(f.since), f.path] for f in found.fields)
    return [["field", "is", "since", "file"], *rows]


def findings(title: str, some: list[Finding]) -> Rows:
    rows = (
        [one.kind, one.path or "", pasteable(". ".join(filter(None, [one.detail, one.remedy])))]
        for one in some
    )
    return [[title, "file", "detail"], *rows]


def sample_of(kind: RejectKind) -> str:
    sample = kind.sample
    line = None if sample.line is None else f"line {sample.line}"
    place = ", ".join(filter(None, [sample.path, sample.member, line])) or "a notification"
    return f"{place}: {pasteable(sample.reason)}"


def command_of(kind: RejectKind, conf: Path | None, feed: str | None) -> str | None:
    """As a shell takes it."""
    if not kind.command:
        return None
    name, *files = kind.command
    chosen = ["--feed", feed] if feed else []
    return shlex.join(["icefeed", name, *[str(conf)] * bool(conf), *files, *chosen])


def _line(found: Status) -> list[str]:
    groups = found.outcomes
    counts = (
        sum(group.files for group in groups if group.outcome != "delivered"),
        sum(group.rows_loaded for group in groups),
        sum(group.rows_rejected for group in groups),
        sum(group.files for group in groups if group.is_left_out),
    )
    causes = found.unmet + found.warnings
    if found.unresolved:
        causes.insert(0, _unresolved(found))
    if found.failure:
        causes = [found.failure.error]
    with naming(found.job):
        cause = pasteable(_one_line("; ".join(causes)))
    return [
        found.job,
        found.state,
        f"{_age(found.newest_file)} ago" if found.newest_file else "none",
        *(f"{count:,}" for count in counts),
        _backlog(found.backlog),
        cause,
    ]


def _unresolved(found: Status) -> str:
    path, others = found.unresolved[-1].path, found.unresolved_files - 1
    return f"{path} and {others:,} more have not loaded" if others else f"{path} has not loaded"


def resolved_set_aside(found: Status) -> list[Finding]:
    """What is set aside, without what is shown as unresolved."""
    return [finding for finding in found.set_aside if finding not in found.unresolved]


def _backlog(backlog: Backlog | None) -> str:
    if backlog is None:
        return "not known"
    if backlog.messages is not None:
        return f"about {counted(backlog.messages, 'message')}"
    return f"{counted(backlog.files or 0, 'file')}, {counted(backlog.bytes or 0, 'byte')}"


def _age(time: datetime) -> str:
    return lasting((datetime.now(UTC) - time).total_seconds())


def _ago(time: datetime) -> str:
    return f"{shown(time)} ({_age(time)} ago)"


def _one_line(error: str) -> str:
    return error.replace("\n  ", " ")
