"""The kernel keeps each process's high-water mark, so no peak falls between two looks."""

import re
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
