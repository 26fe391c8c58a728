"""The format `binary`, which reads a whole file as one row."""

from collections.abc import Iterator

import pyarrow as pa

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.compression import FileMember
from icefeed.formats.bytes.streams import LONGEST_RECORD_BYTES, read_fully
from icefeed.formats.plan import Chunk, Findings
from icefeed.formats.typed_files import TypedRows, note_schema, section_chunks
from icefeed.schema.types import BIGINT, BINARY, STRING, TIMESTAMP, Field, Struct, plain_arrow
from icefeed.storage.files import escape_surrogates

_TYPES = {"path": STRING, "modified_at": TIMESTAMP, "size": BIGINT, "content": BINARY}
_COLUMNS = Struct(tuple(Field(*column) for column in _TYPES.items()))
_TOO_LARGE = (
    f"it has over {LONGEST_RECORD_BYTES // 1024**2} MB, the most for one row; split it, or name it "
    "in source.file.exclude"
)


def whole_file_chunks(member: FileMember, findings: Findings) -> Iterator[Chunk]:
    file = findings.file
    # How much a decrypted file holds shows only as it is read.
    most = file.size if member.is_whole_file else LONGEST_RECORD_BYTES
    if most > LONGEST_RECORD_BYTES:
        raise BrokenFile(_TOO_LARGE)
    content = read_fully(member.source, most + 1)
    if len(content) > LONGEST_RECORD_BYTES:
        raise BrokenFile(_TOO_LARGE)
    note_schema(_COLUMNS, findings)
    values = (escape_surrogates(file.url), file.modified_micros, len(content), content)
    batch = pa.record_batch([[value] for value in values], pa.schema(plain_arrow(_COLUMNS)))
    yield from section_chunks(lambda _columns: iter([TypedRows(batch)]), None, "a file", findings)
