"""The pattern of `for_each_folder`: which folders it matches, and the names that they give."""

import re
import unicodedata
from typing import Any

from icefeed.config import values
from icefeed.config.load import absolute_path

PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_LONGEST_NAME = 100  # With a schema's name and a suffix, it still fits in a folder's name.


class FolderPattern:
    """A path with placeholders, such as `s3://lake/{db}/{table}/` or `in/table={table}/`."""

    def __init__(self, value: Any, folder: str = ".") -> None:
        """Parses the key's value, or raises ValueError. A relative path starts at `folder`."""
        text = values.name(value)
        self.text = text
        self.names: list[str] = PLACEHOLDER.findall(text)
        if not self.names or len(set(self.names)) < len(self.names):
            raise ValueError('must have each of its names once: "s3://lake/{db}/{table}/".')
        root_end = text.rfind("/", 0, text.find("{")) + 1
        root = values.source_path(text[:root_end] or "./")
        if re.search(r"[?\[{}\\]", PLACEHOLDER.sub("", text)) or "*" in root:
            raise ValueError("may hold names in braces and, after the first of them, a *.")
        self.root = absolute_path(root, folder)
        """The folder above the first placeholder."""
        self.steps = [compile_step(step) for step in text[root_end:].strip("/").split("/")]
        """A regular expression for each level of folders below the root."""

    def names_in(self, folders: list[str]) -> dict[str, str] | None:
        """Returns each placeholder's value, or None if the path does not match.

        `folders` are the steps of a path below the root.
        """
        if len(folders) < len(self.steps):
            return None
        texts: dict[str, str] = {}
        for step, folder in zip(self.steps, folders, strict=False):
            match = step.fullmatch(folder)
            if not match:
                return None
            texts |= match.groupdict()
        return {placeholder: plain_name(text) for placeholder, text in texts.items()}


def plain_name(folder: str) -> str:
    """Reduces a folder's name to `a-z`, digits and `_`.

    Anyone may name a folder, and the result goes into SQL, paths and metrics.
    """
    letters = (c for c in unicodedata.normalize("NFKD", folder) if not unicodedata.combining(c))
    return re.sub("[^a-z0-9_]", "_", "".join(letters).casefold())[:_LONGEST_NAME]


def fill_placeholders(value: Any, names: dict[str, str]) -> Any:
    """Returns a copy of raw keys with each `{name}` replaced. Braces around other words stay."""
    if isinstance(value, dict):
        return {key: fill_placeholders(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [fill_placeholders(item, names) for item in value]
    if isinstance(value, str):
        return PLACEHOLDER.sub(lambda match: names.get(match[1], match[0]), value)
    return value


def escape_glob(url: str) -> str:
    """Returns the glob that matches only this URL."""
    return re.sub(r"[*?\[\]{}\\]", r"\\\g<0>", url)


def compile_step(step: str, ignores_case: bool = False) -> re.Pattern[str]:
    """Turns one level of the pattern into a regular expression with a group for each name."""
    expression = ""
    for position, part in enumerate(PLACEHOLDER.split(step)):
        if position % 2:  # `split` gives text and names in turn.
            is_repeated = f"(?P<{part}>" in expression
            expression += f"(?P={part})" if is_repeated else f"(?P<{part}>.+?)"
        else:
            expression += re.escape(part).replace(r"\*", ".*")
    return re.compile(expression, re.DOTALL | (re.IGNORECASE if ignores_case else re.NOFLAG))
