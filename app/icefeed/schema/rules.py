"""A field's `min`, `max`, `one_of` and `matches`. Null breaks none of them."""

from collections.abc import Iterator
from datetime import tzinfo
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from icefeed.schema.causes import BadRow, BadValue, quote_content
from icefeed.schema.columns import convert_column
from icefeed.schema.typed import as_text
from icefeed.schema.types import NUMBERS, STRING, TIMES, Field, Rule, Scalar, Type

RULES = ("min", "max", "one_of", "matches")
_WORDS = {
    "min": "is below the field's min, {}",
    "max": "is above the field's max, {}",
    "one_of": "is not one of {}",
    "matches": "does not match {}",
}


def rule_breaches(column: pa.Array, field: Field, zone: tzinfo, path: str) -> dict[int, BadRow]:
    """By position. The column has the field's type."""
    causes: dict[int, BadRow] = {}
    for rule in reversed(field.rules):
        is_broken = pc.invert(_holds(column, rule, field.type, zone)).fill_null(False)
        breach = BadValue(_WORDS[rule.name].format(", ".join(rule.values)[:200]), rule.name)
        found = (breach.of(text, path) for text in as_text(column.filter(is_broken)).to_pylist())
        causes |= zip(pc.indices_nonzero(is_broken).to_pylist(), found, strict=True)
    return causes


def rule_problems(rules: tuple[Rule, ...], type_: Type, zone: tzinfo) -> Iterator[tuple[str, str]]:
    """Each with its rule's name."""
    for rule in rules:
        kinds = {"string"} if rule.name == "matches" else {"string", *NUMBERS, *TIMES}
        kinds |= {"boolean", "uuid"} if rule.name == "one_of" else set()
        if not isinstance(type_, Scalar) or type_.name not in kinds:
            yield rule.name, f"does not go with the type {type_}. Remove it."
            continue
        try:
            _holds(_bounds(rule, type_, zone), rule, type_, zone)
        except BadRow as cause:
            yield rule.name, f"{cause.reason}."
        except pa.ArrowInvalid as error:
            yield (
                rule.name,
                f"{quote_content(rule.values[0])} is not a regular expression of RE2: {error}.",
            )


def _holds(column: pa.Array, rule: Rule, type_: Type, zone: tzinfo) -> pa.Array:
    if rule.name == "matches":
        return pc.match_substring_regex(column, f"^(?:{rule.values[0]})$")
    bounds = _bounds(rule, type_, zone)
    if rule.name == "one_of":
        return pc.if_else(column.is_valid(), pc.is_in(column, bounds), None)
    return (pc.greater_equal if rule.name == "min" else pc.less_equal)(column, bounds[0])


@lru_cache(maxsize=1024)
def _bounds(rule: Rule, type_: Scalar, zone: tzinfo) -> pa.Array:
    texts = pa.array(rule.values, pa.string())
    if type_ == STRING:
        return texts
    converted = convert_column(texts, type_, zone)
    for cause in converted.causes.values():
        raise cause
    return converted.array
