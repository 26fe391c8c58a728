"""A running driver, as its operator sees it: metrics, health, logs, and a stop."""

import json
import signal
import socket
import time

import psutil
import pytest

from tests.support.processes import free_port, wait_for_port, wait_until_gone
from tests.support.scraping import get, scrape
from tests.support.submitting import own_catalog, submit


@pytest.mark.both_engines
def test_metrics_count_and_health_tells_an_outage_or_a_hang_from_idling(
    processes, queue_feed, gateway
):
    port, stuck_seconds = free_port(), 4
    feed = queue_feed.set(
        f'metrics {{ port = {port}, host = "127.0.0.1", stuck_after = {stuck_seconds}s }}',
        f'source.queue {{ endpoint = "{gateway.endpoint}", long_polling_wait_time_seconds = 1 }}',
    )
    size = feed.upload("a", [1, 2, "bad"])["size"]
    feed.upload("failed", ["bad"])
    driver = processes.icefeed("run", feed.conf, env={"LOG_FORMAT": "json"})
    wait_for_port(port)

    def until(name, condition):
        return driver.wait_for(lambda: condition((now := scrape(port)).get(name, 0)) and now, name)

    until("files_total failed", bool)
    idle_since = time.time()
    seen = until("last_success_timestamp_seconds", lambda at: at > idle_since + stuck_seconds)
    expected = {"files_total loaded": 1, "rows_total loaded": 2, "rows_total rejected": 1}
    expected |= {"loaded_bytes_total": size, "errors_total all_rows_bad": 1, "stuck": 0}
    assert {name: seen[name] for name in expected} == expected
    assert (seen["backlog_files"], seen["batch_seconds_count"] > 0) == (0, True)
    assert idle_since - 600 < seen["newest_event_timestamp_seconds"] < idle_since
    assert "queue_messages visible" in seen
    assert get(port, "/healthz") == (200, "ok\n")

    gateway.refuse = lambda _request: "SlowDown"
    assert until("stuck", bool)["retries_total sqs"] > 0
    status, cause = get(port, "/healthz")
    assert (status, cause.partition(": ")[2]) == (503, "sqs. The log has the cause.\n")
    gateway.refuse = lambda _request: None
    until("stuck", lambda stuck: not stuck)

    helpers = psutil.Process(driver.pid).children()  # The JVM, or the workers.
    for helper in helpers:
        helper.suspend()
    feed.upload("b", [3])
    until("stuck", bool)
    assert get(port, "/healthz")[1].startswith("No progress")
    for helper in helpers:
        helper.resume()
    until("rows_total loaded", lambda rows: rows == 3)
    assert get(port, "/healthz")[0] == 200

    driver.stop()
    own = [json.loads(line) for line in driver.log.splitlines() if line.startswith("{")]
    assert {"level": "INFO", "job": f"default.{feed.table}", "message": "Stopped."}.items() <= own[
        -1
    ].items()


def test_a_port_in_use_is_explained(processes, lone_feed):
    with socket.create_server(("127.0.0.1", 0)) as other:
        lone_feed.set(f'metrics {{ port = {other.getsockname()[1]}, host = "127.0.0.1" }}')
        assert "Change metrics.port" in processes.icefeed("run", lone_feed.conf).succeed(1).log


@pytest.mark.both_engines
def test_a_stop_finishes_the_batch_in_hand_and_leaves_no_process(processes, feed):
    feed.upload("a", [1, "bad"])
    driver = processes.faulty_driver(feed, "before_rows", "freeze")
    driver.wait_for(lambda: psutil.Process(driver.pid).status() == "stopped", "the freeze")
    own, family = (psutil.Process(driver.pid).children(recursive) for recursive in (False, True))
    psutil.Process(driver.pid).terminate()
    driver.signal_all(signal.SIGCONT)
    assert "Stopped." in driver.succeed().log
    assert not any(child.is_running() for child in own)
    wait_until_gone(family)
    assert (feed.ids(), feed.rejected_ids()) == ([1], ["bad"])


@pytest.mark.jvm
@pytest.mark.long
def test_an_idle_job_does_not_outlive_spark_submit(processes, lone_feed):
    feed = lone_feed.set("processing_time = 1h")
    feed.upload("a", [1])
    driver = submit(processes, "local[1]", own_catalog(feed), feed.conf)
    driver.wait_for_log("1 row")
    family = psutil.Process(driver.pid).children(recursive=True)
    psutil.Process(driver.pid).terminate()
    driver.wait()
    wait_until_gone(family)
    assert "Traceback" not in driver.log


@pytest.mark.jvm
@pytest.mark.long
@pytest.mark.parametrize("log_format", ["text", "json"])
def test_sparks_own_log_lines_are_safe_too(processes, lone_feed, log_format):
    lone_feed.set("destination.format = delta", f'destination.location = "{lone_feed.folder}/t"')
    query = r"SELECT raise_error('a\u001b[2J\nINFO forged')"
    log = (
        processes.icefeed("sql", lone_feed.conf, query, env={"LOG_FORMAT": log_format})
        .succeed(1)
        .log
    )
    (line, *_) = (line for line in log.splitlines() if "spark: " in line and "forged" in line)
    assert "forged" in (json.loads(line)["message"] if log_format == "json" else line)
    assert "\x1b" not in log
    assert "\nINFO forged" not in log


@pytest.mark.jvm
def test_a_program_ends_without_a_traceback_while_py4j_releases_objects(processes, lone_feed):
    program = """if True:
        import logging, sys, icefeed, pyspark

        icefeed.Feed.from_file(sys.argv[1]).run_once()
        # py4j logs a connection that ends as an error only if it ends in mid-command.
        logging.basicConfig(level=logging.INFO)
        client = pyspark.SparkContext._gateway._gateway_client
        client.finalizer_deque.extend([(client, "gone")] * 1_000_000)
        while len(client.finalizer_deque) >= 1_000_000:
            pass
    """
    lone_feed.set("engine = spark").upload("a", [1])
    assert "Traceback" not in processes.python("-c", program, lone_feed.conf).succeed().log
