"""Stores the hashes of erased values in the table's properties, and reads them for each batch."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from icefeed.config.settings import DestinationSettings
from icefeed.errors import IcefeedError
from icefeed.schema.erased import ErasedValues, salted_hash
from icefeed.schema.types import fold_name
from icefeed.tables.table import Table
from icefeed.worker.erased import scalar_path

# Each erasure has a property of its own, so that two at once cannot lose each other's hashes.
_ERASED_PREFIX = "icefeed.erased."
_RENAMED_PREFIX = "icefeed.erased-column."


def record_erased(table: Table, values: ErasedValues) -> None:
    """Adds the hashes to those that the table has, unless they are there."""
    text = json.dumps(
        {
            "column": values.column,
            "salt": values.salt,
            "hashes": sorted(values.hashes),
            "word_hashes": sorted(values.word_hashes),
            "word_lengths": sorted(values.word_lengths),
        },
        separators=(",", ":"),
    )
    key = _ERASED_PREFIX + salted_hash(values.salt, text)[:16]
    if key not in table.properties():
        table.set_properties({key: text})


def erased_values(table: Table, loaded: Table) -> tuple[ErasedValues, ...]:
    """Returns all that was erased from the table as of its last refresh.

    `loaded` is that table, or a draft of it. This raises if it lacks one of the values' columns,
    since their records would then load again.
    """
    properties = table.properties()
    erasures: dict[tuple[str, str], list[Mapping[str, Any]]] = defaultdict(list)
    for key, text in properties.items():
        if key.startswith(_ERASED_PREFIX):
            erasure = json.loads(text)
            erasures[erasure["column"], erasure["salt"]].append(erasure)
    found = []
    for (first_name, salt), of_column in erasures.items():
        name = properties.get(_RENAMED_PREFIX + first_name, first_name)
        if not name:
            continue
        path = scalar_path(loaded.info().schema, name)
        if path is None:
            raise IcefeedError(
                f"Values were erased from the column {name!r}, which {table.name} lacks or would "
                "lack, so their records could load again. Keep that column, or run: ALTER TABLE "
                f"{table.name} SET TBLPROPERTIES ({_RENAMED_PREFIX + first_name!r} = 'NAME'), "
                "with its new name, or with '' to let them load."
            )
        hashes, word_hashes, word_lengths = (
            frozenset(item for erasure in of_column for item in erasure[key])
            for key in ("hashes", "word_hashes", "word_lengths")
        )
        found.append(ErasedValues(path, salt, hashes, word_hashes, word_lengths))
    return tuple(found)


def is_key(values: ErasedValues, destination: DestinationSettings) -> bool:
    return fold_name(values.column) in map(fold_name, destination.keys)


def keeps_deletes(values: ErasedValues, destination: DestinationSettings) -> bool:
    """Whether a record that deletes a row still applies: it does if it cannot store the value.

    Otherwise an earlier row of its key, with another value, would come back in a rebuild.
    """
    return not (is_key(values, destination) or destination.soft_delete)
