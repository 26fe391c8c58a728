"""Public sample files, through `init` and `preview`, against their known values."""

import base64
import gzip
import json
import math
import os
import re
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow
CORPUS = Path(os.environ.get("ICEFEED_CORPUS", ""))
MANIFEST = json.loads((CORPUS / "manifest.json").read_text()) if CORPUS.name else []
ENTRIES = [entry for entry in MANIFEST if entry["format"] != "s3-notification"]
REFUSED_FILES = {
    "incorrect_map_schema.parquet": "Map keys must be annotated as required",
    "TestOrcFile.testTimestamp.orc": "top-level struct",
}
REFUSED_ROWS = {
    "duckdb_map_of_structs.jsonl": (21, "none of the schema's fields"),
    "int96_from_spark.parquet": (5, "outside the years 1 to 9999"),
    "segment_1665942513921.events.gz.txt": (None, "not valid JSON"),
}


def parsed(text):
    return json.loads(text, parse_float=Decimal)


def expected_rows(entry):
    data = (CORPUS / entry["expected"]).read_bytes()
    text = (gzip.decompress(data) if entry["expected"].endswith(".gz") else data).decode()
    if entry["format"] != "csv":
        return [parsed(line) for line in text.split("\n") if line]
    found = json.loads(text)
    if isinstance(found, list):
        return found
    names = found["columns"] or [f"c{number}" for number in range(len(found["rows"][0]))]
    return [dict(zip(names, row, strict=True)) for row in found["rows"]]


def is_same(got, wanted):
    """Each set of answers has its own spelling for bytes, maps, times and decimals."""
    match got, wanted:
        case str(), {"$hex": digits}:
            return base64.b64decode(got).hex() == digits
        case str(), [*numbers] if all(type(number) is int for number in numbers):
            return base64.b64decode(got) == bytes(numbers)
        case str(), bool():  # A union of types is kept as text.
            return got == json.dumps(wanted)
        case dict(), list():
            pairs = [list(pair.values()) if isinstance(pair, dict) else pair for pair in wanted]
            return is_same(
                got, {key if isinstance(key, str) else json.dumps(key): v for key, v in pairs}
            )
        case dict(), dict():
            return got.keys() == wanted.keys() and all(is_same(got[k], wanted[k]) for k in got)
        case list(), list():
            return len(got) == len(wanted) and all(map(is_same, got, wanted))
        case str(), str() | int() if re.match(r"\d{4,}-\d\d-\d\dT", got):
            return got == wanted or nanos(got) in (
                nanos(wanted) if isinstance(wanted, str) else wanted,
                1000 * wanted,
            )
        case ((str() | int() | Decimal()), (str() | int() | Decimal())) if got != wanted:
            return is_same_number(got, wanted)
    return got == wanted


def nanos(text):
    if text.endswith("+00:00"):
        text = datetime.fromisoformat(text).astimezone(UTC).replace(tzinfo=None).isoformat()
    return int(np.datetime64(text.removesuffix("Z"), "us").astype(int)) * 1000


def is_same_number(got, wanted):
    try:
        one, other = Decimal(got), Decimal(wanted)
    except ArithmeticError:
        return False
    # A float is printed in its own shortest spelling, and expected in a double's.
    is_float = isinstance(got, Decimal) and float(np.float32(got)) == float(other)
    return one == other or is_float or (math.isnan(one) and math.isnan(other))


def declared(entry, rows, draft):
    """CSV as text and JSON as JSON, so that the very values come back."""
    names = {name.lower(): name for row in reversed(rows) for name in reversed(row) if name.strip()}
    kind = "string" if entry["format"] == "csv" else "json"
    fields = [{"name": name, "type": kind} for name in reversed(names.values())] or [
        {"name": "id", "type": kind}
    ]
    path = re.search(r'Rows are the items of "(\w+)"', entry["notes"])
    file = {"format": entry["format"], "path": str(CORPUS / entry["path"])}
    if entry["format"] == "csv":  # What is never guessed at load time.
        drafted = re.search(r'encoding = "(.*)"', draft)
        file |= {"encoding": drafted[1]} if drafted else {}
        file |= {"header": False} if "header = false" in draft else {}
    file |= {"json": {"records_path": path[1]}} if path else {}
    return json.dumps({"source": {"file": file, "schema": fields}, "destination": {"table": "t"}})


@pytest.mark.skipif(not ENTRIES, reason="ICEFEED_CORPUS names no folder")
@pytest.mark.parametrize("entry", ENTRIES or [{"path": ""}], ids=lambda entry: entry["path"])
def test_a_file_gives_its_values_or_a_refusal_that_the_docs_list(icefeed, tmp_path, entry):
    path, conf = CORPUS / entry["path"], tmp_path / "job.conf"
    page = (ROOT / "docs" / "formats.md").read_text()
    if path.name in REFUSED_FILES | REFUSED_ROWS:
        assert f"`{path.name}`" in page
    status, text, log = icefeed("init", path)
    if path.name in REFUSED_FILES:
        assert (status, REFUSED_FILES[path.name] in log) == (1, True)
        return
    if path.name.startswith("duckdb_latin1"):  # Too short to tell, so the user corrects it.
        assert ("Sřren" in log, "`duckdb_latin1.csv`" in page) == (True, True)
        text = text.replace("1250", "1252")
    wanted = expected_rows(entry) if entry["expected"] else None
    refused_row, reason = REFUSED_ROWS.get(path.name, (None, None))
    if refused_row:
        del wanted[refused_row]

    is_text = entry["format"] in ("csv", "json")
    drafts = [text] if entry["rows"] or not is_text else []
    for config in drafts + ([declared(entry, wanted, text)] if is_text else []):
        conf.write_text(config)
        status, out, log = icefeed("preview", conf, "--json")
        assert (status, (reason or "") in log) == (3 if reason else 0, True), log
        rows = [parsed(line) for line in out.split("\n") if line]
    assert len(rows) == entry["rows"] - bool(refused_row)
    for got, row in zip(rows, wanted or (), strict=wanted is not None):
        if entry["format"] == "csv":
            assert {name: text or "" for name, text in got.items()} == row
        elif entry["format"] == "json":
            assert {name: text and parsed(text) for name, text in got.items()} == {
                name: row.get(name) for name in got
            }
        else:
            assert is_same(got, row), (got, row)
