"""Expires an Iceberg table's snapshots and deletes its unused files, alike on both engines."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from icefeed import hooks
from icefeed.errors import IcefeedError, NeedsSpark, TransientError
from icefeed.logs import log
from icefeed.storage.files import SourceFile, canonical, is_in_table_bucket, resolve_links
from icefeed.tables.iceberg.expiry import Expiry, Metadata, plan_expiry
from icefeed.tables.iceberg.table import (
    Conflict,
    IcebergTable,
    data_and_metadata_folders,
    file_name_tag,
)
from icefeed.tables.table import Retention, Table, best_effort_cleanup, commit_attempts
from icefeed.tables.unused import UUID, OwnFolder, Proof, delete_unused

PARALLEL_READS = 8

_DEFAULT_TARGET_BYTES = 512 * 1024**2
_DELETES_METADATA = "write.metadata.delete-after-commit.enabled"
# Iceberg does not record when a table was created, and expiry erases what shows its age.
# So the table gets one of these: the exact time if that is still known, or else the earliest known.
_CREATED_AT = "icefeed.created-at-ms"
_KNOWN_SINCE = "icefeed.known-since-ms"

# Patterns for the names that writers give to a table's files.
_JAVA_NAMES = rf"\d{{5,}}-\d+-{UUID}(-\d+)+(-deletes)?\.(parquet|orc|avro|puffin)"
# These do not tell whose a file is, so they count only for a file that the table has named.
_WRITERS_NAMES = (
    rf"{UUID}(-[0-9a-f]{{12}})?(-deletes)?\.parquet"  # icefeed
    rf"|\d{{5,}}-\d+-{UUID}(-\d+)*(-deletes)?\.(parquet|orc|avro|puffin)"  # Java and pyiceberg
    rf"|\d{{8}}_\d{{6}}_\d{{5}}_\w{{5}}-{UUID}\.(parquet|orc|avro)"  # Trino and Athena
)
_METADATA_NAMES = (
    rf"(\d{{5,}}-{UUID}|v\d+)(\.gz)?\.metadata\.json(\.gz)?"
    rf"|snap-\d+-\d+-{UUID}\.avro|{UUID}-m\d+\.avro|optimized-m-{UUID}\.avro"
    rf"|\w+-{UUID}\.stats|partition-stats-\d+-{UUID}\.(parquet|avro)"
)
_HASHED_FOLDERS = r"([01]{4}/){3}[01]{8}[/-]"
_FIRST_VERSION = re.compile(r"/(00000-|v1\.)[^/]*$")


def upkeep_properties(table: Table | None) -> dict[str, str]:
    """Returns the properties that a table must set to keep its metadata bounded.

    Only a table that exists shows its catalog's defaults, which stand: Nessie's other branches
    need the old files.
    """
    if not table:
        return {}
    if not may_delete(table):
        log.info("Nothing of %s expires here: its catalog or owner sees to that.", table.name)
        return {}
    if _DELETES_METADATA in table.properties():
        return {}
    return {_DELETES_METADATA: "true"}


def target_bytes(table: IcebergTable) -> int:
    """Returns the size that the table wants its data files to have."""
    return int(table.properties().get("write.target-file-size-bytes", _DEFAULT_TARGET_BYTES))


def may_delete(table: Table) -> bool:
    """Whether upkeep may delete files: `gc.enabled` allows it, and S3 Tables does not own them."""
    is_allowed = table.properties().get("gc.enabled", "true").lower() == "true"
    return is_allowed and not is_in_table_bucket(table.folders()[0])


class IcebergUpkeep(ABC):
    """Decides what expires and what is deleted. An engine only reads, commits and deletes."""

    def __init__(self, table: IcebergTable) -> None:
        self.table: Table = table
        self._iceberg = table

    def expire(self, retention: Retention, spared: Collection[str]) -> int:
        table = self._iceberg
        table.refresh()
        if not may_delete(table):
            return 0
        self._record_age()
        for _ in commit_attempts(table):
            table.refresh()
            before = self._metadata()
            expiry = plan_expiry(table.name, before, retention)
            if not may_delete(table) or not (expiry.snapshot_ids or expiry.refs):
                return 0
            # Their manifests can only be found while the table still has them.
            manifests = self._manifests(expiry.snapshot_ids)
            hooks.reach("expiry_planned")
            # A REST catalog cannot be asked to refuse a commit because there is a new tag.
            table.refresh()
            if what_keeps_snapshots(self._metadata()) != what_keeps_snapshots(before):
                continue
            with suppress(Conflict):
                hooks.reach("expiry_checked")
                self._commit(expiry)
                break
        hooks.reach("expiry_landed")
        with best_effort_cleanup():
            self._delete_released(before, manifests, spared)
        return len(expiry.snapshot_ids)

    def sweep(self, spared: Collection[str]) -> int:
        table = self._iceberg
        table.refresh()
        if not may_delete(table):
            return 0
        unused, proof = self._unused(list(self._list_own_folders().values()), spared)
        return delete_unused(unused, proof, self._delete)

    @abstractmethod
    def _metadata(self) -> Metadata:
        """Returns all of the metadata as of the last refresh, or raises if it has only a part."""

    @abstractmethod
    def _manifests(
        self, snapshot_ids: Collection[int], metadata_url: str | None = None
    ) -> dict[str, Any]:
        """Returns the manifests of these snapshots by their URLs, in the form `_contents` takes.

        The snapshots are those of the last refresh, or of the metadata file that is given.
        """

    @abstractmethod
    def _contents(self, manifests: Iterable[Any]) -> set[str]:
        """Returns the URLs of the data and delete files that are live in these manifests."""

    @abstractmethod
    def _commit(self, expiry: Expiry) -> None:
        """Commits once. Raises Conflict if what keeps snapshots has changed since the refresh."""

    @abstractmethod
    def _list(self, folder: str) -> Iterable[SourceFile]:
        """Returns the files at any depth below a folder, which need not exist."""

    @abstractmethod
    def _describe(self, url: str) -> SourceFile | None:
        """Returns the file with its size and time, or None if there is no such file."""

    @abstractmethod
    def _read_metadata(self, url: str) -> Metadata:
        """Reads a metadata file, which may be another table's."""

    @abstractmethod
    def _registered(self) -> Collection[str]:
        """Returns the metadata files of all the catalog's tables, if it is a SQLite file."""

    @abstractmethod
    def _delete(self, url: str) -> None:
        """Deletes a file. Only `delete_unused` calls this."""

    def _list_own_folders(self) -> dict[str, SourceFile]:
        """Returns the files that a sweep looks at, by their URLs."""
        folders = {folder.url for folder in self._own_folders(self._metadata(), _WRITERS_NAMES)}
        # Even outside the table's location, the metadata folder shows who else writes.
        folders.add(self.table.folders()[1].rstrip("/") + "/")
        return {file.url: file for folder in folders for file in self._list(folder)}

    def _unused(
        self, listed: Collection[SourceFile], spared: Collection[str]
    ) -> tuple[list[SourceFile], Proof]:
        """Returns the listed files that the table does not use, and the proof of which may go."""
        table = self._iceberg
        table.refresh()  # After the listing, so that the metadata names all that is committed.
        metadata = self._metadata()
        used = self._used_names(metadata, self._manifests(_snapshot_ids(metadata)))
        unused = [file for file in listed if file.name not in used]
        unused_versions = self._versions_among(unused)
        listed_names = {file.name for file in listed}
        if not may_delete(table) or not self._is_alone(metadata, unused_versions):
            return unused, Proof(table.name, metadata["location"], (), listed_names, 0, spared)
        for url in self._last_versions(metadata, unused_versions):
            log.info(
                "Kept %s and the files that it names: it may be another catalog's commit to %s.",
                url,
                table.name,
            )
            used |= self._names_in(url, unused_versions[url], listed_names - used)
        data_names = self._staged_names(metadata, listed_names - used)
        spared = {*spared, *_delta_tables_among(file.url for file in listed)}
        return unused, self._proof(metadata, data_names, used, spared, self._known_since(metadata))

    def _delete_released(
        self, before: Metadata, manifests: Mapping[str, Any], spared: Collection[str]
    ) -> None:
        """Deletes the files that only expired snapshots named.

        `before` and `manifests` date from before the expiry. What a crash leaves is for the sweep.
        """
        self._iceberg.refresh()
        metadata = self._metadata()
        live = self._manifests(_snapshot_ids(metadata))
        used = self._used_names(metadata, live)
        released = {url: manifest for url, manifest in manifests.items() if url not in live}
        urls = [*self._contents(released.values()), *released, *_snapshot_files(before)]
        home = _location_folder(metadata)

        def describe(url: str) -> SourceFile | None:
            # A file that `add_files` took from elsewhere stays, and may be out of the keys' reach.
            return self._describe(url) if canonical(url).startswith(home) else SourceFile(url, 0, 0)

        with ThreadPoolExecutor(PARALLEL_READS) as pool:
            files = pool.map(describe, [url for url in urls if _file_name(url) not in used])
        # The table has named these files, so only a known time of creation can speak against one.
        created_millis = int(metadata["properties"].get(_CREATED_AT, 0))
        proof = self._proof(metadata, _WRITERS_NAMES, used, spared, created_millis)
        delete_unused(filter(None, files), proof, self._delete, at_any_age=True)

    def _used_names(self, metadata: Metadata, manifests: Mapping[str, Any]) -> set[str]:
        """Returns the names of all files that the metadata and its manifests refer to."""
        urls = [
            self._iceberg.metadata_url(),
            "version-hint.text",
            *_earlier_versions(metadata),
            *_snapshot_files(metadata),
            *manifests,
            *self._contents(manifests.values()),
        ]
        return set(map(_file_name, urls))

    def _proof(
        self,
        metadata: Metadata,
        data_names: str,
        used: set[str],
        spared: Collection[str],
        since_millis: int,
    ) -> Proof:
        """Returns what `delete_unused` needs. `data_names` is a pattern for own data files."""
        since_micros = since_millis * 1000
        # Files get their times from the store's clock, which may be behind the writer's.
        if oldest := self._describe(self._oldest_version(metadata)["metadata-file"]):
            since_micros = min(since_micros, oldest.modified_micros)
        folders = self._own_folders(metadata, data_names)
        return Proof(self.table.name, metadata["location"], folders, used, since_micros, spared)

    def _own_folders(self, metadata: Metadata, data_names: str) -> list[OwnFolder]:
        """Returns the table's folders in its location. One elsewhere may be shared with others."""
        data, manifests = (folder.rstrip("/") + "/" for folder in self.table.folders())
        partitionings = [
            [field["name"] for field in spec["fields"]] for spec in metadata["partition-specs"]
        ]
        folders = [
            OwnFolder(data, data_names, partitionings, _HASHED_FOLDERS),
            OwnFolder(manifests, _METADATA_NAMES),
        ]
        home = canonical(metadata["location"]).rstrip("/")
        return [folder for folder in folders if f"{canonical(folder.url)}/".startswith(f"{home}/")]

    def _staged_names(self, metadata: Metadata, unused: Iterable[str]) -> str:
        """Returns a pattern for the data files that are the table's own though it never named them.

        Spark, which writes some of icefeed's batches, cannot be made to put the tag in a name.
        """
        tag = file_name_tag(metadata["location"], self.table.properties())
        tagged = rf"{UUID}{tag}(-deletes)?\.parquet|{UUID}({tag})?\.probe"
        has_java_files = any(re.search(_JAVA_NAMES, name) for name in unused)
        if has_java_files and not self._may_share_data_folder():
            return f"{tagged}|{_JAVA_NAMES}"
        return tagged

    def _may_share_data_folder(self) -> bool:
        """Whether another table of the catalog writes its data in or around this one's folder."""
        own = _real_folder(self.table.folders()[0])
        for url in set(self._registered()) - {self._iceberg.metadata_url()}:
            try:
                other = self._read_metadata(url)
            except TransientError:
                raise
            except (IcefeedError, NeedsSpark) as error:
                log.info("Files that Spark has left in %s are kept: %s", own, error)
                return True
            folder = _real_folder(
                data_and_metadata_folders(other["location"], other.get("properties", {}))[0]
            )
            if folder.startswith(own) or own.startswith(folder):
                log.info("Files that Spark has left in %s are kept: %s writes there too.", own, url)
                return True
        return False

    def _versions_among(self, files: Iterable[SourceFile]) -> dict[str, Metadata]:
        """Reads those of the files that are metadata in this table's folder, by their URLs."""
        folder = canonical(self.table.folders()[1]).rstrip("/")
        versions = {}
        for file in files:
            is_metadata = file.name.endswith((".metadata.json", ".metadata.json.gz"))
            if not is_metadata or canonical(file.url) != f"{folder}/{file.name}":
                continue
            # A commit in progress may just be writing it, or have removed it.
            if file.size and self._describe(file.url):
                versions[file.url] = self._read_metadata(file.url)
        return versions

    def _last_versions(self, metadata: Metadata, others: Mapping[str, Metadata]) -> list[str]:
        """Returns those of the table's unused versions that no other version follows.

        Each is left from a commit that failed, or is current in another catalog. Nothing in the
        folder tells which.
        """
        versions = {url: other for url, other in others.items() if _is_same_table(other, metadata)}
        followers = list(versions.values())
        oldest = self._oldest_version(metadata)["metadata-file"]
        if versions and self._describe(oldest):
            followers.append(self._read_metadata(oldest))
        followed = {
            _file_name(url) for follower in followers for url in _earlier_versions(follower)
        }
        return [url for url in versions if _file_name(url) not in followed]

    def _names_in(self, url: str, version: Metadata, unused: Collection[str]) -> set[str]:
        """Returns the names that a version needs, looking only into the unused files among them."""
        snapshot_ids = [
            snapshot["snapshot-id"]
            for snapshot in version.get("snapshots", ())
            if _file_name(snapshot.get("manifest-list", "")) in unused
        ]
        manifests = self._manifests(snapshot_ids, url)
        contents = self._contents(
            manifest for path, manifest in manifests.items() if _file_name(path) in unused
        )
        urls = [url, *_snapshot_files(version), *manifests, *contents]
        return set(map(_file_name, urls))

    def _is_alone(self, metadata: Metadata, others: Mapping[str, Metadata]) -> bool:
        """Whether no other table writes to this one's folders, as its unused metadata would show.

        A renamed table stays in its folder, where a new one of its old name is then put. A table
        that is registered in two catalogs has two histories in one folder.
        """
        known = set(map(_file_name, [self._iceberg.metadata_url(), *_earlier_versions(metadata)]))
        known_since = self._oldest_version(metadata)["timestamp-ms"]
        home = _location_folder(metadata)
        for url, other in others.items():
            parent = (other.get("metadata-log") or [None])[-1]
            if not _is_same_table(other, metadata):
                if not canonical(url).startswith(home) and _location_folder(other) != home:
                    continue  # They share only a folder that is not swept.
                what = "another table, perhaps a renamed or dropped one"
            elif (
                parent
                and parent["timestamp-ms"] > known_since
                and _file_name(parent["metadata-file"]) not in known
            ):
                what = "another history of this table, perhaps from a copy of its catalog"
            else:
                continue
            log.warning(
                "Unused files of %s are not deleted, because its folder also holds %s: %s.",
                self.table.name,
                what,
                url,
            )
            return False
        return True

    def _oldest_version(self, metadata: Metadata) -> Metadata:
        """Returns the file and the time of the oldest version that the metadata still names."""
        if entries := metadata.get("metadata-log"):
            return dict(entries[0])
        return {
            "metadata-file": self._iceberg.metadata_url(),
            "timestamp-ms": metadata["last-updated-ms"],
        }

    def _known_since(self, metadata: Metadata) -> int:
        """Returns the earliest time, in milliseconds, at which the table is known to exist."""
        properties = metadata.get("properties", {})
        recorded = [int(properties[k]) for k in (_CREATED_AT, _KNOWN_SINCE) if k in properties]
        times = _snapshot_times(metadata)
        return int(min([self._oldest_version(metadata)["timestamp-ms"], *recorded, *times]))

    def _record_age(self) -> None:
        """Stores in the table's properties how old it is, before expiry erases the evidence."""
        if self.table.properties().keys() & {_CREATED_AT, _KNOWN_SINCE}:
            return
        metadata = self._metadata()
        oldest = self._oldest_version(metadata)
        # A table that was created with rows in it has files that are older than its first version.
        began_empty = _FIRST_VERSION.search(oldest["metadata-file"]) and all(
            oldest["timestamp-ms"] < millis for millis in _snapshot_times(metadata)
        )
        key = _CREATED_AT if began_empty else _KNOWN_SINCE
        self.table.set_properties({key: str(self._known_since(metadata))})


def what_keeps_snapshots(metadata: Metadata) -> tuple[object, ...]:
    """Returns the parts of the metadata on which a planned expiry depends."""
    properties = metadata.get("properties", {})
    return (
        metadata.get("refs", {}),
        set(_snapshot_ids(metadata)),
        {k: v for k, v in properties.items() if k.startswith(("history.expire.", "gc."))},
    )


def _delta_tables_among(urls: Iterable[str]) -> set[str]:
    """Returns the folders of the Delta tables whose logs hold any of these files."""
    return {url.partition("/_delta_log/")[0] for url in urls if "/_delta_log/" in url}


def _location_folder(metadata: Metadata) -> str:
    return canonical(metadata["location"]).rstrip("/") + "/"


def _real_folder(url: str) -> str:
    return resolve_links(canonical(url)).rstrip("/") + "/"


def _is_same_table(one: Metadata, other: Metadata) -> bool:
    return one.get("table-uuid") == other.get("table-uuid")


def _snapshot_ids(metadata: Metadata) -> list[int]:
    return [snapshot["snapshot-id"] for snapshot in metadata.get("snapshots", ())]


def _snapshot_times(metadata: Metadata) -> list[int]:
    return [snapshot["timestamp-ms"] for snapshot in metadata.get("snapshots", ())]


def _earlier_versions(metadata: Metadata) -> list[str]:
    return [entry["metadata-file"] for entry in metadata.get("metadata-log", ())]


def _snapshot_files(metadata: Metadata) -> list[str]:
    """Returns the URLs of the snapshots' manifest lists and statistics."""
    statistics = [*metadata.get("statistics", ()), *metadata.get("partition-statistics", ())]
    snapshots = metadata.get("snapshots", ())
    return [
        *(snapshot["manifest-list"] for snapshot in snapshots if "manifest-list" in snapshot),
        *(file["statistics-path"] for file in statistics),
    ]


def _file_name(url: str) -> str:
    return url.rpartition("/")[2]
