"""Holds the columns that a file names against the schema."""

from collections.abc import Collection, Iterator

from icefeed.errors import BrokenFile
from icefeed.formats.plan import Findings, ReadPlan
from icefeed.schema.causes import quote_content
from icefeed.schema.growth import wanted_by_types
from icefeed.schema.infer import merged_struct
from icefeed.schema.types import Struct, Type, children, folded, joined

_MOST_NAMED = 5


def compare_columns(plan: ReadPlan, from_path: Collection[str], found: Findings) -> None:
    """Raises if the file is a foreign one, or seems to have renamed a column."""
    schema, columns, policy = plan.read_schema, found.columns or Struct(()), plan.policy
    present = _present(columns, schema)
    found.present_fields |= present
    if found.own_schema and (policy.new_fields == "add" or policy.awaited):
        wanted = wanted_by_types(found.own_schema, schema)
        assert isinstance(wanted, Struct)
        found.wanted = merged_struct(found.wanted, wanted) if found.wanted else wanted
    if found.own_schema and not present and policy.new_fields != "add":
        names = quote_content(", ".join(field.name for field in columns.fields))
        raise BrokenFile(f"none of its columns ({names}) is in the schema; correct the names")
    if policy.new_fields in ("ignore", "add") and policy.missing_fields == "fail":
        for lacking, unknown in _renamed(columns, schema, "", policy.awaited, from_path):
            raise BrokenFile(
                f"it lacks {_listed(lacking)} and has {_listed(unknown)} outside the schema, as if "
                "a column was renamed; give the field `from`, or `optional: true`, or set "
                "source.missing_fields = allow"
            )


def _present(columns: Struct, schema: Struct) -> set[str]:
    return {field.name for field in schema.fed if any(map(columns.find, field.top_level_names))}


def _renamed(
    columns: Type, type_: Type, path: str, awaited: Collection[str], from_path: Collection[str] = ()
) -> Iterator[tuple[list[str], list[str]]]:
    """The fields without a column and the columns without a field, where a struct has both."""
    if not (isinstance(columns, Struct) and isinstance(type_, Struct)):
        if type(columns) is type(type_) and children(type_):
            yield from _renamed(children(columns)[-1].type, children(type_)[-1].type, path, awaited)
        return
    filled = _present(columns, type_) | set(from_path)
    lacking = [joined(path, f.name) for f in type_.fed if f.name not in filled and not f.optional]
    unknown = [joined(path, f.name) for f in columns.fields if not type_.reads(f.name)]
    unknown = [name for name in unknown if folded(name) not in awaited]
    if lacking and unknown:
        yield lacking, unknown
    for column in columns.fields:
        if field := type_.without_sources.find(column.name):
            yield from _renamed(column.type, field.type, joined(path, field.name), awaited)


def _listed(names: list[str]) -> str:
    return ", ".join(name[:60] for name in names[:_MOST_NAMED]) + ", …" * (len(names) > _MOST_NAMED)
