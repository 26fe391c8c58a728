"""Writes deliveries as Spark does: the parts, then the marker."""

import shutil
import time

from tests.support.feed import lines_of


def in_folders(feed, mode, *lines):
    return feed.set('source.delivery.folder = "dt=*"', f"destination.mode = {mode}", *lines)


def put(feed, name, content):
    """With the exact time, which a file system rounds."""
    return feed.write(name, content if isinstance(content, str) else lines_of(content), time.time())


def deliver(feed, day, marker="_SUCCESS", **parts):
    for name, ids in parts.items():
        put(feed, f"dt={day}/{name}", ids)
    if marker:
        put(feed, f"dt={day}/{marker}", "")


def deliver_anew(feed, day, **parts):
    shutil.rmtree(feed.source / f"dt={day}")
    deliver(feed, day, **parts)


def fates(result):
    return [(f.path.rstrip("/").rpartition("/")[2], f.outcome, f.reason) for f in result.files]


def waits(feed):
    return [(f.path.rstrip("/").rpartition("/")[2], f.detail) for f in feed.status().waiting]
