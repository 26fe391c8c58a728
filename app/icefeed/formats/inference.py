"""A schema from a sample, and the settings that it was read with."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.csv import NULL_WORDS
from icefeed.formats.csv_conventions import DAY_FIRST, Conventions, date_readings, number_readings
from icefeed.formats.plan import MOST_COLUMNS, Findings, Policy, ReadPlan, Reject
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.sample import Sample
from icefeed.schema.infer import decided_struct, infer_type, merged_struct, observed_struct
from icefeed.schema.text import Cell
from icefeed.schema.types import (
    DOUBLE,
    STRING,
    TIMESTAMP,
    Field,
    Scalar,
    Struct,
    children,
    folded,
    joined,
    with_children,
)
from icefeed.storage.access import AwsAccess
from icefeed.storage.store import store_for

_MOST_TRIES = 8


@dataclass
class Inferred:
    schema: Struct
    settings: dict[str, Any]
    """By the key under `source.file`, where all the sampled files agree."""
    doubts: dict[str, str] = field(default_factory=dict)
    """Why a field that looks like something else is a string."""
    rejects: list[Reject] = field(default_factory=list)
    """Those of the sample that no type would help."""


def infer(sample: Sample, access: AwsAccess, plan: ReadPlan) -> Inferred | None:
    """None when the sample holds no record."""
    settings = {key: next(iter(seen)) for key, seen in sample.settings.items() if len(seen) == 1}
    inferred = Inferred(Struct(()), settings)
    if plan.options.format == "csv":
        seen = _of_cells(sample.records, plan, inferred)
    else:
        seen = merged_struct(sample.own_schema, observed_struct(sample.records))
    if not seen.fields:
        return None
    # The path's value is the one that is loaded.
    own = tuple(f for f in seen.fields if not sample.from_paths.find(f.name))
    inferred.schema = decided_struct(Struct((own + sample.from_paths.fields)[:MOST_COLUMNS]))
    for _ in range(_MOST_TRIES):
        inferred.rejects = _rejects(sample, access, replace(plan, schema=inferred.schema))
        reasons = {r.misfit.field: r.misfit.reason for r in inferred.rejects if r.misfit.field}
        loosened = _loosened(Field("", inferred.schema), "", reasons, inferred.doubts).type
        if loosened == inferred.schema or not isinstance(loosened, Struct):
            break
        inferred.schema = loosened
    return inferred if inferred.schema.fields else None


def _of_cells(records: Sequence[dict[str, Any]], plan: ReadPlan, inferred: Inferred) -> Struct:
    columns: dict[str, tuple[str, dict[str, None]]] = {}
    for record in records:
        for name, cell in record.items():
            cells = columns.setdefault(folded(name), (name, {}))[1]
            if cell and cell.strip():
                cells[cell] = None
    texts = {
        name: pa.array([cell for cell in cells if cell not in NULL_WORDS], pa.string())
        for name, cells in columns.values()
    }
    guesses = {n: Field(n, kind) for n, text in texts.items() if (kind := _may_be(text))}
    delimiter = inferred.settings.get("csv.delimiter", ",")
    conventions = Conventions(guesses, plan.options, delimiter)
    for name in sorted(guesses, key=lambda n: not pc.match_substring(texts[n], ",").true_count):
        conventions.observe(pa.record_batch({name: texts[name]}))

    fields, marks = [], defaultdict(list)
    for name, text in texts.items():
        batch, doubts = conventions.applied(pa.record_batch({name: text}))
        type_ = STRING if doubts else infer_type(map(Cell, batch[name].to_pylist()))
        way, format_ = conventions.reading(name) if name in guesses else None, None
        if name in guesses and type_ == STRING and way is None:
            reason = next((cells[name].reason for cells in doubts.values()), None)
            if reason or guesses[name].type == TIMESTAMP:
                inferred.doubts[name] = reason or "day and month could be either way; add `format`"
        elif way and type_ != STRING and guesses[name].type == TIMESTAMP:
            format_ = _format_of(text.to_pylist(), way)
        elif way and type_ != STRING:
            marks[way].append(name)
        fields.append(Field(name, type_, format=format_))
    if len(marks) == 1 and plan.options.decimal is None:
        inferred.settings["csv.decimal"] = next(iter(marks))
    return Struct(tuple(fields))


def _may_be(text: pa.Array) -> Scalar | None:
    """A kind that has two spellings. Codes such as 555 123 456 and 10.200.100.100 are none."""
    if not len(text):
        return None
    if pc.or_(*date_readings(text).fits.values()).false_count == 0:
        return TIMESTAMP
    fits = number_readings(text).fits
    has_comma = pc.match_substring(text, ",").true_count
    is_grouped = pc.match_substring_regex(text, r"\d[^\d.eE+-]\d|\..*\.").true_count
    is_number = any(fit.false_count == 0 for fit in fits.values())
    has_mark = has_comma or pc.match_substring(text, ".").true_count
    return DOUBLE if is_number and has_mark and (has_comma or not is_grouped) else None


def _format_of(values: list[str], order: str) -> str:
    mark = re.sub(r"[\d\s]", "", values[0])[0]
    date = ("dd/MM/yyyy" if order == DAY_FIRST else "MM/dd/yyyy").replace("/", mark)
    if not any(":" in value for value in values):
        return date
    is_half_day = any(value.strip().lower().endswith("m") for value in values)
    return date + ("[ h:mm[:ss] a]" if is_half_day else "[ HH:mm[:ss[.SSS]]]")


def _rejects(sample: Sample, access: AwsAccess, plan: ReadPlan) -> list[Reject]:
    """The sample is loaded for a trial, since a type is only right if the reader agrees."""
    reader = Reader(replace(plan, policy=Policy(), extra_fields=()))
    rejects: list[Reject] = []
    for file in sample.files:
        rows = 0
        try:
            with store_for(file.url, access).open(file) as stream:
                for part in reader.parts(Piece(file), stream, Findings()):
                    rejects += part.rejects
                    if (
                        rows := rows + part.rows.num_rows + len(part.rejects)
                    ) >= sample.records_each:
                        break
        except (BrokenFile, FileGone):
            continue  # The load records it.
    return rejects


def _loosened(field: Field, path: str, reasons: dict[str, str], doubts: dict[str, str]) -> Field:
    """A field that rejects a row loses its format, and if that is not enough its type."""
    type_ = field.type
    if path in reasons and type_ != STRING and "int96" not in reasons[path]:
        if field.format:
            return replace(field, format=None)
        doubts[path] = reasons[path]
        return replace(field, type=STRING)
    inner = [
        _loosened(c, joined(path, c.name) if isinstance(type_, Struct) else path, reasons, doubts)
        for c in children(type_)
    ]
    return replace(field, type=with_children(type_, inner))
