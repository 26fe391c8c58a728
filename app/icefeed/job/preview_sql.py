"""A preview's records through the config's transform, which takes Spark."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema

from icefeed.config.settings import Settings
from icefeed.formats.reader import Piece
from icefeed.job.preview import Preview
from icefeed.job.session import Session
from icefeed.job.shaping import Shaping
from icefeed.job.vetter import Refused, Vetter
from icefeed.schema.own_columns import SOURCE_MODIFIED_AT
from icefeed.schema.types import plain_arrow
from icefeed.staging.positions import POSITION, Refusal
from icefeed.staging.tasks import ranked
from icefeed.storage.files import SourceFile
from icefeed.tables.frames import with_columns_of
from icefeed.tables.jvm import translated
from icefeed.tables.sql import quoted

# They pass through this process.
_MOST_BYTES = 64 * 1024**2


class SqlPreview:
    def __init__(self, records: Preview, settings: Settings, session: Session) -> None:
        self._records = records
        self._spark = session.spark
        catalog = session.catalog(settings)
        table = catalog.find(settings.destination.table)
        self._shaping = shaping = Shaping(settings, catalog, table)
        self._vetter = Vetter(shaping, catalog.sql, records.source.zone)
        present = table.shape().schema if table else None
        self._table = shaping.planned(present, records.schema)
        reading = shaping.reading(shaping.source_schema(self._table, records.schema))
        self._plan = records.source.plan(reading.schema, reading.unstored)
        self.columns = [f.name for f in self._table.fields if f.name != SOURCE_MODIFIED_AT.name]

    def batches(self, limit: int | None) -> Iterator[pa.RecordBatch]:
        for files in self._groups(one_by_one=limit is not None):
            with translated("run the config's SQL"):
                rows = self._rows(ranked(list(map(Piece, files))), limit)
            yield from rows.to_batches()
            if (limit := None if limit is None else limit - rows.num_rows) == 0:
                return

    def _groups(self, one_by_one: bool) -> Iterator[list[SourceFile]]:
        group: list[SourceFile] = []
        size = 0
        for file in self._records.files:
            group.append(file)
            if one_by_one or (size := size + file.size) >= _MOST_BYTES:
                yield group
                group, size = [], 0
        yield from filter(None, [group])

    def _rows(self, pieces: Sequence[Piece], limit: int | None) -> pa.Table:
        schema = pa.schema(plain_arrow(self._plan.schema)).append(pa.field(POSITION, pa.int64()))
        refusals: list[Refusal] = []
        while True:
            reads = [self._records.read(piece, self._plan, refusals) for piece in pieces]
            batches = (batch.cast(schema) for read in reads for batch in read.batches())
            records = self._spark.createDataFrame(
                pa.Table.from_batches(batches, schema),
                from_arrow_schema(schema, prefer_timestamp_ntz=True),
            ).localCheckpoint()  # Or the optimiser would run the SQL, and raise in planning.
            try:
                with ExitStack() as until:
                    rows = self._vetter.transformed(records, self._plan.schema, until)
                    rows = self._vetter.typed(rows, self._table).orderBy(POSITION)
                    rows = with_columns_of(self._table, rows).select(*map(quoted, self.columns))
                    found = (rows if limit is None else rows.limit(limit)).toArrow()
            except Refused as refused:
                refusals += refused.refusals
            else:
                for read in reads:
                    self._records.report(read)
                return found
