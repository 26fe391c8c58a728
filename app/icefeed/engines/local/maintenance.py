"""Upkeep of an Iceberg table, without a JVM."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.exceptions import ValidationError
from pyiceberg.serializers import FromInputFile

from icefeed.engines.embedded.database import registered_in
from icefeed.engines.iceberg.file_io import describe_file, list_files
from icefeed.engines.local.compaction import Rewrite, commit_rewrites
from icefeed.engines.local.erasing import LocalRows
from icefeed.engines.local.expiring import as_json, expiry_commit
from icefeed.engines.local.manifests import live_urls, read_list
from icefeed.engines.local.planning import listed_twice, position_deletes
from icefeed.engines.local.snapshots import new_snapshot
from icefeed.engines.local.table import LocalTable
from icefeed.errors import IcefeedError, NeedsSpark, TransientError
from icefeed.logs import counted, log
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile
from icefeed.storage.store import RandomAccess
from icefeed.tables.iceberg import reading
from icefeed.tables.iceberg.expiry import Expiry, Metadata
from icefeed.tables.iceberg.purging import IcebergPurger
from icefeed.tables.iceberg.reading import TableFile
from icefeed.tables.iceberg.table import Conflict
from icefeed.tables.iceberg.upkeep import PARALLEL_READS, target_bytes
from icefeed.tables.purging import ERASED_AT_KEY
from icefeed.tables.table import commit_attempts, size_tiers
from icefeed.worker.parquet import TableWriter

_T = TypeVar("_T")
_Source = TypeVar("_Source")


class LocalMaintenance(LocalRows, IcebergPurger):
    """The `Maintenance` of the local engine.

    It compacts by the rules of Iceberg's own action, so that either engine can take over.
    """

    def __init__(self, table: LocalTable, stop: threading.Event) -> None:
        super().__init__(table)
        self._table = table
        self._stop = stop
        self._left_out: dict[str, str] = {}
        """The files that cannot be compacted here, each with the reason."""
        self._parsed: tuple[str, Metadata] | None = None
        """The URL of the metadata file that was last asked for, and its JSON."""

    def compact(self, fewest_files: int, most_partitions: int | None) -> int:
        table = self._table
        if foreign := table.info().foreign:
            log.info("%s is not compacted, for its column %r.", table.name, next(iter(foreign)))
            return 0
        fewer_files = 0
        for below_bytes in size_tiers(target_bytes(table)):
            is_small = partial(_is_smaller, below_bytes)
            fewer_files += self._rewrite(is_small, fewest_files, most_partitions)
        is_worn = _has_lost_a_tenth if most_partitions else _has_delete_files
        fewer_files += self._rewrite(is_worn, 1, most_partitions)
        if self._left_out:
            url, reason = next(iter(self._left_out.items()))
            log.info(
                "Compaction of %s leaves out %s, such as %s, because %s.",
                table.name,
                counted(len(self._left_out), "file"),
                url,
                reason,
            )
        self._drop_dangling_deletes()
        return max(fewer_files, 0)

    def _rewrite(
        self, is_due: Callable[[TableFile], bool], fewest_files: int, most_partitions: int | None
    ) -> int:
        """Merges each partition's due files in one commit, and returns how many fewer there are."""
        table = self._table
        table.refresh()
        partitions = self._crowded_partitions(is_due, fewest_files)
        if not partitions:
            return 0
        info = table.info()
        erased_at = table.properties().get(ERASED_AT_KEY)
        self._left_out |= dict.fromkeys(listed_twice(table.handle), "the table lists it twice")
        rewrites: list[Rewrite] = []
        for files in partitions:
            if len(rewrites) == most_partitions:
                break
            readable = self._readable(files, info.schema)
            first_files = list(islice(readable, fewest_files))
            if len(first_files) < fewest_files:
                continue
            old = {}
            with TableWriter(table.layout(info)) as writer:
                for file, pages in chain(first_files, readable):
                    old[file] = reading.deleted_positions(file, table.stores)
                    for rows in pages:
                        self._check_running()
                        writer.write(rows)
            rewrites.append(Rewrite(old, writer.files))
        return commit_rewrites(table, rewrites, info, erased_at) if rewrites else 0

    def _crowded_partitions(
        self, is_due: Callable[[TableFile], bool], fewest_files: int
    ) -> list[list[TableFile]]:
        """Returns the due files of each partition that has enough, the most crowded first."""
        partitions: dict[object, list[TableFile]] = defaultdict(list)
        for file, entry in self._table.files().items():
            if is_due(file) and file.url not in self._left_out:
                partitions[entry.spec_id, entry.partition].append(file)
        crowded = [files for files in partitions.values() if len(files) >= fewest_files]
        return sorted(crowded, key=len, reverse=True)

    def _readable(
        self, files: list[TableFile], schema: Struct
    ) -> Iterator[tuple[TableFile, Iterator[pa.RecordBatch]]]:
        """Yields each file with its rows. It leaves out those that cannot be compacted here."""
        for file in files:
            self._check_running()
            if file.url in self._left_out:
                continue
            pages = reading.read_rows(file, self._table.io.store, schema)
            try:
                first_page = list(islice(pages, 1))
            except NeedsSpark as reason:
                self._left_out[file.url] = str(reason)
            else:
                yield file, chain(first_page, pages)

    def _check_running(self) -> None:
        if self._stop.is_set():
            raise TransientError("the job is stopping.")

    def _drop_dangling_deletes(self) -> None:
        """Removes delete files whose data files are gone: some readers refuse a table with any."""
        table = self._table
        for _ in commit_attempts(table):
            table.refresh()
            if not table.total("delete-files"):
                return
            needed = {deletes.url for file in table.files() for deletes in file.deletes}
            dangling = {
                entry.data_file.file_path for entry in position_deletes(table.handle)
            } - needed
            with suppress(Conflict):
                if dangling:
                    table.swap(new_snapshot(table.handle, [], dangling, is_compaction=True))
                return

    def _drop_removed_entries(self) -> None:
        table = self._table
        for _ in commit_attempts(table):
            table.refresh()
            with suppress(Conflict):
                if table.head_id():
                    table.swap(
                        new_snapshot(table.handle, [], is_compaction=True, forgets_removed=True)
                    )
                return

    def _apply_delete_files(self) -> None:
        table = self._table
        table.row_remover(table.info())  # It raises NeedsSpark if rows would lose columns.
        self._rewrite(_has_delete_files, 1, None)
        if self._left_out:
            raise NeedsSpark(next(iter(self._left_out.values())))
        self._drop_dangling_deletes()

    def _open(self, file: SourceFile) -> RandomAccess:
        return RandomAccess(self._table.io.store(file.url), file.url, file.size)

    def _metadata(self) -> Metadata:
        handle = self._table.handle
        if self._parsed and self._parsed[0] == handle.metadata_location:
            return self._parsed[1]
        metadata = as_json(handle.metadata)
        # A REST catalog may leave snapshots out of its answer, and pyiceberg would not notice.
        if not isinstance(handle.catalog, MetastoreCatalog):
            stored = self._read_metadata(handle.metadata_location)
            if len(metadata["snapshots"]) < len(stored["snapshots"]):
                raise NeedsSpark(f"the catalog gives only some snapshots of {self._table.name}")
        self._parsed = handle.metadata_location, metadata
        return metadata

    def _manifests(
        self, snapshot_ids: Collection[int], metadata_url: str | None = None
    ) -> dict[str, Any]:
        io = self._table.io
        metadata = self._table.handle.metadata
        if metadata_url:
            metadata = FromInputFile.table_metadata(io.new_input(metadata_url))
        by_id = {snapshot.snapshot_id: snapshot for snapshot in metadata.snapshots}
        lists = [by_id[snapshot_id].manifest_list for snapshot_id in snapshot_ids]
        manifests = _read_in_parallel(lambda url: read_list(url, io), lists)
        return {manifest.manifest_path: manifest for manifest in manifests}

    def _contents(self, manifests: Iterable[Any]) -> set[str]:
        return _read_in_parallel(lambda listed: live_urls(listed, self._table.io), manifests)

    def _commit(self, expiry: Expiry) -> None:
        self._table.swap(expiry_commit(self._table.handle, expiry))

    def _list(self, folder: str) -> Iterable[SourceFile]:
        return list_files(self._table.io, folder)

    def _describe(self, url: str) -> SourceFile | None:
        return describe_file(self._table.io, url)

    def _read_metadata(self, url: str) -> Metadata:
        try:
            return as_json(FromInputFile.table_metadata(self._table.io.new_input(url)))
        except (ValidationError, ValueError, OSError, EOFError) as error:
            raise IcefeedError(
                f"Cannot read {url}, so it is unknown whose files lie beside it. If it is no "
                "table's metadata, move it out of that folder."
            ) from error

    def _registered(self) -> Collection[str]:
        from icefeed.engines.iceberg.sqlite import SqliteCatalog

        catalog = self._table.handle.catalog
        if not isinstance(catalog, SqliteCatalog):
            return []
        return [table.metadata_url for table in registered_in(Path(catalog.file))]

    def _delete(self, url: str) -> None:
        self._table.io.delete(url)


def _is_smaller(below_bytes: int, file: TableFile) -> bool:
    return file.size < below_bytes


def _has_delete_files(file: TableFile) -> bool:
    return bool(file.deletes)


def _has_lost_a_tenth(file: TableFile) -> bool:
    """Whether a tenth of the file's rows are deleted. Like Java, it skips shared deletes."""
    deleted = sum(deletes.rows or 0 for deletes in file.deletes if not deletes.is_shared)
    return deleted > 0 and 10 * deleted >= (file.rows or 0)


def _read_in_parallel(
    read: Callable[[_Source], Iterable[_T]], sources: Iterable[_Source]
) -> set[_T]:
    """Reads several sources at a time, and returns all their items."""
    listed = list(sources)

    def read_share(share: int) -> set[_T]:
        """Most sources are in memory, and a task for each would cost more than reading it."""
        return set(chain.from_iterable(map(read, listed[share::PARALLEL_READS])))

    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        return set(chain.from_iterable(pool.map(read_share, range(PARALLEL_READS))))
