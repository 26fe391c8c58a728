"""The guide's DAG and asset, run by Airflow and Dagster themselves."""

import psutil
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from tests.support import pausing
from tests.support.orchestrators import Airflow, Dagster
from tests.support.processes import ROOT, wait_for, wait_until_gone

pytestmark = pytest.mark.long


class Sales:
    """The job that the orchestrators run."""

    def __init__(self, folder):
        self._folder = folder
        self._sent = 0
        (folder / "sales").mkdir()
        self.conf = folder / "sales.conf"
        self.conf.write_text(f"""
            source.file {{ format = csv, path = "{folder}/sales", min_file_age = 0s }}
            source.schema = [{{ name: id, type: int }}, {{ name: customer, type: string }}]
            transform.python = "{pausing.__name__}:pause"
            destination {{ table = sales, warehouse = "{folder}/warehouse" }}
        """)

    def send(self, text):
        self._sent += 1
        (self._folder / "sales" / f"{self._sent}.csv").write_text(text)

    def table(self):
        uri = f"sqlite:///{self._folder}/warehouse/catalog.db"
        return SqlCatalog("icefeed", uri=uri).load_table("default.sales")

    def ids(self):
        return sorted(self.table().scan().to_arrow()["id"].to_pylist())

    def interrupt(self, start, stop):
        """Starts a run, and stops it while a worker is reading. Its processes must all end."""
        (self._folder / "pause").touch()
        started = start()
        wait_for((self._folder / "paused").exists, "the batch")
        worker = psutil.Process(int((self._folder / "paused").read_text()))
        driver = worker.parent()
        family = [driver, *driver.children(recursive=True)]
        stop(started)
        wait_until_gone(family)
        (self._folder / "pause").unlink()


@pytest.fixture
def sales(tmp_path, monkeypatch):
    monkeypatch.setenv(pausing.FOLDER, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return Sales(tmp_path)


def assert_tells_of_the_first_run(summary, sales):
    expected = {
        "table": "icefeed.default.sales",
        "snapshot_id": sales.table().current_snapshot().snapshot_id,
        "rows_loaded": 2,
        "new_fields": [],
        "rows_inserted": None,
    }
    assert summary.items() >= expected.items()
    assert summary["seconds"] > 0


# A file, and what the result then says of it.
TROUBLES = [
    ("id,customer\n3,Initech\nfour,Hooli\n", "rows_rejected", 1),
    ("id,customer,city\n5,Umbrella,Oslo\n", "new_fields", ["city"]),
    ("id\n6\n", "missing_fields", ["customer"]),
]


def test_airflow_runs_the_guides_dag(sales, processes, tmp_path):
    airflow = Airflow(processes, tmp_path / "airflow", sales.conf)
    sales.send("id,customer\n1,Acme\n2,Globex\n")
    airflow.trigger()
    assert airflow.wait() == {"load": "success", "check": "success"}, airflow.log("load")
    assert_tells_of_the_first_run(airflow.xcom("load"), sales)
    assert "batch 1: 1 file, 2 rows" in airflow.log("load")
    assert "pyiceberg" not in airflow.log("load")

    for text, key, value in TROUBLES:
        sales.send(text)
        airflow.trigger()
        assert airflow.wait() == {"load": "success", "check": "failed"}
        assert airflow.xcom("load")[key] == value
        assert str({key: value}) in airflow.log("check")

    sales.send("id,customer\n7,Stark\n")
    sales.interrupt(airflow.trigger, lambda _: airflow.mark_failed())
    assert sales.ids() == [1, 2, 3, 5, 6]
    airflow.trigger()
    assert airflow.wait() == {"load": "success", "check": "success"}
    assert sales.ids() == [1, 2, 3, 5, 6, 7]


def test_dagster_materializes_the_guides_asset(sales, processes, tmp_path):
    dagster = Dagster(processes, tmp_path / "dagster", sales.conf)
    sales.send("id,customer\n1,Acme\n2,Globex\n")
    dagster.materialize().succeed()
    run = dagster.last_run()
    assert run["passed"] is True
    assert_tells_of_the_first_run(run["metadata"], sales)
    assert any(line.startswith("batch 1: 1 file, 2 rows") for line in run["log"])

    for text, key, value in TROUBLES:
        sales.send(text)
        dagster.materialize().succeed()
        run = dagster.last_run()
        assert (run["passed"], run["metadata"][key]) == (False, value)

    def cancel(process):
        psutil.Process(process.pid).terminate()
        process.wait()

    sales.send("id,customer\n7,Stark\n")
    sales.interrupt(dagster.materialize, cancel)
    assert dagster.last_run()["metadata"] is None
    assert sales.ids() == [1, 2, 3, 5, 6]
    dagster.materialize().succeed()
    assert sales.ids() == [1, 2, 3, 5, 6, 7]
