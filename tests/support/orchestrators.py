"""Airflow and Dagster, each from its environment in build/, with the code that the guide shows."""

import json
import re
import socket
from urllib.request import Request, urlopen

from tests.support.processes import ROOT, free_port
from tests.support.tools import find_in_environment

# Each of their many processes would otherwise compile every module anew.
_KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
_PRINT_DAGSTERS_EVENTS = """
import json
import dagster as dg

instance = dg.DagsterInstance.get()
run = instance.get_runs(limit=1)[0]
told = {"log": [], "metadata": None, "passed": None}
for entry in instance.all_logs(run.run_id):
    if not entry.is_dagster_event:
        told["log"].append(entry.user_message)
    elif entry.asset_materialization:
        told["metadata"] = {k: v.value for k, v in entry.asset_materialization.metadata.items()}
    elif entry.dagster_event_type == dg.DagsterEventType.ASSET_CHECK_EVALUATION:
        told["passed"] = entry.dagster_event.event_specific_data.passed
print(json.dumps(told))
"""


def from_the_guide(title, language, conf):
    """Returns a section's block of code, with `conf` as its config."""
    guide = (ROOT / "docs" / "guides.md").read_text()
    code = re.search(rf"\n## {title}\n.*?```{language}\n(.*?)```", guide, re.DOTALL)[1]
    return code.replace("/etc/sales.conf", str(conf))


class Airflow:
    """A scheduler with its local executor, and the API server, through which the test acts."""

    def __init__(self, processes, home, conf):
        airflow = find_in_environment("airflow", "airflow", "orchestrators")
        (home / "dags").mkdir(parents=True)
        (home / "dags" / "sales.py").write_text(from_the_guide("Airflow", "python", conf))
        port = free_port()
        self._home = home
        self._url = f"http://127.0.0.1:{port}"
        self._runs = 0
        settings = {
            "API__BASE_URL": self._url,
            "API__HOST": "127.0.0.1",
            "API__PORT": str(port),
            "API_AUTH__JWT_SECRET": "dummy-key-for-tests" * 4,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "CORE__DEFAULT_TASK_RETRY_DELAY": "0",
            "CORE__HOSTNAME_CALLABLE": "socket.gethostname",  # The default would ask DNS.
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__PARALLELISM": "1",
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "true",
            "SCHEDULER__USE_JOB_SCHEDULE": "false",
        }
        env = {f"AIRFLOW__{key}": value for key, value in settings.items()}
        env |= {"AIRFLOW_HOME": str(home), **_KEEP_BYTECODE}
        processes.start(airflow, "db", "migrate", env=env).succeed()
        processes.start(airflow, "dags", "reserialize", env=env).succeed()
        server = processes.start(airflow, "api-server", env=env)
        self.scheduler = processes.start(airflow, "scheduler", "--skip-serve-logs", env=env)
        server.wait_for(lambda: _is_listening(port), "the API server")

    def trigger(self):
        self._runs += 1
        self._call("POST", "", {"dag_run_id": str(self._runs), "logical_date": None})

    def wait(self):
        """Waits for the last run's end, and returns the state of each task."""

        def has_ended():
            return self._call("GET", f"/{self._runs}")["state"] in ("success", "failed")

        self.scheduler.wait_for(has_ended, "the run's end")
        tasks = self._call("GET", f"/{self._runs}/taskInstances")["task_instances"]
        return {task["task_id"]: task["state"] for task in tasks}

    def mark_failed(self):
        self._call("PATCH", f"/{self._runs}", {"state": "failed"})

    def xcom(self, task):
        path = f"/{self._runs}/taskInstances/{task}/xcomEntries/return_value"
        return self._call("GET", path)["value"]

    def log(self, task):
        folder = self._home / f"logs/dag_id=sales/run_id={self._runs}/task_id={task}"
        return "".join(file.read_text() for file in sorted(folder.iterdir()))

    def _call(self, method, path, body=None):
        url = f"{self._url}/api/v2/dags/sales/dagRuns{path}"
        data = json.dumps(body).encode() if body else None
        request = Request(url, data, {"Content-Type": "application/json"}, method=method)
        with urlopen(request) as reply:
            return json.load(reply)


class Dagster:
    """An instance in a folder. Each step runs in a process of its own, as by default."""

    def __init__(self, processes, home, conf):
        self._program = find_in_environment("dagster", "dagster", "orchestrators")
        self._processes = processes
        self._file = home / "definitions.py"
        self._env = {"DAGSTER_HOME": str(home), "DAGSTER_DISABLE_TELEMETRY": "1", **_KEEP_BYTECODE}
        home.mkdir()
        self._file.write_text(from_the_guide("Dagster", "python", conf))
        settings = from_the_guide("Dagster", "yaml", conf)
        (home / "dagster.yaml").write_text(f"{settings}telemetry:\n  enabled: false\n")

    def materialize(self):
        command = (self._program, "asset", "materialize", "-f", self._file, "--select", "sales")
        return self._processes.start(*command, env=self._env)

    def last_run(self):
        """Returns what Dagster has stored: `log`, `metadata`, and the check's `passed`."""
        command = (self._program.with_name("python"), "-c", _PRINT_DAGSTERS_EVENTS)
        return json.loads(self._processes.start(*command, env=self._env).succeed().out)


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
