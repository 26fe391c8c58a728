"""Compares the columns that a file names, in a header or a schema, with the table's fields."""

from collections.abc import Collection, Iterator

from icefeed.errors import BrokenFile
from icefeed.formats.plan import Findings, ReadPlan
from icefeed.schema.causes import quote_content
from icefeed.schema.growth import wanted_by_types
from icefeed.schema.types import Struct, Type, children, dotted_name, fold_name

_MOST_NAMED = 5


def compare_columns(plan: ReadPlan, from_path: Collection[str], findings: Findings) -> None:
    """Notes which fields the file has a column for, and what a typed file asks of the schema.

    Raises BrokenFile if a typed file has none of the fields, or a file seems to have renamed a
    column. `from_path` names the fields that its path fills.
    """
    schema = plan.read_schema
    policy = plan.policy
    columns = findings.columns or Struct(())
    present = _fields_with_a_column(columns, schema)
    findings.present_fields |= present
    if findings.stated_schema and policy.adds_fields:
        wanted = wanted_by_types(findings.stated_schema, schema)
        assert isinstance(wanted, Struct)
        findings.add_wanted(wanted)
    if findings.stated_schema and not present and policy.new_fields != "add":
        names = quote_content(", ".join(field.name for field in columns.fields))
        raise BrokenFile(f"none of its columns ({names}) is in the schema; correct the names")
    if policy.new_fields in ("ignore", "add") and policy.missing_fields == "fail":
        rename = next(_possible_renames(columns, schema, "", policy.awaited, from_path), None)
        if rename:
            lacking, unknown = map(_names_text, rename)
            raise BrokenFile(
                f"it lacks {lacking} and has {unknown} outside the schema, as if a column was "
                "renamed; give the field `from`, or `optional: true`, or set "
                "source.missing_fields = allow"
            )


def _fields_with_a_column(columns: Struct, schema: Struct) -> set[str]:
    return {field.name for field in schema.fed if any(map(columns.find, field.top_level_names))}


def _possible_renames(
    columns: Type, type_: Type, path: str, awaited: Collection[str], from_path: Collection[str] = ()
) -> Iterator[tuple[list[str], list[str]]]:
    """Yields the lacking fields and the unknown columns of each struct that has both."""
    if not (isinstance(columns, Struct) and isinstance(type_, Struct)):
        if type(columns) is type(type_) and children(type_):
            yield from _possible_renames(
                children(columns)[-1].type, children(type_)[-1].type, path, awaited
            )
        return
    filled = _fields_with_a_column(columns, type_) | set(from_path)
    lacking = [
        dotted_name(path, f.name) for f in type_.fed if f.name not in filled and not f.optional
    ]
    unknown = [dotted_name(path, f.name) for f in columns.fields if not type_.reads(f.name)]
    unknown = [name for name in unknown if fold_name(name) not in awaited]
    if lacking and unknown:
        yield lacking, unknown
    for column in columns.fields:
        if field := type_.without_sources.find(column.name):
            yield from _possible_renames(
                column.type, field.type, dotted_name(path, field.name), awaited
            )


def _names_text(names: list[str]) -> str:
    text = ", ".join(name[:60] for name in names[:_MOST_NAMED])
    return f"{text}, …" if len(names) > _MOST_NAMED else text
