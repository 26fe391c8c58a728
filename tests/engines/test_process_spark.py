"""What overlapping feeds share of the process's Spark. These tests use stand-ins for the JVM."""

import logging
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from icefeed.engines.spark.process import ProcessSpark


@pytest.fixture
def process(monkeypatch):
    monkeypatch.setattr("icefeed.engines.spark.jvm.is_jvm_running", lambda: True)
    monkeypatch.setattr("icefeed.engines.spark.jvm.clone_session", Mock())
    monkeypatch.setattr("icefeed.engines.spark.versions.activate", Mock())
    return ProcessSpark()


def test_sql_errors_stay_out_of_the_log_until_the_last_of_overlapping_sessions_ends(
    process, monkeypatch
):
    usual, off_by_the_user = logging.Logger("usual"), logging.Logger("off")
    off_by_the_user.disabled = True
    monkeypatch.setattr(
        "icefeed.engines.spark.versions.query_error_loggers", lambda: [usual, off_by_the_user]
    )
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(process.active_copy(Mock(), {}))
        second.enter_context(process.active_copy(Mock(), {}))
        first.close()
        assert usual.disabled
    assert not usual.disabled
    assert off_by_the_user.disabled


def test_a_session_that_fails_to_stop_is_not_handed_to_the_next_feed(process):
    dead, fresh = Mock(), Mock()
    dead.stop.side_effect = ConnectionError
    with (
        pytest.raises(ConnectionError),
        process.start_lock,
        process.sharing_own_session(lambda: dead),
    ):
        pass
    assert not process.has_own_session
    with process.start_lock, process.sharing_own_session(lambda: fresh) as session:
        assert session is fresh
