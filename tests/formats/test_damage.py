"""What is read of a typed file is checked against what the file says of itself."""

import io
import json
import random
from decimal import Decimal
from functools import partial

import pandas as pd
import pyarrow as pa
import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.isolation import read_isolated
from tests.support import deadly
from tests.support.reading import read, schema_of
from tests.support.writing import avro, avro_record, written

pytestmark = pytest.mark.slow

SCHEMA = schema_of(id="bigint", text="string")
ROWS = [{"id": n, "text": f"text {n}"} for n in range(60)]
AVRO = partial(
    avro, avro_record(id="long", text="string"), ROWS, sync_interval=200, sync_marker=b"s" * 16
)
FILES = {
    "parquet": written(ROWS, "parquet", row_group_size=20, store_schema=False),
    "parquet with checksums": written(
        ROWS,
        "parquet",
        row_group_size=20,
        store_schema=False,
        write_page_checksum=True,
        use_dictionary=False,
    ),
    "orc": written(ROWS, "orc"),
    "orc with zlib": written(ROWS, "orc", compression="zlib"),
    "avro": AVRO(),
    "avro with snappy": AVRO(codec="snappy"),
}


def flipped(data, bit):
    damaged = bytearray(data)
    damaged[bit // 8] ^= 1 << bit % 8
    return bytes(damaged)


@pytest.mark.parametrize("name", FILES)
def test_with_a_flipped_bit_a_file_gives_all_its_rows_or_fails(name):
    data = FILES[name]
    format_ = name.split()[0]
    failures = 0
    # A file starts with its first page's header, whose type says whether it has rows at all.
    bits = [*range(32, 96), *random.Random(name).sample(range(8 * len(data)), 500)]
    for bit in bits:
        try:
            result = read_isolated(format_, partial(read, flipped(data, bit), SCHEMA, format_))
        except BrokenFile:
            failures += 1
            continue
        assert len(result.rows) + len(result.rejects) == len(ROWS), bit
        if name == "avro with snappy" and bit > 8 * data.index(b"s" * 16):
            assert result.rows == ROWS, bit
    assert 0 < failures < len(bits)


def test_a_file_that_ends_its_reader_fails_alone_under_infer_and_preview(
    icefeed, lone_feed, monkeypatch
):
    monkeypatch.setattr("icefeed.formats.rows.sample._sample_file", deadly.sampled)
    monkeypatch.setattr("icefeed.commands.preview.read_to_spool", deadly.previewed)
    lone_feed.set("source.file.format = orc", "source.schema = infer")
    for name in ("a", "deadly", "z"):
        lone_feed.write(name, written([{"name": name}], "orc"))
    status, out, log = icefeed("preview", lone_feed.conf, "--json")
    assert (status, sorted(json.loads(line)["name"] for line in out.splitlines())) == (
        3,
        ["a", "z"],
    )
    assert "deadly is left out of the sample" in log
    assert "deadly failed: reading it ended the process" in log


@pytest.mark.parametrize("format_", ["parquet", "orc", "avro"])
@pytest.mark.parametrize("first", [ROWS[:9], ROWS[10:20], ROWS])
def test_files_that_were_joined_fail(format_, first):
    with pytest.raises(BrokenFile):
        read(written(first, format_) + written(ROWS[20:30], format_), SCHEMA, format_)


@pytest.mark.parametrize("format_", ["parquet", "orc"])
@pytest.mark.parametrize("type_", ["json", "string"])
def test_a_byte_that_is_not_utf_8_costs_its_row_only(format_, type_):
    names = pa.array([b"Ann", b"Jos\xe9", b"Bob"]).view(pa.string())
    data = written(
        pa.table({"v": pa.StructArray.from_arrays([names], ["name"]), "w": names}), format_
    )
    result = read(data, schema_of(v=type_), format_, new_fields="rescue")
    assert (result.column("v"), result.rejected) == (
        ['{"name":"Ann"}', '{"name":"Bob"}'],
        [(2, "v")],
    )
    assert result.rescued == [{"w": "Ann"}, {"w": "Bob"}]
    again = read(data, schema_of(w="binary"), format_, kept=result.kept())
    assert again.column("w") == [b"Jos\xe9"]


def test_an_avro_decimal_keeps_the_digits_beyond_its_precision():
    plain = avro(
        avro_record(v={"type": "bytes", "logicalType": "decimaX", "precision": 4, "scale": 2}),
        [{"v": (123456).to_bytes(3)}],
    )
    data = plain.replace(b"decimaX", b"decimal")
    assert read(data, schema_of(v="decimal(12,2)"), "avro").column("v") == [Decimal("1234.56")]


def test_a_null_in_place_of_an_avro_record_is_a_reject():
    result = read(avro(["null", avro_record(id="long")], [{"id": 1}, None]), SCHEMA, "avro")
    assert (result.column("id"), result.rejected) == ([1], [(2, None)])


@pytest.mark.parametrize("kind", [pa.list_view, pa.large_list_view])
def test_a_list_view_may_have_a_null(kind):
    data = written(pa.table({"v": pa.array([[1], None, [2, 3]], kind(pa.int8()))}), "parquet")
    assert read(data, schema_of(v="string"), "parquet").column("v") == ["[1]", None, "[2,3]"]


def test_a_period_of_pandas_is_not_its_ordinal():
    data = io.BytesIO()
    pd.DataFrame({"v": pd.PeriodIndex(["2026-01", None], freq="M"), "id": [1, 2]}).to_parquet(data)
    result = read(data.getvalue(), schema_of(v="string"), "parquet")
    assert (result.column("v"), str(result.found.stated_schema.fields[0].type)) == (
        ["2026-01", None],
        "string",
    )


@pytest.mark.parametrize("format_", ["parquet", "orc"])
def test_a_reject_has_the_columns_that_were_not_read_and_is_found_again_without_them(format_):
    rows = [{"id": 2**31 + n if n % 3000 == 7 else n, "other": f"x{n}"} for n in range(9000)]
    data = written(rows, format_)
    first = read(data, schema_of(id="int"), format_)
    assert [json.loads(reject.record.text) for reject in first.rejects] == rows[7::3000]
    assert first.found.unknown_fields == {"other"}
    wide = schema_of(id="bigint", other="string")
    assert read(data, wide, format_, kept=first.kept(with_text=False)).rows == rows[7::3000]
