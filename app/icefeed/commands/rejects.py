"""`rejects`: groups the rejects by field and code, and gives each kind its remedy."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from icefeed.commands.survey import Scope, StoredJob, Survey
from icefeed.feed.schema.columns import Columns
from icefeed.ledger import rejects
from icefeed.ledger.reader import read
from icefeed.schema.causes import RejectCode
from icefeed.schema.times import micros_to_datetime
from icefeed.schema.types import NULL, Struct, named_fields
from icefeed.worker.rejects import REJECTS_SCHEMA

_COLUMNS = ("field", "code", "rejected_at", "batch", "path", "member", "line", "reason")
_SAMPLE_KEY = ("batch", "path", "member", "line")
_LONGEST_RECORD = 1000

_OR_REBUILD = (
    "Where the column cannot change to that type, run `icefeed rebuild` in place of `retry`."
)
# The remedy by code, for rejects that `retry` loads once the config is changed.
_CONFIG_REMEDIES = {
    RejectCode.BAD_VALUE: "Give the field a type or `format` that fits, or add the text to its "
    f"`null_values`. {_OR_REBUILD}",
    RejectCode.OUT_OF_RANGE: f"Give the field a wider type. {_OR_REBUILD}",
    RejectCode.INEXACT: "Give the field a type that holds all of the value, or a decimal "
    f"`round: true`. {_OR_REBUILD}",
    RejectCode.AMBIGUOUS: "Say how it is read, with the field's `format` or "
    "source.file.csv.decimal.",
    RejectCode.REQUIRED: "Give the field a `from` that has a value, or stop requiring it.",
    RejectCode.UNKNOWN_FIELD: "Add the field to the schema, or change source.new_fields.",
    RejectCode.NO_FIELDS: "Name the records' fields in the schema, or set "
    "source.file.json.records_path.",
    RejectCode.ENCODING: "Set source.file.encoding.",
    RejectCode.CELL_COUNT: "If the rows are meant to differ, set source.file.csv.ragged = allow.",
    RejectCode.NO_MATCH: "Widen source.file.text.pattern.",
    RejectCode.ERROR_CELL: "Add the error to the field's `null_values`.",
    RejectCode.SQL_ERROR: "Let the SQL take such rows, as with try_cast.",
    RejectCode.PYTHON_ERROR: "Let the function take such rows.",
    RejectCode.UNSTORABLE: "Loosen the table's constraint, or change the value in a transform.",
    None: "Mend the config as the reason says.",  # The ledger's format 1 has no codes.
}
# With these codes, the value may be right and the column's type wrong.
_WRONG_TYPE_CODES = (RejectCode.BAD_VALUE, RejectCode.OUT_OF_RANGE, RejectCode.INEXACT)
_REBUILD_INFERRED = (
    "Nothing, if the value is right: icefeed chose this column's type, and will choose anew. If "
    "the text means null, add it to the field's `null_values` and run `icefeed retry` instead."
)
# No change of the config, and no command, loads these.
_REMEDIES_WITHOUT_COMMAND = {
    RejectCode.OVERTAKEN: "Nothing, unless the row is wrong now. Then send a newer record of "
    "its key.",
    RejectCode.BAD_MESSAGE: "Send the queue only the bucket's notifications.",
}
_RELAX_RULE = "Correct the rule, if it is too strict."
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


class _Advice(NamedTuple):
    remedy: str
    command: tuple[str, ...] = ()


_FieldAndCode = tuple[str | None, str | None]
_Row = dict[str, Any]


def reject_kinds(survey: Survey, scope: Scope) -> list[RejectKind]:
    """Returns the kinds of the rejects that are still set aside, the commonest first."""
    if not (stored := survey.stored):
        return []
    counts, samples = _count_by_kind(stored, scope)
    texts = _record_texts(stored, list(samples.values()))
    destination = survey.settings.destination
    can_reload = destination.lineage and destination.mode == "append"
    inferred = _inferred_fields(survey, stored) if samples else set()
    kinds = []
    for key, row in samples.items():
        text = texts.get(tuple(row[name] for name in _SAMPLE_KEY))
        advice = _advice(row, can_reload, is_inferred=row["field"] in inferred)
        kind = RejectKind(
            field=row["field"],
            code=row["code"],
            count=counts[key],
            first_seen=micros_to_datetime(row["rejected_at"]),
            sample=RejectExample(row["path"], row["member"], row["line"], row["reason"], text),
            remedy=advice.remedy,
            command=advice.command,
        )
        kinds.append(kind)
    return sorted(kinds, key=lambda kind: (-kind.count, kind.first_seen, kind.field or ""))


def _count_by_kind(
    stored: StoredJob, scope: Scope
) -> tuple[Counter[_FieldAndCode], dict[_FieldAndCode, _Row]]:
    """Returns the number of rejects of each kind, and its earliest one.

    The rejects may be more than fit in memory, so they are read in pages.
    """
    counts = Counter[_FieldAndCode]()
    earliest: dict[_FieldAndCode, _Row] = {}
    for page in rejects.scan_current(stored.tables, stored.ledger.entries(), _COLUMNS):
        page = page.filter(scope.time_filter("rejected_at"))
        page = page.sort_by([(name, "ascending") for name in ("rejected_at", "line")])
        numbered = page.append_column("index", pa.array(np.arange(len(page))))
        kinds = numbered.group_by(["field", "code"]).aggregate(
            [([], "count_all"), ("index", "min")]
        )
        first_rows = page.take(kinds["index_min"]).to_pylist()
        for count, row in zip(kinds["count_all"].to_pylist(), first_rows, strict=True):
            key = row["field"], row["code"]
            counts[key] += count
            if key not in earliest or row["rejected_at"] < earliest[key]["rejected_at"]:
                earliest[key] = row
    return counts, earliest


def _record_texts(stored: StoredJob, samples: list[_Row]) -> dict[tuple[Any, ...], str]:
    """Fetches the start of each sample's record, by the values of its _SAMPLE_KEY."""
    where = {name: {row[name] for row in samples} - {None} for name in ("batch", "path", "line")}
    where["job"] = {stored.ledger.job}
    rows = read(stored.tables.rejects, REJECTS_SCHEMA, (*_SAMPLE_KEY, "record"), where)
    keys = zip(*(rows[name].to_pylist() for name in _SAMPLE_KEY), strict=True)
    texts = pc.utf8_slice_codeunits(rows["record"], 0, _LONGEST_RECORD)
    return dict(zip(keys, texts.to_pylist(), strict=True))


def _inferred_fields(survey: Survey, stored: StoredJob) -> set[str]:
    """Returns the fields whose types icefeed chose, and that the config has not typed since."""
    table = stored.tables.destination
    source = survey.settings.source
    columns = Columns(survey.settings, table.name, table, None)
    schema = columns.schema_of(table)
    if columns.has_source_schema:
        schema = columns.records(stored.tables.ledger) or Struct(())
    configured = source.declared if isinstance(source.declared, Struct) else source.overlay
    typed = {path for path, field in named_fields(configured or Struct(())) if field.type != NULL}
    return {path for path, field in named_fields(schema) if field.exact} - typed


def _advice(reject: _Row, can_reload: bool, is_inferred: bool) -> _Advice:
    """Chooses the remedy for a reject. `is_inferred` says that icefeed chose its field's type."""
    code = reject["code"]
    if code in _REMEDIES_WITHOUT_COMMAND:
        return _Advice(_REMEDIES_WITHOUT_COMMAND[code])
    if is_inferred and code in _WRONG_TYPE_CODES:
        return _Advice(_REBUILD_INFERRED, ("rebuild",))
    if code in _CONFIG_REMEDIES:
        return _Advice(_CONFIG_REMEDIES[code], ("retry",))
    if code not in list(RejectCode):  # It is the name of one of the user's rules.
        return _Advice(_RELAX_RULE, ("retry",))
    if can_reload:
        return _Advice(_RELOAD, ("reload", reject["path"]))
    return _Advice(_SEND_AGAIN)
