import os

import psutil

from tests.support import pausing
from tests.support.processes import ROOT, wait_until_gone

PARENT = """
from icefeed.worker_process import Worker
from tests.support.pausing import pause

Worker().call(lambda: pause(None))
"""


def test_a_worker_ends_in_the_middle_of_a_task_if_its_parent_is_killed(processes, tmp_path):
    (tmp_path / "pause").touch()
    env = {pausing.FOLDER: str(tmp_path), "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT}/app"}
    parent = processes.python("-c", PARENT, env=env)
    parent.wait_for((tmp_path / "paused").exists, "the task")
    worker = psutil.Process(int((tmp_path / "paused").read_text()))
    try:
        worker.parent().kill()
        wait_until_gone([worker])
    finally:
        (tmp_path / "pause").unlink()
