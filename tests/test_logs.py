import json
import os
import subprocess
import sys

import pytest

from icefeed.errors import IcefeedError, Stopped, TransientError
from icefeed.logs import hide_secrets, log, set_up_logging
from icefeed.retry import Retry


def test_a_files_name_cannot_forge_a_line_or_move_the_cursor(capsys):
    set_up_logging()
    log.info("%s failed", "a\nINFO forged\x1b[2J\udcff")
    assert capsys.readouterr().err.endswith(" INFO a\\nINFO forged\\x1b[2J\\udcff failed\n")


def test_secrets_are_masked(capsys, monkeypatch):
    monkeypatch.setenv("LOG_FORMAT", "json")
    set_up_logging()
    hide_secrets({"fs.s3a.secret.key": "hunter2-key", "endpoint": "not-a-secret"})
    log.error("hunter2-key not-a-secret db://ann:pw@host/x?password=pw&y=1")
    entry = json.loads(capsys.readouterr().err)
    assert entry["message"] == "*** not-a-secret db://***@host/x?password=***&y=1"


def always_down():
    raise TransientError("S3 is down.")


def test_a_lasting_fault_is_logged_and_then_given_up(caplog):
    with pytest.raises(IcefeedError, match=r"Gave up after .* S3 is down") as raised:
        Retry(give_up_after_seconds=0.05, first_pause_seconds=0.01).call(always_down)
    assert not isinstance(raised.value, TransientError)
    assert "S3 is down. Trying again" in caplog.text


def test_a_stop_ends_the_retries():
    retry = Retry()
    retry.stop.set()
    with pytest.raises(Stopped):
        retry.call(always_down)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_even_a_bug_prints_no_control_character(log_format):
    program = "import icefeed.cli.main as m; m.app = fail; m.main()"
    fail = "def fail(**_): raise ValueError('a\\x1b[2J\\nINFO forged')\n"
    answer = subprocess.run(
        [sys.executable, "-c", fail + program],
        env=os.environ | {"LOG_FORMAT": log_format},
        capture_output=True,
        text=True,
    )
    assert (answer.returncode, "Traceback" in answer.stderr) == (1, True)
    assert "\x1b" not in answer.stderr
    assert "\nINFO forged" not in answer.stderr


def test_a_programs_own_handler_gets_no_secret(caplog):
    log.warning("Cannot reach %s.", "https://user:hunter2@catalog.example.com")
    assert caplog.messages == ["Cannot reach https://***@catalog.example.com."]
