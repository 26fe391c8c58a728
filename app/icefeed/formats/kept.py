"""Rejected records, read again from the text that the rejects table kept of them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from icefeed.formats.csv import CsvReader
from icefeed.formats.csv_header import Names
from icefeed.formats.csv_layout import HEAD_BYTES, find_layout
from icefeed.formats.csv_records import line_count
from icefeed.formats.json_lines import PART_OF_ANOTHER, parse_record
from icefeed.formats.json_split import NO_ARRAY
from icefeed.formats.plan import TYPED_FORMATS, Chunk, Findings, ReadPlan, Record, Reject
from icefeed.formats.typed_files import UNFIT_INT96, with_blobs
from icefeed.schema.text import Misfit

# Such a text may well fit the schema, but it is not the row that the file meant.
_NO_ROW = (PART_OF_ANOTHER.reason, NO_ARRAY, UNFIT_INT96)


@dataclass(frozen=True)
class Kept:
    """The rejects of one file that share a header. A zip's members may have several."""

    header: bytes | None
    rejects: Sequence[Reject]

    @property
    def size(self) -> int:
        return sum(len(reject.record.text) for reject in self.rejects)


def kept_chunks(
    kept: Kept, plan: ReadPlan, from_path: Collection[str], found: Findings
) -> Iterator[Chunk]:
    found.header = kept.header
    if plan.options.format == "csv":
        return _of_csv(kept, plan, from_path, found)
    return _of_json(kept.rejects, plan.options.format in TYPED_FORMATS)


def _of_json(rejects: Sequence[Reject], is_typed: bool) -> Iterator[Chunk]:
    rows: list[dict[str, Any]] = []
    records, refused = [], []
    for reject in rejects:
        if reject.misfit.reason.startswith(_NO_ROW):
            refused.append(reject)
            continue
        try:
            row = parse_record(reject.record.text)
        except Misfit as misfit:
            refused.append(Reject(reject.record, misfit))
        else:
            rows.append(with_blobs(row) if is_typed else row)
            records.append(reject.record)
    yield Chunk.of_rows(rows, records.__getitem__, refused)


def _of_csv(
    kept: Kept, plan: ReadPlan, from_path: Collection[str], found: Findings
) -> Iterator[Chunk]:
    has_header = kept.header is not None
    options = replace(plan.options, header=has_header, skip_rows=0, trailer=None, is_excerpt=True)
    top = b"" if kept.header is None else kept.header + b"\n"
    head = (top + b"\n".join(reject.record.text for reject in kept.rejects))[:HEAD_BYTES]
    dialect = find_layout(head, options, Names(plan.read_schema, frozenset(from_path))).dialect

    # A quote that one line leaves open must not be closed by a line from elsewhere in the file.
    originals: dict[int, Record] = {}
    line, ill_quoted = 1 + line_count(top), []
    for reject in kept.rejects:
        if dialect.record.fullmatch(text := reject.record.text + b"\n"):
            originals[line] = reject.record
            line += line_count(text)
        else:
            ill_quoted.append(reject)
    yield Chunk.of_refused(ill_quoted)

    options = replace(
        options, delimiter=dialect.delimiter, quote=dialect.quote, escape=dialect.escape
    )
    reader = CsvReader(options, plan.read_schema, plan.policy.new_fields != "ignore")
    text = top + b"".join(record.text + b"\n" for record in originals.values())
    for chunk in reader.chunks(iter([text]), from_path, found):
        yield _renumbered(chunk, originals)


def _renumbered(chunk: Chunk, originals: dict[int, Record]) -> Chunk:
    return replace(
        chunk,
        record=lambda position: originals[chunk.record(position).line],
        refused=[Reject(originals[one.record.line], one.misfit) for one in chunk.refused],
    )
