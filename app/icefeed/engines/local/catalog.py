"""Finds and creates Iceberg tables through pyiceberg."""

import threading
from collections.abc import Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from pyiceberg import exceptions
from pyiceberg.catalog import Catalog as Client

from icefeed.engines.catalogs import CatalogChoice
from icefeed.engines.embedded.lost import (
    CATALOG_KEY,
    ensure_namespace,
    lost_tables,
    prepare_with_client,
)
from icefeed.engines.iceberg.client import open_client
from icefeed.engines.iceberg.failures import translated
from icefeed.engines.local.maintenance import LocalMaintenance
from icefeed.engines.local.table import LocalTable, RunTasks
from icefeed.errors import IcefeedError, NeedsSpark, TransientError
from icefeed.logs import log
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Struct
from icefeed.tables.iceberg import schemas
from icefeed.tables.iceberg.drafts import IcebergDraft
from icefeed.tables.iceberg.layout import check_writable
from icefeed.tables.iceberg.table import not_iceberg_error
from icefeed.tables.iceberg.upkeep import upkeep_properties
from icefeed.tables.partitions import partition_fields, with_ids
from icefeed.tables.staged import TableInfo
from icefeed.tables.table import Retention, Table, not_moved_error

if TYPE_CHECKING:
    from icefeed.engines.iceberg.sqlite import SqliteCatalog

_JAVAS_DEFAULTS = {"write.parquet.compression-codec": "zstd"}
_GLUE_LISTING = "glue:GetDatabases and GetTables"


class RegisteredTable(NamedTuple):
    """A table that the embedded catalog has got back."""

    schema: str
    name: str
    claim: Mapping[str, str]
    """The properties to set on it, if it still names a former catalog as its own."""


class LocalCatalog:
    """The `Catalog` of the local engine.

    It raises NeedsSpark for a table that it cannot open or, with `writes`, could not load into.
    """

    def __init__(
        self,
        choice: CatalogChoice,
        conf: Mapping[str, str],
        namespace: str,
        writes: bool,
        client: Client | None = None,
        run_tasks: RunTasks = map,
    ) -> None:
        self.stop_upkeep = threading.Event()
        """Once this is set, a compaction of any of its tables gives up."""
        self._choice = choice
        self._levels = tuple(namespace.split("."))
        self._writes = writes
        self._run_tasks = run_tasks
        self._client = client or open_client(choice.name, choice.properties(conf))

    def full_name(self, table: str) -> str:
        return ".".join([self._choice.name, *self._levels, table])

    def in_schema(self, schema: str) -> Self:
        other = copy(self)
        other._levels = tuple(schema.split("."))
        return other

    def list_schemas(self, parent: Sequence[str]) -> list[str]:
        try:
            with translated(f"list the schemas of {self._choice.name}", _GLUE_LISTING):
                return [levels[-1] for levels in self._client.list_namespaces(tuple(parent))]
        except exceptions.NoSuchNamespaceError:
            return []

    def list_tables(self) -> list[str]:
        try:
            with translated(f"list {self.full_name('*')}", _GLUE_LISTING):
                return [parts[-1] for parts in self._client.list_tables(self._levels)]
        except exceptions.NoSuchNamespaceError:
            return []

    def find(self, table: str) -> LocalTable | None:
        try:
            with translated(f"open {self.full_name(table)}"):
                handle = self._client.load_table((*self._levels, table))
        except (exceptions.NoSuchIcebergTableError, exceptions.NoSuchPropertyException) as error:
            raise not_iceberg_error(self.full_name(table)) from error
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            return None
        except (exceptions.ValidationError, ValueError) as error:
            raise NeedsSpark(
                f"pyiceberg cannot read the metadata of {self.full_name(table)}"
            ) from error
        opened = LocalTable((self._choice.name, *self._levels, table), handle, self._run_tasks)
        if self._writes:
            opened.layout(opened.info())  # It raises NeedsSpark now, before any batch is begun.
        return opened

    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> LocalTable:
        name = self.full_name(table)
        schema = with_ids(schema)
        fields = tuple(partition_fields(partitions, schema))
        check_writable(TableInfo(schema, fields, schema_id=0, spec_id=0), properties)
        prepare_with_client(self._client, self._choice, ".".join(self._levels), table, location)
        claim = self._claim() if location else {}
        try:
            with translated(f"create {name}"):
                self._client.create_table(
                    (*self._levels, table),
                    schemas.to_iceberg(schema),
                    location,
                    schemas.to_spec(fields),
                    properties={**_JAVAS_DEFAULTS, **claim, **properties},
                )
        except exceptions.TableAlreadyExistsError:
            log.debug("Another driver has created %s.", name)
        created = self.find(table)
        if created is None:
            raise not_iceberg_error(name)
        return created

    def register_all(self) -> list[RegisteredTable]:
        """Registers the job's tables that the embedded catalog lacks, and opens none of them.

        It registers none unless it can identify them all.
        """
        client = cast("SqliteCatalog", self._client)
        lost = lost_tables(client, self._choice)
        claim = self._claim()
        registered = []
        for suffix, version in lost.to_register().items():
            schema, table = lost.schema_and_name(suffix)
            catalog = self.in_schema(schema)
            ensure_namespace(client, self._choice, schema)
            with translated(f"register {catalog.full_name(table)}"):
                client.add_table((*catalog._levels, table), version.file.url)
            is_of_another = version.properties.get(CATALOG_KEY) not in (None, *claim.values())
            registered.append(RegisteredTable(schema, table, claim if is_of_another else {}))
        return registered

    def _claim(self) -> dict[str, str]:
        """Returns the property by which other projects see that this catalog has a table."""
        database = self._choice.embedded_database
        return {CATALOG_KEY: str(database)} if database else {}

    def draft(
        self,
        table: Table,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
    ) -> IcebergDraft:
        assert isinstance(table, LocalTable)
        return IcebergDraft(table, schema, partitions, properties)

    def move_here(self, table: str, schema: str, old_name: str) -> None:
        ensure_namespace(self._client, self._choice, ".".join(self._levels))
        old = self.in_schema(schema).full_name(old_name)
        try:
            with translated(f"rename {old}"):
                self._client.rename_table((*schema.split("."), old_name), (*self._levels, table))
        except TransientError:
            raise
        except (
            IcefeedError,
            exceptions.NoSuchTableError,
            exceptions.TableAlreadyExistsError,
        ) as error:
            raise not_moved_error(old, self.full_name(table), error) from error

    def drop_instruction(self, *tables: str) -> str:
        return "drop " + " and ".join(map(self.full_name, tables))

    def upkeep_properties(self, retention: Retention, table: Table | None) -> dict[str, str]:
        return upkeep_properties(table)

    def maintenance(self, table: str) -> LocalMaintenance | None:
        opened = self.find(table)
        return LocalMaintenance(opened, self.stop_upkeep) if opened else None

    def close(self) -> None:
        self._client.close()
