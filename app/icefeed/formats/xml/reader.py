"""Reads the rows of an XML file into chunks."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from icefeed.formats.bytes.compression import FileMember
from icefeed.formats.plan import Chunk, Detected, Findings, FormatOptions, Record, Reject
from icefeed.formats.xml import events
from icefeed.formats.xml.names import FROM_ROOT, ElementNames, SchemaNode
from icefeed.formats.xml.outside_values import SEPARATOR, WaitingRows, read_outside_values
from icefeed.formats.xml.rows import RowElement, RowFinder
from icefeed.formats.xml.values import ElementConverter
from icefeed.schema.causes import BadRow
from icefeed.schema.types import Struct


class XmlReader:
    """Reads `format: xml`, in which each element that `xml.row_tag` names is a row."""

    def __init__(self, options: FormatOptions, schema: Struct | None = None) -> None:
        self._options = options
        self._has_schema = schema is not None
        self._row_schema = SchemaNode.for_row(schema) if schema else SchemaNode()
        fields = schema.with_sources if schema else ()
        sources = {source for field in fields for source in field.sources}
        self._outside_sources = sorted(source for source in sources if source.startswith(FROM_ROOT))

    def chunks(
        self,
        member: FileMember,
        from_path: Collection[str],
        findings: Findings,
        most_steps: int | None = None,
    ) -> Iterator[Chunk]:
        """Reads a file or, with `most_steps`, only so many times `events.STEP_BYTES` of it."""
        names = ElementNames(self._row_schema)
        sources = self._outside_sources
        with ExitStack() as files:
            waiting = WaitingRows(sources, files) if sources else None
            finder = RowFinder(self._options.row_tag or "", sources, waiting)
            steps = islice(events.event_steps(member, self._options.encoding, findings), most_steps)
            for rows in finder.rows(steps):
                if rows:
                    yield self._chunk(rows, names)
            finder.surroundings.end_all()
            if waiting:
                for rows in _parsed_in_groups(waiting.records()):
                    yield self._chunk(rows, names)
        finder.report(findings)
        if snapshot := names.snapshot():
            findings.detect(names=snapshot)

    def parse_rejects(
        self,
        records: list[Record],
        detected: Detected,
        from_path: Collection[str],
        findings: Findings,
    ) -> Chunk:
        """Reads rejects again, with the names that their file's load had learnt."""
        names = ElementNames(self._row_schema)
        names.restore(detected.get("names", []))
        return self._chunk(list(map(_parsed, records)), names)

    def _chunk(self, rows: list[RowElement], names: ElementNames) -> Chunk:
        chunk = self._convert(rows, names)
        while names.has_changed:  # A later row has shown what a name in an earlier one means.
            chunk = self._convert(rows, names)
        names.chunk += 1
        return chunk

    def _convert(self, rows: list[RowElement], names: ElementNames) -> Chunk:
        names.has_changed = False
        converter = ElementConverter(names, self._has_schema)
        sources = self._outside_sources
        outside_by_text: dict[bytes, dict[str, Any]] = {}  # Many rows share theirs.
        records = []
        converted = []
        refused = []
        for record, element in rows:
            try:
                row = converter.row(element)
                if sources:
                    text = record.text.partition(SEPARATOR)[2]
                    if text not in outside_by_text:
                        outside_by_text[text] = read_outside_values(text, sources, names, converter)
                    row.update(outside_by_text[text])
            except BadRow as cause:
                refused.append(Reject(record, cause))
            else:
                converted.append(row)
                records.append(record)
        return Chunk.from_rows(converted, records.__getitem__, refused)


def _parsed(record: Record) -> RowElement:
    return record, events.parse_element(record.text.partition(SEPARATOR)[0])


def _parsed_in_groups(records: Iterable[Record]) -> Iterator[list[RowElement]]:
    rows: list[RowElement] = []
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
