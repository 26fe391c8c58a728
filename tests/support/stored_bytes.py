"""Searches all that a folder stores for a value, without asking any table's metadata."""

import gzip
import io
from urllib.parse import unquote

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq

# Iceberg cuts a bound after 16 characters, and raises the last one of an upper bound.
_IN_A_BOUND = 15


def places_with(folder, value):
    """Returns the files and folders that have the start of this text, in their name or content."""
    wanted = value[:_IN_A_BOUND]
    return [
        str(path.relative_to(folder))
        for path in sorted(folder.rglob("*"))
        if wanted in unquote(unquote(path.name))
        or (path.is_file() and _has(_decompressed(path.read_bytes()), wanted))
    ]


def _has(content, text):
    spellings = {text, text.replace("@", "%40"), text.replace("@", "%2540")}
    return any(spelling.encode() in content for spelling in spellings)


def _decompressed(content):
    """Returns the bytes, and what they hold compressed. SQLite and Parquet's footer are plain."""
    if content.startswith(b"\x1f\x8b"):
        return gzip.decompress(content)
    if content.startswith(b"Obj\x01"):
        blocks = fastavro.block_reader(io.BytesIO(content))
        return content + b"".join(block.bytes_.getvalue() for block in blocks)
    if content.startswith(b"PAR1") and content.endswith(b"PAR1") and len(content) > 8:
        return content + _pages(content)
    return content


def _pages(content):
    """Returns every column's values, and its dictionary, which may have values that no row uses."""
    schema = pq.ParquetFile(io.BytesIO(content)).schema
    columns = [schema.column(index).path for index in range(len(schema))]
    parquet = pq.ParquetFile(io.BytesIO(content), read_dictionary=columns)
    sink = io.BytesIO()
    for group in range(parquet.num_row_groups):
        rows = parquet.read_row_group(group)
        with pa.ipc.new_stream(sink, rows.schema) as stream:
            stream.write(rows)
    return sink.getvalue()
