"""An archive's members load as the same files would from a folder."""

import gzip
import io
import lzma
import stat
import struct
import tarfile
import tracemalloc
import zipfile
import zlib
from dataclasses import replace

import inflate64
import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.archives import members as archives
from icefeed.formats.archives import rules as member_rules
from icefeed.formats.bytes.compression import members
from icefeed.formats.bytes.unpacking import zstd
from icefeed.formats.plan import FormatOptions
from tests.formats.test_compression import tarred, zipped
from tests.support.feed import lines_of
from tests.support.reading import read, schema_of

IDS = schema_of(id="int")
MB = 1024**2
# The numbers of zip's methods that zipfile has no name for.
DEFLATE64 = 9
ZSTD = 93
XZ = 95
each_archive = pytest.mark.parametrize("packed", [zipped, tarred])


def ids(data, *exclude):
    return read(data, IDS, "csv", exclude=exclude).column("id")


def zip_of(method, packed, text):
    """Returns a zip of one member that is already compressed, as `packed`."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a", packed)
    data = bytearray(out.getvalue())
    for at in (8, data.rindex(b"PK\1\2") + 10):
        struct.pack_into("<H4xIII", data, at, method, zlib.crc32(text), len(packed), len(text))
    return bytes(data)


def zipped_with(method, text):
    if method == DEFLATE64:
        deflater = inflate64.Deflater()
        return zip_of(DEFLATE64, deflater.deflate(text) + deflater.flush(), text)
    if method in (ZSTD, XZ):
        return zip_of(method, (zstd if method == ZSTD else lzma).compress(text), text)
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        archive.writestr("a", text)
    return out.getvalue()


@each_archive
@pytest.mark.parametrize(
    "name",
    [
        "out/.ipynb_checkpoints/a-checkpoint.csv",
        "./_temporary/0/part-0.csv",
        "beam-temp-orders-0123abcd/5f0e.csv",
        "out/_a.csv",
        "out/a.csv~",
    ],
)
def test_what_a_folder_hides_does_not_load_and_is_noted(packed, name):
    result = read(packed({"./out/a.csv": "id\n1\n", name: "id\n2\n", ".DS_Store": "x"}), IDS, "csv")
    assert result.column("id") == [1]
    assert result.notes[-2:] == [
        f"hidden or temporary members, not loaded: '{name}'",
        "members without data: '.DS_Store'",
    ]


@each_archive
@pytest.mark.parametrize("pattern", ["b.csv", "*/b.*", "old", "old/", "**/b.csv"])
def test_exclude_names_members_and_their_folders(packed, pattern):
    result = read(
        packed({"a": "id\n1\n", "./old/b.csv": "id\n2\n"}), IDS, "csv", exclude=(pattern,)
    )
    assert result.column("id") == [1]
    assert "excluded members: './old/b.csv'" in result.notes


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("doc/README.txt", "id\n2\n"),
        ("letter.txt", "Dear partner\nhere it is\n"),
        ("a.docx", zipped({"[Content_Types].xml": ""})),
    ],
    ids=["readme", "text", "document"],
)
def test_a_member_that_is_no_data_leads_to_members(name, content):
    data = zipped({"a.csv": "id\n1\n", name: content})
    with pytest.raises(BrokenFile, match=rf"'{name}'.* in source.file.members"):
        ids(data)
    assert ids(data, name) == [1]
    assert read(data, IDS, "csv", members=("*.csv",)).column("id") == [1]


@each_archive
@pytest.mark.parametrize("glob", ["b*.csv", "new", "new/", "*/b.*", "./new/b.csv", "/new/**"])
def test_members_takes_what_its_globs_match_and_notes_the_rest(packed, glob):
    data = packed({"a.csv": "id\n1\n", "./new/b.csv": "id\n2\n"})
    result = read(data, IDS, "csv", members=(glob,))
    assert result.column("id") == [2]
    assert "members outside source.file.members: 'a.csv'" in result.notes


def test_the_members_that_match_still_follow_the_rules_of_a_folder():
    names = ["dt=5/a.csv", "dt=5/.b.csv", "_temporary/c.csv", "old.csv"]
    data = zipped({name: f"id\n{id_}\n" for id_, name in enumerate(names)})
    schema = schema_of(id="int", dt="int")
    result = read(data, schema, "csv", members=("*.csv",), exclude=("old*",))
    assert result.rows == [{"id": 0, "dt": 5}]
    with pytest.raises(BrokenFile, match="a table of Delta"):
        read(zipped({"a.csv": "id\n1\n", "_delta_log/0.json": "{}"}), IDS, "csv", members=("a*",))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ({"a.CSV": "id\n1\n"}, "'a.CSV'"),
        ({"in.zip": zipped({"a.txt": "id\n1\n"})}, "'in.zip/a.txt'"),
        ({".a.csv": "id\n1\n"}, "'.a.csv'"),
        ({}, "it has none"),
    ],
    ids=["other name", "nested", "hidden", "empty"],
)
def test_an_archive_fails_in_which_no_member_matches(content, named):
    with pytest.raises(BrokenFile, match=rf"members takes none of its members \({named}\)"):
        read(zipped(content), IDS, "csv", members=("*.csv", "*.zip"))


def test_members_reaches_into_an_inner_archive_and_spares_other_files():
    data = tarred({"in.zip": zipped({"a.csv": "id\n1\n", "README": "Hi"})})
    assert read(data, IDS, "csv", members=("*.zip", "*.csv")).column("id") == [1]
    assert read(gzip.compress(b"id\n2\n"), IDS, "csv", members=("x",)).column("id") == [2]


def test_an_archive_of_which_nothing_loads_says_so():
    with pytest.raises(BrokenFile, match=r"only hidden or temporary members \('_out/a.csv'\)"):
        ids(zipped({"_out/a.csv": "id\n1\n"}))
    result = read(zipped({"a.csv": "id\n1\n"}), IDS, "csv", exclude=("*.csv",))
    assert result.notes[-1].startswith("archive not loaded: source.file.exclude")


@pytest.mark.parametrize(
    ("log", "message", "exclude", "left"),
    [
        ("t/_delta_log/0.json", "a table of Delta", "t", [1]),
        ("t/_spark_metadata/0", "which parts Spark has committed", "_spark_metadata", [1, 2]),
        ("t/_committed_12", "which parts Spark has committed", "_committed_*", [1, 2]),
    ],
)
def test_parts_that_a_log_may_have_replaced_do_not_load(log, message, exclude, left):
    data = tarred({"a": "id\n1\n", "t/dt=1/part-0": "id\n2\n", log: "{}"})
    with pytest.raises(BrokenFile, match=message):
        ids(data)
    assert ids(data, exclude) == left


def test_a_members_folders_fill_fields():
    inner = tarred({"b.csv": "id\n2\n"})
    data = zipped({"dt=1/a.csv": "id\n1\n", "dt=2/shop=x%20y/in.tar": inner, "c.csv": "id\n3\n"})
    result = read(data, schema_of(id="int", dt="int", shop="string"), "csv", name="shop=z/f")
    assert [tuple(row.values()) for row in result.rows] == [
        (1, 1, "z"),
        (2, 2, "x y"),
        (3, None, "z"),
    ]


def test_a_zips_names_are_read_as_windows_and_macos_write_them():
    data = zipped({"to=Z##rich\\": "", "to=Z##rich\\a": "id\n1\n", "o\\.git\\b": "id\n2\n"})
    result = read(data.replace(b"##", "ü".encode()), schema_of(id="int", to="string"), "csv")
    assert result.rows == [{"id": 1, "to": "Zürich"}]


def test_two_versions_of_a_member_do_not_both_load():
    with pytest.raises(BrokenFile, match=r"holds './a' twice"):
        ids(tarred({"a": "id\n1\n", "./a": "id\n1\n2\n"}))
    assert ids(tarred({"x": zipped({"a": "id\n1\n"}), "y": zipped({"a": "id\n2\n"})})) == [1, 2]


def test_joined_zips_do_not_pass_for_the_last():
    with pytest.raises(BrokenFile, match="several archives were joined"):
        ids(zipped({"a": "id\n1\n"}) + zipped({"b": "id\n2\n"}))


def test_the_target_of_a_link_in_a_zip_is_no_row():
    link = zipfile.ZipInfo("latest")
    link.external_attr = stat.S_IFLNK << 16
    data = zipped({"a": "id\n1\n", link: "7"})
    with pytest.raises(BrokenFile, match="'latest' in it is a link; name it in"):
        ids(data)
    assert ids(data, "latest") == [1]


@pytest.mark.parametrize("method", [DEFLATE64, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, ZSTD, XZ])
def test_each_method_of_zip_loads_and_is_checked(method):
    data = zipped_with(method, lines_of(range(9000)).encode())
    assert read(data, IDS, "json").column("id") == list(range(9000))
    for at in (60, len(data) // 2, data.rindex(b"PK\1\2") + 16):
        with pytest.raises(BrokenFile, match="the zip data is"):
            read(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], IDS, "json")


def test_a_member_is_not_unpacked_at_once():
    data = zipped_with(zipfile.ZIP_BZIP2, bytes(20 * MB))
    tracemalloc.start()
    try:
        next(members(io.BytesIO(data), FormatOptions("csv"))).source.read(1000)
        assert tracemalloc.get_traced_memory()[1] < 10 * MB
    finally:
        tracemalloc.stop()


def test_a_tar_of_the_old_style_loads():
    data = bytearray(tarred({"a.csv": "id\n1\n"}, format=tarfile.USTAR_FORMAT))
    data[257:512] = bytes(255)
    data[148:156] = b"%06o\0 " % (sum(data[:148]) + 8 * 32 + sum(data[156:512]))
    assert ids(gzip.compress(data)) == [1]
    assert ids(tar_header(b"V") + data) == [1]


def tar_header(type_, content=b""):
    entry = tarfile.TarInfo("x")
    entry.type = type_
    entry.size = len(content)
    return entry.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % 512)


def global_header(number):
    return tarfile.TarInfo.create_pax_global_header({f"k{number}": "v" * 300_000})


@pytest.mark.parametrize(
    "start",
    [
        lambda: tar_header(tarfile.GNUTYPE_LONGNAME, b"x" * 2 * MB),
        lambda: tarred({"a": ""})[:512] + tar_header(tarfile.XHDTYPE, b"x" * 2 * MB),
        lambda: tar_header(tarfile.GNUTYPE_LONGNAME) * 1500,
        lambda: b"".join(global_header(n) + tar_header(tarfile.DIRTYPE) for n in range(5)),
    ],
    ids=["name", "pax", "chain", "global"],
)
def test_a_long_header_of_a_tar_is_refused(start):
    with pytest.raises(BrokenFile, match="a header in the tar archive is longer than 1 MB"):
        ids(start() + tarred({"b": "id\n1\n"}))


@each_archive
@pytest.mark.parametrize(("limit", "most"), [("MOST_MEMBERS", 20), ("MOST_INDEX_BYTES", 2000)])
def test_too_many_members_are_refused(packed, limit, most, monkeypatch):
    for module in (archives, member_rules):
        monkeypatch.setattr(module, limit, most)
    files = {f"{number:0100}": "" for number in range(30)}
    with pytest.raises(BrokenFile, match="members, or an index of over"):
        ids(packed(files))
    assert ids(packed({"a": "id\n" + "1\n" * 3000})) == [1] * 3000


def test_a_large_window_is_refused_with_its_remedy():
    data = bytearray(lzma.compress(b"id\n1\n"))
    assert ids(bytes(data)) == [1]
    data[16] = 36  # A dictionary of 1 GB.
    data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
    with pytest.raises(BrokenFile, match=r"Memory usage limit.* dictionary of at most 128 MB"):
        ids(bytes(data))


def test_an_archive_of_another_kind_is_named():
    with pytest.raises(BrokenFile, match="packed with 7-Zip"):
        ids(b"7z\xbc\xaf\x27\x1c\0\4")


def test_inference_sees_the_members_that_load_and_their_folders(feed):
    feed.write("a", zipped({"dt=5/a": '{"id":1}', "b.tmp": '{"other":1}'}))
    feed.set("source.schema = infer").run()
    assert feed.iceberg().scan().to_arrow().to_pylist() == [{"id": 1, "dt": 5}]


def test_a_reject_without_text_is_not_lost_when_its_member_is_excluded():
    data = zipped({"a": '{"id":1}', "b": '{"id":"x"}'})
    kept = [replace(stored, member="b") for stored in read(data, IDS, "json").kept(with_text=False)]
    assert read(data, schema_of(id="string"), "json", kept=kept).column("id") == ["x"]
    with pytest.raises(BrokenFile, match="now passed over; use `icefeed reload`"):
        read(data, IDS, "json", kept=kept, exclude=("b",))


def test_a_reject_gets_its_members_folders_again_and_stays_once_that_is_excluded():
    data = zipped({"dt=5/b": '{"id":"x"}'})
    kept = [replace(stored, member="dt=5/b") for stored in read(data, IDS, "json").kept()]
    schema = schema_of(id="string", dt="int")
    assert read(data, schema, "json", kept=kept).rows == [{"id": "x", "dt": 5}]
    again = read(data, schema, "json", kept=kept, exclude=("b",))
    assert (again.rows, again.rejected) == ([], [(1, "id")])
