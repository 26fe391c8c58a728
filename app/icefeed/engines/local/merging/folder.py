"""A merge's temporary folder, which does not stay for ever if its process is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from icefeed.errors import IcefeedError
from icefeed.logs import log

_PREFIX = "icefeed-merge-"


@contextmanager
def merge_folder() -> Iterator[Path]:
    """Gives a new temporary folder, and removes those that killed processes have left.

    A folder is locked while it is in use, and the system frees the lock when its process ends.
    """
    parent = Path(tempfile.gettempdir())
    _remove_abandoned(parent)
    with blaming_the_folder(parent):
        unlocked = Path(tempfile.mkdtemp(prefix="icefeed-new-", dir=parent))
    with _locked(unlocked):
        # It takes its name only now, so that no other process finds it without its lock.
        folder = unlocked.rename(parent / (_PREFIX + unlocked.name.removeprefix("icefeed-new-")))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # The next merge removes whatever stays.


@contextmanager
def blaming_the_folder(path: Path) -> Iterator[None]:
    """Turns a failure to write to this temporary path into an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise IcefeedError(
            f"A merge cannot write to {path}: {error.strerror or error}. It needs room there for "
            "its batch, uncompressed. Free some space, or set TMPDIR to another folder."
        ) from error


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        try:
            with _locked(folder):
                shutil.rmtree(folder)
        except OSError as error:
            log.debug("%s stays: it is in use, or another user's (%s).", folder, error)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds the folder's lock. Raises BlockingIOError if another holds it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
