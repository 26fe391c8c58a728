"""What a reader is told (`ReadPlan`), and what it hands back (`Chunk` and `Findings`)."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import cached_property
from typing import Any

import pyarrow as pa

from icefeed.formats.notes import Note, NoteKind
from icefeed.formats.pgp.keys import PgpKey
from icefeed.schema.causes import BadRow, mask_content
from icefeed.schema.erased import ErasedValues
from icefeed.schema.infer import merged_struct
from icefeed.schema.types import BINARY, STRING, Field, Struct, map_fields
from icefeed.storage.files import SourceFile

TYPED_FORMATS = ("parquet", "orc", "avro", "binary")
"""The formats whose files state the types of their columns."""
CELL_FORMATS = ("csv", "text", "xlsx")
"""The formats whose values are text without a type."""
MOST_COLUMNS = 10_000
_MOST_NOTES = 50

Detected = dict[str, Any]
"""How a text file was read, such as its delimiter. The ledger keeps this for `retry`."""


@dataclass(frozen=True)
class Deletes:
    """What the config does with the values of a change that deletes."""

    keys: tuple[str, ...]
    order_by: str | None
    are_soft: bool
    """Whether a delete only flags its row."""
    are_transformed: bool
    """Whether a transform sees the other values. It may compute the key from them."""
    are_stored: bool
    """Whether the table takes the other values, as it does in a soft delete of DMS."""
    has_shards: bool = False
    """Whether other files have shown the feed to follow several partitions or shards."""
    may_have_shards: bool = False
    """Whether the table has rows from before the events' tables were recorded."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The fields that a delete must have: the keys and `order_by`."""
        return (*self.keys, self.order_by) if self.order_by else self.keys


@dataclass(frozen=True)
class FormatOptions:
    """The config's settings for a file's format, which docs/formats.md describes.

    A setting that is None is decided for each file.
    """

    format: str
    header: bool | None = None
    by_position: bool = False
    """Whether columns fill fields in their order, whatever a header calls them."""
    dialect: str | None = None
    delimiter: str | None = None
    has_queue: bool = False
    """Whether the source is a queue, whose config has the key `header` in another place."""
    quote: str | None = None
    escape: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    comment: str | None = None
    decimal: str | None = None
    null_values: tuple[str, ...] | None = None
    is_ragged: bool = False
    """Whether a row may have more or fewer cells than the file has columns."""
    trailer: str | None = None
    has_only_rows: bool = False
    """Whether a manifest declares the columns, so that no title, padding or total is looked for."""
    records_path: tuple[str, ...] = ()
    changes: str | None = None
    """The tool that wrote the files, "dms" or "debezium", if they hold a database's changes."""
    deletes: Deletes | None = None
    pattern: str | None = None
    multiline: bool = False
    widths: tuple[int, ...] = ()
    widths_in: str | None = None
    sheet: str | None = None
    row_tag: str | None = None
    exclude: tuple[str, ...] = ()
    """The config's `exclude`, for the members of an archive."""
    members: tuple[str, ...] = ()
    """The globs of the members that load. Without any, all do."""
    pgp: PgpKey | None = None

    @property
    def long_delimiter(self) -> bytes:
        """The CSV delimiter if it has more than one byte, and otherwise empty."""
        delimiter = (self.delimiter or "").encode()
        return delimiter if len(delimiter) > 1 and self.format == "csv" else b""

    @property
    def header_key(self) -> str:
        """The config's key for `header`, as a message should name it."""
        return "source.queue.header" if self.has_queue else "source.file.header"


@dataclass(frozen=True)
class Policy:
    """What is done about fields and rows that do not fit the schema.

    The first four settings are the config's keys of the same names under `source`.
    """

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
    erased: tuple[ErasedValues, ...] = ()
    """The values that were erased from the table. No message quotes them."""

    @property
    def keeps_unknown(self) -> bool:
        """Whether the values of fields outside the schema have to be read."""
        return self.new_fields != "ignore" or bool(self.awaited)

    @property
    def adds_fields(self) -> bool:
        """Whether a file may give the table a new column."""
        return self.new_fields == "add" or bool(self.awaited)

    @property
    def rescues(self) -> bool:
        """Whether anything may go into `_rescued_data`."""
        return "rescue" in (self.new_fields, self.bad_rows)

    def redact(self, message: str) -> str:
        """Returns the message, with a file's content hidden unless that may be quoted."""
        for values in self.erased:
            message = values.blank(message)
        return message if self.keeps_text else mask_content(message)


@dataclass(frozen=True)
class PythonTransform:
    """The user's function, and what is to become of its result."""

    function: str | Callable[[pa.RecordBatch], Any]
    """The function itself, or the name by which to import it."""
    schema: Struct
    """The schema that the function's result is conformed to."""
    columns: Struct
    """The columns that the function has given so far."""


@dataclass(frozen=True)
class ReadPlan:
    """Everything that a worker needs to turn a feed's files into rows."""

    options: FormatOptions
    schema: Struct
    """The fields of the rows that are read, before any transform."""
    zone: tzinfo
    """The zone of times that name none."""
    root: str
    """The URL below which folders that are named `key=value` fill fields."""
    policy: Policy = Policy()
    path_pattern: str | None = None
    extra_fields: tuple[Field, ...] = ()
    """Fields that are read and checked like the others, but not stored."""
    transform: PythonTransform | None = None

    @property
    def row_schema(self) -> Struct:
        """The schema of the rows that a reader gives, after any Python transform."""
        return self.transform.schema if self.transform else self.schema

    def for_keys(self, keys: Collection[str], unchanged: Collection[str] = ()) -> "ReadPlan":
        """Returns a plan that rejects a record only if these fields cannot be read.

        The fields in `unchanged` are read as always, with their defaults and rules.
        """

        def lenient(original: Field) -> Field:
            if original.name in unchanged:
                return original
            is_key = original.name in keys
            keeps_type = is_key or original.type == BINARY or not original.fed
            type_ = original.type if keeps_type else STRING
            # A string field would otherwise reject a database's mark for null.
            null_values = original.null_values if is_key else (*original.null_values, "\\N")
            return Field(
                original.name,
                type_,
                fed=original.fed,
                sources=original.sources,
                format=original.format if type_ == original.type else None,
                null_values=null_values,
            )

        schema = Struct(tuple(map(lenient, self.read_schema.fields)))
        return replace(self, schema=schema, policy=Policy(missing_fields="allow"), extra_fields=())

    @cached_property
    def read_schema(self) -> Struct:
        """All the fields that are read: those of `schema`, and then the extra ones."""
        schema = Struct(self.schema.fields + self.extra_fields)
        if self.options.format not in TYPED_FORMATS:
            return schema
        # A file that can hold bytes has no need to spell them, so its text is just text.
        return map_fields(
            schema, lambda f: replace(f, format=f.format or "utf8") if f.type == BINARY else f
        )


@dataclass(frozen=True, slots=True)
class Record:
    """A row as its file has it, with the number of its first line."""

    line: int
    text: bytes

    @property
    def key(self) -> bytes:
        """A hash of the text. With the line, it finds the record in its file again."""
        return hashlib.sha256(self.text).digest()[:8]


@dataclass(frozen=True, slots=True)
class Reject:
    """A record that does not load, and why."""

    record: Record
    cause: BadRow

    def __post_init__(self) -> None:
        # A traceback would keep its frames, and the whole chunk, alive.
        self.cause.__traceback__ = self.cause.__cause__ = self.cause.__context__ = None


@dataclass(frozen=True)
class Chunk:
    """Part of a file, parsed but not yet conformed."""

    length: int
    """The number of rows, not counting those in `refused`."""
    batch: pa.RecordBatch | None
    """The rows as columns. None if they can only be taken one at a time, from `values`."""
    record: Callable[[int], Record]
    """Returns the original of the row at a position. Only rejects need it, so it may be slow."""
    values: Callable[[int], dict[str, Any]]
    """Returns the row at a position as a JSON record would hold it. It may raise BadRow."""
    refused: list[Reject] = field(default_factory=list)
    """The records that the format's reader has already rejected."""
    lines: Sequence[int] = ()
    """The line of each row, if that is known without making its original."""

    def line(self, position: int) -> int:
        return self.lines[position] if self.lines else self.record(position).line

    def with_records(self, original: Callable[[Record], Record]) -> "Chunk":
        """Returns the chunk with `original` applied to the record of each row and reject."""
        refused = [Reject(original(reject.record), reject.cause) for reject in self.refused]
        return replace(self, record=lambda at: original(self.record(at)), refused=refused)

    def sliced(self, start: int, stop: int, refused: list[Reject]) -> "Chunk":
        """Returns a chunk of the rows from `start` up to `stop`, and of these refused records."""
        return Chunk(
            stop - start,
            None if self.batch is None else self.batch[start:stop],
            lambda position: self.record(start + position),
            lambda position: self.values(start + position),
            refused,
            self.lines[start:stop],
        )

    @classmethod
    def from_rows(
        cls, rows: Sequence[dict[str, Any]], record: Callable[[int], Record], refused: list[Reject]
    ) -> "Chunk":
        """Makes a chunk of rows that are taken one at a time."""
        return cls(len(rows), None, record, rows.__getitem__, refused)

    @classmethod
    def from_rejects(cls, refused: list[Reject]) -> "Chunk":
        """Makes a chunk that has only rejects."""
        return cls.from_rows([], lambda position: refused[position].record, refused)


_NO_FILE = SourceFile("", 0, 0)


@dataclass
class Findings:
    """What a reader learns about a file as it goes.

    An archive's members share one. `lines`, `header`, `columns` and the two schemas are then those
    of the member that is being read.
    """

    lines: int = 0
    """How many lines have been read, or rows in a typed file."""
    file: SourceFile = _NO_FILE
    avro_schema: str | None = None
    """The Avro schema that a typed file was written from, if any."""
    member: str | None = None
    """The name of the archive's member, or the workbook's sheet, that is being read."""
    header: bytes | None = None
    columns: Struct | None = None
    """The columns that a header or a typed file names."""
    present_fields: set[str] = field(default_factory=set)
    """The top-level fields of the schema for which the file has a column or a value."""
    path_fields: set[str] = field(default_factory=set)
    """The fields that the path of the file, or of one of its members, fills."""
    unknown_fields: set[str] = field(default_factory=set)
    """The dotted names of what the file has outside the schema."""
    stated_schema: Struct | None = None
    """The columns with their types, if the file or its manifest states them."""
    wanted: Struct | None = None
    """The fields and wider types that the file asks for, if the policy adds fields."""
    computed: Struct | None = None
    """The columns that `transform.python` gives, if any is new or wider than the plan knows."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What was detected, by the key under `source.file` that would settle it."""
    detected: dict[str, Detected] = field(default_factory=dict)
    """How each member was read, by its name. A file that is no archive is under ""."""
    notes: list[Note] = field(default_factory=list)
    source_tables: set[str] = field(default_factory=set)
    """The full names of the tables that Debezium's events are of."""
    truncated_at: str | None = None
    """The order of the last event in a change file that truncates its table."""
    has_key_changes: bool = False
    """Whether an update of DMS gives its row another key."""
    has_skipped_lines: bool = False
    """Whether lines that have loaded before were not parsed."""

    def begin_member(self, member: str | None) -> None:
        """Moves on to another member, and forgets what held only for the last one."""
        self.member = member
        self.lines = 0
        self.header = self.columns = self.stated_schema = self.avro_schema = None

    def detect(self, **how: Any) -> None:
        """Records how the member is read, so that `retry` can read its rejects the same way."""
        self.detected.setdefault(self.member or "", {}).update(how)

    def add_wanted(self, wanted: Struct) -> None:
        """Adds to the fields and wider types that the file asks for."""
        self.wanted = merged_struct(self.wanted, wanted) if self.wanted else wanted

    def note(self, kind: NoteKind, detail: str) -> None:
        """Adds a note, which names the member that is being read, if any."""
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
        """Notes that times in this field have lost their nanoseconds."""
        self.note(NoteKind.TIMES_CUT, path)
