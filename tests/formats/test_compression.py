import bz2
import gzip
import io
import lzma
import zipfile

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.compression import zstd
from tests.support.feed import lines_of
from tests.support.reading import read, schema_of

IDS = schema_of(id="int")
CODECS = {"gzip": gzip, "zstd": zstd, "bzip2": bz2, "xz": lzma}


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize("codec", CODECS)
def test_compression_is_recognised_by_content_and_may_have_several_members(codec):
    data = b"".join(map(CODECS[codec].compress, (b'{"id":1}\n{"id"', b"", b":2}\n")))
    assert read(data, IDS, "json", name="events.txt").column("id") == [1, 2]


@pytest.mark.parametrize("codec", [*CODECS, "zip"])
def test_no_cut_or_damaged_file_passes_for_a_shorter_one(codec):
    text = lines_of(range(300)).encode()
    whole = zipped({"a": text}) if codec == "zip" else CODECS[codec].compress(text)
    damaged = [whole[:length] for length in range(12, len(whole), 7)]
    damaged += [whole + b"x" + whole[1:]] * (codec != "zip")
    for data in damaged:
        with pytest.raises(BrokenFile, match=f"the {codec} data is"):
            read(data, IDS, "json")


def test_a_zips_members_load_as_one_file_each_with_its_own_header():
    members = {
        "a.csv": "id,x\n1,a\n",
        "more/": "",
        "more/b.csv.gz": gzip.compress(b"x;id\nb;2\nc;three\n"),
        "__MACOSX/._a.csv": "\0\5",
    }
    result = read(zipped(members), IDS, "csv")
    assert (result.column("id"), result.rejected) == ([1, 2], [(3, "id")])
    assert result.members == ["more/b.csv.gz"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped({"[Content_Types].xml": ""}), "spreadsheet .* save it as CSV"),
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
