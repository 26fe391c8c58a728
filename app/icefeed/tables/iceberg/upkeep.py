"""The rules of an Iceberg table's upkeep that both engines keep."""

import time
from collections.abc import Sequence

from icefeed.logs import log
from icefeed.storage.files import canonical
from icefeed.tables.iceberg.table import IcebergTable
from icefeed.tables.table import Retention

_DEFAULT_TARGET_BYTES = 512 * 1024**2

UPKEEP_PROPERTIES = {"write.metadata.delete-after-commit.enabled": "true"}


def target_bytes(table: IcebergTable) -> int:
    return int(table.properties().get("write.target-file-size-bytes", _DEFAULT_TARGET_BYTES))


def may_delete(table: IcebergTable) -> bool:
    return table.properties().get("gc.enabled", "true").lower() == "true"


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
