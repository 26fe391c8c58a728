"""Refuses an embedded catalog whose tables have gone on without it, as after a restore."""

from collections.abc import Mapping
from pathlib import Path

from icefeed.config.settings import LEDGER, DestinationSettings, Settings
from icefeed.engines.embedded.database import Registered, registered_in
from icefeed.engines.embedded.versions import Version, later_versions, version_at, version_number
from icefeed.engines.iceberg.file_io import StoreIO, describe_file
from icefeed.errors import AccessDenied, IcefeedError, NeedsSpark
from icefeed.logs import log


def check_up_to_date(
    database: Path, settings: Settings, properties: Mapping[str, str], is_surely_home: bool
) -> None:
    """Raises if the folders of the job's tables prove commits that the catalog does not know.

    A later version alone proves nothing, since a commit that failed leaves one too.
    `is_surely_home` says that the catalog has recorded its folder, and so is known to be no copy.
    """
    tables = _registered_by_suffix(database, settings.destination)
    files = StoreIO(dict(properties))
    try:
        later = {
            suffix: later_versions(files, table.metadata_url) for suffix, table in tables.items()
        }
        proof = _missed_batch(files, tables, later, settings.job)
        proof = proof or _missed_upkeep(files, tables, later)
    except (NeedsSpark, AccessDenied) as error:
        log.debug("The versions in the tables' folders are unknown: %s", error)
        return
    # A copy that has no record of its folder shows only in this way. A crash leaves one version.
    may_be_a_copy = settings.destination.location and not is_surely_home
    if not proof and may_be_a_copy and _versions_ahead(tables, later) > 1:
        proof = "the job's tables have later versions than it knows"
    # If the catalog has changed meanwhile, those versions are a running driver's.
    if proof and set(tables.values()) <= set(registered_in(database)):
        raise IcefeedError(
            f"{database} was copied, or restored from a backup: {proof}. So icefeed does not use "
            "it, and has changed nothing. If it is a copy, set destination.warehouse and "
            "destination.location to new folders, where the files then load anew. If it was "
            "restored, move this file away and run `icefeed adopt CONF --tables` for each job in "
            "it."
        )


def _registered_by_suffix(
    database: Path, destination: DestinationSettings
) -> dict[str, Registered]:
    """Returns the job's tables that the catalog has. The destination's suffix is empty."""
    suffixes = {(destination.namespace, destination.table): ""}
    suffixes |= {name: suffix for suffix, name in destination.state_tables.items()}
    return {
        suffixes[table.namespace, table.name]: table
        for table in registered_in(database)
        if (table.namespace, table.name) in suffixes
    }


def _missed_batch(
    files: StoreIO, tables: Mapping[str, Registered], later: Mapping[str, list[Version]], job: str
) -> str | None:
    """Describes a batch in the destination's folder that the catalog's ledger lacks, if any.

    That is proof, since no batch reaches the destination before the ledger.
    """
    if not later.get("") or LEDGER not in tables:
        return None
    ledger = version_at(files, tables[LEDGER].metadata_url)
    last = max(later[""], key=lambda version: version.batch(job))
    if ledger and last.batch(job) > ledger.batch(job):
        return f"it lacks batch {last.batch(job)}, which is in {last.file.url}"
    return None


def _missed_upkeep(
    files: StoreIO, tables: Mapping[str, Registered], later: Mapping[str, list[Version]]
) -> str | None:
    """Describes a current version or snapshot that later commits have deleted, if any."""
    for suffix, table in tables.items():
        if not later[suffix]:
            continue
        known = version_at(files, table.metadata_url)
        needed = known.head.get("manifest-list") if known else table.metadata_url
        if needed and describe_file(files, needed) is None:
            return f"it names {needed}, which is gone, and that table has later versions"
    return None


def _versions_ahead(tables: Mapping[str, Registered], later: Mapping[str, list[Version]]) -> int:
    """Returns by how many versions the folders are ahead of the catalog, over all tables."""
    ahead = 0
    for suffix, table in tables.items():
        known = version_number(table.metadata_url.rpartition("/")[2])
        ahead += max((version.number - known for version in later[suffix]), default=0)
    return ahead
