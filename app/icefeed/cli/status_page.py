"""The page of `status --html`. It is built as a tree, so that text never becomes markup."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from icefeed.api import DAYS, STATES, RejectKind, Status, format_time
from icefeed.cli import status_text
from icefeed.cli.advice import pasteable
from icefeed.cli.rejects import describe_sample, mending_command
from icefeed.logs import counted, log_prefix, printable, redacted

_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_KINDS = 20
_NUMBER_COLUMNS = {"files", "rows", "rejected", "set aside", "bytes", "filtered", "rejects"}
_BAR_WIDTH = 16
_CHART_HEIGHT = 80

_Child = Element | str | None
_Cells = Sequence[Sequence[_Child]]


def render_page(
    statuses: list[Status],
    rejects: Mapping[str, list[RejectKind]],
    conf: Path | None,
    is_single: bool,
) -> str:
    """Returns the HTML of a section for each feed, the worst first. `rejects` are by feed."""
    statuses = sorted(statuses, key=lambda s: (STATES.index(s.state), not _has_recent_error(s)))
    has_several = len(statuses) > 1
    subject = statuses[0].job if len(statuses) == 1 else counted(len(statuses), "feed")
    title = f"icefeed: {subject}"
    troubled = sum(not status.is_well for status in statuses)
    verdict = f"{troubled:,} in trouble. " if troubled and has_several else ""
    body = _tag(
        "body",
        _tag("h1", title),
        _tag("p", f"{verdict}As of {format_time(datetime.now(UTC))}.", class_="quiet"),
        _overview(statuses) if has_several else None,
    )
    for index, status in enumerate(statuses):
        is_open = not has_several or not status.is_well or _has_recent_error(status)
        feed = None if is_single else status.job
        with log_prefix(feed):
            reject_rows = _reject_rows(rejects.get(status.job, []), conf, feed)
            body.append(_feed_section(status, index, reject_rows, is_open))
    html = _tag("html", _head(title), body, lang="en")
    return "<!doctype html>\n" + tostring(html, "unicode", method="html")


def _head(title: str) -> Element:
    style = _tag("style")
    style.text = files(__package__).joinpath("status_page.css").read_text(encoding="utf-8")
    return _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("link", rel="icon", href="data:,"),
        _tag("title", title),
        style,
    )


def _has_recent_error(status: Status) -> bool:
    """Whether a file failed or had rejects this week. Over the years, every feed has some."""
    error = status.last_error
    return bool(error and error.recorded_at > datetime.now(UTC) - timedelta(days=7))


def _overview(statuses: list[Status]) -> Element | None:
    headings, *lines = status_text.overview_table(statuses)
    rows: _Cells = [
        [_tag("a", job, href=f"#feed-{index}"), _badge(state), *rest]
        for index, (job, state, *rest) in enumerate(lines)
    ]
    return _table(None, [headings, *rows])


def _feed_section(status: Status, index: int, reject_rows: _Cells, is_open: bool) -> Element:
    facts = _tag("dl")
    for label, text in status_text.facts(status)[1:]:  # The first is the job, which is the heading.
        facts.append(_tag("dt", label, class_=label.replace(" ", "-")))
        facts.append(_tag("dd", text))
    charts = None
    if status.table:
        charts = _tag("div", _chart(status, "loaded"), _chart(status, "rejected"), class_="charts")
    set_aside = status_text.resolved_set_aside(status)
    # The id is on the content, since a browser opens a closed section when a link leads into it.
    content = _tag(
        "div",
        facts,
        charts,
        _table("Rejects by kind", reject_rows),
        _table("Unresolved", status_text.findings_table("outcome", status.unresolved)),
        _table("Files set aside", status_text.findings_table("outcome", set_aside)),
        _table("Waiting", status_text.findings_table("what", status.waiting)),
        _table("Changed fields", status_text.field_changes_table(status)),
        _table("Files and rows", status_text.outcomes_table(status.outcomes)),
        id=f"feed-{index}",
    )
    summary = _tag("summary", _tag("h2", status.job), _badge(status.state))
    section = _tag("details", summary, content)
    if is_open:
        section.set("open", "")
    return section


def _reject_rows(kinds: list[RejectKind], conf: Path | None, feed: str | None) -> _Cells:
    rows: list[Sequence[_Child]] = [["rejects", "field", "code", "first seen", "sample", "to mend"]]
    for kind in kinds[:_MOST_KINDS]:
        sample = _tag("div", describe_sample(kind), _code(kind.sample.record))
        remedy = _tag("div", pasteable(kind.remedy), _code(mending_command(kind, conf, feed)))
        rows.append(
            [f"{kind.count:,}", kind.field, kind.code, format_time(kind.first_seen), sample, remedy]
        )
    if rest := kinds[_MOST_KINDS:]:
        more = f"{counted(len(rest), 'further kind')}, which `icefeed rejects --json` lists"
        rows.append([f"{sum(kind.count for kind in rest):,}", "", "", "", pasteable(more), ""])
    return rows


def _chart(status: Status, kind: str) -> Element:
    """Draws the rows that were "loaded" or "rejected" each day.

    Each chart has its own scale, or a few rejects among many rows would not show.
    """
    today = datetime.now(UTC).date()
    days = [today - timedelta(back) for back in reversed(range(DAYS))]
    rows_by_day = {day.day: getattr(day, f"rows_{kind}") for day in status.days}
    most = max(rows_by_day.values(), default=0)
    bars = []
    for index, day in enumerate(days):
        if rows := rows_by_day.get(day):
            height = max(rows / most * _CHART_HEIGHT, 1)
            place = {"x": index * _BAR_WIDTH + 1, "y": _CHART_HEIGHT - height, "height": height}
            sizes = {key: f"{value:.1f}" for key, value in place.items()}
            tooltip = _tag("title", f"{day}: {counted(rows, 'row')} {kind}")
            bars.append(_tag("rect", tooltip, width=str(_BAR_WIDTH - 2), **sizes))
    label = f"Rows {kind} a day"
    view_box = f"0 0 {DAYS * _BAR_WIDTH} {_CHART_HEIGHT}"
    return _tag(
        "figure",
        _tag("figcaption", _tag("h3", label), f"at most {most:,}" if most else "none"),
        _tag("svg", *bars, viewBox=view_box, role="img", aria_label=label, class_=kind),
        _tag("div", _tag("span", str(days[0])), _tag("span", str(today)), class_="axis"),
    )


def _table(title: str | None, table: _Cells) -> Element | None:
    """Returns a section with the table, or None if it has only its headings."""
    headings, *rows = table
    if not rows:
        return None
    classes = ["number" if h in _NUMBER_COLUMNS else str(h).replace(" ", "-") for h in headings]

    def row(tag: str, cells: Sequence[_Child]) -> Element:
        pairs = zip(cells, classes, strict=True)
        return _tag("tr", *(_tag(tag, cell, class_=class_) for cell, class_ in pairs))

    head = _tag("thead", row("th", headings))
    body = _tag("tbody", *(row("td", cells) for cells in rows))
    return _tag("section", _tag("h3", title) if title else None, _tag("table", head, body))


def _code(text: str | None) -> Element | None:
    return _tag("code", text) if text else None


def _badge(state: str) -> Element:
    return _tag("span", state, class_=f"badge {state}")


def _tag(tag: str, /, *children: _Child, **attributes: str) -> Element:
    """Builds an element, and skips empty children.

    Attributes are spelled as keywords can be: `aria_label` for aria-label, `class_` for class.
    """
    element = Element(tag, {k.rstrip("_").replace("_", "-"): v for k, v in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = printable(redacted(child))
        elif child:
            element.text = printable(redacted(child))
    return element
