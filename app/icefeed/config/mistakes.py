"""Words a config's mistakes: pydantic's errors, unknown keys, and the error that lists them all."""

from pydantic_core import ErrorDetails

from icefeed.config import values
from icefeed.config.settings import FORMATS, Section, Settings, all_keys, keys_in
from icefeed.errors import ConfigError, Problem
from icefeed.logs import counted, printable

NO_SCHEMA = Problem(
    "",
    "Schema must be defined. List the fields under source.schema, or set it to `infer` (sample "
    "the files once) or `table` (use the destination's columns). `icefeed init PATH` prints a "
    "config with the fields that it finds.",
)
"""Printed without a key, and without a heading if it is the only mistake."""

_REQUIRED_VALUES = {
    "source.file.format": f"one of {', '.join(FORMATS)}",
    "source.queue.backfill.path": '"s3://bucket/prefix/"',
    "destination.table": "the name of the table to load",
}
"""What to set each key to that has no default."""
_CHECK_VALUE = "a condition that each row is to meet"
"""The same for `transform.checks.NAME.sql`, whose key varies."""


class Mistakes(Exception):
    """Carries mistakes up to the caller that knows the config's name, for `config_error`."""

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems

    @classmethod
    def at(cls, key: str, message: str) -> "Mistakes":
        return cls([Problem(key, message)])


def config_error(config_name: object, problems: list[Problem]) -> ConfigError:
    """Returns the error that lists the mistakes, one a line."""
    for_api = [_for_api(problem) for problem in problems]
    if len(problems) == 1 and problems[0] is NO_SCHEMA:
        return ConfigError(NO_SCHEMA.message, for_api)
    lines = "".join(f"\n  {printable(str(problem))}" for problem in problems)
    return ConfigError(f"{config_name} has {counted(len(problems), 'mistake')}:{lines}", for_api)


def nested(problem: Problem, parent: str) -> Problem:
    """Returns the problem with its key below `parent`, such as `feeds.orders`."""
    key = f"{parent}.{problem.key}" if problem.key else parent
    return Problem(key, problem.message)


def _for_api(problem: Problem) -> Problem:
    if problem is NO_SCHEMA:
        return Problem("source.schema", problem.message)
    return problem


def from_pydantic(error: ErrorDetails) -> Problem:
    """Rewords one of pydantic's errors in the terms of a config."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    key = "".join(steps)[1:]
    match error["type"]:
        case "value_error":
            message = str(error["ctx"]["error"])
        case "missing":
            message = f"is missing. Set it to {_REQUIRED_VALUES.get(key, _CHECK_VALUE)}."
        case "extra_forbidden":
            message = f"unknown key. {_hint_for_unknown_key([str(step) for step in error['loc']])}"
        case "tuple_type":
            message = "must be a list: [a, b]."
        case "bool_parsing" | "bool_type":
            message = f"{error['input']!r} is neither true nor false."
        case kind if kind.startswith(("int_", "float_", "greater_", "less_", "finite_")):
            # Such as "Input should be a valid integer, unable to parse string as an integer".
            demand = error["msg"].removeprefix("Input").split(",")[0]
            message = f"{error['input']!r}{demand}."
        case _:
            message = "must be an object: { key: value }."
    return Problem(key, message)


def _hint_for_unknown_key(path: list[str]) -> str:
    """Suggests keys of the same name in other sections, and of a similar name in this one."""
    if path[:2] == ["transform", "checks"]:
        return "A check has `sql` and `otherwise`."
    *parents, name = path
    section: type[Section] = Settings
    for key in parents:
        section = keys_in(section)[key]
    suggestions = [key for key in all_keys(Settings) if f".{key}".endswith(f".{name}")]
    if similar := values.nearest(name, keys_in(section)):
        suggestions.append(".".join([*parents, similar]))
    if suggestions:
        return f"Did you mean {' or '.join(suggestions)}?"
    return f"The keys here are: {', '.join(keys_in(section))}."
