"""The kernel keeps each process's high-water mark, so no peak falls between two looks."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


def peak_bytes(family, name):
    """Of the largest process whose program or module has that name."""
    peaks = [0]
    for member in family:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            if any(part.endswith(name) for part in member.cmdline()[:3]):
                status = Path(f"/proc/{member.pid}/status").read_text()
                peaks += [int(size) * 1024 for size in re.findall(r"VmHWM:\s+(\d+)", status)]
    return max(peaks)
