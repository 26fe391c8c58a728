"""The files that a manifest of Redshift's UNLOAD, a cost report or S3 Inventory names.

A manifest is input like any other, so it can only name what the source's listing has.
"""

import json
from collections.abc import Collection, Iterator, Mapping

from pydantic import BaseModel, Field, ValidationError

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from icefeed.logs import counted
from icefeed.storage.files import SourceFile, canonical
from icefeed.storage.store import Store

_MOST_BYTES = 64 * 1024**2
_Named = dict[str, int | None]
"""URLs, with the sizes that are given."""


class _Meta(BaseModel):
    content_length: int | None = None


class _Unloaded(BaseModel):
    url: str
    meta: _Meta = _Meta()


class _Inventoried(BaseModel):
    key: str
    size: int | None = None


class _Manifest(BaseModel):
    entries: list[_Unloaded] = []
    data_files: list[str] = Field([], alias="dataFiles")
    bucket: str = ""
    report_keys: list[str] = Field([], alias="reportKeys")
    destination: str = Field("", alias="destinationBucket")
    files: list[_Inventoried] = []

    def named(self) -> _Named:
        inventory = self.destination.rpartition(":")[2]
        return {
            **{one.url: one.meta.content_length for one in self.entries},
            **dict.fromkeys(self.data_files),
            **dict.fromkeys(f"s3://{self.bucket}/{key}" for key in self.report_keys),
            **{f"s3://{inventory}/{one.key}": one.size for one in self.files},
        }


class Manifests:
    """Each is read once."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._named: dict[SourceFile, _Named] = {}

    def keep_only(self, manifests: Collection[SourceFile]) -> None:
        self._named = {one: named for one, named in self._named.items() if one in manifests}

    def parts(
        self, manifest: SourceFile, listed: Mapping[str, SourceFile], store: Store
    ) -> tuple[tuple[SourceFile, ...], str | None]:
        """Those that are there, and the others in words. Raises BrokenFile and FileGone."""
        if manifest not in self._named:
            self._named[manifest] = _read(manifest, store)
        parts, lacking = [], []
        for url, size in self._named[manifest].items():
            found = next(filter(None, map(listed.get, self._places(url, manifest))), None)
            if found is None:
                lacking.append(url)
            elif size not in (None, found.size):
                lacking.append(
                    f"{found.url}, which has {found.size:,} of {counted(size or 0, 'byte')}"
                )
            else:
                parts.append(found)
        words = lacking and f"{counted(len(lacking), 'file')} of its manifest, such as {lacking[0]}"
        return tuple(dict.fromkeys(parts)), words or None

    def _places(self, url: str, manifest: SourceFile) -> Iterator[str]:
        """A delivery that was copied here still names the place that it was written to."""
        if (whole := canonical(url)).startswith(self._root):
            yield whole
            return
        steps, beside = url.split("/"), manifest.url.rpartition("/")[0]
        yield from (self._root + "/".join(steps[start:]) for start in range(len(steps) - 1))
        yield f"{beside}/{steps[-1]}"


def _read(manifest: SourceFile, store: Store) -> _Named:
    cause = "it is too large"
    if manifest.size <= _MOST_BYTES:
        with store.open(manifest) as stream:
            content = b"".join(streams.raw_blocks(stream))
        try:
            if named := _Manifest.model_validate(json.loads(content)).named():
                return named
            cause = "it names no file under entries, reportKeys, dataFiles or files"
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'its content'} is of another kind"
        except (ValueError, RecursionError) as error:
            cause = f"it is not JSON ({error})"
    raise BrokenFile(f"{manifest.url} is not a manifest that icefeed can read: {cause}")
