"""The format `binary`, which reads a whole file as one row."""

from collections.abc import Iterator

import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.streams import LONGEST_RECORD_BYTES, read_fully
from icefeed.formats.plan import Chunk, Findings
from icefeed.formats.typed_files import TypedRows, note_schema, section_chunks
from icefeed.schema.types import BIGINT, BINARY, STRING, TIMESTAMP, Field, Struct, plain_arrow
from icefeed.storage.files import escape_surrogates
from icefeed.storage.store import Readable

_TYPES = {"path": STRING, "modified_at": TIMESTAMP, "size": BIGINT, "content": BINARY}
_COLUMNS = Struct(tuple(Field(*column) for column in _TYPES.items()))


def whole_file_chunks(stream: Readable, findings: Findings) -> Iterator[Chunk]:
    file = findings.file
    if file.size > LONGEST_RECORD_BYTES:
        raise BrokenFile(
            f"it has over {LONGEST_RECORD_BYTES // 1024**2} MB, the most for one row; split it, or "
            "name it in source.file.exclude"
        )
    note_schema(_COLUMNS, findings)
    content = read_fully(stream, file.size + 1)
    values = (escape_surrogates(file.url), file.modified_micros, file.size, content)
    batch = pa.record_batch([[value] for value in values], pa.schema(plain_arrow(_COLUMNS)))
    yield from section_chunks(lambda _columns: iter([TypedRows(batch)]), None, "a file", findings)
