"""How the text of a setting is read. Each ValueError says what to write instead."""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import Any

_QUANTITY = re.compile(r"(\d+(?:\.\d+)?)\s*([a-zA-Z]*)", re.ASCII)
_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms millis millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    letter + ending: 1024**power
    for power, letter in enumerate("kmgt", start=1)
    for ending in ("", "b", "i", "ib")
}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNEXPANDED = re.compile(r"\$\{\??\w+\}")


def nearest(word: str, known: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a single value, not a list, an object or null.")
    return value


def name(value: Any) -> str:
    if not text(value).strip():
        raise ValueError("is empty. Give a value, or remove the key.")
    if variable := _UNEXPANDED.search(value):
        raise ValueError(
            f"holds {variable[0]}, which is not expanded inside quotes. "
            f'Close the quotes around it: "before/"{variable[0]}"/after".'
        )
    return text(value)


def identifier(value: Any) -> str:
    if re.search(r"[`/\\\x00-\x1f]|\$\{", name(value)):
        raise ValueError("cannot hold a slash, a backtick, ${ or a control character.")
    return text(value)


def location(value: Any) -> str:
    scheme, separator, rest = name(value).partition("://")
    if separator and re.match(r"[^/]*:.*@", rest) and scheme.lower().startswith("s3"):
        raise ValueError("holds credentials. Remove them, and use the AWS_* variables or a role.")
    return text(value)


def source_path(value: Any) -> str:
    scheme, separator, rest = location(value).partition("://")
    if separator and scheme.lower() not in ("s3", "s3a", "s3n", "file"):
        raise ValueError(f"{scheme}: is not supported. Use a local path, file:, s3: or s3a:.")
    if scheme.lower().startswith("s3") and separator and not re.match(r"[\w.-]+(/|$)", rest):
        raise ValueError("needs a bucket's name, without wildcards: s3://bucket/prefix/.")
    return text(value)


def endpoint(value: Any) -> str:
    if not re.match(r"https?://[^/\s]", name(value)):
        raise ValueError("must be a URL that starts with http:// or https://.")
    return text(value)


def flag(value: Any) -> bool:
    if text(value).lower() not in _FLAGS:
        raise ValueError(f"{value!r} is neither true nor false.")
    return _FLAGS[value.lower()]


def flag_or_auto(value: Any) -> bool | None:
    if text(value).lower() not in (*_FLAGS, "auto"):
        raise ValueError(f"{value!r} is not a choice here. Use true, false or auto.")
    return _FLAGS.get(value.lower())


def count(value: Any) -> int:
    if not (text(value).isdecimal() and int(value) > 0):
        raise ValueError(f"{value!r} is not a whole number of 1 or more.")
    return int(value)


def number(value: Any) -> float:
    quantity = _QUANTITY.fullmatch(text(value))
    if not quantity or quantity[2]:
        raise ValueError(f"{value!r} is not a number of 0 or more.")
    return float(value)


def time_unit(value: Any) -> float:
    if text(value).lower() not in _SECONDS:
        raise ValueError(f"{value!r} is not a unit of time. Use seconds or minutes.")
    return _SECONDS[value.lower()]


def seconds(value: Any) -> float:
    quantity = _QUANTITY.fullmatch(text(value).strip())
    if quantity and float(quantity[1]) == 0:
        return 0
    if not quantity or quantity[2].lower() not in _SECONDS:
        raise ValueError(f"{value!r} is not a duration. Give a number and a unit: 30s, 5m, 7d.")
    return float(quantity[1]) * _SECONDS[quantity[2].lower()]


def size(value: Any) -> int:
    quantity = _QUANTITY.fullmatch(text(value).strip())
    if not quantity or quantity[2].lower() not in _BYTES or float(quantity[1]) == 0:
        raise ValueError(f"{value!r} is not a size above 0. Write it as 512m or 10GB.")
    return int(float(quantity[1]) * _BYTES[quantity[2].lower()])


def delimiter(value: Any) -> str:
    if len(text(value)) != 1 or not value.isascii() or value in '"\r\n\0':
        raise ValueError('must be one ASCII character in quotes, such as ";" or "\\t".')
    return text(value)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def one_of(*choices: str, later: tuple[str, ...] = ()) -> Callable[[Any], str]:
    """`later` are choices that the product names but this version does not have."""

    def choose(value: Any) -> str:
        choice = text(value).lower()
        if choice in choices:
            return choice
        verdict = "is not supported by this version" if choice in later else "is not a choice here"
        raise ValueError(f"{value!r} {verdict}. Use {' or '.join(choices)}.")

    return choose
