"""Removes every stored copy of erased rows from an Iceberg table, alike on both engines."""

import io
import time
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, cast

import fastavro
from pyiceberg.conversions import from_bytes
from pyiceberg.types import PrimitiveType

from icefeed import hooks
from icefeed.schema.types import STRING, Scalar
from icefeed.storage.files import SourceFile
from icefeed.tables.iceberg.expiry import Metadata
from icefeed.tables.iceberg.schemas import iceberg_type
from icefeed.tables.iceberg.table import file_name_tag
from icefeed.tables.iceberg.upkeep import IcebergUpkeep, may_delete
from icefeed.tables.purging import (
    ERASED_AT_KEY,
    Cleaned,
    FileSearch,
    Path,
    Traces,
    describe_leftovers,
    remove_empty_partitions,
)
from icefeed.tables.table import Retention
from icefeed.tables.unused import delete_unused

_DELETED = 2
"""The status of a manifest's entry for a file that its snapshot has removed."""
_EQUALITY_DELETES = 2

_Record = Mapping[str, Any]


class IcebergPurger(IcebergUpkeep):
    """The steps of a `Purger` that deal with files and snapshots."""

    def clean(self, retention: Retention) -> Cleaned:
        table = self._iceberg
        # A compaction that read the rows before they went now gives up, or has landed and is
        # written again below.
        table.set_properties({ERASED_AT_KEY: str(time.time_ns() // 10**6)})
        self._drop_removed_entries()
        if table.total("delete-files") != 0:
            self._apply_delete_files()
            self._drop_removed_entries()
        return Cleaned(list(self._list_own_folders().values()))

    def purge(
        self, cleaned: Cleaned, traces: Traces, retention: Retention, spared: Collection[str]
    ) -> list[str]:
        self.expire(replace(retention, seconds=0, snapshots=1), spared)
        hooks.reach("erase_expired")
        search = FileSearch(traces, self._open)
        leftovers = self._delete_unused_holders(cleaned, search, spared)
        leftovers += self._delete_versions_that_quote(cleaned, traces, spared)
        remove_empty_partitions(self.table.folders()[0], traces)
        return [*self._keepers(search), *describe_leftovers(self.table.name, leftovers)]

    @abstractmethod
    def _drop_removed_entries(self) -> None:
        """Commits manifests without the entries of removed files, which keep those files' bounds.

        It always commits if the table has a snapshot, and leaves the table refreshed.
        """

    @abstractmethod
    def _apply_delete_files(self) -> None:
        """Writes again each data file that has deleted rows."""

    @abstractmethod
    def _open(self, file: SourceFile) -> Any:
        """Opens one of the table's files as a binary stream that can seek."""

    def _delete_unused_holders(
        self, cleaned: Cleaned, search: FileSearch, spared: Collection[str]
    ) -> list[SourceFile]:
        """Deletes data files, then their manifests, then the lists of those. Returns the rest."""
        listed = [file for file in cleaned.files if self._describe(file.url)]
        unused, proof = self._unused(listed, spared)
        tag = file_name_tag(proof.location, self.table.properties())
        leftovers = search.delete_holders(unused, proof, self._delete, tag)
        avro = [file for file in unused if file.name.endswith(".avro") and file.size]
        for file in sorted(avro, key=lambda file: file.name.startswith("snap-")):
            if not any(self._is_trace(record, search.traces) for record in self._records(file)):
                continue
            delete_unused([file], proof, self._delete, at_any_age=True)
            if self._describe(file.url):
                leftovers.append(file)
        return leftovers

    def _delete_versions_that_quote(
        self, cleaned: Cleaned, traces: Traces, spared: Collection[str]
    ) -> list[SourceFile]:
        """Deletes the earlier metadata files that quote a value. Returns those that had to stay.

        The present version lists some of them, but no reader needs them.
        """

        @cache
        def quotes(text: str) -> bool:
            return traces.values.blank(text) != text

        def holds(version: Metadata) -> bool:
            summaries = (snapshot.get("summary") or {} for snapshot in version.get("snapshots", ()))
            partitions = {key for summary in summaries for key in summary if "=" in key}
            properties = version.get("properties", {})
            errors = [text for key, text in properties.items() if key.startswith("icefeed.runs.")]
            return any(map(quotes, [*partitions, *errors]))

        metadata = self._metadata()
        current = self._iceberg.metadata_url().rpartition("/")[2]
        earlier = {file.url: file for file in cleaned.files if file.name != current}
        holders = [
            earlier[url]
            for url, version in self._versions_among(earlier.values()).items()
            if version.get("table-uuid") == metadata.get("table-uuid") and holds(version)
        ]
        if may_delete(self.table):
            proof = self._proof(metadata, "", {current}, spared, self._known_since(metadata))
            delete_unused(holders, proof, self._delete, at_any_age=True)
        return [file for file in holders if self._describe(file.url)]

    def _keepers(self, search: FileSearch) -> list[str]:
        """Says which of the remaining snapshots hold the values, and what keeps each."""
        self._iceberg.refresh()
        metadata = self._metadata()
        head_id = self._iceberg.head_id()
        present = self._contents(self._manifests([head_id] if head_id else []).values())

        def holds(entry: _Record) -> bool:
            file = entry["data_file"]
            if entry["status"] == _DELETED:
                return self._is_trace(entry, search.traces)
            if file["file_path"] in present and file.get("content") != _EQUALITY_DELETES:
                return False
            stored = SourceFile(file["file_path"], file["file_size_in_bytes"], 0)
            return search.holds(stored) is not False

        @cache
        def manifest_holds(url: str) -> bool:
            file = self._describe(url)
            return file is not None and any(map(holds, self._records(file)))

        snapshot_ids = [
            snapshot["snapshot-id"]
            for snapshot in metadata.get("snapshots", ())
            if any(map(manifest_holds, self._manifests([snapshot["snapshot-id"]])))
        ]
        return list(dict.fromkeys(self._keeper(metadata, id_) for id_ in snapshot_ids))

    def _keeper(self, metadata: Metadata, snapshot_id: int) -> str:
        """Says what keeps a snapshot that holds the values, and how to let it go."""
        name = self.table.name
        if snapshot_id == self._iceberg.head_id():
            return (
                f"The delete files of {name} hold them. Run Iceberg's rewrite_data_files on it, "
                "with the option remove-dangling-deletes."
            )
        if not may_delete(self.table):
            return (
                f"The older snapshots of {name} hold them, and its catalog or gc.enabled lets only "
                "its owner expire those. Have the owner do so."
            )
        refs = {key: ref for key, ref in metadata.get("refs", {}).items() if key != "main"}
        for key, ref in refs.items():
            if self._is_kept_by(ref, snapshot_id):
                return (
                    f"The {ref['type']} {key!r} of {name} holds them. To drop it, run: ALTER TABLE "
                    f"{name} DROP {ref['type'].upper()} `{key}`."
                )
        return (
            f"The older snapshots of {name} hold them, and its history.expire.* properties or the "
            "retention of its branch main keep those. Lower that retention."
        )

    def _is_kept_by(self, ref: Metadata, snapshot_id: int) -> bool:
        snapshot = self._iceberg.snapshot(ref["snapshot-id"])
        while snapshot and snapshot.id != snapshot_id:
            has_history = ref["type"] == "branch" and snapshot.parent_id
            snapshot = self._iceberg.snapshot(snapshot.parent_id) if has_history else None
        return snapshot is not None

    def _records(self, file: SourceFile) -> Iterator[_Record]:
        """Yields the records of a manifest or a manifest list, as far as it was written."""
        with self._open(file) as stream:
            content = io.BytesIO(stream.read())
        with suppress(EOFError, ValueError):
            yield from cast(Iterator[_Record], fastavro.reader(content))

    def _is_trace(self, record: _Record, traces: Traces) -> bool:
        """Whether the record of a manifest or list may show a value of a file that is gone.

        A writer that can still commit names no such file, so nothing that it needs is deleted.
        """
        if "manifest_path" in record:
            return bool(record.get("partitions")) and not self._describe(record["manifest_path"])
        if "data_file" not in record:
            return False
        file = record["data_file"]
        texts = [*map(str, file["partition"].values()), *_bounds(file, traces.paths)]
        shows = traces.are_in_folder_name(file["file_path"]) or any(map(traces.are_in_bound, texts))
        return shows and not self._describe(file["file_path"])


def _bounds(file: _Record, paths: Sequence[Path]) -> Iterator[str]:
    """Yields a file's least and greatest values of these columns, as text."""
    types = {path[-1].id: path[-1].type for path in paths if isinstance(path[-1].type, Scalar)}
    for bound in (*(file.get("lower_bounds") or ()), *(file.get("upper_bounds") or ())):
        type_ = types.get(bound["key"])
        if type_ == STRING:
            yield bound["value"].decode(errors="replace")
        elif type_:
            yield str(from_bytes(cast(PrimitiveType, iceberg_type(type_)), bound["value"]))
