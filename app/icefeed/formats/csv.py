"""CSV, as columns of text under the schema's names."""

from collections.abc import Collection, Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from icefeed.errors import BrokenFile
from icefeed.formats.csv_header import Columns, detect_delimiter, match_columns
from icefeed.formats.csv_records import Block, Dialect, dialect_for, record_blocks
from icefeed.formats.plan import Chunk, Findings, FormatOptions, Record, Reject
from icefeed.logs import counted
from icefeed.schema.records import Misfit
from icefeed.schema.types import STRING, Struct


def csv_blocks(blocks: Iterator[bytes], options: FormatOptions, schema: Struct) -> Iterator[Block]:
    head = next(blocks, b"")
    dialect = dialect_for(options.delimiter or detect_delimiter(head, schema))
    return record_blocks(chain([head], blocks), dialect)


def csv_chunks(
    blocks: Iterator[bytes],
    options: FormatOptions,
    schema: Struct,
    from_path: Collection[str],
    found: Findings,
) -> Iterator[Chunk]:
    columns = None
    for block in csv_blocks(blocks, options, schema):
        if columns is None:
            body = Block(block.text, block.first_line, block.dialect, block.refused)
            first = body.pop_first()
            bad_start = block.refused and (not first or block.refused[0].record.line < first.line)
            if bad_start and options.header is not False:
                raise BrokenFile(f"in its first row, {block.refused[0].misfit.reason}")
            if first is None:
                yield Chunk(pa.record_batch({}), lambda _: [], block.refused)
                continue
            columns = match_columns(block.dialect.cells(first.text), schema, options, from_path)
            found.present_fields.update(field.name for field in columns.fields if field)
            found.unknown_fields.update(columns.unknown)
            if columns.has_header:
                found.header, block = first.text, body
        yield _chunk(block, columns)


def _chunk(block: Block, columns: Columns) -> Chunk:
    try:
        batch = _parse(block.text, block.dialect, columns)
    except pa.ArrowInvalid:
        return _sifted_chunk(block, columns)
    return Chunk(batch, lambda positions: [block.records[p] for p in positions], block.refused)


def _sifted_chunk(block: Block, columns: Columns) -> Chunk:
    """Arrow refused the block: set aside the records that it cannot take, and parse the rest."""
    kept, refused = [], list(block.refused)
    for record in block.records:
        if misfit := _misfit(record, block.dialect, columns):
            refused.append(Reject(record, misfit))
        else:
            kept.append(record)
    batch = _parse(b"".join(record.text + b"\n" for record in kept), block.dialect, columns)
    return Chunk(batch, lambda positions: [kept[p] for p in positions], refused)


def _misfit(record: Record, dialect: Dialect, columns: Columns) -> Misfit | None:
    cells = dialect.cells(record.text)
    if len(cells) != len(columns.fields):
        return Misfit(None, f"the row has {counted(len(cells), 'cell')}, not {len(columns.fields)}")
    if record.text.isascii():
        return None
    for cell, field in zip(cells, columns.fields, strict=True):
        try:
            if field:
                cell.decode()
        except UnicodeDecodeError:
            return Misfit(field.name if field else None, "not UTF-8 text; save the file as UTF-8")
    return None


def _parse(text: bytes, dialect: Dialect, columns: Columns) -> pa.RecordBatch:
    names = [str(position) for position in range(len(columns.fields))]
    wanted = {name: field for name, field in zip(names, columns.fields, strict=True) if field}
    table = pyarrow.csv.read_csv(
        # The blank line keeps Arrow from refusing no text, or dropping a BOM that is data.
        pa.BufferReader(b"\n" + text),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 2, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.string()),
            include_columns=list(wanted),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    arrays = {}
    for name, field in wanted.items():
        array = table[name].combine_chunks()
        if field.type != STRING:  # Only a string can be empty without being absent.
            empty = pc.equal(pc.binary_length(array), 0)
            array = pc.if_else(empty, None, array) if empty.true_count else array
        arrays[field.name] = array
    return pa.record_batch(arrays)
