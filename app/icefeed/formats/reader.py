"""One file, or a range of one, as rows of the table's schema and rejects."""

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa

from icefeed.formats import streams
from icefeed.formats.csv import csv_chunks
from icefeed.formats.json_lines import JsonReader, only_json_lines
from icefeed.formats.plan import Chunk, Findings, ReadPlan, Reject
from icefeed.schema.conform import conform
from icefeed.storage.files import SourceFile, storable
from icefeed.storage.store import Readable

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Piece:
    """A file, or the lines of a plain JSON Lines file that begin in [start, end)."""

    file: SourceFile
    start: int = 0
    end: int | None = None
    first_line: int = 1

    @property
    def offset(self) -> int:
        """Where to open the file: the byte before `start` tells whether a line begins there."""
        return max(self.start - 1, 0)

    @property
    def size(self) -> int:
        return (self.file.size if self.end is None else self.end) - self.start


@dataclass(frozen=True)
class Part:
    rows: pa.RecordBatch
    rejects: list[Reject]


def folder_values(url: str, root: str) -> dict[str, str | None]:
    """What the `key=value` folders below the root say, unescaped as Spark does."""
    folders = storable(url.removeprefix(root)).split("/")[:-1]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(k): None if v in ("", _HIVE_NULL) else unquote(v) for k, v in pairs}


class Reader:
    def __init__(self, plan: ReadPlan) -> None:
        self._plan = plan
        self._json = JsonReader(plan.schema)

    def parts(self, piece: Piece, stream: Readable, found: Findings) -> Iterator[Part]:
        """Raises BrokenFile, perhaps after some parts. `stream` stands at the piece's offset."""
        plan = self._plan
        constants = {
            field.name: value
            for name, value in folder_values(piece.file.url, plan.root).items()
            if (field := plan.schema.find(name))
        }
        found.present_fields.update(constants)
        for chunk in self._chunks(piece, stream, set(constants), found):
            result = conform(chunk.batch, plan.schema, plan.zone, constants)
            found.unknown_fields.update(result.unknown_fields)
            rejects = list(chunk.refused)
            if result.misfits:
                records = chunk.records(list(result.misfits))
                rejects.extend(map(Reject, records, result.misfits.values()))
            yield Part(result.rows, sorted(rejects, key=lambda reject: reject.record.line))

    def _chunks(
        self, piece: Piece, stream: Readable, from_path: set[str], found: Findings
    ) -> Iterator[Chunk]:
        plan = self._plan
        if plan.options.format == "csv":
            blocks = streams.text_blocks(stream)
            return csv_chunks(blocks, plan.options, plan.schema, from_path, found)
        if piece.end is None:
            blocks = streams.whole_lines(streams.text_blocks(stream))
        else:
            blocks = streams.lines_of_range(stream, piece.start, piece.end)
        if piece.start == 0:
            blocks = only_json_lines(blocks)
        return self._json.chunks(blocks, piece.first_line, found)
