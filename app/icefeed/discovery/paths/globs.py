"""Which files a command's GLOB names."""

import os
import re
from collections.abc import Collection, Sequence

from icefeed.config.schemes import cloud_of, is_any_bucket
from icefeed.discovery.paths.folder import is_in
from icefeed.formats.file_rules import matcher
from icefeed.storage.files import canonical, storable

_GLOB = re.compile(r"[*?\[{\\]")
_WILD = re.compile(r"\[.*?\]|\{.*\}|[*?/\\]")


class Naming:
    """A bare name matches at any depth below the source. A path starts at the source, at the
    working directory, or is a whole URL. A folder stands for all that is in it."""

    def __init__(self, globs: Sequence[str], root: str) -> None:
        self.hints = [_longest_literal(glob) for glob in globs]
        """Each path that is named holds one of these."""
        self._root = root
        self._globs = globs
        globs = [glob.rstrip("/") or "/" for glob in globs]
        relative = [glob for glob in globs if not _is_whole(glob)]
        from_cwd = [] if cloud_of(root) else [glob for glob in relative if "/" in glob]
        whole = [canonical(glob) for glob in (*filter(_is_whole, globs), *from_cwd)]
        # A name that the shell has expanded may look like a glob itself.
        self._literal = [*whole, *(f"{root.rstrip('/')}/{glob}" for glob in relative)]
        self._matches_url = matcher(_with_contents(whole))
        anywhere = is_any_bucket(root)
        self._matches_below = matcher(
            _with_contents([f"**/{g}" if anywhere or "/" not in g else g for g in relative])
        )

    def picked(self, urls: Collection[str]) -> set[str]:
        """A word that is the very name of some of them is no glob."""
        found: set[str] = set()
        for word in (Naming([glob], self._root) for glob in self._globs):
            exact = list(filter(word._is_exactly, urls)) if _GLOB.search(word._globs[0]) else []
            found.update(exact or filter(word.names, urls))
        return found

    def _is_exactly(self, url: str) -> bool:
        below = url[len(self._root) :].split("/") if is_in(url, self._root) else []
        is_named = any(glob.rstrip("/") in below for glob in self._globs)
        return is_named or any(is_in(url, place) for place in self._literal)

    def names(self, url: str) -> bool:
        if self._matches_url(url) or self._is_exactly(url):
            return True
        below = url[len(self._root) :].lstrip("/") or url.rpartition("/")[2]
        return is_in(url, self._root) and self._matches_below(below)


def _is_whole(glob: str) -> bool:
    return "://" in glob or glob.startswith(("/", "~", "file:"))


def _with_contents(globs: Sequence[str]) -> list[str]:
    return [glob + below for glob in globs for below in ("", "/**")]


def _longest_literal(glob: str) -> str:
    parts = _WILD.split(os.path.normpath(glob.rpartition("://")[2].removeprefix("file:")))
    return storable(max((p for p in parts if p not in (".", "..", "~")), key=len, default=""))
