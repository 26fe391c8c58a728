"""Lets another core prepare the next items. Arrow does its work without Python's lock."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_ITEMS_AHEAD = 2


def ahead(items: Iterator[_T]) -> Generator[_T, None, None]:
    """To be closed before whatever `items` reads. No item may be None."""
    with ThreadPoolExecutor(1) as thread:
        coming = deque(thread.submit(next, items, None) for _ in range(_ITEMS_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item
