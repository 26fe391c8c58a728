"""Decides which snapshots of an Iceberg table may expire, on either engine."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from icefeed.errors import IcefeedError
from icefeed.tables.table import Retention

Metadata = Mapping[str, Any]
"""A table's metadata, as the JSON of Iceberg's specification."""

_MAX_AGE = "history.expire.max-snapshot-age-ms"
_MIN_SNAPSHOTS = "history.expire.min-snapshots-to-keep"
_MAX_REF_AGE = "history.expire.max-ref-age-ms"


@dataclass(frozen=True)
class Expiry:
    """What may go from one version of a table's metadata. It holds for no other version."""

    snapshot_ids: list[int]
    refs: list[str]
    """The branches and tags that have outlived the age that their owner gave them."""


def plan_expiry(table: str, metadata: Metadata, retention: Retention) -> Expiry:
    """Returns the snapshots that neither the table's retention nor a branch or tag keeps."""
    now = time.time() * 1000
    snapshots = {snapshot["snapshot-id"]: snapshot for snapshot in metadata.get("snapshots", ())}
    cutoff = _cutoff(table, metadata, retention, now)
    fewest = _setting(table, metadata, _MIN_SNAPSHOTS, 1)
    longest_ref_age = _setting(table, metadata, _MAX_REF_AGE, math.inf)
    refs = dict(metadata.get("refs", {}))
    if "main" not in refs and metadata.get("current-snapshot-id") in snapshots:
        refs["main"] = {"snapshot-id": metadata["current-snapshot-id"], "type": "branch"}

    kept: set[int] = set()
    on_a_branch: set[int] = set()
    outlived = []
    for name, ref in refs.items():
        history = list(_ancestors(snapshots, ref["snapshot-id"]))
        if not history:
            continue
        ref_age = now - history[0]["timestamp-ms"]
        if name != "main" and ref_age > ref.get("max-ref-age-ms", longest_ref_age):
            outlived.append(name)
            continue
        kept.add(ref["snapshot-id"])
        if ref["type"] != "branch":
            continue
        on_a_branch.update(snapshot["snapshot-id"] for snapshot in history)
        branch_cutoff = _branch_cutoff(ref, retention, cutoff, now)
        branch_fewest = ref.get("min-snapshots-to-keep", fewest)
        for newer_count, snapshot in enumerate(history):
            if newer_count < branch_fewest or snapshot["timestamp-ms"] >= branch_cutoff:
                kept.add(snapshot["snapshot-id"])

    for snapshot_id, snapshot in snapshots.items():
        if snapshot_id not in on_a_branch and snapshot["timestamp-ms"] >= cutoff:
            kept.add(snapshot_id)
    return Expiry([snapshot_id for snapshot_id in snapshots if snapshot_id not in kept], outlived)


def _branch_cutoff(branch: Metadata, retention: Retention, cutoff: float, now: float) -> float:
    """Returns the time before which a branch's snapshots expire.

    The branch's own age replaces the table's `cutoff`. If the config sets a limit too, the one that
    keeps more holds.
    """
    if "max-snapshot-age-ms" not in branch:
        return cutoff
    own_cutoff: float = now - branch["max-snapshot-age-ms"]
    if retention.names_seconds or retention.names_snapshots:
        return min(own_cutoff, cutoff)
    return own_cutoff


def _cutoff(table: str, metadata: Metadata, retention: Retention, now: float) -> float:
    """Returns the time before which snapshots expire, unless a branch says otherwise.

    A key that the config names comes first, then the table's own setting, then icefeed's defaults.
    """
    has_own_age = _MAX_AGE in metadata.get("properties", {})
    age = retention.seconds * 1000
    if not retention.names_seconds:
        age = _setting(table, metadata, _MAX_AGE, age)
    times = sorted(snapshot["timestamp-ms"] for snapshot in metadata.get("snapshots", ()))
    limits_count = retention.names_snapshots or not has_own_age
    if limits_count and len(times) > retention.snapshots:
        return float(max(now - age, times[-retention.snapshots]))
    return now - age


def _setting(table: str, metadata: Metadata, key: str, default: float) -> float:
    """Returns a property of the table that must be a whole number."""
    value = metadata.get("properties", {}).get(key)
    if value is None:
        return default
    if not value.isdecimal():
        raise IcefeedError(
            f"{table} sets {key} to {value!r}, which is not a whole number. Correct that property."
        )
    return int(value)


def _ancestors(snapshots: Mapping[int, Metadata], snapshot_id: int) -> Iterator[Metadata]:
    """Yields the snapshot, and then its parents as far as the table still has them."""
    while snapshot := snapshots.get(snapshot_id):
        yield snapshot
        snapshot_id = snapshot.get("parent-snapshot-id", -1)
