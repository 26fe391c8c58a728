"""All that an executor must know to write a table's data files."""

import secrets
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from icefeed.schema.types import Struct
from icefeed.storage.store import Store


@dataclass(frozen=True)
class PartitionField:
    """One field of a table's partition spec."""

    name: str
    source_id: int
    transform: str
    width: int | None = None


@dataclass(frozen=True)
class TableLayout:
    """Where a table's new files go, and what they must look like."""

    schema: Struct
    spec_id: int
    partitions: tuple[PartitionField, ...]
    properties: Mapping[str, str]
    metrics_modes: Mapping[int, str]
    data_prefix: str
    store: Store
    context: str = ""
    """Below hashed folders that several tables share, it tells whose a file is."""
    tag: str = ""
    """It ends each file's name, and tells the sweep that the file was written for this table."""

    def number(self, key: str, default: int) -> int:
        return int(self.properties.get(key, default))

    def flag(self, key: str, default: bool) -> bool:
        return self.properties.get(key, str(default)).lower() == "true"

    def new_url(self, partition_folders: str = "", suffix: str = ".parquet") -> str:
        """A name that no other attempt can have."""
        prefix = self.data_prefix
        if self.flag("write.object-storage.enabled", False):
            bits = f"{secrets.randbits(20):020b}"
            prefix = f"{prefix}{bits[:4]}/{bits[4:8]}/{bits[8:12]}/{bits[12:]}/{self.context}"
            if not self.flag("write.object-storage.partitioned-paths", True):
                partition_folders = ""
        return f"{prefix}{partition_folders}{uuid.uuid4()}{self.tag}{suffix}"
