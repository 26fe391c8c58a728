"""Fills the columns of icefeed's own that say which file a row came from, and when."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from icefeed.schema.own_columns import LOADED_AT, SOURCE_FILE, SOURCE_MODIFIED_AT
from icefeed.schema.types import Field
from icefeed.storage.files import SourceFile, escape_surrogates


@dataclass(frozen=True)
class Stamper:
    """Stamps the rows of one batch."""

    columns: tuple[Field, ...]
    now_micros: int
    time_micros: int | None
    """The time of the delivery, if the batch is one. It counts in place of each file's own."""

    def stamp(
        self, rows: pa.RecordBatch, files: Sequence[SourceFile], counts: Sequence[int]
    ) -> pa.RecordBatch:
        """Returns the rows with their stamps. They are those of each file in turn, so many each."""
        if not self.columns:
            return rows
        file_of_row = np.repeat(np.arange(len(files)), counts)
        stamps: dict[Field, list[str] | list[int]] = {
            SOURCE_FILE: [escape_surrogates(file.url) for file in files],
            LOADED_AT: [self.now_micros] * len(files),
            # A file dated in the future must not outrank all that follow it.
            SOURCE_MODIFIED_AT: [
                self.time_micros or min(file.modified_micros, self.now_micros) for file in files
            ],
        }
        for column in self.columns:
            index = rows.schema.get_field_index(column.name)
            field = rows.schema.field(index)
            values = pa.array(stamps[column], field.type).take(file_of_row)
            rows = rows.set_column(index, field, values)
        return rows
