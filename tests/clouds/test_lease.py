"""The lease on S3 that keeps a Delta table to one writer."""

from contextlib import suppress

import pytest

from icefeed.clouds.aws import lease
from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.lease import Lease, LeaseHeld
from icefeed.engines.spark.delta.one_writer import LEASE_NAME, WriterGuard
from icefeed.errors import ConfigError, IcefeedError, TransientError
from tests.support.feed import retry
from tests.support.processes import wait_for


@pytest.fixture
def folder(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 2)
    return f"s3://{bucket}/orders"


@pytest.fixture
def other(folder, gateway):
    """Another process's lease, which the gateway can cut off."""
    held = Lease(f"{folder}/{LEASE_NAME}", AwsAccess(gateway.endpoint))
    yield held
    held.release()


@pytest.fixture
def guard(moto, folder):
    """A function that returns a new guard, which has taken the table's lease."""
    guards = []

    def enter(waits, endpoint=moto):
        guard = WriterGuard("orders", {"spark.hadoop.fs.s3a.endpoint": endpoint}, retry(), waits)
        guards.append(guard)
        guard.on_table_opened("orders", folder)
        return guard

    yield enter
    for guard in guards:
        guard.close()


@pytest.mark.parametrize("waits", [False, True])
def test_a_writer_that_lives_keeps_others_out_until_it_ends(other, guard, waits):
    other.hold()
    with pytest.raises(ConfigError, match=r"process \d+ on .* is writing to it"):
        guard(waits)
    other.release()
    guard(waits=False).check()


def test_a_writer_that_is_cut_off_is_waited_out_and_then_shut_out(other, guard, gateway):
    other.hold()
    gateway.refuse = lambda _: "AccessDenied"
    guard(waits=True)
    gateway.refuse = lambda _: None
    with pytest.raises(LeaseHeld):
        other.hold()


def test_a_driver_that_has_lost_its_lease_commits_nothing(folder, guard, gateway, moto):
    own = guard(waits=False, endpoint=gateway.endpoint)
    gateway.refuse = lambda _: "AccessDenied"
    successor = Lease(f"{folder}/{LEASE_NAME}", AwsAccess(moto))

    def takes_over():
        with suppress(LeaseHeld):
            successor.hold()
            return True
        return False

    wait_for(takes_over, "the lapse")
    gateway.refuse = lambda _: None
    with pytest.raises(IcefeedError, match="has taken over orders"):
        own.check()
    successor.release()


@pytest.mark.parametrize("was_used", [False, True])
def test_of_two_that_start_at_once_only_one_gets_it(folder, other, gateway, moto, was_used):
    if was_used:
        earlier = Lease(f"{folder}/{LEASE_NAME}", AwsAccess(moto))
        earlier.hold()
        earlier.release()
    rival = Lease(f"{folder}/{LEASE_NAME}", AwsAccess(moto))

    def let_the_rival_write_first(request):
        if request.method == "PUT":
            rival.hold()

    gateway.refuse = let_the_rival_write_first
    with pytest.raises(TransientError, match="has just changed"):
        other.hold()
    with pytest.raises(LeaseHeld):
        other.hold()
    rival.release()


def test_a_lost_reply_does_not_cost_the_lease(other, gateway):
    gateway.edit = lambda request, body: None if request.method == "PUT" else body
    with pytest.raises(TransientError):
        other.hold()
    gateway.edit = lambda _, body: body
    other.hold()
    assert gateway.requests[-1].headers["If-Match"]


def test_the_feeds_of_one_process_share_it(other, guard):
    first, second = guard(waits=False), guard(waits=False)
    first.close()
    second.check()
    with pytest.raises(LeaseHeld):
        other.hold()
