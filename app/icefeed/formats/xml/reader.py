"""Reads the rows of an XML file into chunks."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from icefeed.formats.bytes.compression import FileMember
from icefeed.formats.plan import Chunk, Detected, Findings, FormatOptions, Record, Reject
from icefeed.formats.xml import events
from icefeed.formats.xml.above import SEPARATOR, WaitingRows, values_above
from icefeed.formats.xml.names import ABOVE, ElementNames, Wanted
from icefeed.formats.xml.rows import Row, RowFinder
from icefeed.formats.xml.values import Values
from icefeed.schema.text import BadRow
from icefeed.schema.types import Struct


class XmlReader:
    def __init__(self, options: FormatOptions, schema: Struct | None = None) -> None:
        self._options = options
        self._has_schema = schema is not None
        self._wanted = Wanted.of(schema) if schema else Wanted()
        sources = (
            one for field in (schema.with_sources if schema else ()) for one in field.sources
        )
        self._sources = sorted({one for one in sources if one.startswith(ABOVE)})

    def chunks(
        self,
        member: FileMember,
        from_path: Collection[str],
        found: Findings,
        most_steps: int | None = None,
    ) -> Iterator[Chunk]:
        """With `most_steps`, only the start of the file is read."""
        names = ElementNames(self._wanted)
        with ExitStack() as files:
            waiting = WaitingRows(self._sources, files) if self._sources else None
            finder = RowFinder(self._options.row_tag or "", self._sources, waiting)
            steps = islice(events.steps(member, self._options.encoding, found), most_steps)
            for rows in finder.rows(steps):
                if rows:
                    yield self._chunk(rows, names)
            finder.stop()
            for rows in _parsed_in_groups(waiting.records()) if waiting else ():
                yield self._chunk(rows, names)
        finder.report(found)
        if learnt := names.learnt():
            found.detect(names=learnt)

    def again(
        self, records: list[Record], detected: Detected, from_path: Collection[str], found: Findings
    ) -> Chunk:
        names = ElementNames(self._wanted)
        names.learn(detected.get("names", []))
        return self._chunk(list(map(_parsed, records)), names)

    def _chunk(self, rows: list[Row], names: ElementNames) -> Chunk:
        chunk = self._converted(rows, names)
        while names.has_changed:  # A later row has shown what a name in an earlier one means.
            chunk = self._converted(rows, names)
        names.chunk += 1
        return chunk

    def _converted(self, rows: list[Row], names: ElementNames) -> Chunk:
        names.has_changed = False
        values = Values(names, self._has_schema)
        above: dict[bytes, dict[str, Any]] = {}
        records, converted, refused = [], [], []
        for record, element in rows:
            try:
                row = values.row(element)
                if self._sources:
                    text = record.text.partition(SEPARATOR)[2]
                    if text not in above:
                        above[text] = values_above(text, self._sources, names, values)
                    row.update(above[text])
            except BadRow as cause:
                refused.append(Reject(record, cause))
            else:
                converted.append(row)
                records.append(record)
        return Chunk.of_rows(converted, records.__getitem__, refused)


def _parsed(record: Record) -> Row:
    return record, events.parsed(record.text.partition(SEPARATOR)[0])


def _parsed_in_groups(records: Iterable[Record]) -> Iterator[list[Row]]:
    rows: list[Row] = []
    size = 0
    for record in records:
        rows.append(_parsed(record))
        size += len(record.text)
        if size >= events.STEP_BYTES:
            yield rows
            rows = []
            size = 0
    if rows:
        yield rows
