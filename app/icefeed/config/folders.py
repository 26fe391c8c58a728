"""`for_each_folder`: which folders it means, and the names that they give."""

import re
import unicodedata
from typing import Any

from icefeed.config import values
from icefeed.config.load import anchored

PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_LONGEST_NAME = 100  # With a schema's name and a suffix, it still fits a folder's.


class FolderPattern:
    """A path such as `s3://lake/{db}/{table}/`. A name may also be part of a folder's."""

    def __init__(self, value: Any, folder: str = ".") -> None:
        """A relative path starts at `folder`. Raises ValueError."""
        self.text = text = values.name(value)
        self.names: list[str] = PLACEHOLDER.findall(text)
        cut = text.rfind("/", 0, text.find("{")) + 1
        if not self.names or len(set(self.names)) < len(self.names):
            raise ValueError('must have each of its names once: "s3://lake/{db}/{table}/".')
        self.root = values.source_path(text[:cut] or "./")
        steps = text[cut:].strip("/").split("/")
        if re.search(r"[?\[{}\\]", PLACEHOLDER.sub("", text)) or "*" in self.root:
            raise ValueError("may hold names in braces and, after the first of them, a *.")
        self.root = anchored(self.root, folder)
        self.steps = [re.compile(_expression(step), re.DOTALL) for step in steps]

    def names_in(self, folders: list[str]) -> dict[str, str] | None:
        """For the folders below the root, or None if they do not match."""
        found = [step.fullmatch(one) for step, one in zip(self.steps, folders, strict=False)]
        if len(found) < len(self.steps) or not all(found):
            return None
        return {k: plain_name(v) for one in found if one for k, v in one.groupdict().items()}


def plain_name(folder: str) -> str:
    """A folder's name is anyone's text, and this goes into SQL, paths and metrics."""
    letters = (c for c in unicodedata.normalize("NFKD", folder) if not unicodedata.combining(c))
    return re.sub("[^a-z0-9_]", "_", "".join(letters).casefold())[:_LONGEST_NAME]


def filled(value: Any, names: dict[str, str]) -> Any:
    """Braces around any other word stay."""
    if isinstance(value, dict):
        return {key: filled(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [filled(item, names) for item in value]
    if isinstance(value, str):
        return PLACEHOLDER.sub(lambda found: names.get(found[1], found[0]), value)
    return value


def literal(url: str) -> str:
    """As a glob that matches only this."""
    return re.sub(r"[*?\[\]{}\\]", r"\\\g<0>", url)


def _expression(step: str) -> str:
    texts, names = (parts := PLACEHOLDER.split(step))[::2], parts[1::2]
    groups = [*(f"(?P<{name}>.+?)" for name in names), ""]
    pairs = zip(texts, groups, strict=True)
    return "".join(re.escape(text).replace(r"\*", ".*") + group for text, group in pairs)
