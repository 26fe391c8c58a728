"""Describes the files that Python's workers have written, as Iceberg's Java library takes them."""

import json
from collections.abc import Sequence
from typing import Any

from icefeed.engines.spark.iceberg.changes import FileChange, head_id
from icefeed.engines.spark.jvm import iceberg, java_list
from icefeed.engines.spark.versions import parse_iceberg_files
from icefeed.storage.files import canonical
from icefeed.tables.iceberg.position_deletes import OwnDeletes, WrittenChange
from icefeed.tables.iceberg.reading import TableFile
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import DataFile


class ScannedFiles:
    """The files of the one version of a table that a merge reads."""

    def __init__(self, table: Any, layout: TableLayout) -> None:
        """`table` is Java's, and `layout` says how the workers write into it."""
        self._layout = layout
        self._metadata = table.operations().current()
        self._data_files: dict[str, Any] = {}
        self._own_deletes: dict[str, list[Any]] = {}
        util = iceberg("util.ContentFileUtil")
        folder = canonical(layout.data_prefix)  # The workers are known to reach it.
        for task in java_list(table.newScan().planFiles()):
            file = task.file()
            url = file.location()
            self._data_files[url] = file
            self._own_deletes[url] = [
                deletes
                for deletes in java_list(task.deletes())
                if util.isFileScoped(deletes) and canonical(deletes.location()).startswith(folder)
            ]

    def own_deletes(self) -> OwnDeletes:
        """Returns the delete files that a worker may fold into a new one."""
        return {
            url: frozenset(TableFile(canonical(f.location()), f.fileSizeInBytes()) for f in files)
            for url, files in self._own_deletes.items()
            if files
        }

    def change(self, written: WrittenChange) -> FileChange:
        """Returns the change that the written files make to this version."""
        return FileChange(
            head_id(self._metadata),
            added=java_data_files(written.files, self._metadata.spec(self._layout.spec_id)),
            added_deletes=parse_iceberg_files([self._describe(*pair) for pair in written.deletes]),
            removed_deletes=[file for url in written.folded for file in self._own_deletes[url]],
        )

    def _describe(self, data_url: str, deletes: DataFile) -> tuple[str, Any]:
        """Returns a delete file's JSON and spec. It lies in the partition of its data file."""
        data_file = self._data_files[data_url]
        spec = self._metadata.spec(data_file.specId())
        partition = None
        if not java_list(spec.fields()).isEmpty():
            parser = iceberg("SingleValueParser")
            partition = json.loads(parser.toJson(spec.partitionType(), data_file.partition()))
        own = {"content": "POSITION_DELETES", "spec-id": spec.specId()}
        return json.dumps(_described(deletes, partition) | own), spec


def java_data_files(files: Sequence[DataFile], spec: Any) -> list[Any]:
    """Returns Java's objects for data files that were written for this partition spec."""
    partition_ids = [field.fieldId() for field in java_list(spec.fields())]
    own = {"content": "DATA", "sort-order-id": 0}
    described = []
    for file in files:
        partition = dict(zip(partition_ids, file.partition.values, strict=True))
        described.append((json.dumps(_described(file, partition or None) | own), spec))
    return parse_iceberg_files(described)


def _described(file: DataFile, partition: dict[Any, Any] | None) -> dict[str, Any]:
    """Returns what Iceberg's ContentFileParser reads of both data files and delete files."""
    statistics = {
        name: {
            "keys": list(by_id),
            "values": [v.hex().upper() if isinstance(v, bytes) else v for v in by_id.values()],
        }
        for name, by_id in file.statistics.items()
    }
    described: dict[str, Any] = {
        "file-path": file.url,
        "file-format": "PARQUET",
        "spec-id": file.spec_id,
        "file-size-in-bytes": file.size,
        "record-count": file.rows,
        "split-offsets": file.split_offsets,
        **statistics,
    }
    if partition is not None:
        described["partition"] = partition
    return described
