"""Real processes, each ended by its own id when the test is over."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
DEADLINE_SECONDS = 240
# Each is given once, and lies below those that the system hands to clients.
_PORTS = iter(range(20000 + os.getpid() % 100 * 100, 32000))


def wait_for(condition, what, seconds=DEADLINE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


def wait_until_gone(family):
    """An orphan stays a zombie where nothing reaps it, as in a bare container."""

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    assert family
    wait_for(lambda: not any(map(is_alive, family)), f"the end of {family}", seconds=20)


def free_port():
    for port in _PORTS:
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def wait_for_port(port):
    def is_open():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    wait_for(is_open, f"port {port}")


class Process:
    def __init__(self, command, folder, name, env, cwd, terminal):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # Its own temporary folder, so that what a killed Spark leaves goes with the test's.
        scratch = {"TMPDIR": str(folder), "SPARK_LOCAL_DIRS": str(folder)}
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self._popen = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=terminal or err,
                env=os.environ | {"PATH": path} | scratch | (env or {}),
                cwd=cwd or folder,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    @property
    def out(self):
        return self._out.read_text()

    @property
    def log(self):
        return self.out + self._err.read_text()

    def is_running(self):
        return self._popen.poll() is None

    def wait(self, seconds=DEADLINE_SECONDS):
        return self._popen.wait(seconds)

    def succeed(self, status=0, seconds=DEADLINE_SECONDS):
        assert self.wait(seconds) == status, self.log
        return self

    def wait_for(self, condition, what):
        def holds():
            was_running = self.is_running()
            result = condition()
            assert result or was_running, f"it ended before {what}:\n{self.log}"
            return result

        return wait_for(holds, what)

    def wait_for_log(self, text):
        self.wait_for(lambda: text in self.log, repr(text))

    def signal_all(self, number):
        os.killpg(self.pid, number)

    def stop(self):
        self._popen.terminate()
        return self.succeed()

    def kill(self):
        family = psutil.Process(self.pid).children(recursive=True) if self.is_running() else []
        with contextlib.suppress(ProcessLookupError):
            self.signal_all(signal.SIGKILL)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.wait()


class Processes(contextlib.AbstractContextManager):
    def __init__(self, folder):
        self._folder = folder / "processes"
        self._folder.mkdir()
        self._started = []

    def start(self, *command, env=None, cwd=None, terminal=None):
        name = str(len(self._started))
        self._started.append(Process(command, self._folder, name, env, cwd, terminal))
        return self._started[-1]

    def python(self, *arguments, **options):
        return self.start(sys.executable, *arguments, **options)

    def icefeed(self, *arguments, **options):
        return self.python("-m", "icefeed", *arguments, **options)

    def faulty_driver(self, feed, point, action):
        fault = (point, action, feed.slow_batch_seconds)
        return self.python("-m", "tests.support.faults", *fault, "run", feed.conf, cwd=ROOT)

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
