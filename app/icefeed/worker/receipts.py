"""What tasks report, and how the pieces of a file add up to its outcome."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import reduce

from icefeed.errors import BrokenFile, FileDenied, FileGone, IcefeedError
from icefeed.formats.notes import Note, NoteKind
from icefeed.formats.plan import Findings, ReadPlan, Reject
from icefeed.formats.reader import Piece
from icefeed.formats.rows.fitting import Part
from icefeed.logs import counted
from icefeed.schema.causes import RejectCode
from icefeed.schema.infer import merged_struct
from icefeed.schema.types import Struct, fold_name
from icefeed.storage.files import SourceFile
from icefeed.worker.parquet import DataFile

# Reasons for which a file fails, as the ledger stores them.
DENIED = "denied"
BAD_ROWS = "bad_rows"
ALL_ROWS_BAD = "all_rows_bad"

FILE_FAULTS = (BrokenFile, FileGone, FileDenied)
"""The errors that set one file aside, and do not stop the job."""

_MOST_UNKNOWN_FIELDS = 100
# A reject with any other code has broken a rule of the user's, and has that rule's name.
_BUILT_IN_CODES = frozenset(RejectCode)


class Outcome(StrEnum):
    """What the ledger says became of a file."""

    LOADED = "loaded"
    EMPTY = "empty"
    FAILED = "failed"
    SKIPPED = "skipped"
    GONE = "gone"
    REPLACED = "replaced"
    UNDONE = "undone"
    ADOPTED = "adopted"
    DELIVERED = "delivered"
    """The outcome of the ledger's row for a whole delivery."""


@dataclass(frozen=True)
class FileResult:
    """What became of one file: its row in the ledger."""

    file: SourceFile
    outcome: Outcome
    reason: str | None = None
    error: str | None = None
    rows_loaded: int = 0
    rows_rejected: int = 0
    unknown_fields: tuple[str, ...] = ()
    missing_fields: tuple[str, ...] = ()
    rows_rescued: int = 0
    notes: tuple[Note, ...] = ()
    wanted: Struct | None = None
    """The fields and wider types that the file asks for, under `new_fields = add`."""
    computed: Struct | None = None
    """The columns that `transform.python` gave, if any is new to the read plan."""
    rows_filtered: int = 0
    detected: str | None = None
    """How a file with rejects was read, as JSON, so that `retry` reads them the same way."""
    checksum: str | None = None
    """The hash of the content, since a new time or ETag alone does not prove that it is new."""
    amends_batch: int | None = None
    """The batch whose entry for this file is superseded."""
    stopping_check: str | None = None
    """The first check with `otherwise = fail` that a row breaks. Such a result is never stored."""


@dataclass
class PieceReceipt:
    """What a worker found in one piece of a file."""

    piece: Piece
    findings: Findings = field(default_factory=Findings)
    rows_loaded: int = 0
    rows_rejected: int = 0
    rows_rescued: int = 0
    rows_unreadable: int = 0
    """Rescued rows of which nothing but the text could be kept."""
    rescued_rejects: int = 0
    """Rescued rows that were then rejected, and so are not among `rows_rescued`."""
    unreadable_rejects: int = 0
    """The same for `rows_unreadable`, unless what rejected them is a rule of the user's."""
    rows_overtaken: int = 0
    """Rejects whose key has had a newer record since. They do not count as bad rows."""
    rows_against_rules: int = 0
    """Rejects that were read well, and break a rule of the user's."""
    rows_filtered: int = 0
    """The records that `transform.where` has left out."""
    refused_codes: dict[str, int] = field(default_factory=dict)
    """How many of the rejects were read well and then broke a check or a limit, by their code."""
    warnings: dict[str, int] = field(default_factory=dict)
    """How many rows break each check that only warns, in the config's order."""
    stops: dict[str, int] = field(default_factory=dict)
    """The same for the checks that stop the job."""
    checksum: str | None = None
    first_reject: str | None = None
    failure: FileResult | None = None
    has_output: bool = False
    """Whether its rows were handed to a writer, and so must be dropped if its file fails."""

    def count(self, part: Part) -> None:
        """Adds a part's rows and rejects to the totals."""
        self.rows_loaded += part.rows.num_rows
        self.rows_rejected += len(part.rejects)
        if part.rescued:
            self._count_rescued(part)
        bad = [reject for reject in part.rejects if reject.cause.code != RejectCode.OVERTAKEN]
        self.rows_overtaken += len(part.rejects) - len(bad)
        self.rows_against_rules += sum(reject.cause.code not in _BUILT_IN_CODES for reject in bad)
        examples = bad or part.unreadable
        if examples and not self.first_reject:
            self.first_reject = describe_reject(examples[0], part.member)
        self.limit_unknown_fields()

    def _count_rescued(self, part: Part) -> None:
        """Counts the rescued rows. One that is rejected after all is bad only once, as a reject."""
        codes = {reject.record: reject.cause.code for reject in part.rejects}
        rejected = sum(record in codes for record in part.rescued)
        self.rescued_rejects += rejected
        self.rows_rescued += len(part.rescued) - rejected
        rejected = sum(codes.get(row.record) in _BUILT_IN_CODES for row in part.unreadable)
        self.unreadable_rejects += rejected
        self.rows_unreadable += len(part.unreadable) - rejected

    def as_read(self) -> "PieceReceipt":
        """Returns the counts as they were before any check or limit rejected a row."""
        refused = sum(self.refused_codes.values())
        by_checks = sum(n for code, n in self.refused_codes.items() if code not in _BUILT_IN_CODES)
        return replace(
            self,
            rows_loaded=self.rows_loaded + refused,
            rows_rejected=self.rows_rejected - refused,
            rows_against_rules=self.rows_against_rules - by_checks,
            rows_rescued=self.rows_rescued + self.rescued_rejects,
            rows_unreadable=self.rows_unreadable + self.unreadable_rejects,
        )

    def limit_unknown_fields(self) -> None:
        if len(self.findings.unknown_fields) > _MOST_UNKNOWN_FIELDS:
            self.findings.unknown_fields = set(
                sorted(self.findings.unknown_fields)[:_MOST_UNKNOWN_FIELDS]
            )


@dataclass
class TaskReceipt:
    """What one task read and wrote."""

    task_id: str
    pieces: list[PieceReceipt] = field(default_factory=list)
    row_files: list[DataFile] = field(default_factory=list)
    reject_files: list[DataFile] = field(default_factory=list)
    handed_bytes: int = 0
    """The size of the rows that went to Spark."""
    fault: IcefeedError | None = None
    """The error that stopped the task. Raised there, it would reach the driver as a stack trace."""


def unreadable_result(file: SourceFile, fault: IcefeedError) -> FileResult:
    """Returns the result of a file that could not be read. `fault` is one of FILE_FAULTS."""
    if isinstance(fault, FileGone):
        return FileResult(file, Outcome.GONE, fault.reason, str(fault))
    reason = DENIED if isinstance(fault, FileDenied) else "unreadable"
    return FileResult(file, Outcome.FAILED, reason, str(fault).rstrip("."))


def describe_reject(reject: Reject, member: str | None = None) -> str:
    """Returns where the reject is and why it was rejected. `member` is its file in an archive."""
    place = f"line {reject.record.line}"
    if member:
        place += f" of {member}"
    if reject.cause.field:
        place += f", field {reject.cause.field}"
    return f"{place}: {reject.cause.reason}"


def combine_pieces(pieces: Sequence[PieceReceipt], plan: ReadPlan) -> FileResult:
    """Returns a file's result, given the receipts of all its pieces in order."""
    first = pieces[0]
    file = first.piece.file
    redact = plan.policy.redact
    failures = [piece.failure for piece in pieces if piece.failure]
    if failures:
        failure = next((f for f in failures if f.outcome == Outcome.GONE), failures[0])
        return replace(failure, error=redact(failure.error)) if failure.error else failure
    distinct_notes = dict.fromkeys(note for piece in pieces for note in piece.findings.notes)
    notes = tuple(replace(note, detail=redact(note.detail)) for note in distinct_notes)
    loaded = sum(piece.rows_loaded for piece in pieces)
    rejected = sum(piece.rows_rejected for piece in pieces)
    filtered = sum(piece.rows_filtered for piece in pieces)
    if not (loaded or rejected or filtered or _truncations(pieces)):
        return FileResult(file, Outcome.EMPTY, notes=notes, checksum=first.checksum)
    wanted = _merged([piece.findings.wanted for piece in pieces])
    computed = _merged([piece.findings.computed for piece in pieces])
    # Rejects that are retried never fail their file.
    if not first.piece.stored and (too_bad := _bad_rows_failure(pieces, plan)):
        reason, error = too_bad
        return FileResult(
            file,
            Outcome.FAILED,
            reason,
            redact(error),
            notes=notes,
            wanted=wanted,
            computed=computed,
            stopping_check=_stopping_check(pieces, plan),
        )
    unknown = set().union(*(piece.findings.unknown_fields for piece in pieces))
    present = set().union(*(piece.findings.present_fields for piece in pieces))
    missing = tuple(field.name for field in plan.schema.fed if field.name not in present)
    # Neither records that are rejected again nor a truncation show any field.
    if not (loaded or filtered) and (first.piece.stored or not rejected):
        missing = ()
    notes += tuple(
        Note(NoteKind.BROKEN_CHECK, counted(count, "row"), check=name)
        for name, count in _totals([piece.warnings for piece in pieces]).items()
    )
    return FileResult(
        file,
        Outcome.LOADED,
        rows_loaded=loaded,
        rows_rejected=rejected,
        unknown_fields=tuple(sorted(n for n in unknown if fold_name(n) not in plan.policy.awaited)),
        missing_fields=missing,
        rows_rescued=sum(piece.rows_rescued for piece in pieces),
        notes=notes,
        detected=json.dumps(first.findings.detected) if rejected else None,
        checksum=first.checksum,
        wanted=wanted,
        computed=computed,
        rows_filtered=filtered,
        stopping_check=_stopping_check(pieces, plan),
    )


def _truncations(pieces: Sequence[PieceReceipt]) -> int:
    """Counts the pieces that truncate the table. Such an event loads, though it has no row."""
    return sum(piece.findings.truncated_at is not None for piece in pieces)


def add_counts(totals: dict[str, int], counts: Mapping[str, int]) -> None:
    """Adds each count to its total. A Counter would, but takes long to make and to pickle."""
    for name, count in counts.items():
        totals[name] = totals.get(name, 0) + count


def _totals(of_pieces: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """Adds up the pieces' counts of broken checks. It keeps their order, and leaves out zeros."""
    totals: dict[str, int] = {}
    for counts in of_pieces:
        add_counts(totals, counts)
    return {name: total for name, total in totals.items() if total}


def _stopping_check(pieces: Sequence[PieceReceipt], plan: ReadPlan) -> str | None:
    """Returns the first broken check that stops the job, unless the file fails as it is read."""
    name = next(iter(_totals([piece.stops for piece in pieces])), None)
    if name is None or pieces[0].piece.stored:
        return name
    return None if _bad_rows_failure([piece.as_read() for piece in pieces], plan) else name


def _merged(structs: list[Struct | None]) -> Struct | None:
    present = [struct for struct in structs if struct]
    return reduce(merged_struct, present) if present else None


def _bad_rows_failure(pieces: Sequence[PieceReceipt], plan: ReadPlan) -> tuple[str, str] | None:
    """Returns the reason and the error if bad rows fail the whole file, and otherwise None."""
    rows = sum(piece.rows_loaded + piece.rows_filtered + piece.rows_rejected for piece in pieces)
    rows += _truncations(pieces)
    if increment := pieces[0].piece.file.increment:
        rows += increment.first_line - 1  # It is the whole file that is judged.
    rejected = sum(piece.rows_rejected - piece.rows_overtaken for piece in pieces)
    bad = rejected + sum(piece.rows_rescued for piece in pieces)
    example = next((f"; {piece.first_reject}" for piece in pieces if piece.first_reject), "")
    # A row with one rescued value is still worth having, even as the only row of its file.
    # One that breaks a user's rule was read well, so its file is not broken.
    if rejected + sum(piece.rows_unreadable - piece.rows_against_rules for piece in pieces) == rows:
        return ALL_ROWS_BAD, f"every row is bad{example}"
    is_strict = plan.policy.bad_rows in ("skip_file", "fail")
    if bad and (is_strict or bad / rows > plan.policy.max_bad_ratio):
        key = "source.bad_rows" if is_strict else "source.max_bad_ratio"
        return BAD_ROWS, f"{bad:,} of its {rows:,} rows are bad, more than {key} allows{example}"
    return None
