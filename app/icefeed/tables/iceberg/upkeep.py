"""The rules of an Iceberg table's upkeep that both engines keep."""

import time
from collections.abc import Sequence

from icefeed.logs import log
from icefeed.storage.files import canonical, is_in_table_bucket
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.table import Retention, Table

_DEFAULT_TARGET_BYTES = 512 * 1024**2
_DELETES_METADATA = "write.metadata.delete-after-commit.enabled"


def upkeep_properties(table: Table | None) -> dict[str, str]:
    """Only a table that exists shows its catalog's defaults, which stand: Nessie's other branches
    need the old files."""
    if table and not may_delete(table):
        log.info("Nothing of %s expires here: its catalog or owner sees to that.", table.name)
    elif table and _DELETES_METADATA not in table.properties():
        return {_DELETES_METADATA: "true"}
    return {}


def target_bytes(table: IcebergTable) -> int:
    return int(table.properties().get("write.target-file-size-bytes", _DEFAULT_TARGET_BYTES))


def may_delete(table: Table) -> bool:
    is_allowed = table.properties().get("gc.enabled", "true").lower() == "true"
    return is_allowed and not is_in_table_bucket(table.folders()[0])


def expiry_cutoff(times: Sequence[int], retention: Retention) -> int:
    """In milliseconds, as are the snapshots' sorted times."""
    cutoff = int((time.time() - retention.seconds) * 1000)
    return max(cutoff, times[-retention.snapshots]) if len(times) > retention.snapshots else cutoff


def own_folders(table: IcebergTable) -> list[str]:
    """A folder elsewhere may be shared with other tables."""
    home = canonical(table.location()).rstrip("/") + "/"
    return [f.rstrip("/") + "/" for f in table.folders() if canonical(f).startswith(home)]


def is_alone(table: IcebergTable, uuid: str, metadata_url: str) -> bool:
    """A renamed table stays in its folder, where a new one of its old name is then put."""
    if uuid != table.uuid:
        log.warning(
            "Orphan files of %s are not cleared, because its folder also holds another table, "
            "perhaps a renamed or dropped one: %s.",
            table.name,
            metadata_url,
        )
    return uuid == table.uuid
