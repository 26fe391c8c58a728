"""One feed's keys as settings, or all their mistakes."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from icefeed.config import values
from icefeed.config.changes import set_up_changes
from icefeed.config.delivery_keys import set_up_deliveries
from icefeed.config.destination_keys import destination_problems, word
from icefeed.config.fields import parse_fields
from icefeed.config.hocon import Tree, without_nulls
from icefeed.config.scanner import KeyPath
from icefeed.config.settings import ENGINES, FORMATS, OWN_CATALOG, SchemaSetting, Section, Settings
from icefeed.config.source_keys import (
    envelope_problems,
    missing_source,
    role_problems,
    tidy_for_queue,
)
from icefeed.errors import ConfigError, Problem
from icefeed.logs import counted, hide_secrets, printable
from icefeed.schema.types import Struct, paths_of
from icefeed.schema.values import DECIMAL_FORMATS

_S = TypeVar("_S", bound=Section)

CARRY_SCHEMAS = ("parquet", "orc", "avro", "binary")
_INFERENCE_SWITCH = "spark.sql.streaming.schemaInference"
_NO_SCHEMA = Problem(
    "",
    "Schema must be defined. List the fields under source.schema, or set it to `infer` (sample "
    "the files once) or `table` (use the destination's columns). `icefeed init PATH` prints a "
    "config with the fields that it finds.",
)
_EXAMPLES = {
    "source.file.format": f"one of {', '.join(FORMATS)}",
    "source.queue.backfill.path": '"s3://bucket/prefix/"',
    "destination.table": "the name of the table to load",
    "sql": "a condition that each row is to meet",
}


class Mistakes(Exception):
    """All the mistakes of one feed."""

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems


@dataclass(frozen=True)
class LoadOptions:
    """What counts beside a config's own keys."""

    submitted_conf: Mapping[str, str] | None = None
    """What spark-submit was given; it wins over the `spark` section."""
    needs_source: bool = True
    transform: Callable[..., Any] | None = None
    folder: str = field(default_factory=os.getcwd)
    """Where relative paths start, even if the process later changes its directory."""


def settings_in(tree: Tree) -> dict[str, Any]:
    """A top-level key that others refer to is the user's own variable."""
    return {
        key: value
        for key, value in tree.values.items()
        if key not in tree.referenced_keys or _is_setting(key, tree.values)
    }


def settings_of(
    keys: dict[str, Any], unset: Mapping[KeyPath, str], reading: LoadOptions, infers: bool = False
) -> Settings:
    """`unset` are the variables that keys lack. With `infers`, a schema need not be given."""
    raw, unset = without_nulls(keys), dict(unset)
    if reading.transform:
        _section(raw, "transform")["python"] = reading.transform
    problems: list[Problem] = []
    spark = _spark_section(raw) | dict(reading.submitted_conf or {})
    source = _section(raw, "source")
    if "queue" in source:
        tidy_for_queue(source, unset)
    if "changes" in source:
        problems += set_up_changes(raw)
        infers = True
    if reading.needs_source:
        problems += missing_source(source)
    problems += role_problems(raw)
    problems += _catalog_problems(raw)
    format_ = str(_section(source, "file").get("format")).lower()
    is_switched_on = format_ == "csv" and str(spark.get(_INFERENCE_SWITCH)).lower() == "true"
    infers |= "queue" not in source and (format_ in CARRY_SCHEMAS or is_switched_on)
    infers |= format_ == "binary" or (format_ == "text" and not source["file"].get("text"))
    schema_problems: list[Problem] = []
    source["schema"] = schema = _schema(source.get("schema"), infers, schema_problems)
    if schema == "infer":
        source.setdefault("new_fields", "add")
    if "fields" in source:
        source["fields"] = _overlay(source["fields"], schema, schema_problems)
    if isinstance(schema, Struct) and not schema_problems:
        problems += _pattern_problems(_section(source, "file").get("path_pattern"), schema)
    problems += schema_problems
    problems += envelope_problems(source)
    problems += _decimal_format_problems(source)
    known = schema if isinstance(schema, Struct) and not schema_problems else None
    destination = _section(raw, "destination")
    problems += set_up_deliveries(source, destination)
    if word(destination, "mode") in ("upsert", "history") and destination.get("order_by"):
        # Corrected content then applies where it is newer, and doubles nothing.
        _section(source, "file").setdefault("on_overwrite", "append")
    table = None if {"sql", "python"} & _section(raw, "transform").keys() else known
    problems += destination_problems(destination, _section(source, "file"), table)

    for key, variable in unset.items():
        problems.append(
            Problem(
                ".".join(key),
                f"the environment variable {variable} is not set. Set it, or write "
                f"${{?{variable}}} to make it optional.",
            )
        )
    try:
        settings = Settings.model_validate(raw)
    except ValidationError as invalid:
        errors = (e for e in invalid.errors() if e["loc"] not in unset)
        raise Mistakes(problems + [_explained(error) for error in errors]) from None
    if settings.engine == "local" and (need := settings.need_for_spark):
        problems.append(Problem("engine", not_local(need)))
    if problems:
        raise Mistakes(problems)
    return _anchored(settings, reading.folder)


def anchored(path: str, folder: str) -> str:
    """Returns a relative local path as an absolute one, and any other path as it is."""
    relative = path.removeprefix("file:")
    if "://" in path or relative.startswith(("/", "~")):
        return path
    return os.path.normpath(os.path.join(folder, relative))


def _anchored(settings: Settings, folder: str) -> Settings:
    def with_paths(section: _S, *keys: str) -> _S:
        paths = {key: getattr(section, key) for key in keys}
        return section.model_copy(update={k: anchored(v, folder) for k, v in paths.items() if v})

    source = settings.source
    source = source.model_copy(
        update={
            "file": with_paths(source.file, "path"),
            "after_load": with_paths(source.after_load, "to"),
        }
    )
    destination = with_paths(settings.destination, "warehouse", "location")
    settings = settings.model_copy(update={"source": source, "destination": destination})
    return with_paths(settings, "checkpoint_location")


def report(path: object, problems: list[Problem]) -> ConfigError:
    for_api = [_for_api(problem) for problem in problems]
    if len(problems) == 1 and problems[0] is _NO_SCHEMA:
        return ConfigError(_NO_SCHEMA.message, for_api)
    lines = "".join(f"\n  {printable(str(problem))}" for problem in problems)
    return ConfigError(f"{path} has {counted(len(problems), 'mistake')}:{lines}", for_api)


def nested(problem: Problem, parent: str) -> Problem:
    """Returns the problem with its key below `parent`, such as `feeds.orders`."""
    if _has_plain_key(problem):
        return Problem(f"{parent}.{problem.key}", problem.message)
    return Problem(parent, str(problem))


def _for_api(problem: Problem) -> Problem:
    if problem is _NO_SCHEMA:
        return Problem("source.schema", problem.message)
    return problem if _has_plain_key(problem) else Problem("", str(problem))


def _has_plain_key(problem: Problem) -> bool:
    """Whether the key is one word. Any other key is reported as the start of the message."""
    return bool(re.fullmatch(r"[^\s:]+", problem.key))


def not_local(need: str) -> str:
    return f"is local, but Spark is needed, because {need}. Change that, or set engine = auto."


def _is_setting(key: str, tree: dict[str, Any]) -> bool:
    """Some keys are such likely names for a variable that values must tell."""
    value, destination = tree[key], tree.get("destination")
    if key == "feeds":
        return not (isinstance(destination, dict) and "table" in destination)
    if key == "catalog":
        return isinstance(value, dict) and "type" in value
    if key == "expect":
        return isinstance(value, dict) and bool(value.keys() & {"file_every", "min_rows"})
    if key in ("gcs", "azure"):
        return isinstance(value, dict) and value.keys() == {"endpoint"}
    return value in ENGINES if key == "engine" else key in _keys(Settings)


def _catalog_problems(raw: dict[str, Any]) -> Iterator[Problem]:
    if not (isinstance(catalog := raw.get("catalog"), dict) and catalog):
        return
    hide_secrets({key: value for key, value in catalog.items() if isinstance(value, str)})
    catalog["type"] = kind = str(catalog.get("type")).lower()
    if kind not in ("rest", "glue"):
        yield Problem(
            "catalog.type", "must be rest or glue. Configure any other in the `spark` section."
        )
    if kind == "rest" and "uri" not in catalog:
        yield Problem("catalog.uri", "is missing. Set it to the catalog's URL.")
    destination = _section(raw, "destination")
    if destination.get("catalog", OWN_CATALOG) != OWN_CATALOG:
        yield Problem(
            "destination.catalog", "names one of Spark's, but there is a `catalog`. Remove either."
        )
    if str(destination.get("format")).lower() == "delta":
        yield Problem("catalog", "is for Iceberg tables. Remove it, or destination.format.")


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    section = parent.setdefault(key, {})
    return section if isinstance(section, dict) else {}


def _spark_section(raw: dict[str, Any]) -> dict[str, Any]:
    """Inside `spark { }` the prefix may be left out, as HOCON's nesting suggests."""
    section = _section(raw, "spark")
    for key in list(section):
        section["spark." + key.removeprefix("spark.")] = section.pop(key)
    hide_secrets({key: value for key, value in section.items() if isinstance(value, str)})
    return section


def _schema(raw: Any, infer_by_default: bool, problems: list[Problem]) -> SchemaSetting:
    if raw is None or raw == []:
        if not infer_by_default:
            problems.append(_NO_SCHEMA)
        return "infer"
    if not isinstance(raw, str):
        return parse_fields(raw, "source.schema", problems)
    if raw.lower() not in ("table", "infer"):
        problems.append(
            Problem("source.schema", f"{raw!r} is not a schema. Use infer, table or a field list.")
        )
    return "table" if raw.lower() == "table" else "infer"


def _overlay(raw: Any, schema: SchemaSetting, problems: list[Problem]) -> Struct:
    if isinstance(schema, Struct):
        problems.append(
            Problem(
                "source.fields",
                "only goes with source.schema = table or infer. Move its fields into "
                "source.schema.",
            )
        )
    return parse_fields(raw, "source.fields", problems, needs_types=False)


def _decimal_format_problems(source: dict[str, Any]) -> Iterator[Problem]:
    """Only the reader of Debezium's events decodes a decimal."""
    fields = source.get("fields", source["schema"])
    if word(source, "changes") == "debezium" or not isinstance(fields, Struct):
        return
    for path, one in paths_of(fields):
        is_decimal = str(one.type).startswith("decimal")
        if one.format == "digits" or (is_decimal and one.format in DECIMAL_FORMATS):
            yield (
                Problem(
                    "source",
                    f"the format of the decimal {path!r} only goes with source.changes = "
                    "debezium. Remove it.",
                )
            )


def _pattern_problems(raw: Any, schema: Struct) -> Iterator[Problem]:
    with suppress(ValueError):  # The key's own validation reports these.
        for group in re.compile(values.regular_expression(raw)).groupindex:
            if not (schema.find(group) or schema.reads(group)):
                yield (
                    Problem(
                        "source.file.path_pattern",
                        f"the group {group!r} is no field. Add it to "
                        "source.schema, or take away its name.",
                    )
                )


def _explained(error: ErrorDetails) -> Problem:
    key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])[1:]
    match error["type"]:
        case "value_error":
            return Problem(key, str(error["ctx"]["error"]))
        case "missing":
            return Problem(key, f"is missing. Set it to {_EXAMPLES.get(key) or _EXAMPLES['sql']}.")
        case "extra_forbidden":
            return Problem(key, _unknown([str(part) for part in error["loc"]]))
        case "tuple_type":
            return Problem(key, "must be a list: [a, b].")
        case "bool_parsing" | "bool_type":
            return Problem(key, f"{error['input']!r} is neither true nor false.")
        case kind if kind.startswith(("int_", "float_", "greater_", "less_", "finite_")):
            return Problem(
                key, f"{error['input']!r}{error['msg'].removeprefix('Input').split(',')[0]}."
            )
    return Problem(key, "must be an object: { key: value }.")


def _keys(section: type[Section]) -> dict[str, Any]:
    """Each key, and its section if it is one."""
    return {
        key.alias or name: next(filter(_is_section, _choices(key.annotation)), None)
        for name, key in section.model_fields.items()
    }


def _choices(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def _all_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for key, inner in _keys(section).items():
        yield prefix + key
        if inner:
            yield from _all_keys(inner, f"{prefix}{key}.")


def _unknown(path: list[str]) -> str:
    section: type[Section] = Settings
    if path[:2] == ["transform", "checks"]:
        return "unknown key. A check has `sql` and `otherwise`."
    for key in path[:-1]:
        section = _keys(section)[key]
    elsewhere = [key for key in _all_keys(Settings) if f".{key}".endswith(f".{path[-1]}")]
    if close := values.nearest(path[-1], _keys(section)):
        elsewhere.append(".".join([*path[:-1], close]))
    if elsewhere:
        return f"unknown key. Did you mean {' or '.join(elsewhere)}?"
    return f"unknown key. The keys here are: {', '.join(_keys(section))}."
