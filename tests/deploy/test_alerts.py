import re
import subprocess
from pathlib import Path

from prometheus_client import generate_latest

from icefeed.job.exposition import Exposition, Reading
from icefeed.metrics import Counts
from tests.support.processes import ROOT
from tests.support.tools import find_promtool

RULES = ROOT / "docker" / "alerts.yaml"


def promtool(*arguments, text=None):
    answer = subprocess.run([find_promtool(), *arguments], input=text, capture_output=True)
    assert answer.returncode == 0, (answer.stdout + answer.stderr).decode()


def exposed(job="orders"):
    reading = Reading(Counts(newest_event=1, last_success=1), False, (0, 0), {"visible": 0})
    return generate_latest(Exposition(job, lambda: reading))


def test_the_rules_are_valid_and_fire_when_they_should():
    promtool("check", "rules", RULES)
    promtool("test", "rules", Path(__file__).with_name("alert_cases.yaml"))


def test_the_metrics_pass_the_linter_whatever_the_job_is_called():
    promtool("check", "metrics", text=exposed('a"} 1\nforged{x="\\'))


def test_rules_and_docs_name_the_metrics_that_exist():
    names = set(re.findall(r"^# TYPE (\w+)", exposed().decode(), re.MULTILINE))
    assert set(re.findall(r"icefeed_\w+", RULES.read_text())) <= names
    assert set(re.findall(r"icefeed_\w+", (ROOT / "docs" / "monitoring.md").read_text())) == names
    alerts = (re.findall(r"Icefeed\w+", p.read_text()) for p in (RULES, ROOT / "docs/runbook.md"))
    assert set(next(alerts)) == set(next(alerts))
