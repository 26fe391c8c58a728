"""icefeed from Python."""

import json
import logging
import queue
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import icefeed
from icefeed.engines.spark.conf import session_conf
from tests.support.processes import ROOT


def keys_of(feed):
    return {
        "source": {"file": {"format": "json", "path": feed.source, "min_file_age": 0}},
        "source.schema": [{"name": "id", "type": "int", "required": True}],
        "destination": {"table": "other", "warehouse": feed.warehouse},
    }


def test_a_file_a_text_and_a_dict_say_the_same(feed):
    overrides = {"destination.table": feed.table, "name": 'a "$b" {c}\n'}
    from_dict = icefeed.Feed.from_dict(keys_of(feed), overrides)
    assert from_dict.name == 'a "$b" {c}\n'
    text = feed.conf.read_text()
    assert icefeed.Feed.from_string(text).settings == icefeed.Feed.from_file(feed.conf).settings
    feed.upload("a", [1, None])
    assert (from_dict.run_once().rows_rejected, feed.ids()) == (1, [1])


def test_mistakes_are_a_list_of_problems(feed):
    with pytest.raises(icefeed.ConfigError) as raised:
        feed.api("destination.mod=x", "metrics.port=0")
    assert [problem.key for problem in raised.value.problems] == ["destination.mod", "metrics.port"]
    assert "Did you mean destination.mode?" in raised.value.problems[0].message
    assert feed.api().check(connect=True) == []
    (unimported,) = feed.api("transform.python=absent:function").check()
    (missing,) = feed.api("source.file.path=/absent").check(connect=True)
    assert (unimported.key, missing.key) == ("transform.python", "source")


def test_check_prints_its_problems_as_json(feed, request):
    status, out, _ = request.getfixturevalue("icefeed")("check", feed.set("nme = x").conf, "--json")
    assert (status, [problem["key"] for problem in json.loads(out)["problems"]]) == (2, ["nme"])


def test_a_variable_may_be_called_catalog_or_engine(feed):
    feed.set(
        "catalog = lake", "engine = mysql", "name = ${engine}", "destination.catalog = ${catalog}"
    )
    assert (feed.api().name, feed.settings().destination.catalog) == ("mysql", "lake")


def test_a_preview_has_the_rows_and_rejects_that_a_run_then_stores(feed):
    path = feed.upload("a", [1, "x"])
    feed.upload("b", ["y"])
    preview = feed.api().preview(files=[path])
    assert not feed.warehouse.exists()
    result = feed.run()
    assert preview.rows.to_pylist() == feed.rows() == [{"id": 1, "note": None}]
    assert preview.rejects.equals(
        feed.arrow("_rejects").select(preview.rejects.column_names).cast(preview.rejects.schema)
    )
    files = [
        (f["path"][-1], f["outcome"], f["rows_loaded"])
        for f in json.loads(json.dumps(result.to_dict()))["files"]
    ]
    assert (files, result.rows_loaded, result.rows_rejected) == (
        [("a", "loaded", 1), ("b", "failed", 0)],
        1,
        1,
    )
    assert "every row is bad" in result.files[1].error


@pytest.mark.both_engines
@pytest.mark.repeats_in_ci
def test_a_started_job_tells_of_each_batch_and_stops_with_its_block(feed):
    batches = queue.Queue()
    with feed.api().start(feed.spark, on_batch=batches.put) as running:
        for id_ in (1, 2):
            feed.upload(str(id_), [id_])
            assert [file.path[-1] for file in batches.get(timeout=120).files] == [str(id_)]
        with pytest.raises(TimeoutError):
            running.wait(0)
    assert (running.wait().rows_loaded, running.result.files, feed.ids()) == (2, [], [1, 2])


def test_what_ends_a_started_job_is_raised_and_its_batch_has_landed(feed):
    feed.upload("a", [1])
    with pytest.raises(ZeroDivisionError), feed.api().start(on_batch=lambda _: 1 / 0) as running:
        running.wait()
    assert (feed.run().file_count, feed.ids()) == (0, [1])


def test_feeds_run_in_threads_and_leave_signals_and_logging_alone(new_feed, tmp_path):
    def setup():
        loggers = (logging.root, logging.getLogger("icefeed"))
        return signal.getsignal(signal.SIGINT), [(one.level, [*one.handlers]) for one in loggers]

    before, feeds = setup(), []
    for id_ in range(3):
        (folder := tmp_path / str(id_)).mkdir()
        feeds.append(new_feed(folder=folder))
        feeds[-1].upload("a", [id_])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda feed: feed.run(), feeds))
    assert ([feed.ids() for feed in feeds], setup()) == ([[0], [1], [2]], before)


@pytest.mark.spark
def test_the_callers_session_lends_its_catalog_and_functions_and_is_left_as_it_was(feed):
    from tests.support.submitting import own_catalog

    spark = feed.spark.newSession()
    spark.conf.unset("spark.sql.catalog.unused")
    for key, value in own_catalog(feed).items():
        spark.conf.set(key, value)
    spark.udf.register("twice", lambda id_: 2 * id_, "int")
    spark.range(1).selectExpr("'known' AS note").createOrReplaceTempView("notes")
    before = session_conf(spark)
    feed.upload("a", [1])
    feed.api("transform.sql=SELECT twice(id) AS id, n.note FROM batch, notes n").run_once(spark)
    assert [tuple(row) for row in spark.table(f"mine.default.{feed.table}").collect()] == [
        (2, "known")
    ]
    assert (session_conf(spark), feed.warehouse.exists()) == (before, False)
    assert not spark.catalog.tableExists("batch")


def test_the_docs_script_runs_without_a_guard_or_java(processes, tmp_path):
    """As a scheduler's task or a notebook's cell would."""
    page = (ROOT / "docs" / "python.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    script = "".join([*blocks[:3], *(block for block in blocks if "icefeed.Feeds" in block)])
    (tmp_path / "task.py").write_text(f"print('once')\n{script}")
    shutil.copytree(ROOT / "conf", tmp_path / "conf")
    task = processes.python("task.py", cwd=tmp_path, env={"JAVA_HOME": str(tmp_path)}).succeed()
    assert task.out.count("once") == 1
    for shown in re.findall(r"```text\n(.*?)```", page, re.DOTALL):
        assert shown in task.out


def test_a_schedulers_log_gets_only_icefeeds_own_lines(feed, caplog):
    feed.upload("a", [1])
    with caplog.at_level("INFO"):
        feed.run()
    assert {record.name for record in caplog.records} == {"icefeed"}
