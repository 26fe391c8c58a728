"""What a reader is told, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo

import pyarrow as pa

from icefeed.schema.records import Misfit
from icefeed.schema.types import Struct


@dataclass(frozen=True)
class FormatOptions:
    format: str
    header: bool | None = None
    """None decides for each file."""
    by_position: bool = False
    delimiter: str | None = None
    header_key: str = "source.file.header"
    """The setting that a file in doubt names."""


@dataclass(frozen=True)
class ReadPlan:
    options: FormatOptions
    schema: Struct
    zone: tzinfo
    root: str
    """Folders below this URL that are named `key=value` fill fields."""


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

    batch: pa.RecordBatch
    records: Callable[[list[int]], list[Record]]
    """The originals of these rows of `batch`. Only called for rejects, so it may be slow."""
    refused: list[Reject] = field(default_factory=list)


@dataclass
class Findings:
    """What a reader learns about a file as it goes."""

    lines: int = 0
    header: bytes | None = None
    present_fields: set[str] = field(default_factory=set)
    unknown_fields: set[str] = field(default_factory=set)
