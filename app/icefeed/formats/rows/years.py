"""Gives times that are written without a year, as syslog's are, the year of their file."""

from collections.abc import Mapping
from datetime import datetime

import pyarrow as pa

from icefeed.formats.notes import NoteKind
from icefeed.formats.plan import Findings
from icefeed.schema.times import lacks_year, micros_to_datetime, with_likely_year
from icefeed.schema.types import Field


def with_years(
    batch: pa.RecordBatch, fields: Mapping[str, Field], findings: Findings
) -> pa.RecordBatch:
    """Applies `with_year` to each column whose field's format has no year, and notes that."""
    for position, name in enumerate(batch.schema.names):
        if name in fields and lacks_year(fields[name].format):
            written = micros_to_datetime(findings.file.modified_micros)
            batch = batch.set_column(position, name, with_year(batch[name], fields[name], written))
            findings.note(NoteKind.YEAR_OF_FILE, f"{written:%Y-%m-%d}, for {name}")
    return batch


def with_year(text: pa.Array, field: Field, written: datetime) -> pa.Array:
    """Spells each time in ISO 8601 with its likely year, if the field's format has no year."""
    if not (field.format and lacks_year(field.format)):
        return text
    distinct = text.dictionary_encode()
    times = [
        with_likely_year(value, field.format, written) for value in distinct.dictionary.to_pylist()
    ]
    return pa.array(times, pa.string()).take(distinct.indices)
