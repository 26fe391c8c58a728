"""Finds and creates Iceberg tables through pyiceberg."""

import threading
import time
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Self

from pyiceberg import exceptions
from pyiceberg.catalog import Catalog as Client
from pyiceberg.serializers import FromInputFile

from icefeed.config.settings import STATE_SUFFIXES, Destination
from icefeed.engines.catalogs import CatalogChoice
from icefeed.engines.embedded import is_same_folder, not_at_home, record_home
from icefeed.engines.local.client import open_client, translated
from icefeed.engines.local.files import StoreIO, listed_in
from icefeed.engines.local.maintenance import LocalMaintenance
from icefeed.engines.local.table import LocalTable
from icefeed.errors import IcefeedError, NeedsSpark, TransientError
from icefeed.ledger.tables import locations_of, state_schemas
from icefeed.logs import log
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Struct
from icefeed.storage.files import canonical, is_local, local_path
from icefeed.tables.iceberg import schemas
from icefeed.tables.iceberg.layout import check_writable
from icefeed.tables.iceberg.table import not_iceberg
from icefeed.tables.iceberg.upkeep import upkeep_properties
from icefeed.tables.partitions import partition_fields, with_ids
from icefeed.tables.staged import TableInfo
from icefeed.tables.table import Retention, Table, not_moved

# It tells a table that the embedded catalog has dropped from one that it never knew.
_BORN_KEY = "icefeed.created-at-ms"
_JAVAS_DEFAULTS = {"write.parquet.compression-codec": "zstd"}


class LocalCatalog:
    """Raises NeedsSpark for what it cannot open or, with `writes`, could not load."""

    def __init__(
        self,
        choice: CatalogChoice,
        conf: Mapping[str, str],
        namespace: str,
        writes: bool,
        client: Client | None = None,
    ) -> None:
        self.stop_upkeep = threading.Event()
        self._choice = choice
        self._levels = tuple(namespace.split("."))
        self._writes = writes
        self._client = client or open_client(choice.name, choice.properties(conf))

    def full_name(self, table: str) -> str:
        return ".".join([self._choice.name, *self._levels, table])

    def in_schema(self, schema: str) -> Self:
        other = copy(self)
        other._levels = tuple(schema.split("."))
        return other

    def find(self, table: str) -> LocalTable | None:
        try:
            with translated(f"open {self.full_name(table)}"):
                handle = self._client.load_table((*self._levels, table))
        except (exceptions.NoSuchIcebergTableError, exceptions.NoSuchPropertyException) as error:
            raise not_iceberg(self.full_name(table)) from error
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            return None
        except (exceptions.ValidationError, ValueError) as error:
            raise NeedsSpark(
                f"pyiceberg cannot read the metadata of {self.full_name(table)}"
            ) from error
        found = LocalTable((self._choice.name, *self._levels, table), handle)
        if self._writes:
            found.layout(found.info())
        return found

    def create(
        self,
        table: str,
        schema: Struct,
        partitions: Sequence[Partition],
        properties: Mapping[str, str],
        location: str | None,
    ) -> LocalTable:
        name, schema = self.full_name(table), with_ids(schema)
        fields = tuple(partition_fields(partitions, schema))
        check_writable(TableInfo(schema, fields, 0, 0), properties)
        self.prepare_for(table, location)
        try:
            with translated(f"create {name}"):
                self._client.create_table(
                    (*self._levels, table),
                    schemas.to_iceberg(schema),
                    location or self._home(table),
                    schemas.to_spec(fields),
                    properties={**_JAVAS_DEFAULTS, **properties},
                )
        except exceptions.TableAlreadyExistsError:
            log.debug("Another driver has created %s.", name)
        if (created := self.find(table)) is None:
            raise not_iceberg(name)
        return created

    def prepare_for(self, table: str, location: str | None) -> None:
        """The embedded catalog is one file, which may be lost while the tables' folders remain."""
        born = int(self._namespace().get(_BORN_KEY, 0))
        latest = self._latest_metadata(table, location) if born and self._choice.warehouse else None
        if latest and latest[0] < born:
            self._check_made_there(latest[1])
            raise IcefeedError(
                f"{latest[1].rpartition('/metadata/')[0]} holds a table that catalog.db does not "
                "know, so that file was probably lost. `icefeed adopt CONF --tables` registers "
                "the job's tables again. To start over, delete their folders. If the table is "
                "another project's, choose another destination.location."
            )

    def register_all(self, to: Destination) -> list[str]:
        """A feed's tables that the embedded catalog lacks. One that has moved kept its folder."""
        places, (schema, stem) = locations_of(to), to.state_in()
        found = self._register(to.table, [places.get(to.table) or self._home(to.table)])
        formers = list(map(to.state_in, state_schemas(to, self.find(to.table))))
        for suffix in STATE_SUFFIXES:
            homes = [self.in_schema(former)._home(name + suffix) for former, name in formers]
            place = places.get(stem + suffix)
            found += self.in_schema(schema)._register(stem + suffix, [place] if place else homes)
        return found

    def _register(self, table: str, folders: Sequence[str | None]) -> list[str]:
        found = (self._latest_metadata(table, folder) for folder in folders)
        if self.find(table) or not (latest := max(filter(None, found), default=None)):
            return []
        self._check_made_there(latest[1])
        self._namespace()
        with translated(f"register {self.full_name(table)}"):
            self._client.register_table((*self._levels, table), latest[1])
        return [self.full_name(table)]

    def _check_made_there(self, metadata_url: str) -> None:
        """Raises if the metadata lies in a copy of its table's folder, or the folder has moved."""
        file = StoreIO(self._client.properties).new_input(metadata_url)
        made_in = canonical(FromInputFile.table_metadata(file).location).rstrip("/")
        found_in = canonical(metadata_url.rpartition("/metadata/")[0])
        if made_in == found_in:
            return
        if not (is_local(made_in) and is_local(found_in)):
            raise IcefeedError(
                f"{found_in} is a copy of {made_in}, whose files it still names, so it is not "
                "registered. Set destination.location to the original."
            )
        here = Path(local_path(found_in))
        home = Path(local_path(made_in))
        if not is_same_folder(here, home):
            raise not_at_home(here, home, bool(self._choice.locations))

    def move_here(self, table: str, schema: str, old_name: str) -> None:
        self._namespace()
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
            raise not_moved(old, self.full_name(table), error) from error

    def dropping(self, *tables: str) -> str:
        return "drop " + " and ".join(map(self.full_name, tables))

    def upkeep_properties(self, retention: Retention, table: Table | None) -> dict[str, str]:
        return upkeep_properties(table)

    def maintenance(self, table: str) -> LocalMaintenance | None:
        found = self.find(table)
        return LocalMaintenance(found, self.stop_upkeep) if found else None

    def close(self) -> None:
        self._client.close()

    def _namespace(self) -> Mapping[str, str]:
        """Its properties, once it exists."""
        client, levels = self._client, self._levels
        if self._choice.embedded_database:  # Each table is created or registered after this.
            record_home(self._choice.embedded_database)
        born = {_BORN_KEY: str(time.time_ns() // 10**6)} if self._choice.embedded_database else {}
        with translated(f"create the schema {'.'.join(levels)}"):
            try:
                return client.load_namespace_properties(levels)
            except exceptions.NoSuchNamespaceError:
                try:
                    client.create_namespace(levels, born)
                except Exception:  # Each catalog has its own, if another driver was first.
                    if not client.namespace_exists(levels):
                        raise
            return client.load_namespace_properties(levels)

    def _home(self, table: str) -> str | None:
        """Where Java's JDBC catalog puts it: pyiceberg spells a nested schema otherwise."""
        properties = self._client.properties
        is_sqlite = properties.get("uri", "").startswith("sqlite")
        return (
            "/".join([properties["warehouse"].rstrip("/"), *self._levels, table])
            if is_sqlite
            else None
        )

    def _latest_metadata(self, table: str, location: str | None) -> tuple[int, str] | None:
        """When it was written, and where it is."""
        files = StoreIO(self._client.properties)
        home = location or self._home(table)
        urls = (
            file.url
            for file in listed_in(files, f"{home}/metadata/")
            if file.url.endswith(".metadata.json") and file.size
        )
        read = FromInputFile.table_metadata
        return max(
            ((read(files.new_input(url)).last_updated_ms, url) for url in urls), default=None
        )
