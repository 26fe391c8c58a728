"""Upkeep of an Iceberg table through Iceberg's Java library."""

import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from icefeed.engines.embedded.database import metadata_urls_at
from icefeed.engines.iceberg.file_io import StoreIO, describe_file, list_files
from icefeed.engines.spark.erasing import JavaFile, SparkRows
from icefeed.engines.spark.iceberg.table import JavaTable
from icefeed.engines.spark.jvm import (
    JAVA_ERRORS,
    JavaFailure,
    iceberg,
    is_instance,
    java,
    java_array,
    java_list,
    translating_errors,
)
from icefeed.engines.spark.sql.session import SqlSession
from icefeed.engines.spark.versions import can_limit_compaction
from icefeed.errors import IcefeedError
from icefeed.storage.files import SourceFile
from icefeed.tables.iceberg.expiry import Expiry, Metadata
from icefeed.tables.iceberg.purging import IcebergPurger
from icefeed.tables.iceberg.upkeep import target_bytes
from icefeed.tables.table import size_tiers

_NO_LIMIT = str(2**62)
_JACKSON = "shaded.com.fasterxml.jackson"


class IcebergMaintenance(SparkRows, IcebergPurger):
    """Compacts with Iceberg's own actions, and reads and deletes for `IcebergUpkeep`.

    Iceberg's actions for expiry and orphan files are not used: they delete files of any origin.
    """

    _table: JavaTable

    def __init__(self, sql: SqlSession, table: JavaTable) -> None:
        super().__init__(table)
        self._table = table
        self._spark = sql.spark
        self._actions = iceberg("spark.actions.SparkActions").get(sql.spark._jsparkSession)

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        table = self._table
        table.refresh()
        files_before = table.file_count()
        target = target_bytes(table)
        files_saved = 0
        has_rewritten = False
        with translating_errors(f"compact {table.name}", may_conflict=True):
            for below_bytes in size_tiers(target):
                if files_before - files_saved < fewest_files and not table.total("delete-files"):
                    break
                result = self._rewrite_data(below_bytes, target, fewest_files, most_partitions)
                files_saved += result.rewrittenDataFilesCount() - result.addedDataFilesCount()
                has_rewritten |= result.rewrittenDataFilesCount() > 0
            table.refresh()
            self._rewrite_deletes(fewest_files, rewrites_all=has_rewritten)
        return max(files_saved, 0)

    def _rewrite_data(
        self, below_bytes: int, target: int, fewest_files: int, most_partitions: int | None
    ) -> Any:
        """Merges the data files of under `below_bytes`, and returns the action's result."""
        table = self._table
        action = self._actions.rewriteDataFiles(table.handle)
        action = action.sort() if table.handle.sortOrder().isSorted() else action.binPack()
        options = {
            "min-file-size-bytes": str(below_bytes),
            "max-file-size-bytes": _NO_LIMIT,
            "min-input-files": str(fewest_files),
            # One task at a time, which leaves the other cores to the loading.
            "max-file-group-size-bytes": str(target),
            "max-concurrent-file-group-rewrites": "1",
        }
        if most_partitions:
            # Upkeep in the background rewrites a file once a tenth of its rows are deleted.
            options["delete-ratio-threshold"] = "0.1"
            if can_limit_compaction() and table.file_count() > most_partitions * fewest_files:
                options |= self._limiting_options(options, fewest_files, most_partitions)
        else:
            # `icefeed maintain` rewrites any file with a deleted row.
            options["delete-file-threshold"] = "1"
        return action.options(options).execute()

    def _limiting_options(
        self, options: dict[str, str], fewest_files: int, most_groups: int
    ) -> dict[str, str]:
        """Returns the options that limit a rewrite to the groups with the most files."""
        planner = iceberg("actions.BinPackRewriteFilePlanner")(self._table.handle)
        planner.init(options | {"rewrite-job-order": "files-desc"})
        groups = java_list(planner.plan().groups())
        if len(groups) <= most_groups:
            return {}
        counts = [groups[index].inputFileNum() for index in range(most_groups)]
        return {
            "min-input-files": str(max(counts[-1], fewest_files)),
            "max-files-to-rewrite": str(sum(counts)),
        }

    def _rewrite_deletes(self, fewest_files: int, rewrites_all: bool) -> None:
        """Merges the files of position deletes.

        `rewrites_all` also takes those that are left over from data files just rewritten.
        """
        table = self._table
        # Deletion vectors, from version 3 on, go with their data file.
        is_v2 = table.handle.operations().current().formatVersion() == 2
        if is_v2 and table.total("position-deletes"):
            action = self._actions.rewritePositionDeletes(table.handle)
            action.option("rewrite-all", str(rewrites_all).lower())
            action.option("min-input-files", str(fewest_files)).execute()

    def _drop_removed_entries(self) -> None:
        """Uses the table's own update, since Spark's action leaves a lone manifest as it is."""
        table = self._table
        table.refresh()
        if table.head_id():
            with translating_errors(f"rewrite the manifests of {table.name}", may_conflict=True):
                update = table.handle.rewriteManifests()
                update.clusterBy(_one_cluster()).rewriteIf(_has_removed_files()).commit()
            table.refresh()

    def _apply_delete_files(self) -> None:
        self.compact(2, None)

    def _open(self, file: SourceFile) -> JavaFile:
        return JavaFile(file, lambda: self._table.handle.io().newInputFile(file.url).newStream())

    def _metadata(self) -> Metadata:
        """Returns all the metadata. Java itself fetches the snapshots that a REST catalog omits."""
        with translating_errors(f"read {self._table.name}"):
            return _as_json(self._table._metadata)

    def _manifests(
        self, snapshot_ids: Collection[int], metadata_url: str | None = None
    ) -> dict[str, Any]:
        with translating_errors(f"read {self._table.name}"):
            io = self._table.handle.io()
            metadata = self._table._metadata
            if metadata_url:
                metadata = iceberg("TableMetadataParser").read(io, metadata_url)
            manifests = java("java.util.HashSet")()  # Two are equal if their paths are.
            for snapshot_id in snapshot_ids:
                manifests.addAll(metadata.snapshot(snapshot_id).allManifests(io))
            return {manifest.path(): manifest for manifest in java_list(manifests)}

    def _contents(self, manifests: Iterable[Any]) -> set[str]:
        with translating_errors(f"read {self._table.name}"):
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
                    urls.update(self._to_python(files))
                else:
                    files = reader.readPaths(manifest, io)
                    urls.update(self._to_python(files))
                files.close()
            return urls

    def _commit(self, expiry: Expiry) -> None:
        base = self._table._metadata
        with translating_errors(f"expire snapshots of {self._table.name}"):
            builder = iceberg("TableMetadata").buildFrom(base)
            for name in expiry.refs:
                builder.removeRef(name)
            builder.removeSnapshots([base.snapshot(id_) for id_ in expiry.snapshot_ids])
            self._table.swap_metadata(base, builder.build())

    def _list(self, folder: str) -> Iterable[SourceFile]:
        if folder.startswith("file:"):  # On a disk, Hadoop starts a process for each file.
            return list_files(StoreIO(), folder)
        return self._list_prefix(folder)

    def _describe(self, url: str) -> SourceFile | None:
        if url.startswith("file:"):
            return describe_file(StoreIO(), url)
        name = url.rpartition("/")[2]  # Only a listing gives a file's time.
        for file in self._list_prefix(url):
            if file.name == name:
                return replace(file, url=url)
        return None

    def _read_metadata(self, url: str) -> Metadata:
        with translating_errors(f"read {url}"):
            return _as_json(iceberg("TableMetadataParser").read(self._table.handle.io(), url))

    def _registered(self) -> Collection[str]:
        key = f"spark.sql.catalog.{self._table.name.partition('.')[0]}.uri"
        return metadata_urls_at(self._spark.conf.get(key, "") or "")

    def _delete(self, url: str) -> None:
        with translating_errors(f"delete {url}"):
            self._table.handle.io().deleteFile(url)

    def _list_prefix(self, prefix: str) -> list[SourceFile]:
        """Lists through the table's own client, since Hadoop may have none for the storage."""
        with translating_errors(f"list {prefix}"):
            io = self._table.handle.io()
            if not is_instance(io, iceberg("io.SupportsPrefixOperations")):
                raise IcefeedError(f"Cannot list {prefix}: the catalog's io-impl lists no files.")
            try:
                entries = self._to_python(io.listPrefix(prefix))
            except JAVA_ERRORS as error:
                if "FileNotFoundException" in JavaFailure(error).classes:
                    return []
                raise
        return [
            SourceFile(entry["location"], entry["size"], entry["createdAtMillis"] * 1000)
            for entry in entries
        ]

    def _to_python(self, items: Any) -> list[Any]:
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


def _one_cluster() -> Any:
    """Returns a Java function that gives the same for any file. Java cannot call Python's."""
    handles = java("java.lang.invoke.MethodHandles")
    anything = java("java.lang.Object")._java_lang_class
    constant = handles.constant(anything, "all")
    return _as_lambda(
        "Function", handles.dropArguments(constant, 0, java_array("java.lang.Class", [anything]))
    )


def _has_removed_files() -> Any:
    """Returns Java's `ManifestFile::hasDeletedFiles`."""
    method = iceberg("ManifestFile")._java_lang_class.getMethod(
        "hasDeletedFiles", java_array("java.lang.Class", [])
    )
    lookup = java("java.lang.invoke.MethodHandles").publicLookup()
    return _as_lambda("Predicate", lookup.unreflect(method))


def _as_lambda(interface: str, handle: Any) -> Any:
    wanted = java(f"java.util.function.{interface}")._java_lang_class
    return java("java.lang.invoke.MethodHandleProxies").asInterfaceInstance(wanted, handle)


def _as_json(metadata: Any) -> Metadata:
    return dict(json.loads(iceberg("TableMetadataParser").toJson(metadata)))
