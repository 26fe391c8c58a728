"""Infers a schema from a sample, and the settings that the sample was read with.

The sample's values suggest a first schema. The sample is then loaded with it, and the fields that
reject rows are revised, until nothing changes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.csv.conventions import Conventions
from icefeed.formats.csv.exported_values import exported_type
from icefeed.formats.csv.header import NULL_WORDS, UNNAMED, positional_name
from icefeed.formats.csv.readings import DAY_FIRST, DateColumn, NumberColumn
from icefeed.formats.isolation import read_isolated
from icefeed.formats.plan import CELL_FORMATS, MOST_COLUMNS, Findings, Policy, ReadPlan, Reject
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.rows.refitting import Misfits, add_misfits, misfits_among, refitted
from icefeed.formats.rows.sample import Sample
from icefeed.schema.awaited import mark_awaited
from icefeed.schema.causes import RejectCode
from icefeed.schema.growth import without_clashes
from icefeed.schema.infer import decided_struct, infer_type, merged_struct, observed_struct
from icefeed.schema.text import Cell, DoubtfulCell
from icefeed.schema.types import (
    DOUBLE,
    NULL,
    STRING,
    TIMESTAMP,
    Field,
    Scalar,
    Struct,
    Type,
    all_exact,
    children,
    fold_name,
    map_named_fields,
    named_fields,
)
from icefeed.schema.values import REBUILD_ADVICE_START
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Stores

_MOST_TRIES = 12
_CODES_NO_TYPE_CURES = (RejectCode.MISREAD, RejectCode.ENCODING, RejectCode.ERROR_CELL)


@dataclass
class Inferred:
    """A schema that was inferred, with what `init` reports about it."""

    schema: Struct
    settings: dict[str, Any]
    """The settings on which all the sampled files agree, by their keys under `source.file`."""
    doubts: dict[str, str] = field(default_factory=dict)
    """For each field that looks like something else, why it is a string."""
    rejects: list[Reject] = field(default_factory=list)
    """The sample's rejects that no other type would help."""


def infer(sample: Sample, stores: Stores, plan: ReadPlan) -> Inferred | None:
    """Infers the sample's schema. Returns None if the sample holds no record."""
    settings = {key: next(iter(seen)) for key, seen in sample.settings.items() if len(seen) == 1}
    inferred = Inferred(Struct(()), settings)
    if plan.options.format in CELL_FORMATS and not sample.stated_schema.fields:
        observed = _observe_cells(sample.records, plan, inferred)
    else:
        of_records = observed_struct(sample.records, plan.policy.names_zone)
        observed = merged_struct(sample.stated_schema, of_records)
    if not observed.fields:
        return None
    inferred.schema = _first_schema(observed, sample.from_paths)
    misfits: Misfits = {}
    for _ in range(_MOST_TRIES):
        rows, inferred.rejects = _load_sample(sample, stores, replace(plan, schema=inferred.schema))
        schema = _revised_schema(inferred, sample.stated_schema, misfits, plan.policy.names_zone)
        if schema == inferred.schema and not (rows or plan.options.changes):
            # Types that the files state give way last, if not a single row loads with them.
            schema = _revised_schema(inferred, Struct(()), misfits, plan.policy.names_zone)
        if schema == inferred.schema:
            break
        inferred.schema = schema
    return inferred if inferred.schema.fields else None


def _first_schema(observed: Struct, from_paths: Struct) -> Struct:
    """Returns the schema that the records and the paths suggest, before any trial."""
    fields = Struct(merged_struct(observed, from_paths).fields[:MOST_COLUMNS])
    if all(field.type == NULL for field in observed.fields):  # A path alone makes no table.
        fields = Struct(tuple(replace(field, awaited=True) for field in fields.fields))
    else:
        fields = Struct(children(mark_awaited(fields)))
    return all_exact(without_clashes(decided_struct(fields)))


@dataclass
class _SampledColumn:
    """The cells that a sample of CSV, text or workbooks has in one column."""

    name: str
    """Its first spelling."""
    cells: dict[str, None] = field(default_factory=dict)
    """The distinct cells that are neither blank nor doubtful, in their order."""
    has_value: bool = False
    has_text_cell: bool = False
    """Whether a workbook says that one of the cells is text. Such a cell is no `Cell`."""

    @cached_property
    def texts(self) -> pa.Array:
        return pa.array([cell for cell in self.cells if cell not in NULL_WORDS], pa.string())

    @property
    def batch(self) -> pa.RecordBatch:
        return pa.record_batch({self.name: self.texts})


def _sampled_columns(records: Sequence[dict[str, Any]]) -> list[_SampledColumn]:
    columns: dict[str, _SampledColumn] = {}
    for record in records:
        for name, cell in record.items():
            key = fold_name(name)
            column = columns.get(key)
            if column is None:
                column = columns[key] = _SampledColumn(name)
            if not cell:
                continue
            column.has_value = True
            if not cell.strip():
                continue
            if type(cell) is str and cell not in NULL_WORDS:
                column.has_text_cell = True
            if type(cell) is not DoubtfulCell:
                column.cells[cell] = None
    if columns and all(map(UNNAMED.fullmatch, columns)):  # One that is empty still has its place.
        names = map(positional_name, range(1 + max(int(name[2:]) for name in columns)))
        return [columns.get(name) or _SampledColumn(name) for name in names]
    return list(columns.values())


def _observe_cells(records: Sequence[dict[str, Any]], plan: ReadPlan, inferred: Inferred) -> Struct:
    """Returns the fields that records of cells suggest, with a format for dates that need one.

    It also adds to `inferred` the doubts about columns, and the decimal mark if all agree on one.
    """
    columns = _sampled_columns(records)
    guesses = _guess_two_way_fields(columns)
    has_semicolons = inferred.settings.get("csv.delimiter", ",") == ";"
    conventions = Conventions(guesses, plan.options, has_commas=has_semicolons)
    for column in columns:
        if column.name in guesses:
            conventions.observe(column.batch, conventions.readings(column.batch))
    ways = conventions.choose_ways()

    fields = []
    decimal_marks = set()
    has_commas = False
    for column in columns:
        name = column.name
        batch, doubts = conventions.rewrite(column.batch, conventions.readings(column.batch), ways)
        type_ = _cell_type(column, batch[name], plan, has_doubts=bool(doubts))
        way = ways.get(name)
        format_ = None
        if name in guesses and type_ == STRING and way is None:
            reason = next((cells[name].reason for cells in doubts.values()), None)
            if reason or guesses[name].type == TIMESTAMP:
                inferred.doubts[name] = reason or "day and month could be either way; add `format`"
        elif way and type_ != STRING and guesses[name].type == TIMESTAMP:
            format_ = _date_format(column.texts.to_pylist(), way)
        elif way and type_ != STRING:
            decimal_marks.add(way)
            has_commas |= bool(pc.match_substring(column.texts, ",").true_count)
        fields.append(Field(name, type_ if column.has_value else NULL, format=format_))
    if len(decimal_marks) == 1 and (has_commas or has_semicolons) and plan.options.decimal is None:
        inferred.settings["csv.decimal"] = decimal_marks.pop()
    return Struct(tuple(fields))


def _guess_two_way_fields(columns: Sequence[_SampledColumn]) -> dict[str, Field]:
    """Returns a stand-in field for each column whose way of writing has to be settled."""
    guesses = {}
    for column in columns:
        type_ = _two_way_type(column.texts)
        if type_ and not (type_ == DOUBLE and column.has_text_cell):
            guesses[column.name] = Field(column.name, type_)
    return guesses


def _cell_type(column: _SampledColumn, read: pa.Array, plan: ReadPlan, has_doubts: bool) -> Type:
    """Returns a column's type. `read` has its texts as the file's conventions respell them."""
    type_: Type = STRING
    if not has_doubts:
        values = map(str if column.has_text_cell else Cell, read.to_pylist())
        type_ = infer_type(values, plan.policy.names_zone)
    if plan.options.dialect and type_ == STRING:
        return exported_type(column.texts.to_pylist()) or STRING
    return type_


def _two_way_type(text: pa.Array) -> Scalar | None:
    """Returns TIMESTAMP or DOUBLE if the texts are dates or numbers that can be written two ways.

    Codes such as 555 123 456 and 10.200.100.100 are neither.
    """
    if not len(text):
        return None
    if np.logical_or(*DateColumn(text).fits.values()).all():
        return TIMESTAMP
    fits = NumberColumn(text).fits
    has_comma = pc.match_substring(text, ",").true_count
    is_grouped = pc.match_substring_regex(text, r"\d[^\d.eE+-]\d|\..*\.").true_count
    is_number = any(fit.all() for fit in fits.values())
    has_mark = has_comma or pc.match_substring(text, ".").true_count
    return DOUBLE if is_number and has_mark and (has_comma or not is_grouped) else None


def _date_format(values: list[str], order: str) -> str:
    """Returns a format for these dates, whose day and month are in this order."""
    mark = re.sub(r"[\d\s]", "", values[0])[0]
    date = ("dd/MM/yyyy" if order == DAY_FIRST else "MM/dd/yyyy").replace("/", mark)
    if not any(":" in value for value in values):
        return date
    is_half_day = any(value.strip().lower().endswith("m") for value in values)
    return date + ("[ h:mm[:ss] a]" if is_half_day else "[ HH:mm[:ss[.SSS]]]")


def _load_sample(sample: Sample, stores: Stores, plan: ReadPlan) -> tuple[int, list[Reject]]:
    """Loads the sample, since a type is only right if the reader agrees.

    Returns the number of good rows, and the rejects.
    """
    plan = replace(plan, policy=Policy(missing_fields="allow"), extra_fields=())
    rows = 0
    rejects: list[Reject] = []
    for file in sample.files:
        try:
            read = partial(_load_start_of_file, file, stores, plan, sample.records_each)
            file_rows, file_rejects = read_isolated(plan.options.format, read)
        except (BrokenFile, FileGone):
            continue  # The load records it.
        rows += file_rows
        rejects += file_rejects
    return rows, rejects


def _load_start_of_file(
    file: SourceFile, stores: Stores, plan: ReadPlan, most_records: int
) -> tuple[int, list[Reject]]:
    """Returns the number of good rows, and the rejects, among a file's first records."""
    rows = 0
    rejects = []
    with stores(file.url).open(file) as stream:
        for part in Reader(plan).parts(Piece(file), stream, Findings()):
            rows += part.rows.num_rows
            rejects += part.rejects
            if rows + len(rejects) >= most_records:
                break
    return rows, rejects


def _revised_schema(
    inferred: Inferred, stated: Struct, misfits: Misfits, names_zone: bool
) -> Struct:
    """Returns the schema with a change to each field that rejected a row in the last trial.

    Such a field loses its format, and if that is not enough gets another type. A type that is
    `stated` by the files is kept, unless the table's nearest type loses some of a value. `misfits`
    gathers what each trial has found.
    """
    stated_paths = {path for path, field in named_fields(stated) if field.type != NULL}
    causes = [
        cause
        for cause in (reject.cause for reject in inferred.rejects)
        if cause.field
        and cause.code not in _CODES_NO_TYPE_CURES
        and (cause.field not in stated_paths or cause.code == RejectCode.INEXACT)
    ]
    reasons = {cause.field: cause.reason.partition(REBUILD_ADVICE_START)[0] for cause in causes}
    fields = dict(named_fields(inferred.schema))
    formatted = {path for path, field in fields.items() if field.format and path in reasons}
    if formatted:
        return map_named_fields(
            inferred.schema, lambda f, path: replace(f, format=None) if path in formatted else f
        )
    add_misfits(misfits, misfits_among(causes, names_zone))
    latest = {path: type_ for path, type_ in misfits.items() if path in reasons}
    schema = refitted(inferred.schema, latest, names_zone)
    for path, new in named_fields(schema):
        if path in reasons and new.type == STRING and fields[path].type != STRING:
            inferred.doubts[path] = reasons[path]
    return schema
