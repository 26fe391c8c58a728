"""Finds in their folders the tables of a job whose embedded catalog was lost.

It also keeps a new table out of a folder that holds such a table, or another catalog's.
"""

import os
import shlex
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from pyiceberg.catalog import Catalog as Client
from pyiceberg.exceptions import NoSuchNamespaceError

from icefeed.config.settings import DELETES, LEDGER, REJECTS, Settings
from icefeed.engines.catalogs import CatalogChoice
from icefeed.engines.embedded.database import registered_in
from icefeed.engines.embedded.moved import is_same_folder, not_at_home, record_home
from icefeed.engines.embedded.versions import Version, read_versions, version_at
from icefeed.engines.iceberg.client import open_client
from icefeed.engines.iceberg.failures import translated
from icefeed.engines.iceberg.file_io import StoreIO, describe_file, list_files
from icefeed.errors import IcefeedError
from icefeed.ledger.tables import DESTINATION_KEY, REJECTS_KEY, configured_locations, state_schemas
from icefeed.storage.files import canonical, is_local, local_path
from icefeed.tables.iceberg.table import data_and_metadata_folders

CATALOG_KEY = "icefeed.catalog"
"""The property that names the embedded catalog's file, on a table whose location does not."""

_CREATED_AT_KEY = "icefeed.created-at-ms"
"""A namespace's property. It tells a table that the catalog has dropped from one it never knew."""

_DESTINATION = ""
"""The destination's suffix, beside LEDGER, REJECTS and DELETES."""
_CHOSEN = ".adopt"
"""An operator picks a metadata file by creating an empty file of its name with this ending."""
_WHERE_ELSE = (
    "A table that was renamed has kept its folder: set destination.location to that. If a table's "
    "location or write.metadata.path was altered, give the present one in destination.location or "
    "destination.properties. No table was registered."
)


def prepare_for_new_table(
    choice: CatalogChoice, conf: Mapping[str, str], namespace: str, table: str, location: str | None
) -> None:
    """Creates the namespace, and raises if the new table's folder holds a lost or foreign table.

    It opens a client of its own. A caller that has one calls `prepare_with_client`.
    """
    with closing(open_client(choice.name, choice.properties(conf))) as client:
        prepare_with_client(client, choice, namespace, table, location)


def prepare_with_client(
    client: Client, choice: CatalogChoice, namespace: str, table: str, location: str | None
) -> None:
    """Creates the namespace, and raises if the new table's folder holds a lost or foreign table.

    Only the embedded catalog needs that check: it is one file, which may be lost while the tables'
    folders remain. A table that was last written before the namespace was created is one that this
    catalog has never known.
    """
    created_at = int(ensure_namespace(client, choice, namespace).get(_CREATED_AT_KEY, 0))
    if not choice.embedded_database:
        return
    lost = lost_tables(client, choice)
    for latest in lost.latest_in_folder(namespace, table, location):
        lost.check_in_no_other_catalog(latest)
        if latest.millis < created_at:
            lost.check_unclaimed(latest)
            raise IcefeedError(
                f"{latest.location} holds a table that catalog.db does not know. If it is "
                "another project's, such as the original of this copy, choose another "
                "destination.location. If this job's catalog.db was lost, `icefeed adopt CONF "
                "--tables` registers its tables again. To start over, delete their folders."
            )


def ensure_namespace(client: Client, choice: CatalogChoice, namespace: str) -> Mapping[str, str]:
    """Creates the namespace unless it exists, and returns its properties.

    It is called before any table is created or registered. So this is where an embedded catalog
    records its folder, and when the namespace was created.
    """
    levels = tuple(namespace.split("."))
    properties = {}
    if choice.embedded_database:
        record_home(choice.embedded_database)
        properties[_CREATED_AT_KEY] = str(time.time_ns() // 10**6)
    with translated(f"create the schema {namespace}"):
        try:
            return client.load_namespace_properties(levels)
        except NoSuchNamespaceError:
            try:
                client.create_namespace(levels, properties)
            except Exception:  # If another driver was first, each catalog raises its own error.
                if not client.namespace_exists(levels):
                    raise
        return client.load_namespace_properties(levels)


def lost_tables(client: Client, choice: CatalogChoice) -> "LostTables":
    """Returns the search for the job's tables. The choice must be the embedded catalog."""
    assert choice.settings
    assert choice.embedded_database
    return LostTables(choice.settings, choice.embedded_database, StoreIO(client.properties))


class LostTables:
    """Tells which metadata files hold a job's tables now. It changes nothing.

    A table is named by its suffix, which is empty for the destination. A folder may hold versions
    of several tables, and versions from commits that failed. Where it cannot tell, it raises.
    """

    def __init__(self, settings: Settings, database: Path, files: StoreIO) -> None:
        self._settings = settings.destination
        self._job = settings.job
        self._database = database
        self._files = files

    def schema_and_name(self, suffix: str) -> tuple[str, str]:
        """Returns the table's schema and its name."""
        if suffix == _DESTINATION:
            return self._settings.namespace, self._settings.table
        schema, stem = self._settings.state_schema_and_stem()
        return schema, stem + suffix

    def to_register(self) -> dict[str, Version]:
        """Returns the present version of each table that the catalog lacks, or raises."""
        known = self._known()
        destination, ledger, schemas = self._destination_and_ledger(known)
        present = {_DESTINATION: destination, LEDGER: ledger}
        for suffix in (REJECTS, DELETES):
            versions = _belonging_to(destination, self._versions(suffix, schemas))
            if suffix == REJECTS and ledger and REJECTS_KEY in ledger.properties:
                rejects_uuid = ledger.properties[REJECTS_KEY]
                versions = [version for version in versions if version.uuid == rejects_uuid]
            if suffix not in known:
                present[suffix] = self._present(versions)
        lacking = {
            suffix: version
            for suffix, version in present.items()
            if version and suffix not in known
        }
        for version in lacking.values():
            self.check_unclaimed(version)
        if ledger and lacking.keys() & {_DESTINATION, LEDGER}:
            self._check_in_step(destination, ledger)
        return lacking

    def latest_in_folder(self, schema: str, table: str, location: str | None) -> Iterator[Version]:
        """Yields the latest version in the folder of a table that is about to be created.

        For the destination it also looks at the ledger, whose metadata does not lie elsewhere.
        """
        homes = [location or self._default_home(schema, table)]
        if (schema, table) == self.schema_and_name(_DESTINATION):
            homes.append(self._homes(LEDGER)[0])
        for home in homes:
            if versions := self._read(f"{home}/metadata"):
                yield max(versions, key=lambda version: version.millis)

    def check_unclaimed(self, version: Version) -> None:
        """Raises if the version lies in a copy of its table, or another catalog has that table."""
        self._check_made_there(version)
        self.check_in_no_other_catalog(version)

    def check_in_no_other_catalog(self, version: Version) -> None:
        """Raises if another embedded catalog has this version's table, in the same folder."""
        for other in self._other_catalogs(version):
            for table in registered_in(other):
                if canonical(table.metadata_folder) != canonical(version.folder):
                    continue
                theirs = version_at(self._files, table.metadata_url)
                if theirs and theirs.uuid == version.uuid:
                    raise IcefeedError(
                        f"{version.location} holds {table.namespace}.{table.name} of the catalog "
                        f"{other}, and two catalogs would delete each other's files. If that is "
                        "another project's, set destination.location to a new folder. If it is "
                        f"this job's, set destination.warehouse to {other.parent}."
                    )

    def _destination_and_ledger(
        self, known: Mapping[str, Version]
    ) -> tuple[Version, Version | None, set[str]]:
        """Returns the present destination and ledger, and the state tables' possible schemas.

        The ledger is identified first, since it names the destination that it belongs to.
        """
        known_destination = known.get(_DESTINATION)
        candidates = [known_destination] if known_destination else self._versions(_DESTINATION)
        schemas = {
            schema
            for candidate in candidates
            for schema in state_schemas(self._settings, candidate.properties)
        }
        ledger = known.get(LEDGER)
        if ledger is None:
            ledger = self._ledger(self._versions(LEDGER, schemas), known_destination)
            if ledger:  # In a copy, this is why the destination may not be found.
                self.check_unclaimed(ledger)
        if ledger:
            uuid = ledger.properties.get(DESTINATION_KEY)
            candidates = [candidate for candidate in candidates if candidate.uuid == uuid]
        destination = known_destination or self._destination(candidates)
        if destination is None:
            homes = " or ".join(self._homes(_DESTINATION))
            raise IcefeedError(f"Found no destination of the job in {homes}. {_WHERE_ELSE}")
        return destination, ledger, schemas

    def _other_catalogs(self, version: Version) -> list[Path]:
        """Returns the catalog that the table records, and those in the usual places above it."""
        recorded = version.properties.get(CATALOG_KEY)
        paths = [Path(recorded)] if recorded else []
        if is_local(version.location):
            for folder in Path(local_path(version.location)).parents:
                paths += [folder / self._database.name, folder / "warehouse" / self._database.name]
        return [p for p in paths if os.path.isfile(p) and not os.path.samefile(p, self._database)]

    def _check_made_there(self, version: Version) -> None:
        """Raises if the metadata lies in a copy of its table's folder, or the folder has moved."""
        _, metadata_folder = data_and_metadata_folders(version.location, version.properties)
        made_in = canonical(metadata_folder).rstrip("/")
        found_in = canonical(version.folder)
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
            raise not_at_home(here.parent, home.parent, has_location=bool(self._settings.location))

    def _check_in_step(self, destination: Version, ledger: Version) -> None:
        """Raises unless the destination has the ledger's last batch, or the one before."""
        landed = destination.batch(self._job)
        recorded = ledger.batch(self._job)
        if landed not in (recorded - 1, recorded):
            raise IcefeedError(
                f"{destination.file.url} ends at batch {landed}, but {ledger.file.url} at batch "
                f"{recorded}, so one of them has later versions elsewhere. {_WHERE_ELSE}"
            )

    def _ledger(self, versions: list[Version], destination: Version | None) -> Version | None:
        """Returns the job's ledger, leaving out those that only other jobs have written to."""
        if destination:
            return self._present(_belonging_to(destination, versions))
        versions = [version for version in versions if DESTINATION_KEY in version.properties]
        written_to = {version.uuid for version in versions if version.jobs}
        of_others = written_to - {version.uuid for version in versions if self._job in version.jobs}
        candidates = [version for version in versions if version.uuid not in of_others]
        if versions and not candidates:
            jobs = sorted({job for version in versions for job in version.jobs})
            raise IcefeedError(
                f"The ledger in {versions[0].location} has no batch of the job {self._job!r}, only "
                f"of {', '.join(map(repr, jobs))}. Adopt the tables with that job's config or "
                "`name`. No table was registered."
            )
        return self._present(candidates)

    def _destination(self, versions: list[Version]) -> Version | None:
        """Returns the destination's present version.

        Nothing confirms a last commit that another writer made, so the operator must then choose.
        """
        last = self._present(versions)
        if last is None:
            return None
        parent = _parent_among(versions, last)
        if parent and _is_changed_by_another(last, parent):
            why = "Another writer made the last change to the table, and it may have failed"
            return self._chosen([parent, last], why)
        return last

    def _present(self, versions: Sequence[Version]) -> Version | None:
        """Returns the one version that no other version of its table has overtaken."""
        followed = {name for version in versions for name in version.earlier_names}
        by_table = defaultdict(list)
        for version in versions:
            if version.file.name not in followed:
                by_table[version.uuid].append(version)
        last = [
            version
            for rivals in by_table.values()
            for version in rivals
            if not any(_overtakes(rival, version, self._job) for rival in rivals)
        ]
        if len(last) > 1:
            what = "tables" if len(by_table) > 1 else "last versions of a table"
            return self._chosen(last, f"The folder holds several {what}")
        return last[0] if last else None

    def _chosen(self, candidates: list[Version], why: str) -> Version:
        """Returns the candidate that the operator has marked, or asks for that."""
        chosen = [version for version in candidates if self._is_chosen(version, candidates)]
        if len(chosen) == 1:
            return chosen[0]
        candidates = sorted(candidates, key=lambda version: version.millis)
        listed = "; ".join(f"{v.file.url}, written at {_written_at(v)}" for v in candidates)
        latest = candidates[-1].file.url + _CHOSEN
        example = f"touch {shlex.quote(local_path(latest))}" if is_local(latest) else latest
        raise IcefeedError(
            f"{why}. So icefeed cannot tell which of these the lost catalog named, and has "
            f"registered no table: {listed}. Mark the right one with an empty file of its name "
            f"plus {_CHOSEN}, and run this again. For the latest: {example}"
        )

    def _is_chosen(self, version: Version, candidates: Iterable[Version]) -> bool:
        """Whether the version has a mark that is not left from an earlier choice."""
        mark = describe_file(self._files, version.file.url + _CHOSEN)
        newest = max(candidate.file.modified_micros for candidate in candidates)
        return mark is not None and mark.modified_micros >= newest

    def _known(self) -> dict[str, Version]:
        """Returns the job's tables that the catalog has."""
        urls = {(t.namespace, t.name): t.metadata_url for t in registered_in(self._database)}
        known = {}
        for suffix in (_DESTINATION, LEDGER, REJECTS, DELETES):
            if url := urls.get(self.schema_and_name(suffix)):
                version = version_at(self._files, url)
                if version is None:
                    raise IcefeedError(
                        f"{self._database} names {url}, which cannot be read. Restore that file; "
                        "or move the catalog away, and run this again."
                    )
                known[suffix] = version
        return known

    def _versions(self, suffix: str, schemas: Iterable[str] = ()) -> list[Version]:
        """Returns the versions in all the folders where the config lets the table be."""
        homes = self._homes(suffix, schemas)
        folders = {canonical(f"{home}/metadata") for home in homes}
        versions = [version for folder in sorted(folders) for version in self._read(folder)]
        # The destination's metadata may lie elsewhere, in a folder that other tables share.
        elsewhere = self._settings.properties.get("write.metadata.path")
        if elsewhere and suffix == _DESTINATION and canonical(elsewhere).rstrip("/") not in folders:
            locations = {canonical(home) for home in homes}
            versions += [v for v in self._read(elsewhere) if canonical(v.location) in locations]
        return versions

    def _homes(self, suffix: str, schemas: Iterable[str] = ()) -> list[str]:
        """Returns the table's possible locations. One that has moved has kept its folder."""
        schema, table = self.schema_and_name(suffix)
        homes = [configured_locations(self._settings).get(table), self._default_home(schema, table)]
        if suffix != _DESTINATION:
            for former_schema in (self._settings.namespace, *sorted(schemas)):
                schema, stem = self._settings.state_schema_and_stem(former_schema)
                homes.append(self._default_home(schema, stem + suffix))
        return list(dict.fromkeys(filter(None, homes)))

    def _default_home(self, schema: str, table: str) -> str:
        return "/".join([f"file://{self._database.parent}", *schema.split("."), table])

    def _read(self, folder: str) -> list[Version]:
        listed = list_files(self._files, folder.rstrip("/") + "/")
        return read_versions(self._files, (f for f in listed if f.name.endswith(".metadata.json")))


def _belonging_to(destination: Version, versions: Iterable[Version]) -> list[Version]:
    """Returns the versions of state tables that name this destination as theirs."""
    return [v for v in versions if v.properties.get(DESTINATION_KEY) == destination.uuid]


def _parent_among(versions: Iterable[Version], child: Version) -> Version | None:
    if not child.earlier_names:
        return None
    name = child.earlier_names[-1]
    return next((version for version in versions if version.file.name == name), None)


def _overtakes(rival: Version, version: Version, job: str) -> bool:
    """Whether the table went on to `rival` without `version`, whose commit then has failed."""
    leads = (rival.number - version.number, rival.batch(job) - version.batch(job))
    return rival.millis >= version.millis and min(leads) >= 0 and max(leads) > 0


def _is_changed_by_another(version: Version, parent: Version) -> bool:
    """Whether a commit changed rows or columns, and is no batch of icefeed's."""
    if any(version.batch(job) > parent.batch(job) for job in version.jobs):
        return False
    if version.metadata.get("current-schema-id") != parent.metadata.get("current-schema-id"):
        return True
    before = parent.head.get("snapshot-id")
    is_compaction = (
        version.head.get("summary", {}).get("operation") == "replace"
        and version.head.get("parent-snapshot-id") == before
    )
    return version.head.get("snapshot-id") != before and not is_compaction


def _written_at(version: Version) -> str:
    return datetime.fromtimestamp(version.millis / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
