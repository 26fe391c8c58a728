"""The defaults and rules that `source.changes` brings to the raw keys."""

import re
from typing import Any

from icefeed.config import values
from icefeed.config.raw import RawKeys
from icefeed.errors import Problem
from icefeed.schema.own_columns import CHANGE_ORDER


def set_up_changes(raw: RawKeys) -> list[Problem]:
    """Sets the destination up to apply change records in their order. Returns the mistakes."""
    source = raw["source"]
    destination = raw.setdefault("destination", {})
    file = source.setdefault("file", {})
    if not (isinstance(destination, dict) and isinstance(file, dict)):
        return []  # Their own validation reports it.
    is_dms = str(source["changes"]).lower() == "dms"
    destination.setdefault("mode", "upsert")
    allowed_modes = ("upsert", "history") if is_dms else ("upsert",)
    if str(destination["mode"]).lower() not in allowed_modes:
        message = "applies the changes by an upsert. Remove it, or destination.mode."
        return [Problem("source.changes", message)]
    destination.setdefault("order_by", CHANGE_ORDER.name)
    if is_dms:
        # A full load that is written again could not undo the changes, so someone must decide.
        file.setdefault("on_overwrite", "skip")
        csv = file.setdefault("csv", {})
        if isinstance(csv, dict):
            csv.setdefault("null_values", ["NULL"])
        if _are_unnamed(destination.get("keys")) and "queue" not in source:
            file.setdefault("header", "false")  # A first row of text would pass for a header.
    return []


def _are_unnamed(keys: Any) -> bool:
    """Whether the keys are columns of a file without a header, such as `_c0`."""
    names = values.as_list(keys)
    if not (isinstance(names, list) and names):
        return False
    return all(re.fullmatch(r"_c\d+", str(name)) for name in names)
