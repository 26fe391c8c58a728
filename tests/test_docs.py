import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.pages import follow
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FOR_NEWCOMERS = ("README", "tutorial")
NEED_JAVA = ("guides", "modes", "delta", "ledger")


@pytest.fixture
def folder():
    """Its path is as long as the one that the pages show, so that their tables stay aligned."""
    with TemporaryDirectory(prefix="") as made:
        yield Path(made).resolve()


def example(page):
    marks = [pytest.mark.long] * (page.stem not in FOR_NEWCOMERS)
    return pytest.param(
        page, id=page.stem, marks=marks + [pytest.mark.jvm] * (page.stem in NEED_JAVA)
    )


@pytest.mark.parametrize("page", [example(p) for p in PAGES if "```console" in p.read_text()])
def test_the_commands_of_a_page_print_what_it_shows(page, folder, processes, tmp_path):
    if page.stem not in FOR_NEWCOMERS:
        shutil.copytree(ROOT / "conf", folder / "conf")
    follow(page, folder, processes, {} if page.stem in NEED_JAVA else {"JAVA_HOME": str(tmp_path)})


def anchors(page):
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
