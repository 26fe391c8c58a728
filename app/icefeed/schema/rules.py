"""The rules that a config may give a field, such as `min`. Null breaks none of them.

To add a rule, add an entry to `RULES`. Its name is its key in the config and the code of its
rejects. Its values have the field's own type, as a bound or a pattern does.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import tzinfo
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.causes import BadRow, BadValue, quote_content
from icefeed.schema.columns import convert_column
from icefeed.schema.typed import as_text
from icefeed.schema.types import NUMBERS, STRING, TIMES, Field, Rule, Scalar, Type

_ORDERED_TYPES = {"string", *NUMBERS, *TIMES}


@dataclass(frozen=True)
class RuleKind:
    """What a rule checks, and for which fields."""

    type_names: set[str]
    """The types of field that may have the rule."""
    holds: Callable[[pa.Array, pa.Array], pa.Array]
    """Takes a column and the rule's values, both of the field's type. Returns for each of the
    column's values whether it keeps the rule, and null for null."""
    reason: str
    """Follows the value in the reason of a reject. `{}` stands for the rule's values."""
    takes_list: bool = False
    """Whether the config gives the rule a list of values, and not just one."""


def _is_at_least(column: pa.Array, values: pa.Array) -> pa.Array:
    return pc.greater_equal(column, values[0])


def _is_at_most(column: pa.Array, values: pa.Array) -> pa.Array:
    return pc.less_equal(column, values[0])


def _is_one_of(column: pa.Array, values: pa.Array) -> pa.Array:
    return pc.if_else(column.is_valid(), pc.is_in(column, values), None)


def _matches(column: pa.Array, values: pa.Array) -> pa.Array:
    return pc.match_substring_regex(column, f"^(?:{values[0].as_py()})$")


RULES = {
    "min": RuleKind(_ORDERED_TYPES, _is_at_least, "is below the field's min, {}"),
    "max": RuleKind(_ORDERED_TYPES, _is_at_most, "is above the field's max, {}"),
    "one_of": RuleKind(
        _ORDERED_TYPES | {"boolean", "uuid"}, _is_one_of, "is not one of {}", takes_list=True
    ),
    "matches": RuleKind({"string"}, _matches, "does not match {}"),
}


def rule_breaches(column: pa.Array, field: Field, zone: tzinfo, path: str) -> dict[int, BadRow]:
    """Returns, by position, a cause for each value that breaks one of the field's rules.

    The column has the field's type. A value that breaks several rules is blamed on the first.
    """
    causes: dict[int, BadRow] = {}
    for rule in reversed(field.rules):
        kind = RULES[rule.name]
        holds = kind.holds(column, _typed_values(rule, field.type, zone))
        is_broken = pc.invert(holds).fill_null(False)
        breach = BadValue(kind.reason.format(", ".join(rule.values)[:200]), rule.name)
        positions = pc.indices_nonzero(is_broken).to_pylist()
        texts = as_text(column.filter(is_broken)).to_pylist()
        for position, text in zip(positions, texts, strict=True):
            causes[position] = breach.as_bad_row(text, path)
    return causes


def rule_problems(rules: tuple[Rule, ...], type_: Type, zone: tzinfo) -> Iterator[tuple[str, str]]:
    """Yields the name of each rule that a field of this type cannot have, and why."""
    for rule in rules:
        kind = RULES[rule.name]
        if not isinstance(type_, Scalar) or type_.name not in kind.type_names:
            yield rule.name, f"does not go with the type {type_}. Remove it."
            continue
        try:
            values = _typed_values(rule, type_, zone)
            kind.holds(values, values)  # Only using a pattern shows whether Arrow can compile it.
        except BadRow as cause:
            yield rule.name, f"{cause.reason}."
        except pa.ArrowInvalid as error:
            pattern = quote_content(rule.values[0])
            yield rule.name, f"{pattern} is not a regular expression of RE2: {error}."


@lru_cache(maxsize=1024)
def _typed_values(rule: Rule, type_: Scalar, zone: tzinfo) -> pa.Array:
    """Converts the rule's values to the field's type. Raises BadRow if one does not fit."""
    texts = pa.array(rule.values, pa.string())
    if type_ == STRING:
        return texts
    converted = convert_column(texts, type_, zone)
    if converted.causes:
        raise next(iter(converted.causes.values()))
    return converted.array
