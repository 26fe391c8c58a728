"""The kernel keeps each process's high-water mark, so no peak falls between two looks."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

WORKERS = ("daemon", "serve()")
"""How the commands of Spark's workers and of the local engine's end."""


def peak_bytes(family, *names):
    """Of the largest process whose program or module has one of these names."""
    peaks = [0]
    for member in family:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            if any(part.endswith(names) for part in member.cmdline()[:4]):
                status = Path(f"/proc/{member.pid}/status").read_text()
                peaks += [int(size) * 1024 for size in re.findall(r"VmHWM:\s+(\d+)", status)]
    return max(peaks)


def peak_of_workers_mb(driver):
    """Waits for the driver to exit, and returns the peak of its largest worker."""
    peak = 0
    while driver.is_running():
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(driver.pid).children(recursive=True)
            peak = max(peak, peak_bytes(family, *WORKERS))
        time.sleep(0.2)
    return peak // 10**6
