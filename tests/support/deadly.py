"""Work whose worker process is killed by any file named `deadly`."""

import os
import signal

from icefeed.commands import preview
from icefeed.formats.rows import sample
from icefeed.worker.work import Work


class DeadlyWork(Work):
    def output(self, task, receipt):
        if any(piece.file.name == "deadly" for piece in task.pieces):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().output(task, receipt)


def sampled(file, *rest):
    return _unless_deadly(file) or sample._sample_file(file, *rest)


def previewed(piece, *rest):
    return _unless_deadly(piece.file) or preview.read_to_spool(piece, *rest)


def _unless_deadly(file):
    if file.name == "deadly":
        os.kill(os.getpid(), signal.SIGSEGV)
