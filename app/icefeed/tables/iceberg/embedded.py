"""The embedded catalog. It is one file, which may be lost while the tables' folders remain."""

import time
from collections.abc import Mapping, Sequence

from icefeed.errors import IcefeedError
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Struct
from icefeed.storage.files import is_local
from icefeed.tables.iceberg.catalog import IcebergCatalog
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.jvm import as_dict, copied, iceberg, strings, translated

# It tells a table that this catalog has dropped from one that it never knew.
_BORN_KEY = "icefeed.created-at-ms"


class EmbeddedCatalog(IcebergCatalog):
    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> IcebergTable:
        with translated(f"create {self.full_name(table)}"):
            self._create_namespace(self._plugin)
            known = as_dict(self._plugin.loadNamespaceMetadata(strings(self._levels)))
            born = int(known.get(_BORN_KEY, 0))
            latest = self._latest_metadata(table, location) if born else None
        if latest and latest[0] < born:
            raise IcefeedError(
                f"{latest[1].rpartition('/metadata/')[0]} holds a table that catalog.db does not "
                "know, so that file was probably lost. `icefeed adopt CONF --tables` registers "
                "the job's tables again. To start over, delete their folders."
            )
        return super().create(table, schema, partitions, properties, location)

    def register(self, table: str, location: str | None) -> bool:
        """Whether its folder holds a table that the catalog lacked."""
        with translated(f"register {self.full_name(table)}"):
            if self._load(table) or not (latest := self._latest_metadata(table, location)):
                return False
            self._create_namespace(self._plugin)
            self._catalog.registerTable(self._identifier(table), latest[1])
        return True

    def _namespace_properties(self) -> dict[str, str]:
        return {_BORN_KEY: str(time.time_ns() // 10**6)}

    def _latest_metadata(self, table: str, location: str | None) -> tuple[int, str] | None:
        """When it was written, and where it is."""
        # Never committed: it only tells the table's folder, and how Iceberg reaches it.
        builder = self._catalog.buildTable(self._identifier(table), iceberg("Schema")([]))
        draft = builder.withLocation(location).createTransaction().table()
        io, folder = draft.io(), f"{draft.location()}/metadata/"
        if is_local(folder) and not io.newInputFile(folder).exists():
            return None
        files = copied(io.listPrefix(folder))
        urls = [
            file.location()
            for file in files
            if file.location().endswith(".metadata.json") and file.size()
        ]
        read = iceberg("TableMetadataParser").read
        return max(((read(io, url).lastUpdatedMillis(), url) for url in urls), default=None)
