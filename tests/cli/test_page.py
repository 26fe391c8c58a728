import json
import os
import tempfile
import time

import lxml.html
import pytest

from icefeed import FeedsFailed
from tests.support.tools import find_chromium

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1<\\script>&amp;'
# A frame of the page, at two widths, measured by a script that is not the page's.
FRAMES = """<iframe src="status.html" width="1200"></iframe><iframe src="status.html" width="400">
</iframe><pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page, contentWindow: view}) => ({
    title: page.title,
    text: page.body.innerText,
    overflows: page.documentElement.scrollWidth > view.innerWidth,
    fetched: view.performance.getEntriesByType("resource").length,
    bars: [...page.querySelectorAll("details[open] .loaded rect")].map(
      bar => bar.getBoundingClientRect().height),
  })))</script>"""


def written(many, icefeed, feeds):
    many.folders("feeds.all.overrides.strict.source.bad_rows = fail")
    for at in range(feeds - 1):
        many.upload(f"table_{at}/1", [at])
    now = time.time()
    many.feed.upload("strict/old", [1, 2, 3, 4], modified=now - 86400)
    many.feed.send_records("strict/new", {"id": 5, MARKUP: "x" * 300})
    many.feed.send_records(f"table_0/{MARKUP}", {"id": 6}, {"id": MARKUP})
    many.write("table_0/broken", b"\x1f\x8b\x08 cut off")
    many.run()
    many.upload("strict/bad", [MARKUP])
    with pytest.raises(FeedsFailed):
        many.run("strict")
    page = many.feed.folder / "status.html"
    assert icefeed("status", many.conf, "--html", page)[0] == 0
    return page


def test_the_page_has_each_feed_with_its_trouble_and_text_stays_text(many, icefeed):
    page = lxml.html.fromstring(written(many, icefeed, 3).read_bytes())
    assert page.xpath("//script | //img | //@src | //@onerror") == []
    assert page.xpath("//summary/span/text()") == ["failing", "unresolved", "ok"]
    assert page.xpath("//details[@open]//h2/text()") == ["default.strict", "default.table_0"]
    assert [link[1:] for link in page.xpath("//a/@href")] == page.xpath("//details/div/@id")
    strict, dirty, _ = page.xpath("//details")
    bars = strict.xpath(".//svg[@class='loaded']//title/text()")
    assert [bar.partition(": ")[2] for bar in bars] == ["4 rows loaded", "1 row loaded"]
    assert MARKUP in strict.xpath(".//td[@class='field']/text()")
    text = dirty.text_content()
    for said in (MARKUP, "bad_value", "--feed default.table_0", "Upload a corrected file"):
        assert said in text


def test_a_page_that_cannot_be_written_is_an_error(feed, icefeed):
    status, _, log = icefeed("status", feed.conf, "--html", feed.folder / "none" / "a.html")
    assert (status, "Cannot write" in log) == (1, True)


@pytest.mark.long
def test_forty_feeds_fit_a_wide_and_a_narrow_browser(many, icefeed, processes, tmp_path):
    written(many, icefeed, 40)
    (frames := tmp_path / "frames.html").write_text(FRAMES)
    browser = processes.start(
        find_chromium(),
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *(f"--user-data-dir={tmp_path}/profile", "--dump-dom", frames.as_uri()),
        env={"TMPDIR": tempfile.gettempdir()},  # The test's own is too long for a socket.
    )
    views = json.loads(lxml.html.fromstring(browser.succeed().out).findtext(".//pre"))
    assert len(views) == 2
    for view in views:
        assert (view["title"], view["overflows"], view["fetched"]) == (
            "icefeed: 40 feeds",
            False,
            0,
        )
        assert MARKUP in view["text"]
        assert view["text"].index("default.strict") < view["text"].index("default.table_38")
        assert view["bars"][0] == pytest.approx(4 * view["bars"][1], rel=0.05)


@pytest.mark.long
@pytest.mark.jvm
def test_the_page_of_a_delta_table_is_written_by_one_process(processes, lone_feed):
    feed, page = lone_feed.in_way("delta"), lone_feed.folder / "status.html"
    feed.upload("a", [1, "bad"])
    processes.icefeed("run", feed.conf, "--once").succeed(3)
    processes.icefeed("status", feed.conf, "--html", page).succeed()
    assert "bad_value" in page.read_text()
