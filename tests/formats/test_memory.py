"""A worker's memory does not follow what a small file expands to."""

import gzip
import json
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
import pytest

from tests.formats.test_compression import zipped
from tests.support.processes import ROOT
from tests.support.writing import avro, avro_record, written

pytestmark = pytest.mark.long
MB = 1024**2
GOOD = b'{"id":1}\n'


def repeated(rows, size, format_, small_rows=0, **options):
    """Returns a typed file with `rows` texts of this size, which its dictionary makes small."""
    texts = pa.array(["", *(letter * size for letter in "abcde")])
    picks = np.concatenate([np.zeros(small_rows, "i4"), np.arange(rows, dtype="i4") % 5 + 1])
    if format_ == "parquet":
        table = pa.table({"id": picks, "v": pa.DictionaryArray.from_arrays(picks, texts)})
        return written(table, format_, store_schema=False)
    batch = pa.record_batch({"id": picks[:1000], "v": texts.take(picks[:1000])})
    table = pa.Table.from_batches([batch] * (rows // 1000))
    return written(table, format_, dictionary_key_size_threshold=1.0, stripe_size=2**31 - 1)


def endless_array():
    header = avro(avro_record(v={"type": "array", "items": "null"}), [], sync_marker=b"s" * 16)
    count = b"\x80" * 5 + b"\x40"  # 2**40
    return header + b"\x02\x0e" + count + b"\0" + b"s" * 16


def deflated_zeros():
    header = avro(avro_record(v="string"), [], sync_marker=b"s" * 16, codec="deflate")
    packer = zlib.compressobj(1, wbits=-15)
    block = b"".join(packer.compress(bytes(MB)) for _ in range(1100)) + packer.flush()
    size = 2 * len(block)
    # A varint of four bytes, of which all but the last have their top bit set.
    length = bytes([*(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14)), size >> 21 & 0x7F])
    return header + b"\x02" + length + block + b"s" * 16


def zip_of_many(count):
    """Returns a zip whose index lists one member `count` times."""
    archive = zipped({"a": GOOD})
    start, end = archive.index(b"PK\1\2"), archive.index(b"PK\5\6")
    index = archive[start:end] * count
    return (
        archive[:start]
        + index
        + archive[end : end + 12]
        + len(index).to_bytes(4, "little")
        + archive[-6:]
    )


def in_root(content, attributes=b""):
    return b"<all %s>%s</all>" % (attributes, content)


def numbered(pattern, count):
    return b"".join(pattern % number for number in range(count))


ROW = b'<r id="1"/>'
SPACES = b"".join(b' xmlns:a%d="%s"' % (number, b"u" * 2000) for number in range(30))
DEFAULTS = b"<!DOCTYPE all [<!ATTLIST x %s>]>" % numbered(b' a%d CDATA "1"', 100)

# The format, the content, and the rows and rejects that it gives, or None if it fails.
CASES = {
    "commas": ("csv", lambda: b"id,v\n1,a\n" + b"," * (50 * MB) + b"x\n2,b\n", (2, 1)),
    "quotes": ("csv", lambda: b'id,v\n1,a\n2,"' + b'""' * (25 * MB) + b'"\n', None),
    "short rows": ("csv", lambda: b"id,v\n1,a\n" + b"x\n" * 300_000, (1, 300_000)),
    "long array": ("json", lambda: GOOD + b'{"id":1,"x":[' + b"1," * (25 * MB) + b"1]}\n", (1, 1)),
    "array at the limit": ("json", lambda: b'{"v":[' + b"1," * 999_000 + b"1]}\n", (1, 0)),
    "brackets": ("json", lambda: GOOD + b"[" * (60 * MB) + b"\n" + GOOD, (2, 1)),
    "open document": ("json", lambda: b"[{" + b"[" * (60 * MB), None),
    "backslashes": ("json", lambda: b'[{"v":"' + b"\\\\" * (25 * MB) + b'"}]', (1, 0)),
    "bad lines": ("json", lambda: GOOD + b"x\n" * 300_000, (1, 300_000)),
    "dictionary": ("parquet", lambda: repeated(65_536, 20_000, "parquet"), (65_536, 0)),
    "late dictionary": (
        "parquet",
        lambda: repeated(65_536, 20_000, "parquet", 99_000),
        (164_536, 0),
    ),
    "stripe": ("orc", lambda: repeated(2_000_000, 500, "orc"), (2_000_000, 0)),
    "records": (
        "avro",
        lambda: avro(avro_record(v="string"), [{"v": "a" * 100_000}] * 4096, codec="deflate"),
        (4096, 0),
    ),
    "nulls": ("avro", endless_array, None),
    "block": ("avro", deflated_zeros, None),
    "index of a zip": ("json", lambda: zip_of_many(3_000_000), None),
    "index at the limit": ("json", lambda: zip_of_many(700_000), None),
    "members": ("json", lambda: zipped({str(n): GOOD for n in range(10_000)}), (10_000, 0)),
    "attributes": ("xml", lambda: b"<r %s/>" % numbered(b' a%d=""', 4_000_000), None),
    "row of attributes": (
        "xml",
        lambda: b"<r>%s</r>" % (b"<a %s/>" % numbered(b' a%d=""', 30) * 250_000),
        None,
    ),
    "row at the limit": ("xml", lambda: b'<r id="1">%s</r>' % (b"<a>1</a>" * 490_000), (1, 0)),
    "long attribute": ("xml", lambda: b'<r v="%s"/>' % (b"a" * 60 * MB), (1, 0)),
    "namespaces": ("xml", lambda: in_root(ROW * 30_000, SPACES), (30_000, 0)),
    "names": ("xml", lambda: in_root(ROW + numbered(b"<a%d/>", 5_000_000)), None),
    "defaults": ("xml", lambda: DEFAULTS + in_root(ROW + b"<x/>" * 45_000), (1, 0)),
    "value after the rows": (
        "xml $.total",
        lambda: in_root(ROW * 1500 + b"<total>%s</total>" % (b"a" * 900_000)),
        (1500, 0),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_small_file_is_read_or_refused_in_under_a_gigabyte(name, tmp_path):
    format_, content, expected = CASES[name]
    path = tmp_path / "f"
    path.write_bytes(gzip.compress(content(), 1))
    command = [sys.executable, "-m", "tests.support.peak", format_, path]
    measured = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert (measured["counts"] and tuple(measured["counts"])) == expected
    assert measured["peak"] < 1024 * MB
