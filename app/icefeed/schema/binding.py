"""Lays the declared fields over a table's columns, by name."""

from dataclasses import replace
from datetime import UTC

from icefeed.schema.rules import rule_problems
from icefeed.schema.types import (
    DOUBLE,
    FLOAT,
    INSTANTS,
    NULL,
    NUMBERS,
    STRING,
    TIMES,
    Array,
    Field,
    Map,
    Scalar,
    Struct,
    Type,
    as_exact,
    joined,
)
from icefeed.schema.values import BINARY_FORMATS, DECIMAL_FORMATS, DIGITS_OF_A_DOUBLE, ROUND

_DIGITS = {"float": 6, "double": DIGITS_OF_A_DOUBLE}


class Binder:
    """Mismatches are gathered in `problems`. `feeds_all` fills undeclared columns too."""

    def __init__(self, feeds_all: bool, of_query: bool = False, may_round: bool = False) -> None:
        """With `of_query`, the fields are those that transform.sql gives.

        With `may_round`, a float or double column takes any number, since its owner chose it.
        """
        self._may_round = may_round
        self._of_query = of_query
        self.problems: list[str] = []
        self._feeds_all = feeds_all

    def bound(self, declared: Struct, table: Struct, path: str = "") -> Struct:
        wanted: dict[str, Field] = {}
        for field in declared.fields:
            if column := table.find(field.name):
                wanted[column.name] = field
            else:
                self._note(
                    f"The table has no column {joined(path, field.name)!r}.",
                    "Give the field a type and start the job again, which adds it; or remove it "
                    "from the config.",
                    "Add it to the table, or leave it out of transform.sql; a NULL needs a CAST.",
                )
        fields = []
        for column in table.fields:
            name = joined(path, column.name)
            if column.name in wanted:
                fields.append(self._field(wanted[column.name], column, name))
                continue
            if path and self._of_query and column.default is not None:
                self.problems.append(f"{name!r} has a default. Give its value in transform.sql.")
            elif column.required and column.default is None and not self._feeds_all:
                self._note(
                    f"The table's column {name!r} is NOT NULL.",
                    "Add it to source.schema.",
                    "Select it in transform.sql.",
                )
            fields.append(replace(column, fed=self._feeds_all))
        return Struct(tuple(fields))

    def _note(self, problem: str, remedy: str, remedy_in_query: str) -> None:
        self.problems.append(f"{problem} {remedy_in_query if self._of_query else remedy}")

    def _field(self, declared: Field, column: Field, path: str) -> Field:
        type_: Type = column.type
        match declared.type, column.type:
            case Struct() as ours, Struct() as theirs:
                type_ = self.bound(ours, theirs, path)
            case Array(our_item), Array(their_item):
                type_ = Array(self._field(our_item, their_item, path))
            case Map(_, our_value), Map(key, their_value):
                type_ = Map(key, self._field(our_value, their_value, path))
            case ours, theirs if ours != NULL and not self._takes(theirs, ours):
                self._note(
                    f"{path!r} is {ours} in the config but {theirs} in the table, which cannot "
                    "change to that.",
                    "Declare the table's type, or run `icefeed rebuild`, which loads the files "
                    "again with the config's.",
                    "CAST it in transform.sql, or run `icefeed rebuild`, which loads the files "
                    "again with the query's type.",
                )
        if declared.format and str(type_).partition("(")[0] not in _types_with(declared.format):
            option = "`round`" if declared.format == ROUND else "a format"
            remedy = "Remove it." if declared.type != NULL else "Remove it, or add a `type`."
            self.problems.append(f"{path!r} has {option}, but is {type_} in the table. {remedy}")
        for rule, problem in rule_problems(declared.rules, type_, UTC):
            self.problems.append(f"{rule} of {path!r}: {problem}")
        options = replace(declared, name=column.name, type=type_, id=column.id)
        if declared.type == NULL:  # The config leaves the type to the table.
            options = replace(options, exact=column.exact)
            options = as_exact(options) if declared.exact else options
        return replace(
            options, required=column.required, demanded=declared.required, default=column.default
        )

    def _takes(self, column: Type, declared: Type) -> bool:
        is_number = isinstance(declared, Scalar) and declared.name in NUMBERS
        if self._may_round and is_number and column in (FLOAT, DOUBLE):
            return True
        return _takes(column, declared, self._of_query)


def overlaid(found: Struct, fields: Struct) -> Struct:
    """For a new table: `source.fields` over the fields that a sample has."""
    result = {field.name: field for field in found.fields}
    for field in fields.fields:
        known = found.find(field.name)
        type_ = field.type
        if known and isinstance(known.type, Struct) and isinstance(type_, Struct):
            type_ = overlaid(known.type, type_)
        for source in filter(None, map(found.find, field.sources)):
            known = known or source
            if source.name != field.name and not fields.find(source.name):
                result.pop(source.name, None)
        exact = field.exact
        if type_ == NULL:
            type_ = known.type if known else STRING
            exact = bool(known and known.exact)
        name = own.name if (own := found.find(field.name)) else field.name
        result[name] = replace(field, name=name, type=type_, exact=exact)
    return Struct(tuple(result.values()))


def _types_with(format_: str) -> set[str]:
    """The names of the types that a format goes with."""
    names = set()
    if format_ in BINARY_FORMATS:
        names.add("binary")
    if format_ in (ROUND, *DECIMAL_FORMATS):
        names.add("decimal")
    return names or TIMES


def _takes(column: Type, declared: Type, of_query: bool) -> bool:
    """Whether the column's type can stand in, as each value is then kept whole or rejected."""
    if not (isinstance(column, Scalar) and isinstance(declared, Scalar)):
        return False
    names = {column.name, declared.name}
    if names <= NUMBERS:
        has_fraction = declared.name in ("float", "double") or declared.scale > 0
        if column.name in ("int", "bigint"):
            return not has_fraction
        if column.name in _DIGITS and declared.name == "decimal":
            # SQL makes a decimal of a mere 0.5, but a config names one to have exact fractions.
            return declared.precision <= _DIGITS[column.name] and (of_query or not has_fraction)
        if (column.name, declared.name) == ("float", "double"):
            return False
        return not (column.name == declared.name and declared.scale > column.scale)
    return len(names) == 1 or names <= INSTANTS or names <= {"string", "uuid"}
