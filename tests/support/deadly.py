"""Work whose worker process is killed by any file named `deadly`."""

import os
import signal

from icefeed.staging.worker import Work


class DeadlyWork(Work):
    def output(self, task, receipt):
        if any(piece.file.name == "deadly" for piece in task.pieces):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().output(task, receipt)
