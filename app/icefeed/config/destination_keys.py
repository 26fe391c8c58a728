"""Rules that span the keys of the destination. They work on the raw tree, so that they are
reported together with the mistakes in single keys."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from icefeed.config import values
from icefeed.config.settings import KEYED_MODES, MODES
from icefeed.errors import Problem
from icefeed.schema.own_columns import CHANGE_ORDER, LOADED_AT, SOURCE_FILE, SOURCE_MODIFIED_AT
from icefeed.schema.partitions import Partition, conflicts, parse_partition, source_of
from icefeed.schema.types import Scalar, Struct

_MODES_OF = {
    "keys": KEYED_MODES,
    **dict.fromkeys(
        ("order_by", "delete_when", "delete_missing", "keep_deletes_for"), ("upsert", "history")
    ),
    **dict.fromkeys(("partial", "update_when", "soft_delete"), ("upsert",)),
    **dict.fromkeys(("track", "untracked"), ("history",)),
}
_FLAGS = ("partial", "soft_delete", "delete_missing")


def destination_problems(
    destination: dict[str, Any], file: dict[str, Any], schema: Struct | None
) -> Iterator[Problem]:
    """`schema` is the table's, where the config alone tells it."""
    if schema and is_on(destination, "lineage"):
        schema = Struct((*schema.fields, SOURCE_FILE, LOADED_AT))
    is_delta = word(destination, "format") == "delta"
    partitions = _partitions(destination.get("partitions", []))
    for problem in _partition_problems(partitions, schema, is_delta):
        yield Problem("destination.partitions", problem)
    yield from _mode_problems(destination, file)
    keys, order_by = values.listed(destination.get("keys", [])), destination.get("order_by")
    if schema and isinstance(keys, list) and all(isinstance(key, str) for key in keys):
        yield from _key_and_order_problems(
            keys, order_by if isinstance(order_by, str) else None, schema
        )


def column_problems(keys: list[str], order_by: str | None, schema: Struct) -> Iterator[str]:
    """Returns a line of text for each of `keys` and `order_by` that is no plain column."""
    return map(str, _key_and_order_problems(keys, order_by, schema))


def _key_and_order_problems(
    keys: list[str], order_by: str | None, schema: Struct
) -> Iterator[Problem]:
    wanted = [("keys", key, schema.find(key)) for key in keys]
    if order_by and order_by not in (SOURCE_MODIFIED_AT.name, CHANGE_ORDER.name):
        wanted.append(("order_by", order_by, (schema.path_to(order_by) or (None,))[-1]))
    for setting, name, field in wanted:
        if field is None:
            names = ", ".join(field.name for field in schema.fed)
            yield Problem(
                f"destination.{setting}", f"{name!r} is not a loaded column. Use one of: {names}."
            )
        elif not isinstance(field.type, Scalar):
            yield Problem(
                f"destination.{setting}", f"{name!r} is of type {field.type}. Name a plain value."
            )


def _mode_problems(destination: dict[str, Any], file: dict[str, Any]) -> Iterator[Problem]:
    mode = word(destination, "mode") or "append"
    is_keyed = mode in KEYED_MODES
    if is_keyed and not destination.get("keys"):
        yield Problem(
            "destination.keys", f"is missing, and {mode} needs it. Name the identifying columns."
        )
    for key, modes in _MODES_OF.items() if mode in MODES else ():
        if key == "keys" and mode == "append" and destination.get(key):
            yield Problem(
                "destination.keys", "has no effect on an append. Set destination.mode to upsert."
            )
        elif mode not in modes and (
            is_on(destination, key) if key in _FLAGS else destination.get(key)
        ):
            needed = " or ".join(modes)
            yield Problem(
                f"destination.{key}", f"only goes with destination.mode = {needed}. Change either."
            )
    if destination.get("track") and destination.get("untracked"):
        yield Problem(
            "destination.untracked", "stands in place of destination.track. Remove one of them."
        )
    has_deletes = "delete_when" in destination or is_on(destination, "delete_missing")
    if mode == "upsert" and is_on(destination, "soft_delete") and not has_deletes:
        yield Problem(
            "destination.soft_delete", "needs destination.delete_when, to tell what is a delete."
        )
    if is_keyed and is_on(file, "latest_first") and not destination.get("order_by"):
        yield (
            Problem(
                "source.file.latest_first",
                f"would let {mode} apply files in the wrong order. Remove "
                "it, or upsert with destination.order_by.",
            )
        )
    if word(file, "on_overwrite") == "replace":
        if is_keyed:
            yield (
                Problem(
                    "source.file.on_overwrite",
                    f"replace cannot take rows back in the mode {mode}. Use "
                    "append, which merges the new content.",
                )
            )
        elif not is_on(destination, "lineage"):
            yield (
                Problem(
                    "source.file.on_overwrite",
                    "replace must know each row's file. Set destination.lineage to true.",
                )
            )


def _partitions(raw: Any) -> list[Partition]:
    partitions = []
    for text in raw if isinstance(raw, list) else [raw]:
        with suppress(ValueError):  # The key's own validation reports these.
            partitions.append(parse_partition(values.name(text)))
    return partitions


def _partition_problems(
    partitions: list[Partition], schema: Struct | None, is_delta: bool
) -> Iterator[str]:
    yield from conflicts(partitions)
    for partition in partitions:
        if is_delta and (problem := not_for_delta(partition, schema)):
            yield problem
        elif schema:
            try:
                source_of(partition, schema)
            except ValueError as error:
                yield str(error)


def not_for_delta(partition: Partition, schema: Struct | None) -> str | None:
    is_nested = schema and len(schema.path_to(partition.column) or ()) > 1
    if partition.transform == "identity" and not is_nested:
        return None
    return (
        f"Delta cannot partition by {partition}, only by a top-level column. Compute one with "
        "transform.sql, or use Iceberg."
    )


def word(section: dict[str, Any], key: str) -> str:
    return str(section.get(key) or "").lower()


def is_on(section: dict[str, Any], key: str) -> bool:
    with suppress(ValueError):
        return values.flag(section.get(key))
    return False
