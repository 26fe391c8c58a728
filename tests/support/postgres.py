"""A Postgres server of its own, which listens on a socket in a temporary folder."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.tools import lacking


class Postgres:
    def __init__(self, programs, folder, port):
        self._psql = [programs / "psql", "-h", folder, "-p", str(port)]
        self._psql += ["-U", "test", "-d", "postgres"]

    def run(self, sql):
        """What the statements print, as bytes."""
        done = subprocess.run(
            [*self._psql, "-XAtq", "-v", "ON_ERROR_STOP=1"],
            input=sql.encode(),
            capture_output=True,
            env={"PGTZ": "Europe/Berlin", "PGCLIENTENCODING": "UTF8"},
            check=False,
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def rows(self, query):
        return json.loads(self.run(f"SELECT coalesce(json_agg(q), '[]') FROM ({query}) q"))


@contextmanager
def running_postgres(replication_port=None):
    """With a `replication_port`, it also offers its log of changes there, on loopback."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        lacking("there is no Postgres; install Debian's package postgresql")
    user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def call(program, *arguments):
            command = [initdb.parent / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, stdout=subprocess.DEVNULL, check=True)

        call("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        options = f"-k {folder} -c listen_addresses= -c fsync=off"
        if replication_port:
            options += f" -p {replication_port} -c listen_addresses=127.0.0.1 -c wal_level=logical"
        call("pg_ctl", "-w", "-l", f"{folder}/log", "-o", options, "start")
        try:
            yield Postgres(initdb.parent, folder, replication_port or 5432)
        finally:
            call("pg_ctl", "-w", "-m", "immediate", "stop")
