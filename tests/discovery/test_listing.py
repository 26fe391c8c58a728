"""Which files a listing finds, and in which order and batches it deals them out."""

import os
from bisect import bisect_right, insort
from types import SimpleNamespace

import pytest

from icefeed.config.settings import FileSettings
from icefeed.discovery.candidates import BatchLimit
from icefeed.discovery.listing import Listing
from icefeed.discovery.paths.folder import Folder
from icefeed.storage.files import SourceFile
from icefeed.storage.local import LocalStore

DAY = 86400


class Landing:
    """A local folder, with a clock that the test moves."""

    def __init__(self, path):
        self.path = path
        self.now = 100.0 * DAY

    def put(self, name, age=60, size=1):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x" * size)
        os.utime(file, (self.now - age, self.now - age))

    def selected(self, below="", exclude=()):
        folder = Folder(f"{self.path}{below}", exclude)
        urls = (file.url for file in folder.files(LocalStore()))
        return sorted(url.removeprefix(f"file://{self.path}/") for url in urls)

    def listing(self, **options):
        settings = FileSettings.model_validate({"format": "csv", "path": str(self.path), **options})
        folder = Folder(settings.path, settings.exclude)
        return Listing(folder, LocalStore(), settings, lambda: self.now)


@pytest.fixture
def folder(tmp_path):
    return Landing(tmp_path)


def take(listing, files=100, size=100):
    return listing.take(BatchLimit(files, size))


def batches(listing, newest_micros=None, **limits):
    """Lists again, and returns the names of each batch's files."""
    listing.refresh(list, newest_micros)
    names = []
    while candidates := take(listing, **limits):
        names.append([file.name for file in candidates.files])
    return names


def test_hidden_names_are_not_data(folder):
    for name in ("a", "_SUCCESS", ".a.crc", "_temporary/0/b", ".git/c", "_k=1/d", "x_$folder$"):
        folder.put(name)
    assert folder.selected() == ["_k=1/d", "a"]
    assert folder.selected("/_temporary") == ["_temporary/0/b"]


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("/*.csv", ["a.csv"]),
        ("/**/*.csv", ["2025/c.csv", "2026/01/d.csv", "a.csv", "x[1]/e.csv"]),
        ("/*.{csv,json}", ["a.csv", "b.json"]),
        ("/202[6-9]", ["2026/01/d.csv"]),
        ("/202?/*.csv", ["2025/c.csv"]),
        ("/x[1]/*.csv", ["x[1]/e.csv"]),
        ("/a.csv", ["a.csv"]),
    ],
)
def test_a_path_may_end_in_a_glob(folder, glob, expected):
    for name in ("a.csv", "b.json", "2025/c.csv", "2026/01/d.csv", "x[1]/e.csv"):
        folder.put(name)
    assert folder.selected(glob) == expected


@pytest.mark.parametrize(
    ("path", "root"),
    [
        ("s3a://b/in/**/*.csv", "s3://b/in/"),
        ("s3://b/*.csv", "s3://b/"),
        (r"s3://b/x\[1\]/y", "s3://b/x[1]/y"),
        ("s3://b", "s3://b"),
    ],
)
def test_on_s3_only_the_prefix_before_the_glob_is_listed(path, root):
    assert Folder(path, ()).root == root


def test_exclude_takes_names_folders_paths_and_urls(folder):
    for name in ("a", "a.tmp", "x/b.tmp", "x/old/c", "y/d", "x/y/e", "z/f"):
        folder.put(name)
    assert folder.selected(exclude=["*.tmp", "old/", "y/*", f"{folder.path}/z"]) == ["a", "x/y/e"]


def test_excluded_files_are_counted(folder, caplog):
    folder.put("a.part")
    assert batches(folder.listing()) == []
    assert "exclude leaves out 1 file" in caplog.text


def test_both_limits_apply_and_a_batch_has_at_least_one_file(folder):
    for age, (name, size) in enumerate({"e": 1, "d": 1, "c": 1, "b": 50, "a": 4}.items()):
        folder.put(name, age=60 + age, size=size)
    assert batches(folder.listing(), files=2, size=10) == [["a"], ["b"], ["c", "d"], ["e"]]
    assert batches(folder.listing(latest_first="true"), files=2, size=10) == [
        ["e", "d"],
        ["c"],
        ["b"],
        ["a"],
    ]


def test_a_file_must_have_rested_even_if_its_date_is_in_the_future(folder):
    folder.put("fresh", age=1)
    folder.put("future", age=-DAY)
    listing = folder.listing()
    assert batches(listing) == []
    assert listing.seconds_until_ready() == 2
    folder.now += 1
    assert batches(listing) == [["fresh"]]
    folder.now += 1
    assert batches(listing) == [["fresh", "future"]]


def test_the_age_mark_ignores_the_future_and_moves_only_with_the_last_of_a_backlog(folder):
    folder.put("old", age=30 * DAY)
    folder.put("new", age=DAY)
    folder.put("future", age=-300 * DAY)
    listing = folder.listing(max_file_age="7d")
    listing.refresh(list)
    first, last = take(listing, files=1), take(listing, files=1)
    assert (first.newest_micros, last.newest_micros) == (None, (folder.now - DAY) * 1e6)

    listing.refresh(list, last.newest_micros)
    assert {file.name: why for file, why in take(listing).skipped.items()} == {"old": "too_old"}


def test_a_file_does_not_age_out_while_it_waits_for_min_file_age(folder):
    folder.put("waits", age=15)
    folder.put("newest", age=1)
    listing = folder.listing(min_file_age="20s", max_file_age="5s")
    listing.refresh(list)
    folder.now += 30
    listing.refresh(list, take(listing).newest_micros)
    assert [file.name for file in take(listing).files] == ["waits", "newest"]


class Bucket:
    """Counts the requests that S3 would take, at 1,000 keys each."""

    def __init__(self, keys):
        self.files = [SourceFile(f"s3://b/{key}", 1, 0, "e") for key in keys]
        self.requests = 0

    def put(self, key):
        insort(self.files, SourceFile(f"s3://b/{key}", 1, 0, "e"), key=lambda file: file.url)

    def resolve(self, url):
        return url

    def list(self, _root, _enter, after=None):
        rest = self.files[bisect_right(self.files, after or "", key=lambda file: file.url) :]
        self.requests = len(rest) // 1000 + 1
        return iter(rest)


@pytest.mark.parametrize("in_a_folder", [3000, 1, None])
@pytest.mark.parametrize("count", [24_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_by_name_few_old_keys_are_listed_and_a_late_file_waits_for_the_full_listing(
    folder, count, in_a_folder
):
    def key(number):
        return (f"{number // in_a_folder:07}/" if in_a_folder else "") + f"{number:07}"

    def new_keys():
        listing.refresh(lambda files: [file for file in files if file not in known])
        known.update(listing.backlog)
        return [file.url.removeprefix("s3://b/") for file in listing.backlog]

    bucket = Bucket(map(key, range(count)))
    known = set(bucket.files)
    settings = FileSettings.model_validate({"format": "csv", "ordered_by_name": "true"})
    listing = Listing(Folder("s3://b/", ()), bucket, settings, lambda: folder.now)
    assert (new_keys(), bucket.requests) == ([], count // 1000 + 1)
    late = key(5) + "x"
    behind = key(count - 900) + "x"
    fresh = key(count + 5000)
    for new_key in (late, behind, fresh):
        bucket.put(new_key)
    assert new_keys() == [behind, fresh]
    assert bucket.requests < 10
    assert (new_keys(), bucket.requests < 10) == ([], True)
    folder.now += 3600
    assert new_keys() == [late]


def test_by_name_a_late_file_that_is_settling_is_not_lost_from_sight(folder, monkeypatch):
    monkeypatch.setattr("icefeed.discovery.listing.FILES_BEFORE", 1)
    for name in ("1/a", "2/a", "3/a", "4/a"):
        folder.put(name)
    folder.put("1/young", age=0)
    listing = folder.listing(ordered_by_name="true")

    def new_names():
        listing.refresh(lambda files: [file for file in files if file.name not in known])
        return [file.name for file in listing.backlog]

    known = {"a"}
    assert new_names() == []
    folder.now += 5
    assert new_names() == ["young"]
    known.add("young")
    new_names()
    folder.put("1/late")
    folder.put("4/0")
    assert new_names() == ["0"]


def test_by_name_no_new_file_is_missed_where_a_slash_sorts_lowest(folder, monkeypatch):
    def in_azures_order(_root, _enter, after=None):
        files = (SourceFile(f"abfss://b/{key}", 1, 0, "e") for key in keys)
        return (f for f in files if f.url.replace("/", "\0") > (after or "").replace("/", "\0"))

    monkeypatch.setattr("icefeed.discovery.listing.FILES_BEFORE", 1)
    keys = ["day/1", "day-old/1", "day-old/2", "day-old/3"]
    settings = FileSettings.model_validate({"format": "csv", "ordered_by_name": "true"})
    store = SimpleNamespace(resolve=str, list=in_azures_order)
    listing = Listing(Folder("abfss://b/", ()), store, settings, lambda: folder.now)
    listing.refresh(lambda _files: [])
    keys.insert(1, "day/new")
    listing.refresh(lambda files: [file for file in files if file.name == "new"])
    assert [file.name for file in listing.backlog] == ["new"]
