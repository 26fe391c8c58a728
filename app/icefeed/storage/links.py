"""The links in a local folder, by which one file may have several URLs."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from icefeed.storage.files import local_path, resolve_links


class _Rank(NamedTuple):
    """Orders the routes to one file. The lowest is preferred."""

    hops: int
    """How many links the route takes."""
    made_ns: int
    """When the newest of those links was made."""


class Links:
    """Where a folder and the links below it lead, as of the moment when this is made."""

    def __init__(self, root: str, enter: Callable[[str], bool]) -> None:
        """Walks the folder at `root`. `enter` says which folders below it a listing reads."""
        self._enter = enter
        self._routes: dict[str, list[tuple[_Rank, str]]] = defaultdict(list)
        """For each real URL, the URLs at or below the root that lead to it."""
        self._follow(local_path(root), _Rank(0, 0), followed=frozenset())

    @property
    def targets(self) -> list[str]:
        """The real URLs of the folder and of all that its links lead to."""
        return list(self._routes)

    def urls_of(self, real_url: str) -> list[str]:
        """Returns each URL below the folder that leads to this file.

        The most direct comes first, and then the oldest, so a new link never takes the lead.
        """
        routes = [
            (rank, url + real_url[len(target) :])
            for target in folders_above(real_url)
            for rank, url in self._routes.get(target, ())
        ]
        return [url for _, url in sorted(routes)]

    def _follow(self, path: str, rank: _Rank, followed: frozenset[str]) -> None:
        """Records where the path leads, and follows the links below it, but not in a circle."""
        url = "file://" + path
        target = resolve_links(url)
        if target in followed or not os.path.exists(path):
            return
        self._routes[target.rstrip("/")].append((rank, url.rstrip("/")))
        for link, link_rank in self._links_below(path):
            total = _Rank(rank.hops + link_rank.hops, max(rank.made_ns, link_rank.made_ns))
            self._follow(link, total, followed | {target})

    def _links_below(self, folder: str) -> Iterator[tuple[str, _Rank]]:
        """Yields the path and rank of each link below the folder, without following any."""
        if not (os.path.isdir(folder) and self._enter("file://" + folder)):
            return
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry in listing if entry.is_symlink() or entry.is_dir()]
        except OSError:  # The folder's own listing reports one that cannot be read.
            return
        for entry in entries:
            if not entry.is_symlink():
                yield from self._links_below(entry.path)
            elif os.path.exists(entry.path):
                try:
                    rank = _Rank(_count_hops(entry.path), os.lstat(entry.path).st_mtime_ns)
                except FileNotFoundError:
                    continue
                yield entry.path, rank


def folders_above(url: str) -> Iterator[str]:
    """Yields each start of the URL that ends before a slash, and then the URL itself."""
    return accumulate(url.split("/"), "{}/{}".format)


def _count_hops(link: str) -> int:
    """Returns the length of the chain of links that starts at this one."""
    hops = 0
    while os.path.islink(link):
        link = os.path.join(os.path.dirname(link), os.readlink(link).rstrip("/"))
        hops += 1
    return hops
