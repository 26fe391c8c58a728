"""The rules that say by its path whether a file is data, in a folder as in an archive."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from wcmatch import glob

# Hadoop's folder markers and unfinished copies, and the unreadable folder on a mounted volume.
NOT_DATA_ENDINGS = ("_$folder$", "._COPYING_", "lost+found")
_GLOB_FLAGS = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.FORCEUNIX
_TABLE_METADATA = re.compile(
    r"/(?:(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie/)|(?P<Iceberg>metadata/[^/]+\.metadata\.json$))"
)


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is passed over, as Spark would."""
    hidden = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return (hidden and name not in (".", "..")) or name.endswith(NOT_DATA_ENDINGS)


def matcher(patterns: list[str]) -> Callable[[str], bool]:
    """Returns a test of whether a path matches one of these globs."""
    return glob.compile(patterns, flags=_GLOB_FLAGS).match if patterns else lambda _path: False


def excluder(
    exclude: Sequence[str], anchored: Callable[[str], str] = lambda pattern: pattern.rstrip("/")
) -> Callable[[str], bool]:
    """Returns a test of whether `exclude` names a relative path, or a folder on it.

    `anchored` makes a pattern that has a slash relative to the same place.
    """
    # A bare name matches at any depth. Tried on single names, it costs a tenth of a `**`.
    names = [pattern.rstrip("/") for pattern in exclude if "/" not in pattern.rstrip("/")]
    is_named = matcher(names)
    has_named_folder = lru_cache(1024)(lambda path: any(map(is_named, path.split("/"))))
    paths = [anchored(pattern) for pattern in exclude if "/" in pattern.rstrip("/")]
    is_path = matcher([path + below for path in paths for below in ("", "/**")])

    def excludes(path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return is_named(name) or has_named_folder(folder) or is_path(path)

    return excludes


def table_at(url: str) -> dict[str, str]:
    """Returns `{folder: format}` if the URL is of a table's metadata, and otherwise `{}`."""
    # This is asked of every file in a listing, and few pass this cheaper test.
    if not ("_log/" in url or "hoodie/" in url or url.endswith(".metadata.json")):
        return {}
    match = _TABLE_METADATA.search(url)
    return {url[: match.start()]: match.lastgroup or ""} if match else {}
