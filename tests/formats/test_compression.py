import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib

import cramjam
import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.unpacking import zstd
from tests.support.feed import lines_of
from tests.support.reading import read, schema_of

IDS = schema_of(id="int")


def in_blocks(compress, start=b""):
    """Returns a compressor into Hadoop's blocks of two pieces or, with `start`, snappy-java's."""

    def sized(data):
        return len(data).to_bytes(4) + bytes(data)

    def whole(text):
        pieces = b"".join(sized(compress(piece)) for piece in (text[:5], text[5:]) if piece)
        return (start or len(text).to_bytes(4)) + pieces

    return whole


CODECS = {
    "gzip": gzip.compress,
    "zstd": zstd.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "deflate": zlib.compress,
    "deflate, fast": lambda text: zlib.compress(text, 1),
    "deflate, level 5": lambda text: zlib.compress(text, 5),
    "LZ4": lambda text: bytes(cramjam.lz4.compress(text)),
    "Snappy": lambda text: bytes(cramjam.snappy.compress(text)),
    "Hadoop, Snappy": in_blocks(cramjam.snappy.compress_raw),
    "Hadoop, LZ4": in_blocks(lambda text: cramjam.lz4.compress_block(text, store_size=False)),
}
JAVA_SNAPPY = in_blocks(cramjam.snappy.compress_raw, b"\x82SNAPPY\0\0\0\0\1\0\0\0\1")


def tarred(members, **options):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", **options) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            content = content.encode() if isinstance(content, str) else content
            entry.size = len(content)
            entry.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize("compress", [*CODECS.values(), JAVA_SNAPPY], ids=[*CODECS, "snappy-java"])
def test_compression_is_recognised_by_content_and_may_have_several_members(compress):
    data = b"".join(
        map(compress, (b'{"id":1}\n{"id"', b"", b":2}\n", lines_of([3] * 10**5).encode()))
    )
    assert read(data, IDS, "json", name="events.txt").column("id") == [1, 2, *[3] * 10**5]
    assert read(compress(b""), IDS, "json").rows == []


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("x^id\na^1\n", None),
        ("x\1id\né\x011\n", None),
        ("id\n1\n", "utf-16-be"),
        ("id\n1\n", "utf-32-be"),
    ],
)
def test_text_that_begins_like_a_compression_is_text(text, encoding):
    schema = schema_of(id="int", x="string")
    data = text.encode(encoding or "utf-8")
    assert read(data, schema, "csv", encoding=encoding).column("id") == [1]


@pytest.mark.parametrize("format_", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_no_cut_damaged_or_joined_tar_passes_for_a_shorter_one(format_):
    whole = tarred({"a": lines_of(range(100)), "b" * 200: lines_of([100])}, format=format_)
    assert read(whole, IDS, "json").column("id") == list(range(101))
    cut = [whole[:length] for length in range(384, len(whole.rstrip(b"\0")), 128)]
    spoilt = whole[:2048] + b"x" + whole[2049:]
    for data in [*cut, spoilt, whole * 2, gzip.compress(whole)[:-4]]:
        with pytest.raises(BrokenFile, match=r"data is|several tar archives"):
            read(data, IDS, "json")


@pytest.mark.parametrize("codec", [*CODECS, "zip"])
def test_no_cut_or_damaged_file_passes_for_a_shorter_one(codec):
    text = lines_of(range(300)).encode()
    whole = zipped({"a": text}) if codec == "zip" else CODECS[codec](text)
    damaged = [whole[:length] for length in range(12, len(whole), 7)]
    if codec != "zip":
        damaged.append(whole + b"?" + whole[1:])
    codec = codec.partition(",")[0]
    for data in damaged:
        with pytest.raises(BrokenFile, match=f"the {codec} data is"):
            read(data, IDS, "json")


@pytest.mark.parametrize("packed", [zipped, tarred, lambda files: gzip.compress(tarred(files))])
def test_an_archives_members_load_as_one_file_each_with_its_own_header(packed):
    members = {
        "a.csv": "id,x\n1,a\n",
        "more/": "",
        "more/b.csv.gz": gzip.compress(b"x;id\nb;2\nc;three\n"),
        "__MACOSX/._a.csv": "\0\5",
    }
    result = read(packed(members), IDS, "csv")
    assert (result.column("id"), result.rejected) == ([1, 2], [(3, "id")])
    assert result.members == ["more/b.csv.gz"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped({"[Content_Types].xml": ""}), "spreadsheet .* source.file.format = xlsx"),
        (zipped({"a": "id\n1", "b": "\0\0\0\0\0"}), "in 'b', it is binary"),
        (gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"")))), "more than 3 times"),
        (b"PAR1\x15\x04", "it is parquet, not text; set source.file.format"),
        ("id\n1\n".encode("utf-16")[:-1], "is cut off"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_says_why(data, message):
    with pytest.raises(BrokenFile, match=message):
        read(data, IDS, "csv")
