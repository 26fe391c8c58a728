"""The rejects by field and code, each kind with its remedy."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.commands.survey import Records, Scope, Survey
from icefeed.feed.schema.columns import Columns
from icefeed.ledger import rejects
from icefeed.ledger.reader import read
from icefeed.schema.text import Code, moment
from icefeed.schema.types import NULL, Struct, paths_of
from icefeed.worker.rejects import REJECTS_SCHEMA

_COLUMNS = ("field", "code", "rejected_at", "batch", "path", "member", "line", "reason")
_SAMPLE_KEY = ("batch", "path", "member", "line")
_LONGEST_RECORD = 1000

_REBUILD = "Where the column cannot change to that type, run `icefeed rebuild` in place of `retry`."
_MENDED_BY_CONFIG = {
    Code.BAD_VALUE: "Give the field a type or `format` that fits, or add the text to its "
    f"`null_values`. {_REBUILD}",
    Code.OUT_OF_RANGE: f"Give the field a wider type. {_REBUILD}",
    Code.INEXACT: "Give the field a type that holds all of the value, or a decimal `round: true`. "
    + _REBUILD,
    Code.AMBIGUOUS: "Say how it is read, with the field's `format` or source.file.csv.decimal.",
    Code.REQUIRED: "Give the field a `from` that has a value, or stop requiring it.",
    Code.UNKNOWN_FIELD: "Add the field to the schema, or change source.new_fields.",
    Code.NO_FIELDS: "Name the records' fields in the schema, or set source.file.json.records_path.",
    Code.ENCODING: "Set source.file.encoding.",
    Code.CELL_COUNT: "If the rows are meant to differ, set source.file.csv.ragged = allow.",
    Code.NO_MATCH: "Widen source.file.text.pattern.",
    Code.ERROR_CELL: "Add the error to the field's `null_values`.",
    Code.SQL_ERROR: "Let the SQL take such rows, as with try_cast.",
    Code.PYTHON_ERROR: "Let the function take such rows.",
    Code.UNSTORABLE: "Loosen the table's constraint, or change the value in a transform.",
    None: "Mend the config as the reason says.",  # Format 1 has no codes.
}
_OF_THE_TYPE = (Code.BAD_VALUE, Code.OUT_OF_RANGE, Code.INEXACT)
_INFERRED = (
    "Nothing, if the value is right: icefeed chose this column's type, and will choose anew. If "
    "the text means null, add it to the field's `null_values` and run `icefeed retry` instead."
)
_BEYOND_MENDING = {
    Code.OVERTAKEN: "Nothing, unless the row is wrong now. Then send a newer record of its key.",
    Code.BAD_MESSAGE: "Send the queue only the bucket's notifications.",
}
_RELAX = "Correct the rule, if it is too strict."
_SEND_AGAIN = "Have these records corrected, and sent in a new file."
_RELOAD = "Upload the corrected file in its place."


@dataclass(frozen=True)
class RejectExample:
    """The first reject of its kind. A notification has no path."""

    path: str | None
    member: str | None
    line: int | None
    reason: str
    record: str | None = None


@dataclass(frozen=True)
class RejectKind:
    """The rejects of one field and code."""

    field: str | None
    code: str | None
    count: int
    first_seen: datetime
    sample: RejectExample
    remedy: str
    command: tuple[str, ...]
    """What to run after the remedy, if anything: the command's name, then the files."""


def kinds_of(survey: Survey, scope: Scope) -> list[RejectKind]:
    """The commonest first. The rejects may be more than fit in memory, so they go by pages."""
    if not (records := survey.records):
        return []
    counts: dict[Any, int] = {}
    firsts: dict[Any, dict[str, Any]] = {}
    for page in rejects.standing(records.tables, records.ledger.entries(), _COLUMNS):
        page = page.filter(scope.spanning("rejected_at"))
        page = page.sort_by([(name, "ascending") for name in ("rejected_at", "line")])
        groups = page.append_column("at", pa.array(np.arange(len(page)))).group_by(
            ["field", "code"]
        )
        found = groups.aggregate([([], "count_all"), ("at", "min")])
        samples = page.take(found["at_min"]).to_pylist()
        for count, first in zip(found["count_all"].to_pylist(), samples, strict=True):
            key = first["field"], first["code"]
            counts[key] = counts.get(key, 0) + count
            firsts[key] = min(firsts.get(key, first), first, key=lambda row: row["rejected_at"])
    texts = _texts(records, list(firsts.values()))
    to = survey.settings.destination
    inferred = _inferred_fields(survey, records) if firsts else set()
    kinds = []
    for key, row in firsts.items():
        text = texts.get(tuple(row[name] for name in _SAMPLE_KEY))
        sample = RejectExample(row["path"], row["member"], row["line"], row["reason"], text)
        advice = _advice(row, to.lineage and to.mode == "append", row["field"] in inferred)
        since = moment(row["rejected_at"])
        kinds.append(RejectKind(row["field"], row["code"], counts[key], since, sample, *advice))
    return sorted(kinds, key=lambda kind: (-kind.count, kind.first_seen, kind.field or ""))


def _texts(records: Records, samples: list[dict[str, Any]]) -> dict[tuple[Any, ...], str]:
    where = {name: {row[name] for row in samples} - {None} for name in ("batch", "path", "line")}
    where["job"] = {records.ledger.job}
    rows = read(records.tables.rejects, REJECTS_SCHEMA, (*_SAMPLE_KEY, "record"), where)
    keys = zip(*(rows[name].to_pylist() for name in _SAMPLE_KEY), strict=True)
    texts = pc.utf8_slice_codeunits(rows["record"], 0, _LONGEST_RECORD)
    return dict(zip(keys, texts.to_pylist(), strict=True))


def _inferred_fields(survey: Survey, records: Records) -> set[str]:
    """The fields whose types icefeed chose, and that the config has not typed since."""
    table, source = records.tables.destination, survey.settings.source
    columns = Columns(survey.settings, table.name, table, None)
    schema = columns.schema_of(table)
    if columns.has_source_schema:
        schema = columns.records(records.tables.ledger) or Struct(())
    listed = source.declared if isinstance(source.declared, Struct) else source.overlay
    typed = {path for path, field in paths_of(listed or Struct(())) if field.type != NULL}
    return {path for path, field in paths_of(schema) if field.exact} - typed


def _advice(
    row: dict[str, Any], can_reload: bool, is_inferred: bool
) -> tuple[str, tuple[str, ...]]:
    if (code := row["code"]) in _BEYOND_MENDING:
        return _BEYOND_MENDING[code], ()
    if is_inferred and code in _OF_THE_TYPE:
        return _INFERRED, ("rebuild",)
    if code in _MENDED_BY_CONFIG or code not in list(Code):
        return _MENDED_BY_CONFIG.get(code, _RELAX), ("retry",)
    return (_RELOAD, ("reload", row["path"])) if can_reload else (_SEND_AGAIN, ())
