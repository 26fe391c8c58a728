"""What a reader is told, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import cached_property
from typing import Any

import pyarrow as pa

from icefeed.schema.text import Misfit
from icefeed.schema.types import Field, Struct

TYPED_FORMATS = ("parquet", "orc", "avro")
MOST_COLUMNS = 10_000


@dataclass(frozen=True)
class FormatOptions:
    """What is None is decided for each file."""

    format: str
    header: bool | None = None
    by_position: bool = False
    delimiter: str | None = None
    header_key: str = "source.file.header"
    """The setting that a file in doubt names."""
    quote: str | None = None
    escape: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    comment: str | None = None
    decimal: str | None = None
    null_values: tuple[str, ...] | None = None
    is_ragged: bool = False
    trailer: str | None = None
    records_path: tuple[str, ...] = ()
    is_excerpt: bool = False
    """The rows are a few of a file's, so they do not show how it writes numbers and dates."""


@dataclass(frozen=True)
class Policy:
    new_fields: str = "ignore"
    bad_rows: str = "reject"
    max_bad_ratio: float = 1

    @property
    def rescues(self) -> bool:
        return "rescue" in (self.new_fields, self.bad_rows)


@dataclass(frozen=True)
class ReadPlan:
    options: FormatOptions
    schema: Struct
    zone: tzinfo
    root: str
    """Folders below this URL that are named `key=value` fill fields."""
    policy: Policy = Policy()
    path_pattern: str | None = None
    extra_fields: tuple[Field, ...] = ()
    """Read and checked like the others, but not stored."""

    @cached_property
    def read_schema(self) -> Struct:
        return Struct(self.schema.fields + self.extra_fields) if self.extra_fields else self.schema


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    text: bytes


@dataclass(frozen=True, slots=True)
class Reject:
    record: Record
    misfit: Misfit


@dataclass(frozen=True)
class Chunk:
    """Part of a file, parsed but not yet conformed."""

    length: int
    batch: pa.RecordBatch | None
    """None for rows that can only be taken one at a time."""
    record: Callable[[int], Record]
    """The original of a row. Only called for rejects, so it may be slow."""
    values: Callable[[int], dict[str, Any]]
    """A row as a JSON record would hold it. May raise Misfit."""
    refused: list[Reject] = field(default_factory=list)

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
    header: bytes | None = None
    present_fields: set[str] = field(default_factory=set)
    unknown_fields: set[str] = field(default_factory=set)
    own_schema: Struct | None = None
    """That which a typed file carries."""
    wanted: Struct | None = None
    """With `new_fields = add`: the fields and wider types that the file asks for."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What was detected, by the key under `source.file` that would settle it."""
    notes: set[str] = field(default_factory=set)
    """Assumptions that the log must tell of. Each follows the file's name in a sentence."""
