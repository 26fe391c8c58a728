"""What a worker must know to write a table's data files."""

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
    """The part of a path that names the table, below hashed folders that several tables share."""
    tag: str = ""
    """The ending of each file's name, which tells the sweep that it was written for this table."""

    def int_property(self, key: str, default: int) -> int:
        return int(self.properties.get(key, default))

    def bool_property(self, key: str, default: bool) -> bool:
        return self.properties.get(key, str(default)).lower() == "true"

    def new_url(self, partition_folders: str = "", suffix: str = ".parquet") -> str:
        """Returns the URL for a new data file, which no other attempt can have."""
        prefix = self.data_prefix
        if self.bool_property("write.object-storage.enabled", default=False):
            bits = f"{secrets.randbits(20):020b}"
            prefix = f"{prefix}{bits[:4]}/{bits[4:8]}/{bits[8:12]}/{bits[12:]}/{self.context}"
            if not self.bool_property("write.object-storage.partitioned-paths", default=True):
                partition_folders = ""
        return f"{prefix}{partition_folders}{uuid.uuid4()}{self.tag}{suffix}"
