"""Finds the files that a manifest names.

A manifest is input like any other, so it can only name what the source's listing has.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from icefeed.discovery.deliveries.manifest_formats import ManifestEntry, read_manifest
from icefeed.logs import counted
from icefeed.storage.files import SourceFile, canonical
from icefeed.storage.store import Store


@dataclass(frozen=True)
class MissingFile:
    """A file that a manifest names, and that is not there in the size that it gives."""

    name: str
    size: int | None
    places: tuple[str, ...]
    """The URLs at which it is looked for."""
    found: SourceFile | None
    is_optional: bool = False
    """It is not there at all, and the manifest allows that."""


def describe_missing(lacking: Sequence[MissingFile]) -> str | None:
    if not lacking:
        return None
    first = lacking[0]
    example = first.name
    if found := first.found:
        example = f"{found.url}, which has {found.size:,} of {counted(first.size or 0, 'byte')}"
    return f"{counted(len(lacking), 'file')} of its manifest, such as {example}"


class Manifests:
    """Each is read once."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._named: dict[SourceFile, dict[str, ManifestEntry]] = {}
        self._folders: set[str] = set()

    def keep_only(self, manifests: Collection[SourceFile]) -> None:
        """Takes note of the manifests that a listing has found, and forgets the others."""
        self._named = {one: named for one, named in self._named.items() if one in manifests}
        self._folders = {_folder_of(one.url) for one in manifests}

    def parts(
        self, manifest: SourceFile, listed: Mapping[str, SourceFile], store: Store
    ) -> tuple[tuple[SourceFile, ...], tuple[MissingFile, ...]]:
        """Those that are there, and the others. Raises BrokenFile and FileGone."""
        if manifest not in self._named:
            self._named[manifest] = read_manifest(manifest, store)
        named, parts, lacking = self._named[manifest], [], []
        old_root = self._old_root(manifest, named)
        has_one_folder = len({_folder_of(url) for url in named}) == 1
        for url, entry in named.items():
            places = self._places(url, manifest, old_root, has_one_folder)
            found = next(filter(None, map(listed.get, places)), None)
            if found and entry.size in (None, found.size):
                parts.append(replace(found, declared=entry.declared) if entry.declared else found)
            else:
                is_optional = bool(entry.declared and entry.declared.is_optional) and not found
                lacking.append(MissingFile(url, entry.size, places, found, is_optional))
        return tuple(dict.fromkeys(parts)), tuple(lacking)

    def _places(
        self, url: str, manifest: SourceFile, old_root: str | None, has_one_folder: bool
    ) -> tuple[str, ...]:
        """Where a named file may be. A delivery that was copied still names its first place."""
        if (whole := canonical(url)).startswith(self._root):
            return (whole,)
        steps, home = url.split("/"), _folder_of(manifest.url)
        beside = [home + steps[-1]] if has_one_folder else []
        if old_root and url.startswith(old_root):
            return self._root + url.removeprefix(old_root), *beside
        ends = (self._root + "/".join(steps[start:]) for start in range(len(steps) - 1))
        return *(end for end in ends if not self._is_of_another(end, home)), *beside

    def _old_root(self, manifest: SourceFile, named: Collection[str]) -> str | None:
        """The folder that the source was copied from, if a name has the manifest's own folder."""
        steps = _folder_of(manifest.url).removeprefix(self._root).split("/")[:-1]
        for count in range(len(steps), 0, -1):
            folder = f"/{'/'.join(steps[:count])}/"
            if url := next((url for url in named if folder in url), None):
                return url.rpartition(folder)[0] + "/"
        return None

    def _is_of_another(self, url: str, home: str) -> bool:
        """Whether the file lies in the folder of another manifest than the one in `home`."""
        above = accumulate(f"{step}/" for step in url.split("/")[:-1])
        return any(one in self._folders and not home.startswith(one) for one in above)


def _folder_of(url: str) -> str:
    return url.rpartition("/")[0] + "/"
