"""Finds the folders of `for_each_folder` that have loaded a table, but are no longer listed.

In a bucket, a folder ends with its last file, which `after_load` or a lifecycle rule may remove.
Its feed still has rows to report, correct and erase. Each table records its folders, so the tables
that the entry could have named are looked up, and asked.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial

from icefeed.config.folders import PLACEHOLDER, compile_step, fill_placeholders
from icefeed.config.settings import LEDGER, Settings
from icefeed.engines.catalogs import choose_catalog, table_places
from icefeed.feed.engine import Engine
from icefeed.job.templates import FeedTemplate
from icefeed.job.wiring import Wiring
from icefeed.storage.store import NoSuchPath

Names = dict[str, str]
"""What each placeholder stands for."""


def emptied_folders(
    template: FeedTemplate, known_jobs: Collection[str], wiring_for: Callable[[Settings], Wiring]
) -> list[str]:
    """Returns the folders that the template's tables record, other than those of `known_jobs`."""
    folders: set[str] = set()
    for sample in _distinctly_named(template.samples):
        for settings in _existing_destinations(wiring_for(sample)):
            if settings.job not in known_jobs:
                folders.update(template.folders_in(table_properties(wiring_for(settings))))
    return sorted(folders)


def table_properties(wiring: Wiring) -> dict[str, str]:
    """Returns the properties of a feed's destination, or none if that does not exist."""

    def read(engine: Engine | None) -> dict[str, str]:
        table = engine.catalog.find(wiring.settings.destination.table) if engine else None
        return table.properties() if table else {}

    return wiring.ask(read)


def _distinctly_named(samples: Sequence[Settings]) -> Iterable[Settings]:
    """Returns one sample for each way in which the entry and its overrides name their tables."""
    by_naming = {}
    for sample in samples:
        destination = sample.destination
        naming = (destination.catalog, destination.namespace, destination.table)
        by_naming[*naming, destination.format, destination.location] = sample
    return by_naming.values()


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
    tables_in = cache(lambda schema: catalog.in_schema(schema).list_tables())

    def names_below(path: Sequence[str]) -> list[str]:
        if len(path) == len(steps) - 1:
            return tables_in(".".join(path))
        return catalog.list_schemas(path)

    # A schema may have thousands of other programs' tables, which would be slow to open.
    def has_ledger(settings: Settings) -> bool:
        schema, stem = settings.destination.state_schema_and_stem()
        return (stem + LEDGER).lower() in map(str.lower, tables_in(schema))

    found = (_filled(sample, names) for names in _matches(steps, names_below))
    return list(filter(has_ledger, found))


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
    """Returns the sample with these names in its job's name and in its table's name and folder."""
    destination = sample.destination
    naming = {key: getattr(destination, key) for key in ("namespace", "table", "location")}
    destination = destination.model_copy(update=fill_placeholders(naming, names))
    name = fill_placeholders(sample.name, names)
    return sample.model_copy(update={"name": name, "destination": destination})
