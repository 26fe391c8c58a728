"""Named points in a batch, at which a test can crash, freeze or overtake the job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

observers: list[Callable[..., None]] = []


def reach(point: str, *about: object) -> None:
    for observer in observers:
        observer(point, *about)


@contextmanager
def around(step: str, *about: object) -> Iterator[None]:
    reach(f"before_{step}", *about)
    yield
    reach(f"after_{step}", *about)
