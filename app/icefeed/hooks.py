"""Named points in a batch, at which a test can crash, freeze or overtake the job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

observers: list[Callable[..., None]] = []
"""Each is called with a point's name and its details. Only tests add any."""


def reach(point: str, *details: object) -> None:
    """Tells the observers that the job has reached this point."""
    for observer in observers:
        observer(point, *details)


@contextmanager
def around(step: str, *details: object) -> Iterator[None]:
    """Reaches `before_<step>` on entry, and `after_<step>` if the step succeeds."""
    reach(f"before_{step}", *details)
    yield
    reach(f"after_{step}", *details)
