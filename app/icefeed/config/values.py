"""Parsers for the value of a single key, each named for the kind of value that it takes.

A parser returns the value, converted if need be, or raises a ValueError that says what to write
instead. The error's text is printed after the key, as in "metrics.host: is empty".
"""

import difflib
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter, ValidationError

from icefeed.config.schemes import cloud_of, is_sftp, split_sftp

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
_FLAG = TypeAdapter(bool)
_BUCKETS = {
    "s3": (r"(arn:[^/]+:accesspoint/)?[\w.-]+", "a bucket's name", "s3://bucket"),
    "gcs": (r"[\w.-]+", "a bucket's name", "gs://bucket"),
    "azure": (
        r"\$?[\w-]+@[\w.-]+\.(dfs|blob)\.[\w.-]+",
        "a container and its account",
        "abfss://container@account.dfs.core.windows.net",
    ),
}
"""For each cloud: the pattern of a bucket in a URL, what to call it, and an example."""
_UNEXPANDED = re.compile(r"\$\{\??\w+\}")


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known word that is most like this one, if any is close."""
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def text(value: Any) -> str:
    """Takes any single value."""
    if not isinstance(value, str):
        raise ValueError("must be a single value, not a list, an object or null.")
    return value


def non_empty(value: Any) -> str:
    if not text(value).strip():
        raise ValueError("is empty. Give a value, or remove the key.")
    return text(value)


def name(value: Any) -> str:
    """Takes text that is not empty, and in which no `${VARIABLE}` was left unexpanded."""
    if variable := _UNEXPANDED.search(non_empty(value)):
        raise ValueError(
            f"holds {variable[0]}, which is not expanded inside quotes. "
            f'Close the quotes around it: "before/"{variable[0]}"/after".'
        )
    return text(value)


def identifier(value: Any) -> str:
    """Takes the name of a table, schema or catalog, which goes into SQL and paths."""
    if re.search(r"[`/\\\x00-\x1f]|\$\{", name(value)):
        raise ValueError("cannot hold a slash, a backtick, ${ or a control character.")
    return text(value)


def location(value: Any) -> str:
    """Takes a path or a URL of any scheme, unless credentials for S3 or SFTP are written in it."""
    scheme, separator, rest = name(value).partition("://")
    if separator and re.match(r"[^/]*:.*@", rest) and scheme.lower().startswith("s3"):
        raise ValueError("holds credentials. Remove them, and use the AWS_* variables or a role.")
    if is_sftp(value) and re.match(r"[^/\[]*:.*@", rest) and not split_sftp(value):
        raise ValueError(
            "holds a password. Write sftp://user@host/path, and set sftp.password or the variable "
            "ICEFEED_SFTP_PASSWORD."
        )
    return text(value)


def source_path(value: Any) -> str:
    """Takes a location that icefeed has a store for: local, in a named bucket, or over SFTP."""
    scheme, separator, rest = location(value).partition("://")
    if cloud := cloud_of(value):
        pattern, description, example = _BUCKETS[cloud]
        if not re.match(f"{pattern}(/|$)", rest):
            raise ValueError(f"needs {description}, without wildcards: {example}/prefix/.")
    elif is_sftp(value):
        parts = split_sftp(value)
        if not (parts and 0 < parts[0].port < 2**16):
            raise ValueError(
                "must be written as sftp://user@host/path or sftp://user@host:22/path."
            )
    elif separator and scheme.lower() != "file":
        raise ValueError(
            f"{scheme}: is not supported. Use a local path, file:, s3:, s3a:, gs:, abfss:, "
            "wasbs: or sftp:."
        )
    return text(value)


def endpoint(value: Any) -> str:
    if not re.match(r"https?://[^/\s]", name(value)):
        raise ValueError("must be a URL that starts with http:// or https://.")
    return text(value)


def webhook(value: Any) -> str:
    """Takes the URL of a webhook. It is a secret, so no error quotes it."""
    if not re.fullmatch(r"https?://(?!/)[!-~]+", text(value)):
        raise ValueError(
            "must be a URL that starts with https:// or http://, in ASCII and without spaces."
        )
    if _UNEXPANDED.search(value):
        raise ValueError("has a ${...} inside quotes, where it is not expanded. Move it out.")
    return text(value)


def object_path(value: Any) -> str:
    if not cloud_of(source_path(value)):
        raise ValueError("must be on S3, GCS or Azure, such as s3://bucket/prefix/.")
    return text(value)


def object_glob(value: Any) -> str:
    """Takes a glob of objects: a URL on a cloud, or a relative glob.

    As in `exclude`, a bare name matches at any depth, and a path starts at the bucket.
    """
    is_absolute = "://" in location(value) or value.startswith(("/", "file:"))
    if is_absolute and not (cloud_of(value) and re.match(r"\w+://[^/]", value)):
        raise ValueError('must be a glob of object URLs, such as "s3://bucket/orders/**/*.csv".')
    return text(value)


def arn(service: str, example: str) -> Callable[[Any], str]:
    """Returns a parser for the service's ARNs of the example's kind, such as `role/`."""
    kind = example[: example.find("/") + 1].rpartition(":")[2]

    def check(value: Any) -> str:
        if not re.fullmatch(rf"arn:aws[\w-]*:{service}:[\w*-]*:\d{{12}}:{kind}\S+", name(value)):
            raise ValueError(f"must be an ARN, such as arn:aws:{service}:{example}.")
        return text(value)

    return check


def external_id(value: Any) -> str:
    if not re.fullmatch(r"[\w+=,.@:/-]{2,1224}", name(value), re.ASCII):
        raise ValueError("must be 2 to 1,224 letters, digits or any of _+=,.@:/-.")
    return text(value)


def region(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9-]*[A-Za-z0-9])?", name(value)):
        raise ValueError(f"{value!r} is not a region's code, such as eu-central-1.")
    return text(value)


def function(value: Any) -> Any:
    """Takes a function itself, or its name as `module:function`."""
    if not (callable(value) or re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", text(value))):
        raise ValueError(f'{value!r} names no function. Write it as "module:function".')
    return value


def seconds_or_once(value: Any) -> float | None:
    """Takes a duration, or `once`, which gives None."""
    try:
        return None if text(value).lower() == "once" else seconds(value)
    except ValueError as error:
        raise ValueError(f"{error} Or write once.") from error


def moment(value: Any) -> datetime:
    """Takes an ISO 8601 date or time, which is in UTC unless it has an offset."""
    try:
        parsed = datetime.fromisoformat(text(value))
    except ValueError as error:
        raise ValueError(
            f'{value!r} is not a time. Write it as "2026-01-31" or "2026-01-31T08:00:00+01:00".'
        ) from error
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def ratio(number: float) -> float:
    if number > 1:
        raise ValueError(f"{number:g} is not a share from 0 to 1. For 5%, write 0.05.")
    return number


def flag(value: Any) -> bool:
    return _FLAG.validate_python(value)


def flag_or_auto(value: Any) -> bool | None:
    """Takes true, false, or `auto`, which gives None."""
    try:
        return None if text(value).lower() == "auto" else flag(value)
    except ValidationError as error:
        raise ValueError(f"{value!r} is not a choice here. Use true, false or auto.") from error


def time_unit(value: Any) -> float:
    """Takes a unit such as `minutes`, and returns its length in seconds."""
    if text(value).lower() not in _SECONDS:
        raise ValueError(f"{value!r} is not a unit of time. Use seconds or minutes.")
    return _SECONDS[value.lower()]


def seconds(value: Any) -> float:
    """Takes a duration such as `5m`, and returns it in seconds. Only 0 needs no unit."""
    quantity = _QUANTITY.fullmatch(text(value).strip())
    if quantity and float(quantity[1]) == 0:
        return 0
    if not quantity or quantity[2].lower() not in _SECONDS:
        raise ValueError(f"{value!r} is not a duration. Give a number and a unit: 30s, 5m, 7d.")
    return float(quantity[1]) * _SECONDS[quantity[2].lower()]


def size(value: Any) -> int:
    """Takes a size such as `512m`, and returns it in bytes. The units are powers of 1,024."""
    quantity = _QUANTITY.fullmatch(text(value).strip())
    if not quantity or quantity[2].lower() not in _BYTES or float(quantity[1]) == 0:
        raise ValueError(f"{value!r} is not a size above 0. Write it as 512m or 10GB.")
    return int(float(quantity[1]) * _BYTES[quantity[2].lower()])


def delimiter(value: Any) -> str:
    if text(value).lower() in ("tab", "\\t"):
        return "\t"
    if not text(value) or re.search('["\r\n\0]', value):
        raise ValueError('must be text in quotes, without a quote or a line end: ";", "\\t", "||".')
    return text(value)


def character_or_none(value: Any) -> str:
    """Takes one ASCII symbol, or `none`, which gives the empty string."""
    if text(value).lower() in ("", "none"):
        return ""
    if len(value) != 1 or not value.isascii() or value.isalnum() or value in " \r\n\0":
        raise ValueError('must be one ASCII symbol in quotes, such as "\'", or none.')
    return text(value)


def encoding(value: Any) -> str:
    try:
        b"\0\0\0\0".decode(name(value))
    except LookupError as error:
        raise ValueError(f"{value!r} is not an encoding. Use utf-8, cp1252 or the like.") from error
    return text(value)


def regular_expression(value: Any) -> str:
    """Takes a regular expression, and respells Java's `(?<name>` as Python's `(?P<name>`."""
    pattern = re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", text(value))
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"is not a regular expression: {error}. Put it in triple quotes."
        ) from error
    return pattern


def as_list(value: Any) -> Any:
    """Makes a single value a list of one, and returns anything else as it is."""
    return [value] if isinstance(value, str) else value


def one_of(*choices: str) -> Callable[[Any], str]:
    """Returns a parser that takes one of the choices in any case, and gives it in lower case."""

    def choose(value: Any) -> str:
        choice = text(value).lower()
        if choice in choices:
            return choice
        listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise ValueError(f"{value!r} is not a choice here. Use {listed}.")

    return choose
