"""The destination, its ledger and its rejects: opened together, and checked to belong together."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from icefeed.config.settings import Destination
from icefeed.errors import IcefeedError
from icefeed.ledger.records import LEDGER_SCHEMA
from icefeed.logs import log
from icefeed.schema.types import Struct
from icefeed.staging.rejects import REJECTS_SCHEMA
from icefeed.storage.files import canonical, is_local
from icefeed.tables.catalog import Catalog
from icefeed.tables.iceberg import IcebergTable, RolledBack, TableReplaced
from icefeed.tables.marker import MARKER_PREFIX, written_by_newer

FORMAT_VERSION = 1

_VERSION_KEY = "icefeed.format-version"
_DESTINATION_KEY = "icefeed.destination-uuid"
_REJECTS_KEY = "icefeed.rejects-uuid"
_NEW_TABLE_PROPERTIES = {
    "icefeed.created": "true",
    "write.metadata.delete-after-commit.enabled": "true",
}
_LEDGER, _REJECTS = "_files", "_rejects"


@dataclass(frozen=True)
class Tables:
    destination: IcebergTable
    ledger: IcebergTable
    rejects: IcebergTable

    def check_format(self) -> None:
        """As of their last refresh: a newer driver may upgrade them while this one runs."""
        for table in (self.ledger, self.rejects):
            _check_format(table)

    @contextmanager
    def explaining(self, job: str) -> Iterator[None]:
        """Adds the remedy to the news that a table was dropped or rolled back."""
        try:
            yield
        except TableReplaced as error:
            raise IcefeedError(f"{error} Start the job again to see the ways on.") from error
        except RolledBack as error:
            raise IcefeedError(f"{error} {self._after_rollback(error, job)}") from error

    def _after_rollback(self, error: RolledBack, job: str) -> str:
        table = error.table
        undo = (
            f"To undo the rollback, run: CALL {table.parts[0]}.system.set_current_snapshot("
            f"'{'.'.join(table.parts[1:])}', {error.marker.snapshot_id})."
        )
        if table is self.rejects:
            return (
                f"Rejected rows are missing from it. {undo} To go on without them, run: ALTER "
                f"TABLE {table.name} UNSET TBLPROPERTIES ('{MARKER_PREFIX}{job}')."
            )
        harm = "load files twice" if table is self.ledger else "never load the removed rows again"
        return (
            f"Going on would {harm}. {undo} To keep it, give the job a new `name`, with "
            "source.file.include_existing = false (only later files load) or true (every file "
            "loads again)."
        )


@dataclass(frozen=True)
class FoundTables:
    destination: IcebergTable | None
    ledger: IcebergTable | None
    rejects: IcebergTable | None


def find_tables(catalog: Catalog, name: str) -> FoundTables:
    """Creates nothing. Raises if what exists does not belong together."""
    # Against the order of creation, so that another driver's start never looks like a drop.
    ledger = catalog.find(name + _LEDGER)
    rejects = catalog.find(name + _REJECTS)
    destination = catalog.find(name)
    full_name = catalog.full_name(name)
    start_over = f"drop {full_name}{_LEDGER} and {full_name}{_REJECTS}"
    for table in filter(None, (ledger, rejects)):
        _check_format(table)
        if destination is None:
            raise IcefeedError(
                f"{full_name} was dropped, but {table.name} is still there. Restore the table; "
                f"or, to load every file into a new one, {start_over}."
            )
        if table.properties().get(_DESTINATION_KEY) != destination.uuid:
            raise IcefeedError(
                f"{table.name} belongs to another table than the present {full_name}, which was "
                f"probably dropped and made again. Restore that table; or, to start over, "
                f"{start_over}."
            )
    if destination and not ledger and (markers := _markers(destination)):
        if catalog.find(name + _LEDGER):
            return find_tables(catalog, name)
        raise IcefeedError(
            f"{full_name} has been loaded before, but its ledger {full_name}{_LEDGER} is gone, so "
            f"every file would load again. Restore the ledger; or drop {full_name}{_REJECTS}, set "
            f"source.file.include_existing and run: ALTER TABLE {full_name} UNSET TBLPROPERTIES "
            f"({', '.join(map(repr, markers))})."
        )
    expected = ledger.properties().get(_REJECTS_KEY) if ledger else None
    if ledger and expected and (rejects is None or rejects.uuid != expected):
        raise IcefeedError(
            f"{full_name}{_REJECTS} was dropped, and with it the record of rejected rows. Restore "
            f"it; or, to go on with an empty one, run: ALTER TABLE {ledger.name} UNSET "
            f"TBLPROPERTIES ('{_REJECTS_KEY}')."
        )
    return FoundTables(destination, ledger, rejects)


def create_destination(catalog: Catalog, settings: Destination, schema: Struct) -> IcebergTable:
    properties = _NEW_TABLE_PROPERTIES | settings.properties
    table = catalog.create(
        settings.table, schema, settings.partitions, properties, _location(settings, "")
    )
    log.info("Created %s.", table.name)
    return table


def complete_tables(
    catalog: Catalog, settings: Destination, destination: IcebergTable, found: FoundTables
) -> Tables:
    """Create what is missing. The ledger comes last, so a crash before it leaves no trace."""

    def create(suffix: str, schema: Struct, properties: dict[str, str]) -> IcebergTable:
        own = {_VERSION_KEY: str(FORMAT_VERSION), _DESTINATION_KEY: destination.uuid}
        properties = _NEW_TABLE_PROPERTIES | own | properties
        return catalog.create(
            settings.table + suffix, schema, (), properties, _location(settings, suffix)
        )

    rejects = found.rejects or create(_REJECTS, REJECTS_SCHEMA, {})
    ledger = found.ledger or create(_LEDGER, LEDGER_SCHEMA, {_REJECTS_KEY: rejects.uuid})
    if _REJECTS_KEY not in ledger.properties():
        ledger.set_properties({_REJECTS_KEY: rejects.uuid})
    return Tables(destination, ledger, rejects)


def _location(settings: Destination, suffix: str) -> str | None:
    if settings.location is None:
        return None
    location = canonical(settings.location) if is_local(settings.location) else settings.location
    return location.rstrip("/") + suffix


def _markers(table: IcebergTable) -> list[str]:
    return sorted(key for key in table.properties() if key.startswith(MARKER_PREFIX))


def _check_format(table: IcebergTable) -> None:
    version = table.properties().get(_VERSION_KEY)
    if version is None:
        raise IcefeedError(
            f"{table.name} is not one of icefeed's tables, but the job needs that name. Rename "
            "it, or choose another destination.table."
        )
    if version != str(FORMAT_VERSION):
        raise written_by_newer(table.name)
