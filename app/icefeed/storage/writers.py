"""Asks the operating system whether a local file is open for writing.

Only Linux tells, and only of writers on this machine.
"""

import fcntl
import os
import signal
import stat
from contextlib import suppress
from pathlib import Path

# These refuse a lease whenever their server has granted none, so a refusal shows no writer.
_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3"}


def has_writer(path: str) -> bool:
    """Whether a process has the file open for writing. Raises OSError if it cannot be opened."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return False
    is_refused = _refuses_a_lease(path)
    if is_refused is None:
        return _is_among_open_files(os.path.realpath(path))
    return is_refused


def _refuses_a_lease(path: str) -> bool | None:
    """Whether Linux refuses a read lease, as it does while any process may write to the file.

    That covers the processes of every user and container. Returns None where a lease cannot tell,
    as for another user's file.
    """
    with open(path, "rb", buffering=0) as file:
        try:
            # A writer that comes during the lease sends a signal, and SIGIO would end the process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except BlockingIOError:
            return None if _is_on_the_network(os.fstat(file.fileno()).st_dev) else True
        except OSError:
            return None
    return False


def _is_on_the_network(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(FileNotFoundError):
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == number:
                return mount.partition(" - ")[2].split()[0] in _NETWORK_FILE_SYSTEMS
    return False


def _is_among_open_files(real_path: str) -> bool:
    """Whether a process that this user may see has the file open for writing."""
    for process in filter(str.isdecimal, _names_in("/proc")):
        for number in _names_in(f"/proc/{process}/fd"):
            link = f"/proc/{process}/fd/{number}"
            with suppress(OSError):  # It has been closed meanwhile.
                if os.readlink(link) == real_path and os.lstat(link).st_mode & stat.S_IWUSR:
                    return True
    return False


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # The process has ended, or is another user's.
        return []
