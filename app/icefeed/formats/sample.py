"""The first records of some files, for inference."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats import streams
from icefeed.formats.csv import csv_blocks
from icefeed.formats.csv_header import decoded
from icefeed.formats.json_lines import only_json_lines, parse_record
from icefeed.formats.plan import FormatOptions
from icefeed.formats.reader import folder_values
from icefeed.logs import log
from icefeed.schema.infer import Cell, infer_schema, infer_type
from icefeed.schema.records import Misfit
from icefeed.schema.types import STRING, Struct
from icefeed.storage.access import AwsAccess
from icefeed.storage.files import SourceFile
from icefeed.storage.store import store_for

SAMPLED_FILES = 50
SAMPLED_RECORDS = 100_000


def sample_schema(
    files: Sequence[SourceFile], access: AwsAccess, options: FormatOptions, root: str
) -> Struct | None:
    """From files spread evenly over the list; None when they hold no record."""
    candidates = [file for file in files if file.size]
    count = min(len(candidates), SAMPLED_FILES)
    records: list[dict[str, Any]] = []
    for index in range(count):
        file = candidates[index * (len(candidates) - 1) // max(count - 1, 1)]
        folders = {k: v and Cell(v) for k, v in folder_values(file.url, root).items()}
        try:
            with store_for(file.url, access).open(file) as stream:
                blocks = streams.text_blocks(stream)
                rows = _csv(blocks, options) if options.format == "csv" else _json(blocks)
                records += [row | folders for row in islice(rows, SAMPLED_RECORDS // count)]
        except (BrokenFile, FileGone) as error:
            log.warning("%s is left out of the sample: %s.", file.url, error)
    schema = infer_schema(records)
    return schema if schema.fields else None


def sniff_format(files: Sequence[SourceFile], access: AwsAccess) -> str:
    """By the first file that has text."""
    for file in files[:SAMPLED_FILES]:
        try:
            with store_for(file.url, access).open(file) as stream:
                head = next(streams.text_blocks(stream), b"").lstrip()
        except (BrokenFile, FileGone):
            continue  # Sampling says so.
        if head:
            return "json" if head.startswith((b"{", b"[")) else "csv"
    return "csv"


def _json(blocks: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    for block in only_json_lines(streams.whole_lines(blocks)):
        for line in block.split(b"\n"):
            try:
                yield parse_record(line)
            except Misfit:
                continue  # The load rejects it, with the reason.


def _csv(blocks: Iterator[bytes], options: FormatOptions) -> Iterator[dict[str, Any]]:
    rows = (
        block.dialect.cells(record.text)
        for block in csv_blocks(blocks, options, Struct(()))
        for record in block.records
    )
    first = next(rows, None)
    if first is None:
        return
    has_header = options.header
    if has_header is None:
        has_header = all(infer_type([cell]) == STRING for cell in _values(first))
    if has_header:
        names = decoded(first)
        yield dict.fromkeys(names)
    else:
        names = [f"_c{position}" for position in range(len(first))]
        yield dict(zip(names, _values(first), strict=True))
    yield from (dict(zip(names, _values(r), strict=True)) for r in rows if len(r) == len(names))


def _values(cells: list[bytes]) -> list[Cell | None]:
    return [Cell(cell.decode(errors="replace")) if cell else None for cell in cells]
