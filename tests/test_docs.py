"""Checks that the commands in the docs print what the pages show, and that all links work."""

import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.pages import follow
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages start in an empty folder. The others use the samples in conf/, and are long tests.
FOR_NEWCOMERS = ("README", "tutorial")
NEED_JAVA = ("guides", "delta", "ledger")


@pytest.fixture
def folder():
    """Yields a folder whose path is as long as the one in the pages, to keep tables aligned."""
    with TemporaryDirectory(prefix="") as made:
        yield Path(made).resolve()


def pages_with_commands():
    """Yields a test parameter, with its marks, for each page that has a `console` block."""
    for page in PAGES:
        if "```console" not in page.read_text():
            continue
        marks = []
        if page.stem not in FOR_NEWCOMERS:
            marks.append(pytest.mark.long)
        if page.stem in NEED_JAVA:
            marks.append(pytest.mark.jvm)
        yield pytest.param(page, id=page.stem, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_commands()))
def test_the_commands_of_a_page_print_what_it_shows(page, folder, processes, tmp_path):
    if page.stem not in FOR_NEWCOMERS:
        shutil.copytree(ROOT / "conf", folder / "conf")
    env = {}
    if page.stem not in NEED_JAVA:
        env["JAVA_HOME"] = str(tmp_path)  # This folder has no Java, so starting Spark would fail.
    follow(page, folder, processes, env)


def anchors(page):
    """Returns the anchors that GitHub makes of the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}


def test_each_link_leads_somewhere_and_the_readme_to_each_page():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []
