import json
import re
import subprocess
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from icefeed.discovery.finder import Backlog
from icefeed.discovery.queue.queue import Depth
from icefeed.events import Events
from icefeed.feed.expectations import Expectations
from icefeed.job.metrics_server import MetricsServer
from icefeed.job.runner import FeedRunner
from icefeed.retry import Retry
from tests.support.configs import load_settings
from tests.support.processes import ROOT, free_port, wait_for
from tests.support.scraping import get
from tests.support.tools import find_promtool

RULES = ROOT / "docker" / "alerts.yaml"


def promtool(*arguments, text=None):
    answer = subprocess.run([find_promtool(), *arguments], input=text, capture_output=True)
    assert answer.returncode == 0, (answer.stdout + answer.stderr).decode()


def exposed(name="orders"):
    """All that a running job with a queue shows."""
    config = {"name": name, "source": {"queue.URL": "http://127.0.0.1:9/1/q", "file.format": "csv"}}
    config |= {"source.schema": "infer", "destination.table": "t", "expect.min_rows": 1}
    config["metrics"] = {"port": (port := free_port()), "host": "127.0.0.1"}
    settings, retry = load_settings(config), Retry(events=Events(name))
    feed = FeedRunner(settings, None, retry, once=False)
    feed.is_open = True
    feed.backlog = lambda: Backlog(1, 1, oldest=datetime.now(UTC))
    feed.feed = SimpleNamespace(trouble=SimpleNamespace(count=0))
    feed.expectations = Expectations(settings, retry.events)
    queue = SimpleNamespace(depth=lambda: Depth(0, 0, 0))
    inbox = SimpleNamespace(queue=queue, retry=retry, is_shared=False)
    with closing(MetricsServer(settings.metrics, retry.events.metrics, {name: feed}, {"q": inbox})):
        retry.events.files_loaded(1, 1)
        retry.events.fields_seen({"new": 0})
        retry.events.trigger_ended()
        wait_for(lambda: "visible" in get(port, "/metrics")[1], "the queue's depth")
        return get(port, "/metrics")[1].encode()


def test_the_rules_are_valid_and_fire_when_they_should():
    promtool("check", "rules", RULES)
    promtool("test", "rules", Path(__file__).with_name("alert_cases.yaml"))


def test_the_metrics_pass_the_linter_whatever_the_job_is_called():
    promtool("check", "metrics", text=exposed('a"} 1\nforged{x="\\'))


def test_rules_and_docs_name_the_metrics_that_exist():
    names = set(re.findall(r"^# TYPE (\w+)", exposed().decode(), re.MULTILINE))
    assert set(re.findall(r"icefeed_\w+", RULES.read_text())) <= names
    assert set(re.findall(r"icefeed_\w+", (ROOT / "docs" / "monitoring.md").read_text())) == names
    alerts = (
        re.findall(r"Icefeed\w+", p.read_text()) for p in (RULES, ROOT / "docs/monitoring.md")
    )
    assert set(next(alerts)) == set(next(alerts))


def test_the_dashboard_asks_valid_queries_of_series_that_exist(tmp_path):
    families = text_string_to_metric_families(exposed().decode())
    samples = [sample for family in families for sample in family.samples]
    panels = json.loads((ROOT / "docker" / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) >= len(panels) > 0
    for query in queries:
        grouped = {label for by in re.findall(r"by \((.*?)\)", query) for label in by.split(", ")}
        selectors = re.findall(r"(icefeed_\w+)\{(.*?)\}", query)
        assert len(selectors) == query.count("icefeed_") > 0
        for name, matchers in selectors:
            exact = dict(re.findall(r'(\w+)="(.*?)"', matchers)).items()
            series = (sample.labels for sample in samples if sample.name == name)
            assert any(exact <= one.items() and grouped <= one.keys() for one in series), query
    rules = [{"record": "panel", "expr": re.sub(r"\$__\w+", "5m", query)} for query in queries]
    (file := tmp_path / "panels.yaml").write_text(
        json.dumps({"groups": [{"name": "all", "rules": rules}]})
    )
    promtool("check", "rules", "--lint=none", file)
