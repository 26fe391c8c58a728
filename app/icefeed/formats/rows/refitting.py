"""Changes inferred types, so that they hold the values which the sample missed: the "misfits"."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from icefeed.errors import BrokenFile, FileDenied, FileGone
from icefeed.formats.plan import Findings, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.schema.causes import BadRow, RejectCode
from icefeed.schema.infer import merged_type, observed_struct
from icefeed.schema.numerals import Numerals
from icefeed.schema.text import Cell
from icefeed.schema.types import (
    BIGINT,
    DATE,
    INT,
    NULL,
    NUMBERS,
    STRING,
    TIMES,
    TIMESTAMP,
    TIMESTAMP_NTZ,
    Array,
    Field,
    Scalar,
    Struct,
    Type,
    map_named_fields,
    named_fields,
)
from icefeed.storage.store import Stores

Misfits = dict[str, Type]
"""For each field that refused some values, the type that those values alone would get."""

# INVALID_JSON is among them because a struct or an array parses text that a string would keep.
_CODES_ANOTHER_TYPE_MAY_CURE = (
    RejectCode.BAD_VALUE,
    RejectCode.OUT_OF_RANGE,
    RejectCode.INEXACT,
    RejectCode.INVALID_JSON,
)


@dataclass(frozen=True)
class Trial:
    """What reading a whole file by a schema has shown."""

    misfits: Misfits
    present: set[str]
    """The top-level fields that the file has."""


def try_schema(plan: ReadPlan, stores: Stores, piece: Piece) -> Trial:
    """Reads a whole file by the plan's schema. A file that cannot be read gives an empty trial."""
    findings = Findings()
    time_fields = {path for path, field in named_fields(plan.schema) if str(field.type) in TIMES}
    misfits: Misfits = {}
    try:
        with stores(piece.file.url).open(piece.file) as stream:
            for part in Reader(plan).parts(piece, stream, findings):
                causes = [reject.cause for reject in part.rejects]
                causes = [cause for cause in causes if cause.code in _CODES_ANOTHER_TYPE_MAY_CURE]
                if (
                    findings.stated_schema
                ):  # One `infinity` does not overrule a type that is stated.
                    causes = [
                        cause
                        for cause in causes
                        if cause.field not in time_fields or cause.code == RejectCode.INEXACT
                    ]
                add_misfits(misfits, misfits_among(causes, plan.policy.names_zone))
    except (BrokenFile, FileGone, FileDenied):
        return Trial({}, set())
    return Trial(misfits, findings.present_fields)


def add_misfits(misfits: Misfits, more: Mapping[str, Type]) -> None:
    for path, type_ in more.items():
        misfits[path] = merged_type(misfits.get(path, NULL), type_)


def refitted(schema: Struct, misfits: Mapping[str, Type], names_zone: bool) -> Struct:
    """Returns the schema with another type for each field that has misfits.

    The new type may hold the misfits too. Types only ever move towards string, so trials that
    repeat this come to an end.
    """

    def refit(field: Field, path: str) -> Field:
        if path not in misfits:
            return field
        # The items of an array have its name. They change first, and it only if that is no help.
        if isinstance(field.type, Array) and field.type.item.type != STRING:
            return field
        return _refitted_field(field, misfits[path], names_zone)

    return map_named_fields(schema, refit)


def _refitted_field(field: Field, misfit: Type, names_zone: bool) -> Field:
    old = field.type
    new: Type = STRING
    if isinstance(misfit, Numerals) and isinstance(old, Scalar) and old.name in NUMBERS:
        is_decimal = old.name == "decimal"
        already_held = Numerals(
            places=frozenset([old.scale]),
            fit_bigint=old in (INT, BIGINT),
            fit_double=not is_decimal,
        )
        new = misfit.merged(already_held).decided()
    elif old == DATE and misfit == (TIMESTAMP if names_zone else TIMESTAMP_NTZ):
        new = misfit
    if new in (old, STRING):
        return replace(field, type=STRING, exact=True)
    return replace(field, type=new)


def misfits_among(causes: Iterable[BadRow], names_zone: bool) -> Misfits:
    """Returns, for each field that these causes blame, the type of the values that it refused."""
    values = defaultdict(set)
    for cause in causes:
        if cause.field:
            values[cause.field].add(Cell(cause.value or ""))
    return {
        path: observed_struct(({"": cell} for cell in cells), names_zone).fields[0].type
        for path, cells in values.items()
    }
