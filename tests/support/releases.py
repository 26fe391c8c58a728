"""Has a past release write warehouses, by running the code of its commit."""

import io
import subprocess
import tarfile

import pytest

from tests.support.processes import ROOT, Processes

WRITING_SECONDS = 600


def write_with(commit, program, folder, *arguments):
    """Runs a program of `tests/support` with that commit's `icefeed` and `tests` on its path.

    The program prints where its `icefeed` lies, so that today's cannot stand in unnoticed.
    """
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this copy lacks the commit {commit}")
    release = folder / "release"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(release, filter="data")
    with Processes(folder) as processes:
        path = ROOT / "tests" / "support" / program
        env = {
            "PYTHONPATH": f"{release}/app:{release}",
            # This overrules the release's test session, which expects to run for much longer.
            "_JAVA_OPTIONS": "-XX:TieredStopAtLevel=1",
        }
        writer = processes.python("-P", path, folder, *arguments, env=env)
        assert str(release) in writer.succeed(seconds=WRITING_SECONDS).out


def point_at(feed, folder, table, warehouse):
    """Makes a test's feed the one that a release left in `folder`, without moving anything."""
    feed.folder = folder
    feed.source = folder / "landing"
    feed.conf = folder / "job.conf"
    feed.table = table
    feed.warehouse = warehouse
    return feed.in_way(feed.way)
