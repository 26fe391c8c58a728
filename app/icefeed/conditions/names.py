"""Finds the column that a condition's name means, as Spark does."""

from collections.abc import Mapping
from difflib import get_close_matches

from icefeed.conditions.expressions import ColumnValue
from icefeed.conditions.syntax import Name, NotSimple
from icefeed.errors import ConfigError
from icefeed.schema.types import Field, Scalar, Struct, Type


def resolve(name: Name, schemas: Mapping[str, Struct], key: str) -> tuple[ColumnValue, Type]:
    """Returns the column or member and its type. `schemas` has the columns of each qualifier.

    Raises ConfigError at `key` if there is none.
    """
    first, *rest = name.parts
    source = first.lower()
    if rest and source in schemas and (field := _find(rest[0], schemas[source])):
        members = rest[1:]
    else:
        source, field = _unqualified(name, schemas, key)
        members = rest
    path = [field.name]
    for member in members:
        parent = field.type
        if not isinstance(parent, Struct | Scalar):
            raise NotSimple(f"looks into the {parent} {field.name}")
        if isinstance(parent, Scalar):
            message = f"`{name}` cannot be resolved: {field.name} is {parent}, and has no members."
            raise ConfigError.at(key, message)
        field = _find(member, parent)
        if field is None:
            raise _unknown(name, member, [each.name for each in parent.fields], key)
        path.append(field.name)
    return ColumnValue(source, tuple(path)), field.type


def _unqualified(name: Name, schemas: Mapping[str, Struct], key: str) -> tuple[str, Field]:
    first, *rest = name.parts
    found = [(source, f) for source, schema in schemas.items() if (f := _find(first, schema))]
    if len(found) == 1:
        return found[0]
    if found:
        choices = " or ".join(f"{source}.{name}" for source, _ in found)
        raise ConfigError.at(key, f"`{name}` is ambiguous. Write {choices}.")
    if str(name).lower() == "user":  # Without such a column, it is a function.
        raise NotSimple("has USER")
    missing = rest[0] if rest and first.lower() in schemas else first
    columns = (field.name for schema in schemas.values() for field in schema.fields)
    raise _unknown(name, missing, list(dict.fromkeys(columns)), key)


def _find(name: str, struct: Struct) -> Field | None:
    """Returns the field of this name in any case. Java folds case like Python only in ASCII."""
    alike = [field for field in struct.fields if _loosely(field.name) == _loosely(name)]
    if not alike:
        return None
    field = alike[0]
    if len(alike) > 1 or not (field.name == name or (field.name + name).isascii()):
        raise NotSimple(f"spells {field.name!r} as {name!r}")
    return field


def _loosely(name: str) -> str:
    return name.replace("\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "i").upper().casefold()


def _unknown(name: Name, missing: str, known: list[str], key: str) -> ConfigError:
    closest = get_close_matches(missing, known, n=5, cutoff=0)
    choices = ", ".join(f"`{each}`" for each in closest)
    where = "" if len(name.parts) == 1 else f" in {name}"
    return ConfigError.at(key, f"`{missing}` cannot be resolved{where}. Did you mean {choices}?")
