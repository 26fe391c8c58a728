"""Upkeep of an Iceberg table through Iceberg's Java library."""

import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from icefeed.engines.embedded.moved import metadata_urls_at
from icefeed.engines.iceberg.file_io import StoreIO, described_in, listed_in
from icefeed.engines.spark.iceberg.table import JavaTable
from icefeed.engines.spark.jvm import JAVA_ERRORS, JavaFailure, iceberg, java, java_list, translated
from icefeed.engines.spark.sql.session import SqlSession
from icefeed.engines.spark.versions import can_limit_compaction
from icefeed.errors import IcefeedError
from icefeed.storage.files import SourceFile
from icefeed.tables.iceberg.expiry import Expiry, Metadata
from icefeed.tables.iceberg.table import Conflict
from icefeed.tables.iceberg.upkeep import IcebergUpkeep, target_bytes
from icefeed.tables.table import size_tiers

_NO_LIMIT = str(2**62)
_JACKSON = "shaded.com.fasterxml.jackson"


class IcebergMaintenance(IcebergUpkeep):
    """Compacts by Iceberg's own actions.

    Its actions for expiry and orphan files are not used, since they delete files of any origin.
    """

    def __init__(self, sql: SqlSession, table: JavaTable) -> None:
        super().__init__(table)
        self._table = table
        self._spark = sql.spark
        self._actions = iceberg("spark.actions.SparkActions").get(sql.spark._jsparkSession)

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        table = self._table
        table.refresh()
        before = table.file_count()
        target = target_bytes(table)
        with translated(f"compact {table.name}", may_conflict=True):
            gone, has_rewritten = 0, False
            for below_bytes in size_tiers(target):
                if before - gone < fewest_files and not table.total("delete-files"):
                    break
                result = self._rewrite(below_bytes, target, fewest_files, most_partitions)
                gone += result.rewrittenDataFilesCount() - result.addedDataFilesCount()
                has_rewritten |= result.rewrittenDataFilesCount() > 0
            table.refresh()
            # Deletion vectors, from version 3 on, go with their data file.
            is_v2 = table.handle.operations().current().formatVersion() == 2
            if is_v2 and table.total("position-deletes"):
                deletes = self._actions.rewritePositionDeletes(table.handle)
                # Also those that are left over from the files that were just rewritten.
                deletes.option("rewrite-all", str(has_rewritten).lower())
                deletes.option("min-input-files", str(fewest_files)).execute()
        return max(gone, 0)

    def _rewrite(self, below_bytes: int, target: int, fewest_files: int, most: int | None) -> Any:
        handle = self._table.handle
        action = self._actions.rewriteDataFiles(handle)
        action = action.sort() if handle.sortOrder().isSorted() else action.binPack()
        options = {
            "min-file-size-bytes": str(below_bytes),
            "max-file-size-bytes": _NO_LIMIT,
            "min-input-files": str(fewest_files),
            # One task at a time, which leaves the other cores to the loading.
            "max-file-group-size-bytes": str(target),
            "max-concurrent-file-group-rewrites": "1",
        }
        # A round folds the deletes of a file that has lost a tenth of its rows; `maintain` all.
        options |= {"delete-ratio-threshold": "0.1"} if most else {"delete-file-threshold": "1"}
        if most and can_limit_compaction() and self._table.file_count() > most * fewest_files:
            planner = iceberg("actions.BinPackRewriteFilePlanner")(handle)
            planner.init(options | {"rewrite-job-order": "files-desc"})
            if len(groups := java_list(planner.plan().groups())) > most:
                counts = [groups[index].inputFileNum() for index in range(most)]
                options["min-input-files"] = str(max(counts[-1], fewest_files))
                options["max-files-to-rewrite"] = str(sum(counts))
        return action.options(options).execute()

    def _metadata(self) -> Metadata:
        """Java fetches by itself the snapshots that a REST catalog has left out."""
        with translated(f"read {self._table.name}"):
            return _as_json(self._table._metadata)

    def _manifests(
        self, snapshot_ids: Collection[int], metadata_url: str | None = None
    ) -> dict[str, Any]:
        with translated(f"read {self._table.name}"):
            io = self._table.handle.io()
            metadata = self._table._metadata
            if metadata_url:
                metadata = iceberg("TableMetadataParser").read(io, metadata_url)
            manifests = java("java.util.HashSet")()  # Two are equal if their paths are.
            for snapshot_id in snapshot_ids:
                manifests.addAll(metadata.snapshot(snapshot_id).allManifests(io))
            return {manifest.path(): manifest for manifest in java_list(manifests)}

    def _contents(self, manifests: Iterable[Any]) -> set[str]:
        with translated(f"read {self._table.name}"):
            reader = iceberg("ManifestFiles")
            io = self._table.handle.io()
            specs = self._table._metadata.specsById()
            urls: set[str] = set()
            for manifest in manifests:
                if manifest.content().name() == "DELETES":
                    files = reader.readDeleteManifest(manifest, io, specs)
                    urls.update(file.location() for file in java_list(files))
                elif self._reads_paths_with_specs:
                    files = reader.readPaths(manifest, io, specs)
                    urls.update(self._in_python(files))
                else:
                    files = reader.readPaths(manifest, io)
                    urls.update(self._in_python(files))
                files.close()
            return urls

    def _commit(self, expiry: Expiry) -> None:
        base = self._table._metadata
        with translated(f"expire snapshots of {self._table.name}"):
            builder = iceberg("TableMetadata").buildFrom(base)
            for name in expiry.refs:
                builder.removeRef(name)
            builder.removeSnapshots([base.snapshot(id_) for id_ in expiry.snapshot_ids])
            try:
                self._table.handle.operations().commit(base, builder.build())
            except JAVA_ERRORS as error:
                if "CommitFailedException" in JavaFailure(error).classes:
                    raise Conflict from error
                raise

    def _list(self, folder: str) -> Iterable[SourceFile]:
        if folder.startswith("file:"):  # On a disk, Hadoop starts a process for each file.
            return listed_in(StoreIO(), folder)
        return self._with_prefix(folder)

    def _describe(self, url: str) -> SourceFile | None:
        if url.startswith("file:"):
            return described_in(StoreIO(), url)
        name = url.rpartition("/")[2]  # Only a listing gives a file's time.
        found = (replace(file, url=url) for file in self._with_prefix(url) if file.name == name)
        return next(found, None)

    def _read_metadata(self, url: str) -> Metadata:
        with translated(f"read {url}"):
            return _as_json(iceberg("TableMetadataParser").read(self._table.handle.io(), url))

    def _registered(self) -> Collection[str]:
        key = f"spark.sql.catalog.{self._table.name.partition('.')[0]}.uri"
        return metadata_urls_at(self._spark.conf.get(key, "") or "")

    def _delete(self, url: str) -> None:
        with translated(f"delete {url}"):
            self._table.handle.io().deleteFile(url)

    def _with_prefix(self, prefix: str) -> list[SourceFile]:
        """Lists through the table's own client, since Hadoop may have none for the storage."""
        with translated(f"list {prefix}"):
            io = self._table.handle.io()
            if not iceberg("io.SupportsPrefixOperations")._java_lang_class.isInstance(io):
                raise IcefeedError(f"Cannot list {prefix}: the catalog's io-impl lists no files.")
            try:
                found = self._in_python(io.listPrefix(prefix))
            except JAVA_ERRORS as error:
                if "FileNotFoundException" in JavaFailure(error).classes:
                    return []
                raise
        return [SourceFile(f["location"], f["size"], f["createdAtMillis"] * 1000) for f in found]

    def _in_python(self, items: Any) -> list[Any]:
        """Returns Java's strings or plain objects in two calls, however many there are."""
        return list(json.loads(self._mapper.writeValueAsString(java_list(items))))

    @cached_property
    def _mapper(self) -> Any:
        """A JSON writer that takes an object's private fields."""
        return iceberg(f"{_JACKSON}.databind.ObjectMapper")().setVisibility(
            iceberg(f"{_JACKSON}.annotation.PropertyAccessor").FIELD,
            iceberg(f"{_JACKSON}.annotation.JsonAutoDetect$Visibility").ANY,
        )

    @cached_property
    def _reads_paths_with_specs(self) -> bool:
        """Whether ManifestFiles.readPaths takes the partition specs, as in newer releases."""
        methods = iceberg("ManifestFiles")._java_lang_class.getMethods()
        return any(m.getName() == "readPaths" and m.getParameterCount() == 3 for m in methods)


def _as_json(metadata: Any) -> Metadata:
    return dict(json.loads(iceberg("TableMetadataParser").toJson(metadata)))
