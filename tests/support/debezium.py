"""A real Debezium, in its embedded engine, and a MariaDB for it to follow."""

import getpass
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from icefeed.engines.installation import spark_jar
from icefeed.engines.spark.jars import _MAVEN_CENTRAL, jar_folder
from icefeed.engines.spark.java import find_java
from icefeed.engines.spark.platforms import installed_spark_version
from tests.support.processes import wait_for_port
from tests.support.tools import lacking

VERSION = "3.7.1.Final"
MODULES = ("debezium-embedded", "debezium-connector-postgres", "debezium-connector-mariadb")


def _java():
    return find_java(installed_spark_version())


def fetch_debezium():
    """Returns the folder of Debezium's jars. Spark's Ivy fetches them on first use."""
    target = jar_folder() / f"debezium-{VERSION}"
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    needs = "".join(
        f'<dependency org="io.debezium" name="{name}" rev="{VERSION}" conf="default"/>'
        for name in MODULES
    )
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        Path(scratch, "settings.xml").write_text(_MAVEN_CENTRAL)
        Path(scratch, "ivy.xml").write_text(
            '<ivy-module version="2.0"><info organisation="icefeed" module="tests"/>'
            f"<dependencies>{needs}</dependencies></ivy-module>"
        )
        command = [_java(), "-jar", spark_jar("ivy-*.jar"), "-error"]
        command += ["-settings", "settings.xml", "-cache", "cache", "-ivy", "ivy.xml"]
        command += ["-types", "jar", "bundle"]
        command += ["-retrieve", "jars/[artifact]-[revision](-[classifier]).jar"]
        subprocess.run(command, cwd=scratch, stdout=subprocess.DEVNULL, check=True)
        shutil.move(Path(scratch, "jars"), target)
    return target


class Debezium:
    """Captures the database on a port of loopback, with the settings that the docs ask for."""

    def __init__(self, processes, folder, port, settings):
        self._folder = folder
        folder.mkdir()
        properties = {
            "name": "test",
            "topic.prefix": "test",
            "database.hostname": "127.0.0.1",
            "database.port": port,
            "database.user": "test",
            "database.password": "test",
            "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
            "skipped.operations": "none",
            "value.converter.replace.null.with.default": "false",
        }
        lines = (f"{key}={value}\n" for key, value in (properties | settings).items())
        (folder / "properties").write_text("".join(lines))
        program = Path(__file__).with_name("Capture.java")
        self._process = processes.start(
            _java(), "-cp", f"{fetch_debezium()}/*", program, folder / "properties", folder
        )

    def events(self, table):
        """Returns the lines that have been captured for the table so far."""
        files = self._folder.glob(f"*.{table}")
        return [line for file in files for line in file.read_bytes().splitlines(keepends=True)]

    def wait_for(self, table, text):
        """Waits until an event of the table has this text."""
        self._process.wait_for(
            lambda: any(text.encode() in line for line in self.events(table)), f"{text} in {table}"
        )


class MariaDb:
    """A server with a binary log, and an empty database `shop`. It ends with `processes`."""

    def __init__(self, processes, folder, port):
        server = shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin")
        if not (server and shutil.which("mariadb")):
            lacking("there is no MariaDB; install mariadb-server-core and mariadb-client-core")
        folder.mkdir()
        options = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
        install = ["mariadb-install-db", *options, "--auth-root-authentication-method=normal"]
        subprocess.run([*install, "--skip-test-db"], capture_output=True, check=True)
        options += ["--bind-address=127.0.0.1", f"--port={port}", "--socket=socket"]
        options += ["--server-id=1", "--log-bin=bin", "--binlog-format=ROW"]
        processes.start(server, *options, "--innodb-flush-log-at-trx-commit=0")
        wait_for_port(port)
        self._client = ["mariadb", "--no-defaults", "-h127.0.0.1", f"-P{port}", "-uroot"]
        self._client += ["--batch", "--raw", "-N", "--default-character-set=utf8mb4"]
        self.run("""
            CREATE DATABASE shop CHARACTER SET utf8mb4;
            CREATE USER test@'127.0.0.1' IDENTIFIED BY 'test';
            GRANT ALL ON *.* TO test@'127.0.0.1';""")
        self._client.append("shop")

    def run(self, sql):
        done = subprocess.run(self._client, input=sql.encode(), capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def objects(self, query):
        """Returns the rows of a query whose one column is a JSON object."""
        return [json.loads(line) for line in self.run(query).splitlines()]
