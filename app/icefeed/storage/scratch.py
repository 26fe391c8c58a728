"""A temporary folder that goes with its process, even if that is killed."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_folder(
    prefix: str, parent: str | None = None, before_removal: str = "true"
) -> Iterator[Path]:
    """Gives a private folder, which is removed when the context or this process ends.

    A shell waits for the end of a pipe, which the kernel closes however this process ends. It then
    runs `before_removal`, in which `$1` is the folder.
    """
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
    script = f'trap "" HUP INT TERM; read -r line; {before_removal}; rm -rf "$1"'
    with subprocess.Popen(
        ["/bin/sh", "-c", script, "icefeed-cleaner", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # A signal to this process's group must not reach it.
        bufsize=0,
    ) as cleaner:
        try:
            yield Path(folder)
        finally:
            cleaner.communicate(b"\n")  # A forked child may hold the pipe open too.
