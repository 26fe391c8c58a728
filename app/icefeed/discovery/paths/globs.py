"""Which files a command's GLOB names."""

import os
import re
from collections.abc import Collection, Sequence

from icefeed.config.schemes import is_any_bucket
from icefeed.discovery.paths.folder import is_in
from icefeed.formats.file_rules import matcher
from icefeed.storage.files import canonical, escape_surrogates, is_local

_GLOB = re.compile(r"[*?\[{\\]")
_WILD = re.compile(r"\[.*?\]|\{.*\}|[*?/\\]")


class GlobMatcher:
    """Matches URLs against the globs that the user has given to a command.

    A bare name matches at any depth below the source. A path starts at the source, at the working
    directory, or is a whole URL. A folder stands for all that is in it.
    """

    def __init__(self, globs: Sequence[str], root: str) -> None:
        self.hints = [_longest_literal(glob) for glob in globs]
        """Plain texts to search a ledger by: each path that matches holds one of them."""
        self._root = root
        self._globs = globs
        globs = [glob.rstrip("/") or "/" for glob in globs]
        relative = [glob for glob in globs if not _is_absolute(glob)]
        from_cwd = [glob for glob in relative if "/" in glob] if is_local(root) else []
        absolute = [canonical(glob) for glob in (*filter(_is_absolute, globs), *from_cwd)]
        # A name that the shell has expanded may look like a glob itself.
        self._literal_urls = [*absolute, *(f"{root.rstrip('/')}/{glob}" for glob in relative)]
        self._matches_url = matcher(_with_contents(absolute))
        has_no_root = is_any_bucket(root)
        below_root = [f"**/{glob}" if has_no_root or "/" not in glob else glob for glob in relative]
        self._matches_below_root = matcher(_with_contents(below_root))

    def select_matching(self, urls: Collection[str]) -> set[str]:
        """Returns the URLs that match. A glob that is the very name of some matches only those."""
        matching: set[str] = set()
        for glob in self._globs:
            single = GlobMatcher([glob], self._root)
            literal = list(filter(single._matches_literally, urls)) if _GLOB.search(glob) else []
            matching.update(literal or filter(single.matches, urls))
        return matching

    def matches(self, url: str) -> bool:
        """Whether any of the globs matches the URL, as a pattern or as plain text."""
        if self._matches_url(url) or self._matches_literally(url):
            return True
        below = url[len(self._root) :].lstrip("/") or url.rpartition("/")[2]
        return is_in(url, self._root) and self._matches_below_root(below)

    def _matches_literally(self, url: str) -> bool:
        """Whether a glob, taken as plain text, is the file's name or path, or a folder above it."""
        steps = url[len(self._root) :].split("/") if is_in(url, self._root) else []
        is_a_step = any(glob.rstrip("/") in steps for glob in self._globs)
        return is_a_step or any(is_in(url, place) for place in self._literal_urls)


def _is_absolute(glob: str) -> bool:
    return "://" in glob or glob.startswith(("/", "~", "file:"))


def _with_contents(globs: Sequence[str]) -> list[str]:
    """Returns the globs, each with another that matches all that is below it."""
    return [glob + below for glob in globs for below in ("", "/**")]


def _longest_literal(glob: str) -> str:
    """Returns the longest piece of the glob that has neither a wildcard nor a slash."""
    pieces = _WILD.split(os.path.normpath(glob.rpartition("://")[2].removeprefix("file:")))
    literals = [piece for piece in pieces if piece not in (".", "..", "~")]
    return escape_surrogates(max(literals, key=len, default=""))
