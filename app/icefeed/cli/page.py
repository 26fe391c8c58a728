"""The page of `status --html`. It is built as a tree, so that text never becomes markup."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from icefeed.api import DAYS, STATES, RejectKind, Status, shown
from icefeed.cli import facts
from icefeed.cli.advice import pasteable
from icefeed.logs import counted, naming, printable, redacted

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_KINDS = 20
_NUMBERS = {"files", "rows", "rejected", "set aside", "bytes", "filtered", "rejects"}
_BAR_WIDTH, _CHART_HEIGHT = 16, 80

_Child = Element | str | None
_Cells = Sequence[Sequence[_Child]]


def page(
    feeds: list[Status], rejects: Mapping[str, list[RejectKind]], conf: Path | None, is_single: bool
) -> str:
    feeds = sorted(feeds, key=lambda one: (STATES.index(one.state), not _has_set_aside(one)))
    troubled = sum(not one.is_well for one in feeds)
    title = feeds[0].job if len(feeds) == 1 else counted(len(feeds), "feed")
    verdict = f"{troubled:,} in trouble. " * bool(troubled and len(feeds) > 1)
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("link", rel="icon", href="data:,"),
        _tag("title", f"icefeed: {title}"),
        style := _tag("style"),
    )
    style.text = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    body = _tag(
        "body",
        _tag("h1", f"icefeed: {title}"),
        _tag("p", f"{verdict}As of {shown(datetime.now(UTC))}.", class_="quiet"),
        _overview(feeds) if len(feeds) > 1 else None,
    )
    for at, one in enumerate(feeds):
        is_open = len(feeds) == 1 or not one.is_well or _has_set_aside(one)
        feed = None if is_single else one.job
        with naming(feed):
            kinds = _kinds(rejects.get(one.job, []), conf, feed)
            body.append(_feed(one, at, kinds, is_open))
    return "<!doctype html>\n" + tostring(
        _tag("html", head, body, lang="en"), "unicode", method="html"
    )


def _has_set_aside(one: Status) -> bool:
    """Of late, or with the years every feed would."""
    error = one.last_error
    return bool(error and error.recorded_at > datetime.now(UTC) - timedelta(days=7))


def _overview(feeds: list[Status]) -> Element | None:
    names, *lines = facts.overview(feeds)
    rows: _Cells = [
        [_tag("a", job, href=f"#feed-{at}"), _badge(state), *rest]
        for at, (job, state, *rest) in enumerate(lines)
    ]
    return _table(None, [names, *rows])


def _feed(one: Status, at: int, kinds: _Cells, is_open: bool) -> Element:
    said = (
        cell
        for label, text in facts.facts(one)[1:]
        for cell in (_tag("dt", label, class_=label.replace(" ", "-")), _tag("dd", text))
    )
    charts = (_chart(one, count) for count in ("loaded", "rejected"))
    # A browser opens a closed section when a link leads into it.
    content = _tag(
        "div",
        _tag("dl", *said),
        _tag("div", *charts, class_="charts") if one.table else None,
        _table("Rejects by kind", kinds),
        _table("Unresolved", facts.findings("outcome", one.unresolved)),
        _table("Files set aside", facts.findings("outcome", facts.resolved_set_aside(one))),
        _table("Waiting", facts.findings("what", one.waiting)),
        _table("Changed fields", facts.fields(one)),
        _table("Files and rows", facts.outcomes(one.outcomes)),
        id=f"feed-{at}",
    )
    summary = _tag("summary", _tag("h2", one.job), _badge(one.state))
    return _tag("details", summary, content, **({"open": ""} if is_open else {}))


def _kinds(kinds: list[RejectKind], conf: Path | None, feed: str | None) -> _Cells:
    rows: list[Sequence[_Child]] = [["rejects", "field", "code", "first seen", "sample", "to mend"]]
    for kind in kinds[:_MOST_KINDS]:
        record, command = kind.sample.record, facts.command_of(kind, conf, feed)
        sample = _tag("div", facts.sample_of(kind), record and _tag("code", record))
        remedy = _tag(
            "div", kind.remedy and pasteable(kind.remedy), command and _tag("code", command)
        )
        rows.append(
            [f"{kind.count:,}", kind.field, kind.code, shown(kind.first_seen), sample, remedy]
        )
    if rest := kinds[_MOST_KINDS:]:
        more = f"{counted(len(rest), 'further kind')}, which `icefeed rejects --json` lists"
        rows.append([f"{sum(kind.count for kind in rest):,}", "", "", "", pasteable(more), ""])
    return rows


def _chart(one: Status, count: str) -> Element:
    """Each has its own scale, or a few rejects among many rows would not show."""
    today, by_day = datetime.now(UTC).date(), {d.day: getattr(d, f"rows_{count}") for d in one.days}
    days = [today - timedelta(back) for back in reversed(range(DAYS))]
    most, bars = max(by_day.values(), default=0), []
    for at, day in enumerate(days):
        if rows := by_day.get(day):
            height = max(rows / most * _CHART_HEIGHT, 1)
            place = {"x": at * _BAR_WIDTH + 1, "y": _CHART_HEIGHT - height, "height": height}
            sizes = {key: f"{value:.1f}" for key, value in place.items()}
            about = _tag("title", f"{day}: {counted(rows, 'row')} {count}")
            bars.append(_tag("rect", about, width=str(_BAR_WIDTH - 2), **sizes))
    label, box = f"Rows {count} a day", f"0 0 {DAYS * _BAR_WIDTH} {_CHART_HEIGHT}"
    return _tag(
        "figure",
        _tag("figcaption", _tag("h3", label), f"at most {most:,}" if most else "none"),
        _tag("svg", *bars, viewBox=box, role="img", aria_label=label, class_=count),
        _tag("div", _tag("span", str(days[0])), _tag("span", str(today)), class_="axis"),
    )


def _table(title: str | None, table: _Cells) -> Element | None:
    if len(table) < 2:
        return None
    kinds = ["number" if name in _NUMBERS else str(name).replace(" ", "-") for name in table[0]]

    def row(tag: str, cells: Sequence[_Child]) -> Element:
        return _tag("tr", *(_tag(tag, c, class_=k) for c, k in zip(cells, kinds, strict=True)))

    body = _tag("tbody", *(row("td", cells) for cells in table[1:]))
    whole = _tag("table", _tag("thead", row("th", table[0])), body)
    return _tag("section", title and _tag("h3", title), whole)


def _badge(state: str) -> Element:
    return _tag("span", state, class_=f"badge {state}")


def _tag(tag: str, /, *children: _Child, **attributes: str) -> Element:
    element = Element(tag, {k.rstrip("_").replace("_", "-"): v for k, v in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = printable(redacted(child))
        elif child:
            element.text = printable(redacted(child))
    return element
