"""The commands, as processes."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import sys
import threading
from urllib.request import urlopen

import psutil
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from tests.support.catalogs import REGION
from tests.support.feed import lines_of
from tests.support.pages import follow
from tests.support.processes import ROOT, free_port


@pytest.mark.parametrize(
    "engine", ["local", pytest.param("Spark", marks=[pytest.mark.long, pytest.mark.jvm])]
)
def test_the_demo_shows_the_rows_and_that_only_the_new_file_loads(processes, tmp_path, engine):
    env = {"JAVA_HOME": str(tmp_path)} if engine == "local" else {}
    script = (ROOT / "conf" / "demo.sh", tmp_path, engine.lower())
    demo = processes.start("bash", *script, env=env).succeed(seconds=600)
    assert f"The engine is {engine}" in demo.log
    for text in ("Café Nord", "tracker-ios", ": 1 file, 1 row, 1 reject", "'twelve' is not"):
        assert text in demo.log
    catalog = SqlCatalog("icefeed", uri=f"sqlite:///{tmp_path}/demo/warehouse/catalog.db")
    orders = catalog.load_table("default.orders")
    assert sorted(orders.scan().to_arrow()["order_id"].to_pylist()) == [1, 2, 3, 4, 5, 6]
    assert orders.location() == f"file://{tmp_path}/demo/warehouse/default/orders"
    noise = [line for line in demo.log.splitlines() if " spark: " in line or "[Stage" in line]
    assert noise == []


@pytest.mark.both_engines
def test_once_on_a_terminal_from_s3_to_s3_with_a_secret_kept(processes, feed, moto, s3, bucket):
    feed.set(f"""
        source.file.path = "s3://{bucket}/in"
        destination.location = "s3://{bucket}/table"
        spark.hadoop.fs.s3a {{ access.key = someone, secret.key = hunter2-secret }}
    """)
    s3.put_object(Bucket=bucket, Key="in/a", Body=lines_of([1, "x"]))
    screen, terminal = pty.openpty()
    shown = []
    watcher = threading.Thread(target=read_terminal, args=(screen, shown))
    watcher.start()
    env = {"AWS_ENDPOINT_URL": moto, "TERM": "xterm"}
    driver = processes.icefeed("run", feed.conf, "--once", env=env, terminal=terminal)
    os.close(terminal)
    status = driver.wait()
    watcher.join()

    text = b"".join(shown).decode()
    assert (status, driver.out) == (3, ""), text
    assert "of 1 files" in text
    assert "through Spark" not in text
    assert "hunter2" not in text
    uri = f"sqlite:///{feed.warehouse}/catalog.db"
    feed.reader = lambda: SqlCatalog("icefeed", uri=uri, **{"s3.endpoint": moto}, **REGION)
    assert (feed.ids(), feed.rejected_ids()) == ([1], ["x"])
    assert feed.iceberg("_files").location() == f"s3://{bucket}/table_files"


def read_terminal(screen, shown):
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while data := stream.read(4096):  # Linux ends a terminal's output with EIO.
            shown.append(data)


@pytest.mark.spark
@pytest.mark.long
def test_a_failure_inside_the_query_ends_the_job_with_its_message_alone(processes, feed):
    feed.upload("a", [1])
    driver = processes.icefeed("run", feed.conf)
    driver.wait_for_log("batch 1")
    feed.sql("ALTER TABLE {t} DROP COLUMN note")
    feed.upload("b", [2])
    assert "The table has no column 'note'" in driver.succeed(status=2).log
    assert "Traceback" not in driver.log
    assert feed.ledger("file") == [("a",)]


@pytest.mark.jvm
@pytest.mark.long
@pytest.mark.parametrize(
    ("whole_group", "status", "message"), [(False, 1, "JVM has ended"), (True, 0, "Stopped.")]
)
def test_a_job_whose_jvm_is_terminated_says_so(processes, lone_feed, whole_group, status, message):
    driver = processes.icefeed("run", lone_feed.in_way("spark").conf)
    lone_feed.upload("a", [1])
    driver.wait_for_log("1 row")
    (jvm,) = psutil.Process(driver.pid).children()
    if whole_group:
        driver.signal_all(signal.SIGTERM)
    else:
        jvm.kill()
    assert message in driver.succeed(status).log
    assert "Traceback" not in driver.log


def test_rows_are_printed_as_utf_8_in_any_locale(processes, lone_feed):
    lone_feed.write("a", '{"note": "é"}')
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "é" in processes.icefeed("preview", lone_feed.conf, env=env).succeed().out


def test_without_java_the_message_says_what_to_install(processes, lone_feed, tmp_path):
    env = {"JAVA_HOME": str(tmp_path)}
    run = processes.icefeed("run", lone_feed.in_way("spark").conf, env=env).succeed(status=1)
    make = processes.start("make", "java", f"PYTHON={sys.executable}", env=env, cwd=ROOT)
    for log in (run.log, make.succeed(status=2).log):
        assert "Install Java 17" in log
        assert "Traceback" not in log


@pytest.mark.jvm
@pytest.mark.long
def test_the_readme_and_the_tutorial_work_from_a_wheel_and_from_git(processes, tmp_path):
    copy = tmp_path / "repository"
    shutil.copytree(ROOT / "app", copy / "app", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "-m", "copy")):
        processes.start(*git, *command, cwd=copy).succeed()
    processes.start("uv", "build", "--wheel", copy, "--out-dir", tmp_path / "dist").succeed()

    readme = ROOT / "README.md"
    install, submit = re.findall(r"```sh\n(.*?)\n```", readme.read_text(), re.DOTALL)[:2]
    for at, package in enumerate([next(tmp_path.glob("dist/*.whl")), f"git+file://{copy}"]):
        (home := tmp_path / f"home{at}").mkdir()
        line = install.removesuffix(".") + str(package)
        processes.start("bash", "-ec", line, cwd=home).succeed(seconds=800)
        env = {"PATH": f"{home}/.venv/bin:/usr/local/bin:/usr/bin:/bin", "PYTHONPATH": ""}
        follow(readme, home, processes, env)
        (home / "landing" / "later.csv").write_text("order_id\n3\n")
        log = processes.start("bash", "-ec", submit, cwd=home, env=env).succeed().log
        assert "The engine is Spark" in log
        assert "batch 2: 1 file (1 lacking a field), 1 row" in log
        (empty := home / "tutorial").mkdir()
        follow(ROOT / "docs" / "tutorial.md", empty, processes, env)
        shutil.rmtree(home)


@pytest.mark.both_engines
def test_a_lost_catalog_is_refused_until_the_tables_are_adopted(processes, feed):
    feed.upload("a", [1])
    processes.icefeed("run", feed.conf, "--once").succeed()
    (feed.warehouse / "catalog.db").unlink()
    feed.upload("b", [2])
    for _ in range(2):  # The first leaves an empty catalog behind.
        log = processes.icefeed("run", feed.conf, "--once").succeed(1).log
        assert f"adopt {feed.conf} --tables" in log
    processes.icefeed("adopt", feed.conf, "--tables").succeed()
    processes.icefeed("run", feed.conf, "--once").succeed()
    assert feed.ids() == [1, 2]


@pytest.mark.jvm
@pytest.mark.long
def test_sparks_own_defaults_count_and_a_quiet_run_prints_nothing(processes, lone_feed, tmp_path):
    (tmp_path / "spark-defaults.conf").write_text("spark.driver.memory 1234m\n")
    env = {"SPARK_CONF_DIR": str(tmp_path), "LOG_LEVEL": "WARNING", "JAVA_TOOL_OPTIONS": ""}
    secrets = ["hadoop.fs.s3a.encryption.key", "x.s3.sse.key", "x.header.Authorization"]
    lone_feed.set(*(f'spark."{key}" = hush' for key in secrets)).upload("a", [1])
    driver = processes.icefeed(
        "run", lone_feed.conf, "--set", f"spark.ui.port={(port := free_port())}", env=env
    )
    driver.wait_for(
        lambda: lone_feed.exists() and (lone_feed.place("_files") / "data").exists(), "a batch"
    )

    def get(path):
        with urlopen(f"http://127.0.0.1:{port}/api/v1/applications{path}") as reply:
            return json.load(reply)

    shown = dict(get(f"/{get('')[0]['id']}/environment")["sparkProperties"])
    assert {shown[f"spark.{key}"] for key in secrets} == {"*********(redacted)"}
    assert any("-Xmx1234m" in java.cmdline() for java in psutil.Process(driver.pid).children())
    assert [
        line
        for line in driver.stop().log.splitlines()
        if "Picked up" not in line and "WARNING file" not in line
    ] == []
