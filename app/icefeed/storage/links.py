"""The links in a folder, by which one file may have several URLs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from icefeed.storage.store import Store


class _Rank(NamedTuple):
    """Orders the routes to one file. The lowest is preferred."""

    hops: int
    """How many links the route takes."""
    made_ns: int
    """When the newest of those links was made."""


class Links:
    """Where a folder and the links below it lead, as of the moment when this is made."""

    def __init__(self, store: Store, root: str, enter: Callable[[str], bool]) -> None:
        """Walks the folder at `root`. `enter` says which folders below it a listing reads."""
        self._store = store
        self._enter = enter
        self._routes: dict[str, list[tuple[_Rank, str]]] = defaultdict(list)
        """For each real URL, the URLs at or below the root that lead to it."""
        self._follow(root, _Rank(0, 0), followed=frozenset())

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

    def _follow(self, url: str, rank: _Rank, followed: frozenset[str]) -> None:
        """Records where the URL leads, and follows the links below it, but not in a circle."""
        target = self._store.resolve(url)
        if target in followed:
            return
        self._routes[target.rstrip("/")].append((rank, url.rstrip("/")))
        for link in self._store.links(url, self._enter):
            total = _Rank(rank.hops + link.hops, max(rank.made_ns, link.made_ns))
            self._follow(link.url, total, followed | {target})


def with_folder_resolved(store: Store, url: str) -> str:
    """Resolves the links in a file's folder, but not the file if it is a link itself."""
    folder, _, name = url.rpartition("/")
    return f"{store.resolve(folder + '/').rstrip('/')}/{name}"


def folders_above(url: str) -> Iterator[str]:
    """Yields each start of the URL that ends before a slash, and then the URL itself."""
    return accumulate(url.split("/"), "{}/{}".format)
