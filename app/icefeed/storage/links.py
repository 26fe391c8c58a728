"""The links in a local folder, by which one file may have several URLs."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate

from icefeed.storage.files import local_path, resolved

_Rank = tuple[int, int]
"""How many links a way takes, and when the newest of them was made."""


class Links:
    """Where a folder and the links below it lead, as of the moment when this is made."""

    def __init__(self, root: str, enter: Callable[[str], bool]) -> None:
        """`enter` says which folders a listing reads."""
        self._enter = enter
        self._ways: dict[str, list[tuple[_Rank, str]]] = defaultdict(list)
        self._follow(local_path(root), (0, 0), frozenset())

    @property
    def targets(self) -> list[str]:
        """The real URLs of the folder and of all that its links lead to."""
        return list(self._ways)

    def urls_of(self, real_url: str) -> list[str]:
        """Returns each URL below the folder that leads to this file.

        The most direct comes first, and then the oldest, so a new link never takes the lead.
        """
        found = [
            (rank, url + real_url[len(target) :])
            for target in folders_above(real_url)
            for rank, url in self._ways.get(target, ())
        ]
        return [url for _, url in sorted(found)]

    def _follow(self, path: str, rank: _Rank, followed: frozenset[str]) -> None:
        url = "file://" + path
        target = resolved(url)
        if target in followed or not os.path.exists(path):
            return
        self._ways[target.rstrip("/")].append((rank, url.rstrip("/")))
        for link, hops, made in self._links_below(path):
            self._follow(link, (rank[0] + hops, max(rank[1], made)), followed | {target})

    def _links_below(self, folder: str) -> Iterator[tuple[str, int, int]]:
        """Yields each link's path, how many links its own chain has, and its time."""
        if not (os.path.isdir(folder) and self._enter("file://" + folder)):
            return
        try:
            with os.scandir(folder) as found:
                entries = [e for e in found if e.is_symlink() or e.is_dir()]
        except OSError:  # The folder's own listing reports one that cannot be read.
            return
        for entry in entries:
            if not entry.is_symlink():
                yield from self._links_below(entry.path)
            elif os.path.exists(entry.path):
                try:
                    link = entry.path, _hops(entry.path), os.lstat(entry.path).st_mtime_ns
                except FileNotFoundError:
                    continue
                yield link


def folders_above(url: str) -> Iterator[str]:
    """Yields each start of the URL that ends before a slash, and then the URL itself."""
    return accumulate(url.split("/"), "{}/{}".format)


def _hops(link: str) -> int:
    hops = 0
    while os.path.islink(link):
        link = os.path.join(os.path.dirname(link), os.readlink(link).rstrip("/"))
        hops += 1
    return hops
