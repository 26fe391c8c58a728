"""Finds the folders of `for_each_folder` that have loaded a table, even if they are empty now.

In a bucket, a folder ends with its last file, which `after_load` or a lifecycle rule may remove.
Its feed still has rows to report, correct and erase, and a name that no other folder may take. Each
table records its folders, so the tables that the entry could have named are looked up, and asked.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

from icefeed.config.claims import catalog_key
from icefeed.config.folders import PLACEHOLDER, compile_step, fill_placeholders
from icefeed.config.settings import Settings
from icefeed.engines.catalogs import choose_catalog, table_places
from icefeed.errors import IcefeedError, TransientError
from icefeed.feed.engine import Engine
from icefeed.job.templates import FeedTemplate
from icefeed.job.wiring import Wiring
from icefeed.logs import log
from icefeed.storage.store import NoSuchPath

Names = dict[str, str]
"""What each placeholder stands for."""
_PARALLEL_REQUESTS = 8


def recorded_folders(template: FeedTemplate, wiring_for: Callable[[Settings], Wiring]) -> set[str]:
    """Returns the folders of this template that the tables in the catalog record.

    It raises if trying again may help. What the catalog refuses for good is only a warning: the job
    may not be allowed to list tables, and a table may be another program's.
    """
    failures: list[Exception] = []

    def destinations_like(sample: Settings) -> list[Settings]:
        try:
            return _without_state_tables(_existing_destinations(wiring_for(sample)))
        except IcefeedError as error:
            failures.append(error)
            return []

    def folders_of(settings: Settings) -> list[str]:
        try:
            return template.folders_in(table_properties(wiring_for(settings)))
        except (IcefeedError, OSError) as error:
            failures.append(error)
            return []

    samples = {_naming(sample): sample for sample in template.samples}
    found = chain.from_iterable(map(destinations_like, samples.values()))
    destinations = {_naming(settings): settings for settings in found}
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        folders = set(chain.from_iterable(pool.map(folders_of, destinations.values())))
    for failure in failures:
        if isinstance(failure, TransientError):
            raise failure
    if failures:
        log.warning(
            "feeds.%s may lack the feed of a folder that is empty now. %s",
            template.entry.key,
            failures[0],
        )
    return folders


def table_properties(wiring: Wiring) -> dict[str, str]:
    """Returns the properties of a feed's destination, or none if that does not exist."""

    def read(engine: Engine | None) -> dict[str, str]:
        table = engine.catalog.find(wiring.settings.destination.table) if engine else None
        return table.properties() if table else {}

    return wiring.ask(read)


def _naming(settings: Settings) -> Hashable:
    """Returns all that decides which table the settings name."""
    destination = settings.destination
    table = (destination.namespace, destination.table, destination.location)
    return destination.format, catalog_key(settings), table


def _without_state_tables(found: Sequence[Settings]) -> list[Settings]:
    """Leaves out the ledgers and rejects of the others, whose names fit the pattern too."""
    state_tables = {name for s in found for name in s.destination.state_tables.values()}
    return [s for s in found if (s.destination.namespace, s.destination.table) not in state_tables]


def _existing_destinations(wiring: Wiring) -> list[Settings]:
    """Returns the wiring's sample once for each table that has its pattern, with that name."""
    sample = wiring.settings
    places = table_places(sample, choose_catalog(sample, wiring.conf), wiring.conf)
    if sample.destination.format == "delta" and places:  # They may be in no catalog.
        found = _matches(places[0].split("/"), partial(_folders_below, wiring))
        return [_filled(sample, names) for names in found]
    return wiring.ask(partial(_destinations_in_catalog, sample))


def _destinations_in_catalog(sample: Settings, engine: Engine | None) -> list[Settings]:
    if engine is None:
        return []
    catalog = engine.catalog
    steps = [*sample.destination.namespace.split("."), sample.destination.table]

    def names_below(path: Sequence[str]) -> list[str]:
        if len(path) == len(steps) - 1:
            return catalog.in_schema(".".join(path)).list_tables()
        return catalog.list_schemas(path)

    return [_filled(sample, names) for names in _matches(steps, names_below)]


def _folders_below(wiring: Wiring, path: Sequence[str]) -> list[str]:
    url = "/".join(path)
    try:
        return list(wiring.store(url).folders(url))
    except NoSuchPath:  # No table has been created there yet.
        return []


def _matches(
    steps: Sequence[str], names_below: Callable[[Sequence[str]], list[str]]
) -> list[Names]:
    """Walks a tree of names along steps with placeholders, and returns each way to fill them."""

    def walk(path: Sequence[str], names: Names) -> Iterator[Names]:
        if len(path) == len(steps):
            yield names
            return
        step = fill_placeholders(steps[len(path)], names)
        if not PLACEHOLDER.search(step):
            yield from walk([*path, step], names)
            return
        pattern = compile_step(step, ignores_case=True)  # As some catalogs do.
        for name in names_below(path):
            if match := pattern.fullmatch(name):
                yield from walk([*path, name], names | match.groupdict())

    return list(walk([], {}))


def _filled(sample: Settings, names: Names) -> Settings:
    """Returns the sample with these names in what says where its tables are."""
    keys = ("namespace", "table", "location", "state_schema")
    naming = fill_placeholders({key: getattr(sample.destination, key) for key in keys}, names)
    return sample.model_copy(update={"destination": sample.destination.model_copy(update=naming)})
