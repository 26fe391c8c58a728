"""What `source.changes` stands for. It works on the raw tree, before that is validated."""

import re
from typing import Any

from icefeed.config import values
from icefeed.errors import Problem
from icefeed.schema.own_columns import CHANGE_OP, CHANGE_ORDER


def set_up_changes(raw: dict[str, Any]) -> list[Problem]:
    """Sets the defaults, and returns the mistakes."""
    source, to = raw["source"], raw.setdefault("destination", {})
    file = source.setdefault("file", {})
    if not (isinstance(to, dict) and isinstance(file, dict)):
        return []  # Their own validation reports it.
    is_dms = str(source["changes"]).lower() == "dms"
    if str(to.setdefault("mode", "upsert")).lower() not in ("upsert", *["history"] * is_dms):
        return [
            Problem(
                "source.changes",
                "applies the changes by an upsert. Remove it, or destination.mode.",
            )
        ]
    to.setdefault("order_by", CHANGE_ORDER.name)
    deletes, own = f"{CHANGE_OP.name} = 'D'", to.get("delete_when")
    to["delete_when"] = f"{deletes} OR (\n{own}\n)" if own else deletes
    if is_dms:
        # A full load that is written again could not undo the changes, so someone must decide.
        file.setdefault("on_overwrite", "skip")
        if isinstance(csv := file.setdefault("csv", {}), dict):
            csv.setdefault("null_values", ["NULL"])
        if _are_unnamed(to.get("keys")) and "queue" not in source:
            file.setdefault("header", "false")  # Or a first row of text would be taken for one.
    return []


def _are_unnamed(keys: Any) -> bool:
    """Whether the keys are columns of a file without a header, such as `_c0`."""
    listed = values.listed(keys)
    if not (isinstance(listed, list) and listed):
        return False
    return all(re.fullmatch(r"_c\d+", str(key)) for key in listed)
