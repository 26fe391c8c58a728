"""Reads bytes as the job would, without Spark."""

import io
import json
from dataclasses import asdict, dataclass, replace
from datetime import UTC

import pyarrow as pa

from icefeed.config.fields import parse_fields
from icefeed.formats.plan import Findings, FormatOptions, Policy, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.rows.stored_rejects import StoredRejects
from icefeed.schema.rescue import RESCUED
from icefeed.schema.types import Struct, arrow_schema
from icefeed.storage.files import SourceFile


def schema_of(**types):
    """Returns a schema with these fields. Each is a type's name, or the options of a config."""
    fields = [
        {"name": name} | (type_ if isinstance(type_, dict) else {"type": type_})
        for name, type_ in types.items()
    ]
    problems = []
    schema = parse_fields(fields, "schema", problems)
    assert not problems
    return schema


@dataclass
class Read:
    """What came of reading one file."""

    table: pa.Table
    rejects: list
    found: Findings
    members: list
    """For each reject, the member of the archive that it came from."""

    def kept(self, with_text=True):
        """Returns the rejects as `retry` has them from the ledger and the rejects table."""
        detected = json.loads(json.dumps(self.found.detected.get("", {})))
        if with_text:
            return (StoredRejects(None, self.found.header, detected, self.rejects),)
        keys = [(reject.record.line, reject.record.key) for reject in self.rejects]
        return (StoredRejects(None, None, detected, [], keys),)

    @property
    def notes(self):
        """The file's notes, as the ledger spells them."""
        return [str(note) for note in self.found.notes]

    @property
    def rows(self):
        return self.table.to_pylist()

    def column(self, name):
        return self.table[name].to_pylist()

    @property
    def rescued(self):
        return [text and json.loads(text) for text in self.column(RESCUED.name)]

    @property
    def rejected(self):
        return [(reject.record.line, reject.cause.field) for reject in self.rejects]


def read(data, schema, format_, name="f", zone=UTC, span=(0, None), kept=(), **options):
    """Reads the text or bytes as a file of this format, and returns a `Read`.

    `options` are the format's, the policy's, or `path_pattern`.
    """
    policy = Policy(**{key: options.pop(key) for key in asdict(Policy()) if key in options})
    pattern = options.pop("path_pattern", None)
    if policy.rescues:
        schema = Struct((*schema.fields, replace(RESCUED, fed=False)))
    data = data.encode() if isinstance(data, str) else data
    plan = ReadPlan(FormatOptions(format_, **options), schema, zone, "file:///in", policy, pattern)
    piece = Piece(SourceFile(f"file:///in/{name}", len(data), 0), *span, stored=kept)
    found = Findings()
    parts = list(Reader(plan).parts(piece, io.BytesIO(data[piece.offset :]), found))
    table = pa.Table.from_batches([part.rows for part in parts], arrow_schema(schema))
    table.validate(full=True)
    members = [part.member for part in parts for _ in part.rejects]
    return Read(table, [reject for part in parts for reject in part.rejects], found, members)
