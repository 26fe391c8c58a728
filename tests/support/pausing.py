"""A Python transform that holds a worker in the middle of a batch, for as long as a test wants."""

import os
import time
from pathlib import Path

FOLDER = "ICEFEED_TEST_PAUSE"
"""This variable names a folder. While `pause` is there, a worker waits, and says so in `paused`."""


def pause(batch):
    folder = Path(os.environ[FOLDER])
    if (folder / "pause").exists():
        (folder / "pid").write_text(str(os.getpid()))
        (folder / "pid").rename(folder / "paused")
    while (folder / "pause").exists():
        time.sleep(0.05)
    return batch
