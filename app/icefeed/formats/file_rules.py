"""The rules that say by its path whether a file is data, in a folder as in an archive."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from wcmatch import glob

# Hadoop's folder markers and unfinished copies, and the unreadable folder on a mounted volume.
NOT_DATA_ENDINGS = ("_$folder$", "._COPYING_", "lost+found")
_FLAGS = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.FORCEUNIX
_OF_A_TABLE = re.compile(
    r"/(?:(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie/)|(?P<Iceberg>metadata/[^/]+\.metadata\.json$))"
)


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is passed over, as Spark would."""
    hidden = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return (hidden and name not in (".", "..")) or name.endswith(NOT_DATA_ENDINGS)


def matcher(patterns: list[str]) -> Callable[[str], bool]:
    return glob.compile(patterns, flags=_FLAGS).match if patterns else lambda _path: False


def excluder(
    exclude: Sequence[str], anchored: Callable[[str], str] = lambda pattern: pattern.rstrip("/")
) -> Callable[[str], bool]:
    """Returns a test of whether `exclude` names a relative path, or a folder on it.

    `anchored` makes a pattern that has a slash relative to the same place.
    """
    # A bare name matches at any depth. Tried on single names, it costs a tenth of a `**`.
    is_named = matcher([one.rstrip("/") for one in exclude if "/" not in one.rstrip("/")])
    has_named_folder = lru_cache(1024)(lambda path: any(map(is_named, path.split("/"))))
    paths = [anchored(one) for one in exclude if "/" in one.rstrip("/")]
    is_path = matcher([path + below for path in paths for below in ("", "/**")])

    def excludes(path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return is_named(name) or has_named_folder(folder) or is_path(path)

    return excludes


def table_at(url: str) -> dict[str, str]:
    """Returns the folder and the format of the table whose metadata this is, if any."""
    found = (
        "_log/" in url or "hoodie/" in url or url.endswith(".metadata.json")
    ) and _OF_A_TABLE.search(url)
    return {url[: found.start()]: found.lastgroup or ""} if found else {}
