"""A schema from a sample, and the settings that it was read with."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.csv.conventions import DAY_FIRST, Conventions, Dates, Numbers
from icefeed.formats.csv.exported_values import exported_type
from icefeed.formats.csv.header import NULL_WORDS, UNNAMED, unnamed
from icefeed.formats.isolation import read_apart
from icefeed.formats.plan import CELL_FORMATS, MOST_COLUMNS, Findings, Policy, ReadPlan, Reject
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.rows.refitting import Misfits, add_misfits, misfits_among, refitted
from icefeed.formats.rows.sample import Sample
from icefeed.schema.awaited import mark_awaited
from icefeed.schema.causes import RejectCode
from icefeed.schema.growth import without_clashes
from icefeed.schema.infer import decided_struct, infer_type, merged_struct, observed_struct
from icefeed.schema.text import Cell, Doubtful
from icefeed.schema.types import (
    DOUBLE,
    NULL,
    STRING,
    TIMESTAMP,
    Field,
    Scalar,
    Struct,
    all_exact,
    children,
    folded,
    map_named_fields,
    paths_of,
)
from icefeed.schema.values import REBUILD_ADVICE_START
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Stores

_MOST_TRIES = 12
# No other type would help.
_OF_NO_TYPE = (RejectCode.MISREAD, RejectCode.ENCODING, RejectCode.ERROR_CELL)


@dataclass
class Inferred:
    schema: Struct
    settings: dict[str, Any]
    """By the key under `source.file`, where all the sampled files agree."""
    doubts: dict[str, str] = field(default_factory=dict)
    """Why a field that looks like something else is a string."""
    rejects: list[Reject] = field(default_factory=list)
    """Those of the sample that no type would help."""


def infer(sample: Sample, stores: Stores, plan: ReadPlan) -> Inferred | None:
    """None when the sample holds no record."""
    settings = {key: next(iter(seen)) for key, seen in sample.settings.items() if len(seen) == 1}
    inferred = Inferred(Struct(()), settings)
    if plan.options.format in CELL_FORMATS and not sample.own_schema.fields:
        seen = _of_cells(sample.records, plan, inferred)
    else:
        seen = merged_struct(
            sample.own_schema, observed_struct(sample.records, plan.policy.names_zone)
        )
    if not seen.fields:
        return None
    fields = Struct(merged_struct(seen, sample.from_paths).fields[:MOST_COLUMNS])
    if all(field.type == NULL for field in seen.fields):  # A path alone makes no table.
        fields = Struct(tuple(replace(field, awaited=True) for field in fields.fields))
    else:
        fields = Struct(children(mark_awaited(fields)))
    inferred.schema = all_exact(without_clashes(decided_struct(fields)))
    misfits: Misfits = {}
    for _ in range(_MOST_TRIES):
        rows, inferred.rejects = _trial(sample, stores, replace(plan, schema=inferred.schema))
        schema = _after_trial(inferred, sample.own_schema, misfits, plan.policy.names_zone)
        if schema == inferred.schema and not (rows or plan.options.changes):
            # Types that the files state give way last, if not a single row loads with them.
            schema = _after_trial(inferred, Struct(()), misfits, plan.policy.names_zone)
        if schema == inferred.schema:
            break
        inferred.schema = schema
    return inferred if inferred.schema.fields else None


def _of_cells(records: Sequence[dict[str, Any]], plan: ReadPlan, inferred: Inferred) -> Struct:
    columns: dict[str, tuple[str, dict[str, None]]] = {}
    with_value = set()
    with_text = set()  # A workbook says which of its cells are text, and those are no `Cell`.
    for record in records:
        for name, cell in record.items():
            first_spelling, cells = columns.setdefault(folded(name), (name, {}))
            if cell:
                with_value.add(first_spelling)
            if type(cell) is str and cell.strip() and cell not in NULL_WORDS:
                with_text.add(first_spelling)
            if cell and cell.strip() and type(cell) is not Doubtful:
                cells[cell] = None
    if columns and all(map(UNNAMED.fullmatch, columns)):  # One that is empty still has its place.
        names = map(unnamed, range(1 + max(int(name[2:]) for name in columns)))
        columns = {name: columns.get(name, (name, {})) for name in names}
    texts = {
        name: pa.array([cell for cell in cells if cell not in NULL_WORDS], pa.string())
        for name, cells in columns.values()
    }
    guesses = {
        name: Field(name, kind)
        for name, text in texts.items()
        if (kind := _may_be(text)) and not (kind == DOUBLE and name in with_text)
    }
    delimiter = inferred.settings.get("csv.delimiter", ",")
    conventions = Conventions(guesses, plan.options, has_commas=delimiter == ";")
    batches = {name: pa.record_batch({name: text}) for name, text in texts.items()}
    for name in guesses:
        conventions.observe(batches[name], conventions.readings(batches[name]))
    fields, marks, ways = [], defaultdict(list), conventions.ways()
    for name, text in texts.items():
        batch, doubts = conventions.applied(
            batches[name], conventions.readings(batches[name]), ways
        )
        values = map(str if name in with_text else Cell, batch[name].to_pylist())
        type_ = STRING if doubts else infer_type(values, plan.policy.names_zone)
        if plan.options.dialect and type_ == STRING:
            type_ = exported_type(text.to_pylist()) or STRING
        way, format_ = ways.get(name), None
        if name in guesses and type_ == STRING and way is None:
            reason = next((cells[name].reason for cells in doubts.values()), None)
            if reason or guesses[name].type == TIMESTAMP:
                inferred.doubts[name] = reason or "day and month could be either way; add `format`"
        elif way and type_ != STRING and guesses[name].type == TIMESTAMP:
            format_ = _format_of(text.to_pylist(), way)
        elif way and type_ != STRING:
            marks[way].append(name)
        fields.append(Field(name, type_ if name in with_value else NULL, format=format_))
    has_commas = any(
        pc.match_substring(texts[n], ",").true_count for ns in marks.values() for n in ns
    )
    if len(marks) == 1 and (has_commas or delimiter == ";") and plan.options.decimal is None:
        inferred.settings["csv.decimal"] = next(iter(marks))
    return Struct(tuple(fields))


def _may_be(text: pa.Array) -> Scalar | None:
    """A kind that has two spellings. Codes such as 555 123 456 and 10.200.100.100 are none."""
    if not len(text):
        return None
    if np.logical_or(*Dates(text).fits.values()).all():
        return TIMESTAMP
    fits = Numbers(text).fits
    has_comma = pc.match_substring(text, ",").true_count
    is_grouped = pc.match_substring_regex(text, r"\d[^\d.eE+-]\d|\..*\.").true_count
    is_number = any(fit.all() for fit in fits.values())
    has_mark = has_comma or pc.match_substring(text, ".").true_count
    return DOUBLE if is_number and has_mark and (has_comma or not is_grouped) else None


def _format_of(values: list[str], order: str) -> str:
    mark = re.sub(r"[\d\s]", "", values[0])[0]
    date = ("dd/MM/yyyy" if order == DAY_FIRST else "MM/dd/yyyy").replace("/", mark)
    if not any(":" in value for value in values):
        return date
    is_half_day = any(value.strip().lower().endswith("m") for value in values)
    return date + ("[ h:mm[:ss] a]" if is_half_day else "[ HH:mm[:ss[.SSS]]]")


def _trial(sample: Sample, stores: Stores, plan: ReadPlan) -> tuple[int, list[Reject]]:
    """Loads the sample, since a type is only right if the reader agrees.

    Returns the number of good rows, and the rejects.
    """
    plan = replace(plan, policy=Policy(missing_fields="allow"), extra_fields=())
    rows = 0
    rejects: list[Reject] = []
    for file in sample.files:
        try:
            read = partial(_first_rows, file, stores, plan, sample.records_each)
            own_rows, own_rejects = read_apart(plan.options.format, read)
        except (BrokenFile, FileGone):
            continue  # The load records it.
        rows += own_rows
        rejects += own_rejects
    return rows, rejects


def _first_rows(
    file: SourceFile, stores: Stores, plan: ReadPlan, most_records: int
) -> tuple[int, list[Reject]]:
    rows = 0
    rejects = []
    with stores(file.url).open(file) as stream:
        for part in Reader(plan).parts(Piece(file), stream, Findings()):
            rows += part.rows.num_rows
            rejects += part.rejects
            if rows + len(rejects) >= most_records:
                break
    return rows, rejects


def _after_trial(inferred: Inferred, stated: Struct, misfits: Misfits, names_zone: bool) -> Struct:
    """A field that rejects a row loses its format, and if that is not enough gets another type.

    A type that the files state is kept, unless the table's nearest type loses some of a value.
    `misfits` gathers what each trial has found.
    """
    stated_paths = {path for path, field in paths_of(stated) if field.type != NULL}
    causes = [
        cause
        for cause in (reject.cause for reject in inferred.rejects)
        if cause.field
        and cause.code not in _OF_NO_TYPE
        and (cause.field not in stated_paths or cause.code == RejectCode.INEXACT)
    ]
    reasons = {cause.field: cause.reason.partition(REBUILD_ADVICE_START)[0] for cause in causes}
    fields = dict(paths_of(inferred.schema))
    if formatted := {path for path, field in fields.items() if field.format and path in reasons}:
        return map_named_fields(
            inferred.schema, lambda f, path: replace(f, format=None) if path in formatted else f
        )
    add_misfits(misfits, misfits_among(causes, names_zone))
    schema = refitted(inferred.schema, {p: misfits[p] for p in misfits if p in reasons}, names_zone)
    for path, new in paths_of(schema):
        if path in reasons and new.type == STRING and fields[path].type != STRING:
            inferred.doubts[path] = reasons[path]
    return schema
