"""What a feed needs of any store, and what is special to local folders and to S3."""

import errno
import fcntl
import os
import random
import resource
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import pytest

from icefeed.clouds.aws.access import AwsAccess, from_s3a, s3a_options
from icefeed.clouds.stores import store_for
from icefeed.errors import (
    BrokenFile,
    FileDenied,
    FileGone,
    FileOverwritten,
    IcefeedError,
    NoBucket,
    TransientError,
)
from icefeed.storage.files import SourceFile, canonical
from icefeed.storage.store import FileInUse, NoSuchPath, write_file
from tests.support.processes import free_port
from tests.support.sftp import openssh, sftp

__all__ = ["openssh", "sftp"]

NAMES = ["a b+c.csv", "x[1].csv", "10:47.csv", "100%.csv", "é.csv", "dt=1/f.csv", "%41?#.csv"]


@dataclass
class Place:
    """A folder in a store."""

    root: str
    store: object

    def put(self, name, content=b"data"):
        url = f"{self.root}/{name}"
        draft = self.store.draft(url)
        draft.write_bytes(content)
        self.store.publish(draft, url)

    def files(self, below=""):
        return list(self.store.list(self.root + below, lambda _: True))


@pytest.fixture(
    params=[
        "local",
        "sftp",
        pytest.param("openssh", marks=pytest.mark.long),
        pytest.param("s3", marks=pytest.mark.slow),
        *(pytest.param(cloud, marks=pytest.mark.long) for cloud in ("gcs", "azure")),
    ]
)
def place(request, tmp_path):
    if request.param == "local":
        return Place(canonical(str(tmp_path)), store_for(str(tmp_path), AwsAccess()))
    if request.param in ("sftp", "openssh"):
        server = request.getfixturevalue(request.param)
        return Place(server.url(server.new_folder()), server.store())
    if request.param == "s3":
        root = f"s3://{request.getfixturevalue('bucket')}/in"
        return Place(root, store_for(root, AwsAccess(request.getfixturevalue("moto"))))
    cloud = request.getfixturevalue(request.param)
    root = f"{cloud.new_bucket()}/in"
    return Place(root, store_for(root, cloud.access))


def test_names_are_taken_as_they_are(place):
    for name in NAMES:
        place.put(name, name.encode())
    found = {}
    for file in place.files():
        with place.store.open(file) as stream:
            found[file.url] = stream.read(99).decode()
    assert found == {f"{place.root}/{name}": name for name in NAMES}


def test_a_path_names_a_folder_or_a_file_but_not_their_siblings(place):
    for name in ("orders/a", "orders_old/b", "one.csv", "one.csv.bak"):
        place.put(name)
    assert [file.name for file in place.files("/orders")] == ["a"]
    assert [file.name for file in place.files("/one.csv")] == ["one.csv"]


def test_a_file_can_be_read_from_an_offset(place):
    place.put("a", b"0123456789")
    with place.store.open(place.files()[0], offset=7) as stream:
        assert stream.read(99) == b"789"


def test_only_the_version_that_was_found_is_read(place):
    place.put("a")
    (file,) = place.files()
    place.put("a", b"other data")
    with pytest.raises(FileGone, match="changed"), place.store.open(file):
        pass
    place.store.delete(file.url)
    with pytest.raises(FileGone, match="deleted"), place.store.open(file):
        pass


def test_a_listing_resumes_after_a_name_and_folders_are_listed(place):
    for name in ("a", "b/1", "b/c/2", "d e/3", "f"):
        place.put(name)
    rest = place.store.list(place.root, lambda _: True, after=f"{place.root}/b/1")
    assert sorted(file.name for file in rest) == ["2", "3", "f"]
    assert sorted(place.store.folders(place.root)) == ["b", "d e"]


@pytest.mark.parametrize("size", [0, 1, 2 * 1024**2, 9 * 1024**2 + 1])
def test_a_file_of_any_size_is_described_read_and_copied(place, size):
    content = random.Random(size).randbytes(size)
    place.put("a", content)
    store = place.store
    (file,) = place.files()
    assert store.describe(file.url).identity == file.identity
    with store.open(file) as stream:
        assert b"".join(iter(lambda: stream.read(10**6), b"")) == content
    url = f"{place.root}/b"
    store.copy(file, url)
    assert store.read(url) == content
    if size:
        assert store.read(url, size // 2, size) == content[size // 2 :]
        assert store.checksum(file) == store.checksum(store.describe(url)) is not None


@pytest.mark.parametrize("is_late", [False, True])
def test_only_the_version_that_was_found_is_copied_or_removed(place, at, is_late):
    place.put("a")
    (file,) = place.files()
    if is_late:
        at("before_removal", lambda: place.put("a", b"other data"))
    else:
        place.put("a", b"other data")
    with pytest.raises(FileOverwritten):
        place.store.remove(file)
    with pytest.raises(FileOverwritten):
        place.store.copy(file, f"{place.root}/b")
    (other,) = place.files()
    place.store.remove(other)
    assert place.files() == []


@pytest.mark.parametrize("size", [0, 1, 5 * 1024**2])
def test_a_copy_is_made_only_where_nothing_is(place, size):
    place.put("a", b"a" * size)
    (file,) = place.files()
    place.put("taken", b"other data")
    assert place.store.copy(file, f"{place.root}/taken") is False
    assert place.store.read(f"{place.root}/taken") == b"other data"
    assert place.store.copy(file, f"{place.root}/free") is True
    assert sorted(file.name for file in place.files()) == ["a", "free", "taken"]


def test_of_many_copies_to_one_name_exactly_one_is_made(place):
    for number in range(8):
        place.put(str(number), str(number).encode() * 100_000)
    files = place.files()
    url = f"{place.root}/copy"
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(lambda file: place.store.copy(file, url), files))
    (winner,) = compress(files, made)
    assert place.store.read(url) == place.store.read(winner.url)
    assert len(place.files()) == 9


@pytest.mark.parametrize("size", [1, 3 * 1024**2])
def test_a_copy_on_s3_keeps_the_metadata_and_the_tags(s3, moto, bucket, size):
    details = {"ContentType": "text/csv", "Metadata": {"from": "shop"}}
    s3.put_object(Bucket=bucket, Key="a", Body=b"a" * size, Tagging="team=x%20y", **details)
    store = store_for("s3://", AwsAccess(moto))
    for _ in range(2):
        store.copy(store.describe(f"s3://{bucket}/a"), f"s3://{bucket}/b")
    copy = s3.head_object(Bucket=bucket, Key="b")
    assert {key: copy[key] for key in details} == details
    tags = s3.get_object_tagging(Bucket=bucket, Key="b")["TagSet"]
    assert tags == [{"Key": "team", "Value": "x y"}]
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=bucket)


def failing(number):
    def fail(*_arguments, **_options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def folder(tmp_path):
    return Place(canonical(str(tmp_path)), store_for(str(tmp_path), AwsAccess()))


def test_a_disk_without_hard_links_overwrites_no_copy_either(folder, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    folder.put("a", b"first")
    folder.put("b", b"second")
    files = sorted(folder.files(), key=lambda file: file.url)
    assert [folder.store.copy(file, f"{folder.root}/c") for file in files] == [True, False]
    assert (folder.store.read(f"{folder.root}/c"), len(folder.files())) == (b"first", 3)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of writers")
@pytest.mark.parametrize("may_take_a_lease", [True, False])
def test_a_file_that_a_writer_opens_at_the_last_moment_is_not_removed(
    folder, tmp_path, at, monkeypatch, may_take_a_lease
):
    if not may_take_a_lease:  # As for another user's file.
        monkeypatch.setattr(fcntl, "fcntl", failing(errno.EACCES))
    folder.put("a")
    (file,) = folder.files()
    with ExitStack() as writers:
        at("before_removal", lambda: writers.enter_context((tmp_path / "a").open("ab")))
        with pytest.raises(FileInUse):
            folder.store.remove(file)
    assert folder.files() == [file]
    with (tmp_path / "a").open("rb"):
        folder.store.remove(file)
    assert folder.files() == []


def test_content_that_comes_between_two_writes_during_a_removal_is_kept(
    folder, tmp_path, at, monkeypatch
):
    def write_again(_path):
        folder.put("a", b"the third")
        return False

    folder.put("a")
    (file,) = folder.files()
    at("before_removal", lambda: folder.put("a", b"second"))
    monkeypatch.setattr("icefeed.storage.writers.has_writer", write_again)
    with pytest.raises(IcefeedError, match="written twice"):
        folder.store.remove(file)
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {b"second", b"the third"}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a device that is full")
def test_a_full_temporary_folder_is_named_and_not_the_file(place):
    place.put("a")
    with (
        pytest.raises(IcefeedError, match=f"temporary file in {tempfile.gettempdir()}.*TMPDIR"),
        place.store.open(place.files()[0]) as stream,
    ):
        Path("/dev/full").write_bytes(stream.read(9))


def test_a_full_archive_is_named_and_not_the_file(folder, tmp_path):
    folder.put("in/a", b"a" * 3 * 1024**2)
    (file,) = folder.files()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * 1024**2, before[1]))
    try:
        with pytest.raises(IcefeedError, match=f"done/a: .* Free some space in {tmp_path}/done"):
            folder.store.copy(file, f"{folder.root}/done/a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert folder.files() == [file]


def test_a_read_only_folder_is_not_said_to_be_full(folder, tmp_path, monkeypatch):
    tmp_path.chmod(0o555)
    if os.geteuid() == 0:  # Root may write anywhere.
        monkeypatch.setattr(os, "access", lambda _path, _mode: False)
    with pytest.raises(IcefeedError, match=f"{tmp_path}: it is read-only"):
        write_file(folder.store, f"{folder.root}/a", b"data")


def test_a_local_file_that_grows_while_it_is_read_is_gone(folder, tmp_path):
    folder.put("a")
    with pytest.raises(FileGone), folder.store.open(folder.files()[0]):
        (tmp_path / "a").write_text("more than before")


def test_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "a").write_text("x")
    for name, target in {"a": "../a", "up": ".", "nowhere": "missing", "self": "self"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    os.mkfifo(tmp_path / "in" / "pipe")
    place = Place(canonical(str(tmp_path / "in")), store_for(str(tmp_path), AwsAccess()))
    assert [file.url for file in place.files()] == [f"{place.root}/a"]


def test_folder_markers_are_not_files_and_odd_keys_are(s3, moto, bucket):
    for key in ("in/", "in/sub/", "in/a//b"):
        s3.put_object(Bucket=bucket, Key=key)
    place = Place(f"s3://{bucket}/in", store_for("s3://", AwsAccess(moto)))
    assert [file.url for file in place.files()] == [f"{place.root}/a//b"]


def test_a_missing_source_is_a_clear_error(tmp_path, moto):
    for root, message in (
        (f"{tmp_path}/no", "/no does not exist"),
        ("s3://no/p", "bucket does not"),
    ):
        with pytest.raises(IcefeedError, match=message) as raised:
            Place(root, store_for(root, AwsAccess(moto))).files()
        assert type(raised.value) in (NoSuchPath, NoBucket)


def test_an_endpoint_that_is_down_is_a_transient_fault():
    store = store_for("s3://", AwsAccess(f"http://127.0.0.1:{free_port()}"))
    with pytest.raises(TransientError, match="Could not connect"):
        Place("s3://b/p", store).files()


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("SlowDown", TransientError),
        ("ExpiredToken", TransientError),
        ("AccessDenied", FileDenied),
        ("InvalidAccessKeyId", FileDenied),
    ],
)
def test_s3s_own_trouble_is_never_taken_for_a_broken_file(gateway, code, kind):
    gateway.refuse = lambda _: code
    store = store_for("s3://", AwsAccess(gateway.endpoint))
    with pytest.raises(kind), store.open(SourceFile("s3://b/k", 1, 0, "e")):
        pass


def test_a_replaced_object_is_read_at_its_version_if_it_has_one(s3, moto, bucket):
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    store = store_for("s3://", AwsAccess(moto))
    version = s3.put_object(Bucket=bucket, Key="a", Body="old")["VersionId"]
    s3.put_object(Bucket=bucket, Key="a", Body="newer")
    old = store.describe(f"s3://{bucket}/a", version)
    with store.open(old, offset=1) as stream:
        assert (old.size, stream.read(9)) == (3, b"ld")
    s3.delete_object(Bucket=bucket, Key="a", VersionId=version)
    with pytest.raises(FileGone, match="deleted"), store.open(old):
        pass
    s3.put_object(Bucket=bucket, Key="a", Body="old")
    with store.open(old) as stream:
        assert stream.read(9) == b"old"


def test_an_object_is_never_cut_to_an_announced_size(s3, moto, bucket):
    s3.put_object(Bucket=bucket, Key="a", Body="1\n2\n3\n")
    store = store_for("s3://", AwsAccess(moto))
    file = replace(store.describe(f"s3://{bucket}/a"), size=2)
    with pytest.raises(BrokenFile, match="6 bytes, not the 2"), store.open(file):
        pass


def test_spellings_of_one_path_are_one_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spellings = [
        "in",
        "./in/",
        f"{tmp_path}//x/../in",
        f"file:{tmp_path}/in",
        f"file://{tmp_path}/in",
    ]
    assert set(map(canonical, spellings)) == {f"file://{tmp_path}/in"}
    assert canonical("s3a://b/k") == canonical("s3://b/k")
    on_azure = "abfss://box@acct.dfs.core.windows.net/a.blob.b"
    assert canonical("wasbs://box@acct.blob.core.windows.net/a.blob.b") == on_azure


def test_sparks_s3a_settings_are_honoured_and_the_buckets_own_win():
    conf = {
        "spark.hadoop.fs.s3a.bucket.b.endpoint": "minio:9000",
        "spark.hadoop.fs.s3a.endpoint": "other",
        "spark.hadoop.fs.s3a.connection.ssl.enabled": "false",
        "spark.hadoop.fs.s3a.access.key": "id",
        "spark.hadoop.fs.s3a.secret.key": "hunter2",
    }
    access = from_s3a(s3a_options(conf, "b"))
    assert access == AwsAccess("http://minio:9000", None, "id", "hunter2")
    assert "hunter2" not in repr(access)
