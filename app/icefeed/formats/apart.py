"""Reads typed files in another process, for the commands that have no workers.

Arrow trusts the offsets in a Parquet or ORC file, so one flipped bit can end its process.
"""

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from icefeed.errors import BrokenFile, IcefeedError

_T = TypeVar("_T")


def read_apart(format_: str, read: Callable[[], _T]) -> _T:
    """`read` must pickle. Raises BrokenFile if it ends the process."""
    if format_ not in ("parquet", "orc"):
        return read()
    child = _child()
    try:
        pickle.dump(read, child.stdin)
        child.stdin.flush()
        result, error = pickle.load(child.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError) as death:
        end_reader()
        raise BrokenFile(
            "reading it ended the process, so it is damaged or too large; write and upload it again"
        ) from death
    if error:
        raise error
    return result  # type: ignore[no-any-return]


@atexit.register
def end_reader() -> None:
    if _child.cache_info().currsize:
        child = _child()
        _child.cache_clear()
        child.kill()
        child.communicate()


@cache
def _child() -> Any:
    child: Any = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )
    if not child.stdout.read(1):
        raise IcefeedError(f"Cannot start {sys.executable}; its own message is above.")
    return child


def _serve() -> None:
    """Until its input ends, as it does with the parent."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not pass for an answer.
    answers.write(b"\n")
    answers.flush()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        answer: tuple[Any, Exception | None]
        try:
            answer = pickle.load(sys.stdin.buffer)(), None
        except Exception as error:  # noqa: BLE001
            answer = None, error  # The parent raises it.
        answers.write(pickle.dumps(answer))
        answers.flush()


if __name__ == "__main__":
    _serve()
