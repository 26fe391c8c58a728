"""What tasks report, and how the pieces of a file add up to its outcome."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from icefeed.errors import BrokenFile, FileDenied, FileGone, IcefeedError
from icefeed.formats.plan import Findings, Reject
from icefeed.formats.reader import Part, Piece
from icefeed.schema.types import Struct
from icefeed.staging.parquet import DataFile
from icefeed.storage.files import SourceFile

DENIED = "denied"
FILE_FAULTS = (BrokenFile, FileGone, FileDenied)

_MOST_UNKNOWN_FIELDS = 100


class Outcome(StrEnum):
    LOADED = "loaded"
    EMPTY = "empty"
    FAILED = "failed"
    SKIPPED = "skipped"
    GONE = "gone"


@dataclass(frozen=True)
class FileResult:
    file: SourceFile
    outcome: Outcome
    reason: str | None = None
    error: str | None = None
    rows_loaded: int = 0
    rows_rejected: int = 0
    unknown_fields: tuple[str, ...] = ()
    missing_fields: tuple[str, ...] = ()


@dataclass
class PieceReceipt:
    piece: Piece
    found: Findings = field(default_factory=Findings)
    rows_loaded: int = 0
    rows_rejected: int = 0
    first_reject: str | None = None
    failure: FileResult | None = None
    has_output: bool = False

    def count(self, part: Part) -> None:
        self.rows_loaded += part.rows.num_rows
        self.rows_rejected += len(part.rejects)
        if part.rejects and not self.first_reject:
            self.first_reject = described(part.rejects[0])
        if len(self.found.unknown_fields) > _MOST_UNKNOWN_FIELDS:
            self.found.unknown_fields = set(
                sorted(self.found.unknown_fields)[:_MOST_UNKNOWN_FIELDS]
            )


@dataclass
class TaskReceipt:
    task_id: str
    pieces: list[PieceReceipt] = field(default_factory=list)
    row_files: list[DataFile] = field(default_factory=list)
    reject_files: list[DataFile] = field(default_factory=list)
    fault: IcefeedError | None = None
    """Carried as a value: raised in a task, it would reach the driver as a stack trace."""


def result_of(file: SourceFile, fault: IcefeedError) -> FileResult:
    """`fault` is one of FILE_FAULTS."""
    if isinstance(fault, FileGone):
        return FileResult(file, Outcome.GONE, fault.reason, str(fault))
    reason = DENIED if isinstance(fault, FileDenied) else "unreadable"
    return FileResult(file, Outcome.FAILED, reason, str(fault).rstrip("."))


def described(reject: Reject) -> str:
    where = f", field {reject.misfit.field}" if reject.misfit.field else ""
    return f"line {reject.record.line}{where}: {reject.misfit.reason}"


def combine(pieces: Sequence[PieceReceipt], schema: Struct) -> FileResult:
    """`pieces` are all those of one file, in order."""
    file = pieces[0].piece.file
    failures = [piece.failure for piece in pieces if piece.failure]
    if failures:
        return min(failures, key=lambda failure: failure.outcome != Outcome.GONE)
    loaded = sum(piece.rows_loaded for piece in pieces)
    rejected = sum(piece.rows_rejected for piece in pieces)
    if not loaded and not rejected:
        return FileResult(file, Outcome.EMPTY)
    if not loaded:
        first = next(piece.first_reject for piece in pieces if piece.first_reject)
        return FileResult(file, Outcome.FAILED, "all_rows_bad", f"every row is bad; {first}")
    unknown = set().union(*(piece.found.unknown_fields for piece in pieces))
    present = set().union(*(piece.found.present_fields for piece in pieces))
    return FileResult(
        file,
        Outcome.LOADED,
        rows_loaded=loaded,
        rows_rejected=rejected,
        unknown_fields=tuple(sorted(unknown)),
        missing_fields=tuple(field.name for field in schema.fed if field.name not in present),
    )
