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
    """Its URL as the manifest spells it."""
    size: int | None
    places: tuple[str, ...]
    """The URLs at which it is looked for."""
    found: SourceFile | None
    """The file that is there in another size, if any."""
    is_optional: bool = False
    """Whether it is not there at all, and the manifest allows that."""


def describe_missing(missing: Sequence[MissingFile]) -> str | None:
    """Returns words for a message that count these files and name one, or None if none is given."""
    if not missing:
        return None
    first = missing[0]
    example = first.name
    if found := first.found:
        example = f"{found.url}, which has {found.size:,} of {counted(first.size or 0, 'byte')}"
    return f"{counted(len(missing), 'file')} of its manifest, such as {example}"


class Manifests:
    """Reads each manifest of a source once, and looks up the files that it names in a listing."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._entries: dict[SourceFile, dict[str, ManifestEntry]] = {}
        self._manifest_folders: set[str] = set()

    def keep_only(self, manifests: Collection[SourceFile]) -> None:
        """Takes note of the manifests that a listing has found, and forgets the others."""
        self._entries = {
            manifest: entries
            for manifest, entries in self._entries.items()
            if manifest in manifests
        }
        self._manifest_folders = {_folder_of(manifest.url) for manifest in manifests}

    def parts(
        self, manifest: SourceFile, listed: Mapping[str, SourceFile], store: Store
    ) -> tuple[tuple[SourceFile, ...], tuple[MissingFile, ...]]:
        """Returns the manifest's files that are among the `listed`, and those that are missing.

        Raises BrokenFile if the manifest cannot be parsed, and FileGone if it has changed.
        """
        if manifest not in self._entries:
            self._entries[manifest] = read_manifest(manifest, store)
        entries = self._entries[manifest]
        old_root = self._old_root(manifest, entries)
        has_one_folder = len({_folder_of(url) for url in entries}) == 1
        parts = []
        missing = []
        for url, entry in entries.items():
            places = self._places(url, manifest, old_root, has_one_folder)
            file = next((listed[place] for place in places if place in listed), None)
            if file and entry.size in (None, file.size):
                parts.append(replace(file, declared=entry.declared) if entry.declared else file)
            else:
                is_optional = bool(entry.declared and entry.declared.is_optional) and not file
                missing.append(MissingFile(url, entry.size, places, file, is_optional))
        return tuple(dict.fromkeys(parts)), tuple(missing)

    def _places(
        self, url: str, manifest: SourceFile, old_root: str | None, has_one_folder: bool
    ) -> tuple[str, ...]:
        """Returns the URLs at which a named file may be, the most likely first.

        A delivery that was copied still names its first place. Its files are looked for by their
        path below `old_root` or, failing that, by each end of their path. If all are in one folder,
        they may also be next to the manifest.
        """
        canonical_url = canonical(url)
        if canonical_url.startswith(self._root):
            return (canonical_url,)
        steps = url.split("/")
        manifest_folder = _folder_of(manifest.url)
        if old_root and url.startswith(old_root):
            places = [self._root + url.removeprefix(old_root)]
        else:
            ends = (self._root + "/".join(steps[start:]) for start in range(len(steps) - 1))
            places = [end for end in ends if not self._is_of_another_manifest(end, manifest_folder)]
        if has_one_folder:
            places.append(manifest_folder + steps[-1])
        return tuple(places)

    def _old_root(self, manifest: SourceFile, urls: Collection[str]) -> str | None:
        """Returns the folder that the source was copied from, if a URL has the manifest's path."""
        steps = _folder_of(manifest.url).removeprefix(self._root).split("/")[:-1]
        for count in range(len(steps), 0, -1):
            folder = f"/{'/'.join(steps[:count])}/"
            for url in urls:
                if folder in url:
                    return url.rpartition(folder)[0] + "/"
        return None

    def _is_of_another_manifest(self, url: str, own_folder: str) -> bool:
        """Whether the file lies in the folder of another manifest than that in `own_folder`."""
        above = accumulate(f"{step}/" for step in url.split("/")[:-1])
        return any(
            folder in self._manifest_folders and not own_folder.startswith(folder)
            for folder in above
        )


def _folder_of(url: str) -> str:
    return url.rpartition("/")[0] + "/"
