"""Which files the globs of a command name."""

import pytest

from icefeed.discovery.paths.globs import GlobMatcher

PATHS = ["a.csv", "day=1/a.csv", "day=1/b.json", "day=2/deep/c.csv", "x[1].csv", "x1.csv"]


@pytest.mark.parametrize("root", ["s3://b/in", "file:///in"])
@pytest.mark.parametrize(
    ("glob", "named"),
    [
        ("a.csv", [0, 1]),
        ("day=1/a.csv", [1]),
        ("day=1", [1, 2]),
        ("day=2/", [3]),
        ("day=*/*.{csv,json}", [1, 2]),
        ("*.json", [2]),
        ("*", [0, 1, 2, 3, 4, 5]),
        ("{root}/a.csv", [0]),
        ("{root}/**/c.csv", [3]),
        (r"x\[1\].csv", [4]),
        ("x[1].csv", [4, 5]),
        ("in", []),
        ("day", []),
    ],
)
def test_what_a_glob_names(root, glob, named):
    matcher = GlobMatcher([glob.replace("{root}", root)], root)
    urls = [f"{root}/{path}" for path in PATHS]
    assert [index for index, url in enumerate(urls) if matcher.matches(url)] == named
    assert all(matcher.hints[0] in urls[index] for index in named)


def test_a_local_path_may_start_at_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = f"file://{tmp_path}/landing"
    matcher = GlobMatcher(["./landing/a"], root)
    assert (matcher.matches(f"{root}/a"), matcher.matches(f"{root}/more/a")) == (True, False)
