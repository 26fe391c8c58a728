"""Reads rejected records again, for `retry`, in the way that their file was read."""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.compression import FileMember, members
from icefeed.formats.bytes.encodings import UTF_8, redecoded
from icefeed.formats.bytes.streams import line_count
from icefeed.formats.chunks import FRAMING_OPTIONS, OTHER_FRAMING_OPTIONS, Parser
from icefeed.formats.csv.dialect import STAND_IN, Dialect, with_stand_in
from icefeed.formats.csv.head import HEAD_BYTES
from icefeed.formats.csv.header import SchemaNames, columns_by_name, columns_by_position
from icefeed.formats.csv.layout import CsvLayout, configured_dialect, find_layout
from icefeed.formats.csv.reader import CsvReader
from icefeed.formats.csv.records import RecordBlock, unreadable_line_cause
from icefeed.formats.json.lines import parse_record
from icefeed.formats.plan import (
    CELL_FORMATS,
    TYPED_FORMATS,
    Chunk,
    Detected,
    Findings,
    FormatOptions,
    ReadPlan,
    Record,
    Reject,
)
from icefeed.formats.rows.not_rows import (
    MOST_FOOTER_ROWS,
    TOTAL,
    RowsAbove,
    count_total_rows,
    may_have_non_rows,
)
from icefeed.formats.typed_files import untagged
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Readable

# Such a text may well fit the schema, but it is not the row that the file meant.
_NEVER_A_ROW = (RejectCode.FRAGMENT, RejectCode.MISREAD, RejectCode.NOT_A_ROW)
# These were refused before they had cells, so nothing has looked whether they are a total.
_WITHOUT_CELLS = (RejectCode.CELL_COUNT, RejectCode.ENCODING, RejectCode.QUOTE)
_TRAILER = BadRow(
    None,
    "it matches source.file.csv.trailer, which was set after its file was loaded; if it is data, "
    "run `icefeed rebuild`",
    RejectCode.NOT_A_ROW,
)
_DIALECT_MARKS = ("delimiter", "quote", "escape")


@dataclass(frozen=True)
class StoredRejects:
    """The rejects of one file, or of one member of an archive."""

    member: str | None
    header: bytes | None
    detected: Detected | None
    """How the file was read. None if a ledger of format 1 recorded the file."""
    rejects: Sequence[Reject]
    textless: Sequence[tuple[int, bytes]] = ()
    """The line and the key of each further reject, whose text is only in the file."""
    rejected_micros: int = 0
    """When they were rejected, in microseconds since 1970."""

    @property
    def archive_member(self) -> str | None:
        """The archive's member that holds them. `member` may be a sheet within that."""
        return (self.detected or {}).get("within", self.member)

    @property
    def size(self) -> int:
        return sum(len(reject.record.text) for reject in self.rejects)


def recover_texts(
    all_stored: Sequence[StoredRejects],
    stream: Readable,
    plan: ReadPlan,
    from_path: Collection[str],
    file: SourceFile,
) -> Iterator[StoredRejects]:
    """Yields the stored rejects, and reads from the file any whose text was not kept."""
    by_member: dict[str | None, list[StoredRejects]] = {}
    for stored in all_stored:
        if stored.textless:
            by_member.setdefault(stored.archive_member, []).append(stored)
        else:
            yield stored
    if not by_member:
        return
    for member in members(stream, plan.options, Findings(file=file)):
        group = by_member.pop(member.name, None)
        if group:
            yield from _recover_from_member(member, group, plan, from_path, file)
    if by_member:
        raise BrokenFile(
            "its rejects are in a member that is now passed over; use `icefeed reload`"
        )


def _recover_from_member(
    member: FileMember,
    group: Sequence[StoredRejects],
    plan: ReadPlan,
    from_path: Collection[str],
    file: SourceFile,
) -> Iterator[StoredRejects]:
    """Yields the rejects of one member, or of its sheets, with their text."""
    detected = group[0].detected or {}
    as_first_read: Detected = {
        key: detected.get(key) for key in (*_DIALECT_MARKS, *FRAMING_OPTIONS, "encoding")
    }
    as_first_read |= {key: detected[key] for key in OTHER_FRAMING_OPTIONS if key in detected}
    parser = Parser(replace(plan.options, **as_first_read), plan.read_schema, keeps_unknown=True)
    wanted = {stored.member: Counter(stored.textless) for stored in group}
    rejects = {stored.member: list(stored.rejects) for stored in group}
    headers = {}
    findings = Findings(file=file, member=member.name)
    for name, chunks in groupby(
        parser.chunks(member, from_path, findings), lambda _: findings.member
    ):
        if name in wanted:
            headers[name] = findings.header
            rejects[name] += _wanted_records(chunks, wanted[name])
    if any(left.total() for left in wanted.values()):
        raise BrokenFile(
            "its rejects are not found in it, as the config now cuts it into other "
            "records; use `icefeed reload`"
        )
    for stored in group:
        in_order = sorted(rejects[stored.member], key=lambda reject: reject.record.line)
        yield replace(stored, header=headers[stored.member], rejects=in_order, textless=())


def stored_chunks(
    stored: StoredRejects,
    parser: Parser,
    plan: ReadPlan,
    from_path: Collection[str],
    findings: Findings,
) -> Iterator[Chunk]:
    """Parses rejects that have their text. Those that can never be rows stay refused."""
    findings.header = stored.header
    yield Chunk.from_rejects([r for r in stored.rejects if r.cause.code in _NEVER_A_ROW])
    rejects = [r for r in stored.rejects if r.cause.code not in _NEVER_A_ROW]
    if plan.options.format in TYPED_FORMATS:
        chunk = _typed_chunk([reject.record for reject in rejects])
        names = {name for position in range(chunk.length) for name in chunk.values(position)}
        schema = plan.read_schema
        findings.present_fields |= {schema.field_for(n).name for n in names if schema.reads(n)}
        yield chunk
    elif _was_read_as(plan.options.format, stored.detected or {}):
        yield from _text_chunks(stored, rejects, parser, plan.options, from_path, findings)
    else:
        yield Chunk.from_rejects(rejects)  # Their text is that of another format.


def _was_read_as(format_: str, detected: Detected) -> bool:
    """Whether a text file may have been read in this format. CSV and JSON are not recorded."""
    if "format" in detected:
        return bool(detected["format"] == format_)
    return format_ in ("csv", "json")


def _text_chunks(
    stored: StoredRejects,
    rejects: Sequence[Reject],
    parser: Parser,
    options: FormatOptions,
    from_path: Collection[str],
    findings: Findings,
) -> Iterator[Chunk]:
    """Parses the rejects of a file that is not typed."""
    detected = stored.detected or {}
    rejects, originals = _respelled_for_parsing(rejects, detected.get("encoding", UTF_8), options)
    is_trailer_new = options.trailer and options.trailer != detected.get("trailer")
    if is_trailer_new and options.format in CELL_FORMATS:
        trailer = _trailer_among([reject.record for reject in rejects], options)
        yield Chunk.from_rejects([Reject(originals[record], _TRAILER) for record in trailer])
        rejects = [reject for reject in rejects if reject.record not in trailer]

    if options.format == "json":
        chunks = parser.json_reader.parse_rejects(rejects)
    elif options.format == "csv":
        if stored.header:
            stored = replace(stored, header=with_stand_in(stored.header, options.long_delimiter))
        reader = parser.csv_reader(detected)
        chunks = _csv_chunks(stored, rejects, reader, options, from_path, findings)
    else:
        records = [reject.record for reject in rejects]
        chunks = iter([parser.format_reader.parse_rejects(records, detected, from_path, findings)])

    may_have_total = options.format in CELL_FORMATS and options.trailer is None
    is_declared = "columns" in detected
    if may_have_total and may_have_non_rows(options) and not is_declared:
        unseen = {reject.record.line for reject in rejects if reject.cause.code in _WITHOUT_CELLS}
        chunks = (_without_total(chunk, unseen) for chunk in chunks)
    # A record that is rejected again stays as its file has it.
    for chunk in chunks:
        yield chunk.with_records(lambda record: originals.get(record, record))


def _respelled_for_parsing(
    rejects: Sequence[Reject], read_as: str, options: FormatOptions
) -> tuple[list[Reject], dict[Record, Record]]:
    """Applies the configured encoding to the rejects, and the stand-in for a long delimiter.

    Returns them, and the original of each of their records.
    """
    respelled = []
    originals = {}
    for reject in rejects:
        text = redecoded(reject.record.text, read_as, options.encoding)
        record = Record(reject.record.line, with_stand_in(text, options.long_delimiter))
        respelled.append(replace(reject, record=record))
        originals[record] = reject.record
    return respelled, originals


def _trailer_among(records: Sequence[Record], options: FormatOptions) -> list[Record]:
    """Returns the last record that matches `csv.trailer`, and those of a footer below it."""
    last = sorted(records, key=lambda record: record.line)[-1 - MOST_FOOTER_ROWS :]
    for start in reversed(last):
        text = start.text.decode(errors="replace")
        if options.format == "xlsx":
            text = " ".join(str(cell) for cell in json.loads(text) if cell is not None)
        elif options.long_delimiter:
            text = text.replace(STAND_IN, options.long_delimiter.decode())
        if last[-1].line - start.line > MOST_FOOTER_ROWS:
            break
        if re.match(options.trailer or "", text):
            return last[last.index(start) :]
    return []


def _without_total(chunk: Chunk, unseen_lines: Collection[int]) -> Chunk:
    """Refuses a total at the chunk's end, unless its file's load has already judged that line."""
    last = range(chunk.length)[-1 - MOST_FOOTER_ROWS :]
    if not (last and chunk.line(last[-1]) in unseen_lines):
        return chunk
    rows = [chunk.values(position) for position in last]
    columns = {name: pa.array([row[name] for row in rows], pa.string()) for name in rows[0]}
    length = chunk.length - count_total_rows(columns, RowsAbove.SOME)
    totals = [Reject(chunk.record(position), TOTAL) for position in range(length, chunk.length)]
    batch = None if chunk.batch is None else chunk.batch.slice(0, length)
    return replace(chunk, length=length, batch=batch, refused=[*chunk.refused, *totals])


def _wanted_records(
    chunks: Iterator[Chunk], wanted: Counter[tuple[int, bytes]]
) -> Iterator[Reject]:
    """Yields the records with the wanted lines and keys, and counts each off in `wanted`."""
    lines = sorted({line for line, _ in wanted})
    unknown = BadRow(None, "it was rejected before", RejectCode.BAD_VALUE)
    for chunk in chunks:
        candidates = list(chunk.refused)
        if chunk.length:
            first = chunk.line(0)
            last = chunk.line(chunk.length - 1)
            position = 0
            for line in lines[bisect_left(lines, first) : bisect_left(lines, last + 1)]:
                position = bisect_left(range(chunk.length), line, position, key=chunk.line)
                while position < chunk.length and chunk.line(position) == line:
                    candidates.append(Reject(chunk.record(position), unknown))
                    position += 1
        for reject in candidates:
            key = (reject.record.line, reject.record.key)
            if wanted[key]:
                wanted[key] -= 1
                yield reject


def _typed_chunk(records: Sequence[Record]) -> Chunk:
    """Parses the JSON that stands for the rows of a typed file."""
    rows = []
    parsed = []
    refused = []
    for record in records:
        try:
            rows.append(untagged(parse_record(record.text)))
            parsed.append(record)
        except BadRow as cause:
            refused.append(Reject(record, cause))
    return Chunk.from_rows(rows, parsed.__getitem__, refused)


def _csv_chunks(
    stored: StoredRejects,
    rejects: Sequence[Reject],
    reader: CsvReader,
    options: FormatOptions,
    from_path: Collection[str],
    findings: Findings,
) -> Iterator[Chunk]:
    names = reader.names(frozenset(from_path))
    detected = stored.detected
    if detected is None:
        detected, rejects, unclear = _guess_detected(stored, rejects, options, names)
        yield Chunk.from_rejects(unclear)
    if not rejects:
        return
    layout = _csv_layout(stored.header, detected, options, names)
    dialect = layout.dialect
    # A quote that one line leaves open must not be closed by a line from elsewhere in the file.
    originals = {}  # By the line at which each starts in the block that is made of them.
    ill_quoted = []
    line = 1
    for record in (reject.record for reject in rejects):
        if dialect.comment and record.text.startswith(dialect.comment.encode()):
            continue
        text = record.text + b"\r\n"
        if dialect.record.fullmatch(text):
            originals[line] = record
            line += line_count(text)
        else:
            ill_quoted.append(Reject(record, unreadable_line_cause(record.text, dialect)))
    block = RecordBlock(
        b"".join(record.text + b"\r\n" for record in originals.values()), 1, dialect, []
    )
    chunk = reader.parse_rejects(layout, block, detected.get("ways"), findings)
    yield chunk.with_records(lambda record: originals[record.line])
    yield Chunk.from_rejects(ill_quoted)


def _csv_layout(
    header: bytes | None, detected: Detected, options: FormatOptions, names: SchemaNames | None
) -> CsvLayout:
    """Returns the layout with which a CSV file was read, but for what the config sets."""
    as_first_read = Dialect(**{mark: detected[mark] for mark in (*_DIALECT_MARKS, "is_padded")})
    dialect = configured_dialect(options, as_first_read)
    width = detected["width"]
    if header is not None and not options.by_position:
        columns = columns_by_name(dialect.cells(header), names)
    else:
        columns = columns_by_position(width, names)
    return CsvLayout(dialect, columns, max(width, len(columns.names)), header)


def _guess_detected(
    stored: StoredRejects,
    rejects: Sequence[Reject],
    options: FormatOptions,
    names: SchemaNames | None,
) -> tuple[Detected, list[Reject], list[Reject]]:
    """Guesses how a CSV file was read, for a ledger of format 1, which kept no dialect.

    The header shows it, with the rows that were cut into the right cells. Returns the guess, the
    rejects that can be read by it, and those that cannot.
    """
    lines = [reject.record.text for reject in rejects if reject.cause.field]
    if stored.header:
        lines.insert(0, stored.header)
    options = replace(options, header=stored.header is not None, skip_rows=0)
    layout = find_layout(b"\n".join(lines)[:HEAD_BYTES], options, names)
    dialect = layout.dialect if layout else configured_dialect(options, Dialect())
    detected = {mark: getattr(dialect, mark) for mark in (*_DIALECT_MARKS, "is_padded")}
    clear = []
    unclear = []
    for reject in rejects:
        if options.escape is None and b"\\" in reject.record.text and b'"' in reject.record.text:
            key = "escape"
        elif not (layout or options.delimiter):
            key = "delimiter"
        else:
            clear.append(reject)
            continue
        reason = f"it is not recorded how its file was read; set source.file.csv.{key}"
        unclear.append(
            Reject(reject.record, BadRow(reject.cause.field, reason, RejectCode.AMBIGUOUS))
        )
    return detected | {"width": layout.width if layout else 0}, clear, unclear
