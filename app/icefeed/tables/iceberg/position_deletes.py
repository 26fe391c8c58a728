"""Writes the position delete files of a merge, on the workers of either engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from icefeed.schema.types import BIGINT, STRING, Field, Struct, arrow_schema
from icefeed.tables.iceberg.reading import TableFile
from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import DataFile, TableWriter

# Iceberg's specification gives these names and ids to the columns of a position delete file.
_FILE_PATH = Field("file_path", STRING, required=True, id=2147483546)
_POSITION = Field("pos", BIGINT, required=True, id=2147483545)
_POSITIONS_A_PAGE = 2**16
# The table's other properties are meant for its own columns and the size of its data files.
_PROPERTIES_OF_DELETE_FILES = ("write.parquet.compression-", "write.object-storage.")

OwnDeletes = Mapping[str, frozenset[TableFile]]
"""By the URL of a data file, the delete files that list no other file's positions."""


@dataclass
class WrittenChange:
    """The files that workers have written for a merge on read."""

    files: list[DataFile] = field(default_factory=list)
    deletes: list[tuple[str, DataFile]] = field(default_factory=list)
    """The position delete files, each after the URL of its data file."""
    folded: set[str] = field(default_factory=set)
    """The URLs of the data files whose new delete files take the place of their `OwnDeletes`."""

    def urls(self) -> list[str]:
        return [file.url for file in self.files] + [file.url for _, file in self.deletes]


def write_position_deletes(table: TableLayout, url: str, positions: np.ndarray) -> list[DataFile]:
    """Writes the delete files for these sorted positions of the table's data file at `url`."""
    layout = _layout_of_delete_files(table)
    schema = arrow_schema(layout.schema)
    urls = pa.repeat(url, min(len(positions), _POSITIONS_A_PAGE))
    with TableWriter(layout) as writer:
        for start in range(0, len(positions), _POSITIONS_A_PAGE):
            page = positions[start : start + _POSITIONS_A_PAGE]
            writer.write(pa.record_batch([urls[: len(page)], page], schema=schema))
    return writer.files


def _layout_of_delete_files(layout: TableLayout) -> TableLayout:
    """Returns how a table's delete files are written. Their partition is only in the manifest."""
    properties = layout.properties
    columns = (_FILE_PATH, _POSITION)
    return replace(
        layout,
        schema=Struct(columns),
        partitions=(),
        properties={
            k: v for k, v in properties.items() if k.startswith(_PROPERTIES_OF_DELETE_FILES)
        },
        # By its whole bounds, readers know which data file a delete file is for.
        metrics_modes={column.id or 0: "full" for column in columns},
        tag=f"{layout.tag}-deletes",
    )
