"""What a reader is told, and what it hands back."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import cached_property
from typing import Any

import pyarrow as pa

from icefeed.formats.notes import Note, NoteKind
from icefeed.schema.causes import BadRow, mask_content
from icefeed.schema.types import BINARY, STRING, Field, Struct, with_each
from icefeed.storage.files import SourceFile

TYPED_FORMATS = ("parquet", "orc", "avro", "binary")
CELL_FORMATS = ("csv", "text", "xlsx")
"""Their values are text without a type."""
MOST_COLUMNS = 10_000
_MOST_NOTES = 50

Detected = dict[str, Any]
"""How a text file was read, as the ledger keeps it for `retry`."""


@dataclass(frozen=True)
class Deletes:
    """What the config does with the values of a change that deletes."""

    needs: tuple[str, ...]
    """The names of the keys and of `order_by`."""
    are_transformed: bool
    """Whether a transform sees the other values. It may compute the key from them."""
    are_stored: bool
    """Whether the table takes the other values, as it does in a soft delete of DMS."""


@dataclass(frozen=True)
class FormatOptions:
    """What is None is decided for each file."""

    format: str
    header: bool | None = None
    by_position: bool = False
    dialect: str | None = None
    delimiter: str | None = None
    has_queue: bool = False
    quote: str | None = None
    escape: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    comment: str | None = None
    decimal: str | None = None
    null_values: tuple[str, ...] | None = None
    is_ragged: bool = False
    trailer: str | None = None
    has_only_rows: bool = False
    """A manifest declares the columns, so there is no title, padding or total to look for."""
    records_path: tuple[str, ...] = ()
    changes: str | None = None
    deletes: Deletes | None = None
    pattern: str | None = None
    multiline: bool = False
    widths: tuple[int, ...] = ()
    widths_in: str | None = None
    sheet: str | None = None
    row_tag: str | None = None
    exclude: tuple[str, ...] = ()
    """The config's `exclude`, for the members of an archive."""

    @property
    def long_delimiter(self) -> bytes:
        """Empty unless it has more than one byte."""
        delimiter = (self.delimiter or "").encode()
        return delimiter if len(delimiter) > 1 and self.format == "csv" else b""

    @property
    def header_key(self) -> str:
        return "source.queue.header" if self.has_queue else "source.file.header"


@dataclass(frozen=True)
class Policy:
    new_fields: str = "ignore"
    bad_rows: str = "reject"
    max_bad_ratio: float = 1
    missing_fields: str = "fail"
    keeps_text: bool = True
    """Whether rejects, notes and messages may quote the file."""
    names_zone: bool = False
    """Whether the config names source.timezone, so that a time without a zone is an instant."""
    awaited: frozenset[str] = frozenset()
    """The folded, dotted names of the fields that get a column with their first value."""

    @property
    def keeps_unknown(self) -> bool:
        """Whether the values of fields outside the schema have to be read."""
        return self.new_fields != "ignore" or bool(self.awaited)

    @property
    def rescues(self) -> bool:
        return "rescue" in (self.new_fields, self.bad_rows)

    def told(self, message: str) -> str:
        return message if self.keeps_text else mask_content(message)


@dataclass(frozen=True)
class PythonTransform:
    """The user's function, and what is to become of its result."""

    function: str | Callable[[pa.RecordBatch], Any]
    schema: Struct
    """Which the result is conformed to."""
    columns: Struct
    """Those that it has been seen to give."""


@dataclass(frozen=True)
class ReadPlan:
    """How files become rows."""

    options: FormatOptions
    schema: Struct
    zone: tzinfo
    root: str
    """Folders below this URL that are named `key=value` fill fields."""
    policy: Policy = Policy()
    path_pattern: str | None = None
    extra_fields: tuple[Field, ...] = ()
    """Read and checked like the others, but not stored."""
    transform: PythonTransform | None = None

    @property
    def row_schema(self) -> Struct:
        return self.transform.schema if self.transform else self.schema

    def for_keys(self, keys: Collection[str]) -> "ReadPlan":
        """One that refuses a record only if these fields cannot be read."""

        def lenient(one: Field) -> Field:
            type_ = one.type if one.name in keys or one.type == BINARY or not one.fed else STRING
            format_ = one.format if type_ == one.type else None
            # A string field would otherwise reject a database's mark for null.
            null_values = one.null_values if one.name in keys else (*one.null_values, "\\N")
            return Field(
                one.name,
                type_,
                fed=one.fed,
                sources=one.sources,
                format=format_,
                null_values=null_values,
            )

        schema = Struct(tuple(map(lenient, self.read_schema.fields)))
        return replace(self, schema=schema, policy=Policy(missing_fields="allow"), extra_fields=())

    @cached_property
    def read_schema(self) -> Struct:
        schema = Struct(self.schema.fields + self.extra_fields)
        if self.options.format not in TYPED_FORMATS:
            return schema
        # A file that can hold bytes has no need to spell them, so its text is just text.
        return with_each(
            schema, lambda f: replace(f, format=f.format or "utf8") if f.type == BINARY else f
        )


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    text: bytes

    @property
    def key(self) -> bytes:
        """With the line, it finds the record in its file again."""
        return hashlib.sha256(self.text).digest()[:8]


@dataclass(frozen=True, slots=True)
class Reject:
    record: Record
    cause: BadRow

    def __post_init__(self) -> None:
        # A traceback would keep its frames, and the whole chunk, alive.
        self.cause.__traceback__ = self.cause.__cause__ = self.cause.__context__ = None


@dataclass(frozen=True)
class Chunk:
    """Part of a file, parsed but not yet conformed."""

    length: int
    batch: pa.RecordBatch | None
    """None for rows that can only be taken one at a time."""
    record: Callable[[int], Record]
    """The original of a row. Only called for rejects, so it may be slow."""
    values: Callable[[int], dict[str, Any]]
    """A row as a JSON record would hold it. May raise BadRow."""
    refused: list[Reject] = field(default_factory=list)
    lines: Sequence[int] = ()
    """Of the rows, where that is known without their originals."""

    def line(self, position: int) -> int:
        return self.lines[position] if self.lines else self.record(position).line

    def with_records(self, original: Callable[[Record], Record]) -> "Chunk":
        refused = [Reject(original(one.record), one.cause) for one in self.refused]
        return replace(self, record=lambda at: original(self.record(at)), refused=refused)

    @classmethod
    def of_rows(
        cls, rows: Sequence[dict[str, Any]], record: Callable[[int], Record], refused: list[Reject]
    ) -> "Chunk":
        return cls(len(rows), None, record, rows.__getitem__, refused)

    @classmethod
    def of_refused(cls, refused: list[Reject]) -> "Chunk":
        return cls.of_rows([], lambda position: refused[position].record, refused)


@dataclass
class Findings:
    """What a reader learns about a file as it goes."""

    lines: int = 0
    file: SourceFile = field(default_factory=lambda: SourceFile("", 0, 0))
    avro_schema: str | None = None
    """Of a typed file that was written from one."""
    member: str | None = None
    """Of an archive."""
    header: bytes | None = None
    columns: Struct | None = None
    """Those that a header or a typed file names."""
    present_fields: set[str] = field(default_factory=set)
    path_fields: set[str] = field(default_factory=set)
    """Those that the path of the file, or of one of its members, fills."""
    unknown_fields: set[str] = field(default_factory=set)
    own_schema: Struct | None = None
    """That which a typed file carries."""
    wanted: Struct | None = None
    """With `new_fields = add`: the fields and wider types that the file asks for."""
    computed: Struct | None = None
    """The columns of `transform.python`, where they are news."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What was detected, by the key under `source.file` that would settle it."""
    detected: dict[str, Detected] = field(default_factory=dict)
    """By member; under "" outside an archive."""
    notes: list[Note] = field(default_factory=list)

    def begin(self, member: str | None) -> None:
        self.member, self.lines = member, 0
        self.header = self.columns = self.own_schema = self.avro_schema = None

    def detect(self, **how: Any) -> None:
        self.detected.setdefault(self.member or "", {}).update(how)

    def note(self, kind: NoteKind, detail: str) -> None:
        where = f" (in {json.dumps(self.member, ensure_ascii=False)})" if self.member else ""
        self.note_on_file(kind, f"{detail}{where}")

    def note_on_file(self, kind: NoteKind, detail: str) -> None:
        """Adds a note that is about no single member."""
        note = Note(kind, detail)
        if len(self.notes) >= _MOST_NOTES:
            note = Note(kind, "more")
        if note not in self.notes:
            self.notes.append(note)

    def note_times_cut(self, path: str) -> None:
        self.note(NoteKind.TIMES_CUT, path)
