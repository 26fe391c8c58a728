"""Fills fields from a file's path: from its `key=value` folders, and by `path_pattern`."""

import re
from urllib.parse import unquote

from icefeed.errors import BrokenFile
from icefeed.formats.plan import Findings, ReadPlan
from icefeed.schema.causes import BadRow
from icefeed.schema.infer import observed_struct
from icefeed.schema.names import match_members
from icefeed.schema.text import Cell
from icefeed.storage.files import escape_surrogates

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def path_values(url: str, plan: ReadPlan, member: str | None = None) -> dict[str, str | None]:
    """Returns what the `key=value` folders say, unescaped as Spark does, and the pattern's groups.

    The folders are those below the root, and then those of a member of the archive.
    """
    below = escape_surrogates(url.removeprefix(plan.root)).lstrip("/")
    # The folders above change files are the tool's own: its `year=2026` is not a row's `year`.
    paths = [] if plan.options.changes else [below, escape_surrogates(member or "")]
    folders = [folder for path in paths for folder in path.split("/")[:-1]]
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    values = {unquote(k): None if v in ("", _HIVE_NULL) else unquote(v) for k, v in pairs}
    if plan.path_pattern is None:
        return values
    # The name, the path and the URL, shortest first, so that ^ may stand for the start of any.
    for text in (escape_surrogates(url).rpartition("/")[2], below, escape_surrogates(url)):
        if match := re.search(plan.path_pattern, text):
            return values | {name: value or None for name, value in match.groupdict().items()}
    raise BrokenFile("its path does not match source.file.path_pattern; rename or exclude it")


def path_constants(url: str, plan: ReadPlan, findings: Findings) -> dict[str, str | None]:
    """Returns what the path of the member that is being read gives to the schema's fields.

    It also notes those fields in `findings`, and any new ones that the path asks for.
    """
    values = path_values(url, plan, findings.member)
    if not values:
        return {}
    try:
        constants, rest = match_members(values, plan.read_schema, "")
    except BadRow as cause:
        raise BrokenFile(f"in its path, for {cause.field}, {cause.reason}") from cause
    for name in list(rest):  # A group may have the name of a field that has a `from`.
        if field := plan.read_schema.find(name):
            constants.setdefault(field.name, rest.pop(name))
    findings.present_fields.update(constants)
    findings.path_fields.update(constants)
    if plan.policy.adds_fields and rest:
        cells = {name: value and Cell(value) for name, value in rest.items()}
        findings.add_wanted(observed_struct([cells], plan.policy.names_zone))
    return constants
