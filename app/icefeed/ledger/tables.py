"""The destination, its ledger and its rejects: opened together, and checked to belong together."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from icefeed.config.settings import DELETES, LEDGER, REJECTS, STATE_SUFFIXES, DestinationSettings
from icefeed.errors import IcefeedError
from icefeed.ledger.records import LEDGER_SCHEMA
from icefeed.logs import log
from icefeed.schema.growth import grown
from icefeed.schema.types import BIGINT, STRING, TIMESTAMP, UUID, Field, Struct
from icefeed.storage.files import canonical, is_local
from icefeed.tables.marker import CREATED_KEY, written_by_newer
from icefeed.tables.table import Catalog, Retention, RolledBack, Table, TableReplaced
from icefeed.worker.rejects import REJECTS_SCHEMA

FORMAT_VERSION = 2
DESTINATION_KEY = "icefeed.destination-uuid"
REJECTS_KEY = "icefeed.rejects-uuid"

_VERSION_KEY = "icefeed.format-version"
_SCHEMAS_KEY = "icefeed.state-schemas"


@dataclass
class Tables:
    """All the tables of one feed."""

    destination: Table
    ledger: Table
    rejects: Table
    catalog: Catalog
    deletes: Table | None = None

    def __iter__(self) -> Iterator[Table]:
        return iter((self.destination, self.ledger, *self.beside))

    @property
    def beside(self) -> list[Table]:
        """Those whose rows of a batch are committed before the destination's decide on it."""
        return [self.rejects, *filter(None, [self.deletes])]

    def migrate(self) -> None:
        """Adds the columns that an earlier release lacked. A crash only repeats this."""
        for table, schema in ((self.rejects, REJECTS_SCHEMA), (self.ledger, LEDGER_SCHEMA)):
            if (wider := grown(present := table.info().schema, schema)) != present:
                table.evolve(wider)
            if table.properties()[_VERSION_KEY] != str(FORMAT_VERSION):
                table.set_properties({_VERSION_KEY: str(FORMAT_VERSION)})
                log.info("Changed %s to format version %d.", table.name, FORMAT_VERSION)

    def folders(self) -> list[str]:
        return [folder for table in self for folder in table.folders()]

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
            raise IcefeedError(f"{error} {self.after_rollback(error, job)}") from error

    def after_rollback(self, error: RolledBack, job: str) -> str:
        table = error.table
        undo = f"To undo the rollback, run: {error.undo}."
        if table is self.destination:
            return (
                f"Going on would never load the removed rows again. {undo} To keep it, run "
                "`icefeed reload CONF --rolled-back`, which loads their files again, or `icefeed "
                "undo CONF --rolled-back`, which leaves them out."
            )
        if table in self.beside:
            unmarking = table.unmarking([job])
            go_on = f" To go on without them, run: {unmarking}." if unmarking else ""
            what = "Rejected rows" if table is self.rejects else "Deletes"
            return f"{what} are missing from it. {undo}{go_on}"
        return (
            f"Going on would load files twice. {undo} To keep it, give the job a new `name`, with "
            "source.file.include_existing = false (only later files load) or true (every file "
            "loads again)."
        )


@dataclass(frozen=True)
class FoundTables:
    """Those of them that exist."""

    destination: Table | None
    ledger: Table | None
    rejects: Table | None
    deletes: Table | None = None

    def tables(self, catalog: Catalog) -> Tables | None:
        """None before the job's first start."""
        if not (self.destination and self.ledger and self.rejects):
            return None
        return Tables(self.destination, self.ledger, self.rejects, catalog, self.deletes)


def state_of(
    catalog: Catalog, settings: DestinationSettings, schema: str | None = None
) -> tuple[Catalog, str]:
    """Where the tables beside the destination are, and their name without its suffix."""
    schema, stem = settings.state_in(schema)
    return catalog if schema == settings.namespace else catalog.in_schema(schema), stem


def find_tables(
    catalog: Catalog, settings: DestinationSettings, job: str, moves: bool = False
) -> FoundTables:
    """Creates nothing. Raises if what exists does not belong together.

    With `moves`, what an earlier `state_schema` has left elsewhere is brought over.
    """
    state, stem = state_of(catalog, settings)
    # Against the order of creation, so that another driver's start never looks like a drop.
    deletes = state.find(stem + DELETES)
    deletes = deletes if deletes and _VERSION_KEY in deletes.properties() else None
    ledger = state.find(stem + LEDGER)
    rejects = state.find(stem + REJECTS)
    destination = catalog.find(settings.table)
    full_name, beside_name = catalog.full_name(settings.table), state.full_name(stem)
    if destination and DESTINATION_KEY in destination.properties():
        raise IcefeedError(
            f"{full_name} is the ledger, rejects or deletes of another table. Choose another "
            "destination.table."
        )
    found = {LEDGER: ledger, REJECTS: rejects, DELETES: deletes}
    lacking = [suffix for suffix, table in found.items() if table is None]
    if destination and _moved(catalog, settings, destination, lacking, moves):
        return find_tables(catalog, settings, job, moves)
    beside = [stem + REJECTS, *[stem + DELETES] * bool(deletes)]
    start_over = state.dropping(stem + LEDGER, *beside)
    for table in filter(None, (ledger, rejects, deletes)):
        _check_format(table)
        if destination is None:
            raise IcefeedError(
                f"{full_name} was dropped, but {table.name} is still there. Restore the table; "
                f"or, to load every file into a new one, {start_over}."
            )
        if table.properties().get(DESTINATION_KEY) != destination.uuid:
            raise IcefeedError(
                f"{table.name} belongs to another table than the present {full_name}, which was "
                f"probably dropped and made again. Restore that table; or, to start over, "
                f"{start_over}."
            )
    if destination and not ledger and (jobs := destination.marked_jobs()):
        if state.find(stem + LEDGER):
            return find_tables(catalog, settings, job, moves)
        if unmarking := destination.unmarking(jobs):
            last_step = f"run: {unmarking}"
        elif job in jobs:
            last_step = "give the job a new `name`"
        else:
            return FoundTables(destination, ledger, rejects, deletes)
        raise IcefeedError(
            f"{full_name} has been loaded before, but its ledger {beside_name}{LEDGER} is gone, so "
            f"every file would load again. Restore the ledger; or "
            f"{state.dropping(*beside)}, set source.file.include_existing and {last_step}."
        )
    expected = ledger.properties().get(REJECTS_KEY) if ledger else None
    if ledger and expected and (rejects is None or rejects.uuid != expected):
        raise IcefeedError(
            f"{beside_name}{REJECTS} was dropped, and with it the record of rejected rows. Restore "
            f"it; or, to go on with an empty one, run: ALTER TABLE {ledger.name} UNSET "
            f"TBLPROPERTIES ('{REJECTS_KEY}')."
        )
    return FoundTables(destination, ledger, rejects, deletes)


def state_schemas(settings: DestinationSettings, destination: Table | None) -> list[str]:
    """All in which the tables beside it may be. The destination lists them before any is used."""
    return schemas_listed_in(settings, destination.properties() if destination else {})


def schemas_listed_in(settings: DestinationSettings, properties: Mapping[str, str]) -> list[str]:
    """Returns `state_schemas` for a destination that has these properties."""
    listed = properties.get(_SCHEMAS_KEY, "")
    schemas = (settings.state_in()[0], settings.namespace, *listed.split("/"))
    return list(dict.fromkeys(filter(None, schemas)))


def _moved(
    catalog: Catalog,
    settings: DestinationSettings,
    destination: Table,
    suffixes: list[str],
    moves: bool,
) -> bool:
    """Each table is looked for by itself, so a move that was cut short just goes on."""
    state, stem = state_of(catalog, settings)
    for schema, suffix in product(state_schemas(settings, destination)[1:], suffixes):
        former, old_stem = state_of(catalog, settings, schema)
        table = former.find(old_stem + suffix)
        if table is None or table.properties().get(DESTINATION_KEY) != destination.uuid:
            continue
        if not moves:
            raise IcefeedError(
                f"destination.state_schema has changed, but {table.name} is where it was. "
                "`icefeed run` moves it; or set the key back."
            )
        _check_format(table)
        _list_schemas(settings, destination)
        state.move_here(stem + suffix, schema, old_stem + suffix)
        log.info("Moved %s to %s.", table.name, state.full_name(stem + suffix))
        return True
    return False


def _list_schemas(settings: DestinationSettings, destination: Table) -> None:
    schemas = sorted({*state_schemas(settings, destination)} - {settings.namespace})
    if (listed := "/".join(schemas)) != destination.properties().get(_SCHEMAS_KEY, ""):
        destination.set_properties({_SCHEMAS_KEY: listed})


def create_destination(catalog: Catalog, settings: DestinationSettings, schema: Struct) -> Table:
    properties = _new_table_properties(catalog, settings) | settings.properties
    table = catalog.create(
        settings.table, schema, settings.partitions, properties, _location(settings, "")
    )
    log.info("Created %s.", table.name)
    return table


def complete_tables(
    catalog: Catalog, settings: DestinationSettings, destination: Table, found: FoundTables
) -> Tables:
    """Create what is missing. The ledger comes last, so a crash before it leaves no trace."""
    _list_schemas(settings, destination)
    create = partial(create_beside, catalog, settings, destination)
    rejects = found.rejects or create(REJECTS, REJECTS_SCHEMA)
    ledger = found.ledger or create(LEDGER, LEDGER_SCHEMA, {REJECTS_KEY: rejects.uuid})
    if REJECTS_KEY not in ledger.properties():
        ledger.set_properties({REJECTS_KEY: rejects.uuid})
    return Tables(destination, ledger, rejects, catalog, found.deletes)


def create_beside(
    catalog: Catalog,
    settings: DestinationSettings,
    destination: Table,
    suffix: str,
    schema: Struct,
    properties: dict[str, str] | None = None,
) -> Table:
    own = {_VERSION_KEY: str(FORMAT_VERSION), DESTINATION_KEY: destination.uuid}
    properties = _new_table_properties(catalog, settings) | own | (properties or {})
    state, stem = state_of(catalog, settings)
    table = state.create(stem + suffix, schema, (), properties, _location(settings, suffix))
    _check_format(table)
    return table


def deletes_schema(table: Struct, destination: DestinationSettings, suffix: str = "") -> Struct:
    """Of `<table>_deletes`: an upsert's keys and order, under the table's own names.

    `suffix` is the table's `generation_suffix`.
    """
    keys = [field for key in destination.keys if (field := table.find(key))]
    path = table.path_to(destination.order_by or "") or ()
    order = replace(path[-1], name="_".join(field.name for field in path))
    key, order_by = (
        Struct(tuple(Field(f.name, STRING if f.type == UUID else f.type) for f in fields))
        for fields in (keys, [order])
    )
    own = (Field("job", STRING), Field("batch", BIGINT), Field("deleted_at", TIMESTAMP))
    return Struct((*own, Field(f"key{suffix}", key), Field(f"order_by{suffix}", order_by)))


def retention_of(settings: DestinationSettings) -> Retention:
    upkeep = settings.maintenance
    return Retention(
        upkeep.keep_snapshots_for_seconds,
        upkeep.max_snapshots,
        names_seconds="keep_snapshots_for_seconds" in upkeep.model_fields_set,
        names_snapshots="max_snapshots" in upkeep.model_fields_set,
    )


def locations_of(settings: DestinationSettings) -> dict[str, str]:
    """Where `destination.location` puts each of the job's tables."""
    names = {"": settings.table} | {s: settings.state_in()[1] + s for s in STATE_SUFFIXES}
    places = {name: _location(settings, suffix) for suffix, name in names.items()}
    return {table: place for table, place in places.items() if place}


def _new_table_properties(catalog: Catalog, settings: DestinationSettings) -> dict[str, str]:
    is_maintained = settings.maintenance.enabled is not False
    upkeep = catalog.upkeep_properties(retention_of(settings), None) if is_maintained else {}
    return {CREATED_KEY: "true"} | upkeep


def _location(settings: DestinationSettings, suffix: str) -> str | None:
    if settings.location is None:
        return None
    location = canonical(settings.location) if is_local(settings.location) else settings.location
    return location.rstrip("/") + suffix


def _check_format(table: Table) -> None:
    version = table.properties().get(_VERSION_KEY)
    if version is None:
        raise IcefeedError(
            f"{table.name} is not one of icefeed's tables, but the job needs that name. Rename "
            "it, or choose another destination.table."
        )
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise written_by_newer(table.name)
