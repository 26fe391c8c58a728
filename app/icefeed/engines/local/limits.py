"""Decides which tables the local engine fully understands. Any other goes to Spark.

Each check raises NeedsSpark. What only a data file can show, `tables/iceberg/reading.py` finds when
it opens that file, which is before anything is committed.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pyiceberg import exceptions
from pyiceberg.manifest import DataFileContent, ManifestContent
from pyiceberg.table import Table as Handle
from pyiceberg.table.metadata import SUPPORTED_TABLE_FORMAT_VERSION

from icefeed.engines.local.manifests import live_manifests
from icefeed.engines.local.snapshots import schema_for
from icefeed.errors import NeedsSpark
from icefeed.tables.iceberg import schemas
from icefeed.tables.iceberg.layout import check_place, check_values, check_writable
from icefeed.tables.iceberg.table import data_and_metadata_folders
from icefeed.tables.marker import MARKER_PREFIX
from icefeed.tables.staged import TableInfo

# For each pattern of a property's key, the pattern of the values that are understood.
# pyiceberg fails in the middle of a commit on a value that it cannot parse.
_COMMIT_PROPERTIES = {
    r"commit\.manifest\.(target-size-bytes|min-count-to-merge)": r"\d+",
    r"write\.metadata\.previous-versions-max": r"-?\d+",
    r"commit\.manifest-merge\.enabled": "true|false",
    r"write\.object-storage\.(enabled|partitioned-paths)": "true|false",
    r"write\.metadata\.delete-after-commit\.enabled": "true|false",
}


@contextmanager
def spark_if_unparsable(name: str) -> Iterator[None]:
    """Hands a table to Spark if pyiceberg cannot parse its metadata."""
    try:
        yield
    except (exceptions.ValidationError, ValueError) as error:
        raise NeedsSpark(f"pyiceberg cannot read the metadata of {name}") from error


class Limits:
    """Checks each version of one table, and remembers the last that has passed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._passed_definition: tuple[object, ...] | None = None
        self._passed_snapshot_id: int | None = None

    def check_writable(self, handle: Handle) -> None:
        """Raises unless the engine can commit to the table as the handle shows it."""
        definition = _checked_parts(handle)
        if definition != self._passed_definition:
            self._check_definition(handle)
            self._passed_definition = definition
        self.check_readable(handle)
        if _has_forgotten_partitions(handle, ManifestContent.DELETES):
            raise NeedsSpark(f"{self._name} has delete files in partitions of a dropped column")

    def check_readable(self, handle: Handle) -> None:
        """Raises unless the engine can tell which rows the table holds."""
        snapshot_id = handle.metadata.current_snapshot_id
        if snapshot_id != self._passed_snapshot_id and _has_equality_deletes(handle):
            raise NeedsSpark(f"{self._name} has equality deletes")
        self._passed_snapshot_id = snapshot_id

    def check_rewritable(self, info: TableInfo) -> None:
        """Raises unless a data file that is written again would keep all its columns."""
        if info.foreign:
            column, kind = next(iter(info.foreign.items()))
            raise NeedsSpark(
                f"rows are to be removed, and the column {column!r} has the type {kind}"
            )

    def _check_definition(self, handle: Handle) -> None:
        metadata = handle.metadata
        properties = metadata.properties
        if metadata.format_version > SUPPORTED_TABLE_FORMAT_VERSION:
            raise NeedsSpark(f"{self._name} has format version {metadata.format_version}")
        if handle.sort_order().fields:
            raise NeedsSpark(f"{self._name} has a sort order")
        if "write.py-location-provider.impl" in properties:
            raise NeedsSpark(f"{self._name} sets write.py-location-provider.impl")
        for folder in data_and_metadata_folders(metadata.location, properties):
            check_place(folder)
        check_values(properties, _COMMIT_PROPERTIES)
        schema = metadata.schema()
        check_writable(
            schemas.table_info(schema.fields, schema.schema_id, metadata.spec()), properties
        )


def _checked_parts(handle: Handle) -> tuple[object, ...]:
    """Returns all that `_check_definition` depends on. An ordinary commit changes none of it."""
    metadata = handle.metadata
    return (
        metadata.format_version,
        metadata.location,
        metadata.current_schema_id,
        metadata.default_spec_id,
        metadata.default_sort_order_id,
        _without_markers(metadata.properties),
    )


def _without_markers(properties: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in properties.items() if not key.startswith(MARKER_PREFIX)}


def can_take_delete_files(handle: Handle) -> bool:
    """Whether each of the table's data files can be given a position delete file."""
    is_version_2 = handle.metadata.format_version == 2
    return is_version_2 and not _has_forgotten_partitions(handle, ManifestContent.DATA)


def _has_forgotten_partitions(handle: Handle, content: ManifestContent) -> bool:
    """Whether such files lie in partitions by a column that none of the table's schemas has.

    Without the column's type, a manifest can only be written with null for those partitions, and
    delete files would no longer match their data files.
    """
    metadata = handle.metadata
    specs = metadata.partition_specs
    forgotten = {spec.spec_id for spec in specs if schema_for(spec, metadata) is None}
    return bool(forgotten) and any(
        manifest.partition_spec_id in forgotten for manifest in live_manifests(handle, content)
    )


def _has_equality_deletes(handle: Handle) -> bool:
    """Asks the manifests, unless the snapshot's optional totals say that there are none."""
    head = handle.current_snapshot()
    if head is None or (head.summary and head.summary["total-equality-deletes"] == "0"):
        return False
    return any(
        entry.data_file.content == DataFileContent.EQUALITY_DELETES
        for manifest in head.manifests(handle.io)
        if manifest.content == ManifestContent.DELETES
        for entry in manifest.fetch_manifest_entry(handle.io)
    )
