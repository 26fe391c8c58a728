"""Which files below a source path are data."""

import os
import re
from collections.abc import Callable, Iterator, Sequence

from wcmatch import glob

from icefeed.storage.files import SourceFile, canonical, is_s3, local_path
from icefeed.storage.store import Store

_FLAGS = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.FORCEUNIX
_LITERAL_PART = re.compile(r"(?:[^*?\[{\\]|\\.)*")
# Hadoop's folder markers and unfinished copies, and the unreadable folder on a mounted volume.
_NOT_DATA = ("_$folder$", "._COPYING_", "lost+found")


class Selection:
    def __init__(self, path: str, exclude: Sequence[str]) -> None:
        self.source = canonical(path).rstrip("/") if is_s3(path) else canonical(path)
        self.root, pattern = _split_glob(path)
        # A glob that matches a folder takes everything in it, as in Spark.
        self._matches = _matcher([pattern, f"{pattern}/**"]) if pattern else None
        self._excludes = _matcher(
            [f"{full}{below}" for full in map(self._anchored, exclude) for below in ("", "/**")]
        )
        self._own: tuple[str, ...] = ()
        self.excluded = 0
        """In the last listing."""

    def leave_out(self, *locations: str) -> None:
        """The job's own tables and checkpoint are never a source, even inside its path."""
        urls = (canonical(location).rstrip("/") for location in locations)
        self._own += tuple(url for url in urls if not f"{self.root}/".startswith(f"{url}/"))

    def files(self, store: Store) -> Iterator[SourceFile]:
        self.excluded = 0
        for file in store.list(self.root, self._enters):
            name = self._relative(file.url) or file.name
            if not self._may_hold_data(file.url) or (self._matches and not self._matches(name)):
                continue
            if self._excludes(name):
                self.excluded += 1
            else:
                yield file

    def _enters(self, folder: str) -> bool:
        """Not entering is how a folder that the job may not read is left out."""
        return self._may_hold_data(folder) and not self._excludes(self._relative(folder))

    def _relative(self, url: str) -> str:
        return url[len(self.root) :].lstrip("/")

    def _anchored(self, pattern: str) -> str:
        """A bare name matches at any depth; a path starts at the root, or is a whole URL."""
        if "://" in pattern or pattern.startswith(("/", "file:")):
            return canonical(pattern).removeprefix(self.root).strip("/")
        return pattern.rstrip("/") if "/" in pattern.rstrip("/") else f"**/{pattern.rstrip('/')}"

    def _may_hold_data(self, url: str) -> bool:
        if any(url.startswith(own) and url[len(own) :][:1] in ("", "/") for own in self._own):
            return False
        return not any(map(_is_hidden, self._relative(url).split("/")))


def _is_hidden(name: str) -> bool:
    hidden = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return (hidden and name not in (".", "..")) or name.endswith(_NOT_DATA)


def _matcher(patterns: list[str]) -> Callable[[str], bool]:
    return glob.compile(patterns, flags=_FLAGS).match


def _split_glob(path: str) -> tuple[str, str]:
    """The URL to list, and the pattern below it. Local folders that exist are never patterns."""
    url = canonical(path)
    start = len("s3://")
    if not is_s3(url):
        existing = local_path(url)
        while not os.path.lexists(existing):
            existing = os.path.dirname(existing)
        start = len("file://" + existing)
    literal = _LITERAL_PART.match(url, start)
    cut = url.rfind("/", 0, literal.end()) if literal and literal.end() < len(url) else len(url)
    root = url[:start] + re.sub(r"\\([*?\[\]{}\\])", r"\1", url[start:cut])
    return (root + "/" if is_s3(url) and cut < len(url) else root), url[cut:].strip("/")
