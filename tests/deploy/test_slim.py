"""The local engine gives the same results without PySpark and pandas, and asks for them by name."""

import json
import os
import re
import shutil
import sys
import tomllib
from datetime import UTC, date, datetime
from functools import partial

import pandas as pd
import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from tests.support import command_lines
from tests.support.manifests import path_of_the_system
from tests.support.processes import ROOT, Processes
from tests.support.writing import avro, avro_record, written

NANOS = 1_767_603_600_123_456_789
AS_TEXT = "2026-01-05T09:00:00.123456789"
IN_MICROS = datetime(2026, 1, 5, 9, 0, 0, 123456, UTC)
FEEDS = """
source { file.min_file_age = 0s, timezone = "America/New_York" }
destination.lineage = true
feeds {
  parquet { source.file { format = parquet, path = parquet }, destination.table = parquet }
  orc {
    source.file { format = orc, path = orc }
    source.schema = [{ name: id, type: int }, { name: at, type: timestamp }]
    destination { table = orc, mode = history, keys = [id], order_by = at }
  }
  avro {
    source.file { format = avro, path = avro }
    source.schema = [{ name: id, type: int }, { name: at, type: timestamp }]
    destination { table = avro, partitions = ["hour(at)"] }
  }
  csv {
    source.file { format = csv, path = csv }
    source.schema = [
      { name: id, type: int }, { name: at, type: timestamp }, { name: day, type: date }
    ]
    transform.where = "day > DATE '2026-01-01'"
    destination { table = csv, mode = upsert, keys = [id], order_by = at }
  }
}
"""
ONE_FEED = "source { file { format = csv, path = csv }, schema = infer }\ndestination.table = t\n"


@pytest.fixture(scope="module")
def slim_python(tmp_path_factory):
    """Runs the docs' command in a copy of the project, and gives the Python that it makes."""
    folder = tmp_path_factory.mktemp("slim")
    shutil.copytree(ROOT / "app", folder / "app")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    page = (ROOT / "docs" / "engines.md").read_text()
    command = re.search(r"## A slim install.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    env = {"PATH": path_of_the_system(), "PYTHONPATH": ""}
    with Processes(folder) as processes:
        processes.start("bash", "-ec", command, cwd=folder, env=env).succeed(seconds=800)
    yield folder / ".venv" / "bin" / "python"
    shutil.rmtree(folder)


@pytest.fixture
def run(request, processes, tmp_path):
    """Returns a function that runs command lines in one process, and gives what each one did.

    The install is `full`, `slim`, or the full one with PySpark and pandas `hidden`.
    """
    python, env = sys.executable, {}
    if request.param == "hidden":
        env = {"PYTHONPATH": f"{ROOT}/tests/support/slim{os.pathsep}{ROOT}/app"}
    elif request.param == "slim":
        python, env = request.getfixturevalue("slim_python"), {"PYTHONPATH": ""}
    return partial(run_with, processes, python, env, tmp_path)


def run_with(processes, python, env, folder, *lines):
    driver = processes.start(python, "-P", command_lines.__file__, *lines, cwd=folder, env=env)
    return json.loads(driver.succeed().out)


def installs(*further):
    long = (pytest.param(name, marks=pytest.mark.long) for name in further)
    return pytest.mark.parametrize("run", ["hidden", *long], indirect=True)


def write_files(folder):
    """Writes the values for which Arrow would turn to pandas: nanoseconds, zones and periods."""
    at = pa.array([NANOS] * 2, pa.timestamp("ns", "Europe/Berlin"))
    periods = pa.Table.from_pandas(pd.DataFrame({"month": pd.PeriodIndex(["2026-01"], freq="M")}))
    columns = {
        "at": at[:1],
        "wall": pa.array([NANOS], pa.timestamp("ns")),
        "zoned": pa.array([IN_MICROS], pa.timestamp("us", "+05:30")),
        "took": pa.array([1], pa.duration("ns")),
        "time": pa.array([1], pa.time64("ns")),
        "nested": pa.array([[NANOS]], pa.list_(at.type)),
    }
    for name, column in columns.items():
        periods = periods.append_column(name, column)
    ids = [1, 2**40]  # The second is rejected, so its record is spelled out.
    in_avro = avro_record(id="long", at={"type": "long", "logicalType": "timestamp-nanos"})
    files = {
        "parquet": written(periods, "parquet"),
        "orc": written(pa.table({"id": ids, "at": at}), "orc"),
        "avro": avro(in_avro, [{"id": id_, "at": NANOS} for id_ in ids]),
        "csv": b"id,at,day\n1,2026-01-05 04:00:00.123456789,2026-01-05\n1,2026-01-04,2026-01-04\n",
    }
    for format_, data in files.items():
        (folder / format_).mkdir()
        (folder / format_ / f"1.{format_}").write_bytes(data)


@installs("slim", "full")
def test_the_local_engine_loads_and_corrects_the_same_rows(run, tmp_path):
    write_files(tmp_path)
    (tmp_path / "feeds.conf").write_text(FEEDS)
    # Without PySpark, this is not taken for Spark's own conf/.
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "spark-defaults.conf").write_text("spark.master yarn\n")
    (tmp_path / "conf" / "core-site.xml").touch()
    statuses = {
        "init parquet": 0,
        "check feeds.conf --connect": 0,
        "preview feeds.conf --feed default.parquet --json": 0,
        "run feeds.conf --once": 3,
        "status feeds.conf --html status.html": 0,
        "rejects feeds.conf": 0,
        "explain feeds.conf --feed default.orc 1.orc": 0,
        "retry feeds.conf --feed default.orc": 3,
        "undo feeds.conf --feed default.avro 1.avro": 0,
        "reload feeds.conf --feed default.avro 1.avro": 3,
        "rebuild feeds.conf --feed default.csv": 0,
        "maintain feeds.conf --feed default.csv": 0,
        "erase feeds.conf --feed default.csv id 7 --yes": 0,
        "verify feeds.conf": 0,
        "show feeds.conf --feed default.parquet --json": 0,
    }
    printed = {}
    for (line, expected), (status, out, log) in zip(statuses.items(), run(*statuses), strict=True):
        assert status == expected, f"{line}\n{out}{log}"
        printed[line.split()[0]] = out

    catalog = SqlCatalog("icefeed", uri=f"sqlite:///{tmp_path}/warehouse/catalog.db")

    def rows(table, *columns):
        return (
            catalog.load_table(f"default.{table}")
            .scan(selected_fields=columns)
            .to_arrow()
            .to_pylist()
        )

    as_text = {
        "month": "2026-01",
        "at": f"{AS_TEXT}Z",
        "wall": AS_TEXT,
        "took": "1ns",
        "time": "00:00:00.000000001",
        "nested": [f"{AS_TEXT}Z"],
    }
    for command in ("preview", "show"):
        assert json.loads(printed[command]).items() >= as_text.items()
    assert rows("parquet", *as_text, "zoned") == [as_text | {"zoned": IN_MICROS}]
    assert rows("orc", "id", "at") == rows("avro", "id", "at") == [{"id": 1, "at": IN_MICROS}]
    assert rows("csv", "at", "day") == [{"at": IN_MICROS, "day": date(2026, 1, 5)}]
    assert printed["rejects"].count(f'{{"id":{2**40},"at":"{AS_TEXT}Z"}}') == 2


@installs("slim")
def test_whatever_needs_spark_says_why_and_what_to_install(run, tmp_path):
    write_files(tmp_path)
    (tmp_path / "job.conf").write_text(ONE_FEED)
    with_sql = "job.conf --set 'transform.sql=SELECT * FROM batch'"
    on_delta = "job.conf --set destination.format=delta"
    reasons = {
        f"run {with_sql} --once": "transform.sql is set",
        f"preview {with_sql}": "transform.sql is set",
        f"check {with_sql} --connect": "transform.sql is set",
        f"status {on_delta}": "destination.format is delta",
        "run job.conf --set engine=spark": "`engine` says so",
        "sql job.conf 'SELECT 1'": "there is SQL to run",
    }
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pandas, pyspark = (one for one in required if one.startswith(("pandas", "pyspark")))
    advice = f'This Python lacks pyspark and pandas: run `pip install "{pyspark}" "{pandas}"`.'
    for (line, reason), (status, out, log) in zip(reasons.items(), run(*reasons), strict=True):
        said = re.search(rf"Spark is needed, because (.*)\. {re.escape(advice)}", out + log)
        assert said, f"{line}\n{out}{log}"
        assert said[1] == reason
        assert status == (1 if line.startswith("check") else 2), line


@pytest.mark.long
def test_the_advice_installs_what_spark_needs(slim_python, processes, tmp_path):
    write_files(tmp_path)
    (tmp_path / "job.conf").write_text(f"{ONE_FEED}engine = spark")
    added = tmp_path / "added"  # So that the install stays slim for the other tests.
    env = {"PATH": f"{slim_python.parent}{os.pathsep}{path_of_the_system()}"}
    env["PYTHONPATH"] = str(added)
    check = partial(run_with, processes, slim_python, env, tmp_path, "check job.conf --connect")

    ((_, out, log),) = check()
    advice = re.search(r"run `(pip install .*?)`", out + log)[1]
    processes.start("bash", "-ec", f"{advice} --target {added}", env=env).succeed(seconds=800)
    ((status, out, log),) = check()
    assert status == 0, out + log
    assert "engine: Spark" in out
    shutil.rmtree(added)
