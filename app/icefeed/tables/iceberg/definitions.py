"""An Iceberg table's schema, partitioning and properties, as a rebuild replaces them.

All of it works on the JSON of the table's metadata, which Java and pyiceberg both read and write.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from pyiceberg.partitioning import PARTITION_FIELD_ID_START

from icefeed.errors import IcefeedError
from icefeed.schema.partitions import Partition
from icefeed.schema.types import Struct, fold_name
from icefeed.tables.iceberg import schemas
from icefeed.tables.marker import MARKER_PREFIX
from icefeed.tables.partitions import partition_fields

Json = dict[str, Any]
_Path = tuple[str, ...]

_BEFORE_PREFIX = "icefeed.definition-before."
# The keys under which a list or a map has the ids and the types of its parts.
_CHILD_IDS = ("element-id", "key-id", "value-id")
_CHILD_TYPES = ("element", "key", "value")
# A draft is read by nobody else, so it need not keep delete files apart from its rows.
_ONLY_IN_A_DRAFT = {"write.merge.mode": "copy-on-write", "write.delete.mode": "copy-on-write"}


@dataclass(frozen=True)
class Definition:
    """The schema, partitioning and properties that one commit is to make current."""

    schema: Json
    spec: Json
    last_column_id: int
    properties: Mapping[str, str | None]
    """The properties that change. None removes one."""
    starts_history: bool = False
    """Whether the commit's snapshot has no parent, as after REPLACE TABLE.

    The old manifests cannot be written again once a column that partitions them is gone or has
    another type.
    """


def draft_metadata(
    metadata: Json, schema: Struct, partitions: Sequence[Partition], properties: Mapping[str, str]
) -> Json:
    """Returns the metadata of a table in the same place, with this definition and without rows."""
    ids = count(metadata["last-column-id"] + 1)
    pinned = partition_sources(metadata) | _new_sources(metadata, schema, partitions)
    numbering = _Numbering(pinned, ids)
    columns = numbering.struct(json.loads(schemas.to_json(schema)), _current_schema(metadata), ())
    spec = _spec(metadata, partitions, columns)
    dropped = ("schema", "partition-spec", "current-snapshot-id", "next-row-id", "encryption-keys")
    emptied = ("snapshots", "snapshot-log", "metadata-log", "statistics", "partition-statistics")
    draft = {key: value for key, value in metadata.items() if key not in dropped}
    return (
        draft
        | {key: [] for key in emptied}
        | {
            # Version 3 would number the rows, and the table would give the same numbers again.
            "format-version": 2,
            "last-sequence-number": 0,
            "schemas": [columns | {"schema-id": 0}],
            "current-schema-id": 0,
            "last-column-id": next(ids) - 1,
            "partition-specs": [spec],
            "default-spec-id": spec["spec-id"],
            "last-partition-id": max([_last_partition_id(metadata), *_field_ids(spec)]),
            "refs": {},
            "properties": {**_without_markers(metadata), **properties, **_ONLY_IN_A_DRAFT},
        }
    )


def _new_sources(
    metadata: Json, schema: Struct, partitions: Sequence[Partition]
) -> dict[_Path, int]:
    """Returns the id of each of the table's columns that these partitions are computed from."""
    paths = [schema.path_to(partition.column) or () for partition in partitions]
    wanted = {tuple(field.name for field in path) for path in paths}
    members = _members(_current_schema(metadata))
    return {path: field["id"] for path, field in members if path in wanted}


def with_current_schema(draft: Json, schema: Json, highest_id: int) -> Json:
    """Returns a draft's metadata with a further schema, whose columns have ids up to the given."""
    schema_id = max(earlier["schema-id"] for earlier in draft["schemas"]) + 1
    return draft | {
        "schemas": [*draft["schemas"], schema | {"schema-id": schema_id}],
        "current-schema-id": schema_id,
        "last-column-id": max(draft["last-column-id"], highest_id),
    }


def definition_from_draft(draft: Json, metadata: Json) -> Definition:
    """Returns the definition that makes the table like its draft. Both are given as metadata."""
    fields = _current_schema(draft)["fields"]
    identifiers = _current_schema(metadata).get("identifier-field-ids", [])
    required = {field["id"] for field in fields if field["required"]}
    schema = {
        "type": "struct",
        "fields": fields,
        "identifier-field-ids": identifiers if required.issuperset(identifiers) else [],
    }
    schema["schema-id"] = _schema_id(metadata, schema)

    present = metadata.get("properties", {})
    changed = {
        key: value
        for key, value in _without_markers(draft).items()
        if present.get(key) != value and _ONLY_IN_A_DRAFT.get(key) != value
    }
    spec = _default_spec(draft)
    starts_history = _changes_a_partition_source(metadata, schema, spec)
    return Definition(schema, spec, draft["last-column-id"], changed, starts_history)


def _changes_a_partition_source(metadata: Json, schema: Json, spec: Json) -> bool:
    """Whether the schema drops or retypes a column of this spec, or of one that the table has."""
    types = _types_by_id(schema)
    present = _types_by_id(_current_schema(metadata))
    new_sources = {field["source-id"] for field in spec["fields"]} & present.keys()
    if any(types.get(id_) != present[id_] for id_ in new_sources):
        return True
    sources = set(partition_sources(metadata).values())
    # After a rollback, the table's files may be of any schema that it has had.
    return not sources <= types.keys() or any(
        type_ != types[id_]
        for earlier in metadata["schemas"]
        for id_, type_ in _types_by_id(earlier).items()
        if id_ in sources
    )


def with_way_back(
    definition: Definition, metadata: Json, job: str, batch: int, keys: Iterable[str]
) -> Definition:
    """Adds to the definition a property that records the one which it replaces.

    After a rollback, `definition_after` restores from it the schema, the partitioning and the
    properties with these `keys`.
    """
    before = {
        "schema-id": metadata["current-schema-id"],
        "spec-id": metadata["default-spec-id"],
        "properties": {key: metadata.get("properties", {}).get(key) for key in keys},
    }
    note = {f"{_BEFORE_PREFIX}{batch}.{job}": json.dumps(before, separators=(",", ":"))}
    return replace(definition, properties={**definition.properties, **note})


def definition_after(metadata: Json, job: str, batch: int) -> Definition | None:
    """Returns the definition that this batch of the job left, if a later one has replaced it."""
    pattern = rf"{re.escape(_BEFORE_PREFIX)}(\d+)\.{re.escape(job)}"
    properties = metadata.get("properties", {})
    notes = {}
    for key, value in properties.items():
        if match := re.fullmatch(pattern, key):
            notes[int(match[1])] = value
    later = [number for number in notes if number > batch]
    if not later:
        return None
    before = json.loads(notes[min(later)])
    schema = _with_id(metadata["schemas"], "schema-id", before["schema-id"])
    sources = set(partition_sources(metadata).values())
    schema = _with_sources(schema, _current_schema(metadata), sources)
    schema["schema-id"] = _schema_id(metadata, schema)
    spec = _with_id(metadata["partition-specs"], "spec-id", before["spec-id"])
    return Definition(schema, spec, metadata["last-column-id"], before["properties"])


def _with_sources(old: Json, present: Json, sources: set[int]) -> Json:
    """Adds to an old struct those members of the present one that partitions are computed from.

    The table keeps its later specs, and Iceberg 1.9 cannot open it if one has lost its column.
    """
    fields = {field["id"]: field for field in old["fields"]}
    names = {fold_name(field["name"]) for field in old["fields"]}
    for field in present["fields"]:
        if sources.isdisjoint(_types_by_id({"fields": [field]})):
            continue
        known = fields.get(field["id"])
        if known is None and fold_name(field["name"]) not in names:
            fields[field["id"]] = field | {"required": False}
        elif known and _is_struct(known["type"]) and _is_struct(field["type"]):
            members = _with_sources(known["type"], field["type"], sources)
            fields[field["id"]] = known | {"type": members}
    return old | {"fields": list(fields.values())}


def check_other_branches(metadata: Json, definition: Definition, table_name: str) -> None:
    """Raises if a branch would lose values: it is read with the present schema, unlike a tag."""
    refs = metadata.get("refs", {})
    branches = [name for name, ref in refs.items() if ref["type"] == "branch" and name != "main"]
    types = _types_by_id(definition.schema)
    for path, field in _members(_current_schema(metadata)):
        is_lost = not _is_struct(field["type"]) and types.get(field["id"]) != _shape(field["type"])
        if branches and is_lost:
            raise IcefeedError(
                f"The branch {branches[0]!r} of {table_name} would lose its values of "
                f"{'.'.join(path)!r}. Nothing was changed. Drop the branch, or make a tag of it."
            )


class _Numbering:
    """Gives a column its old id if its type is the same, and else a new one, as Iceberg asks.

    A column that partitions are computed from keeps its id in any case, as in REPLACE TABLE. Java
    cannot open a table in which an old partition has the name of a column with another id.
    """

    def __init__(self, pinned: Mapping[_Path, int], new_ids: Iterator[int]) -> None:
        self._pinned = pinned
        self._new_ids = new_ids

    def struct(self, new: Json, old: Json | None, path: _Path) -> Json:
        """Returns the `new` struct with ids. `old` is the table's struct at that path, if any."""
        before = {field["name"]: field for field in old["fields"]} if old else {}
        fields = [self._field(field, before.get(field["name"]), path) for field in new["fields"]]
        return {"type": "struct", "fields": fields}

    def _field(self, new: Json, old: Json | None, parent: _Path) -> Json:
        path = (*parent, new["name"])
        if old and _shape(old["type"]) == _shape(new["type"]):
            kept = {key: value for key, value in old.items() if key != "initial-default"}
            return kept | {"required": new["required"]}
        comment = {"doc": old["doc"]} if old and old.get("doc") else {}
        if old and _is_struct(old["type"]) and _is_struct(new["type"]):
            members = self.struct(new["type"], old["type"], path)
            return new | comment | {"id": old["id"], "type": members}
        id_ = self._pinned.get(path) or next(self._new_ids)
        return new | comment | {"id": id_, "type": self._type(new["type"], path)}

    def _type(self, type_: Json | str, path: _Path) -> Json | str:
        """Returns the type with ids for all that is nested in it."""
        if isinstance(type_, str):
            return type_
        if _is_struct(type_):
            return self.struct(type_, None, path)
        ids = {key: next(self._new_ids) for key in _CHILD_IDS if key in type_}
        types = {key: self._type(type_[key], (*path, key)) for key in _CHILD_TYPES if key in type_}
        return type_ | ids | types


def _is_struct(type_: Json | str) -> bool:
    return isinstance(type_, dict) and type_["type"] == "struct"


def _shape(type_: Json | str) -> object:
    """Returns what two types have in common if they hold the same values."""
    if isinstance(type_, str):
        return type_.replace(" ", "")
    if _is_struct(type_):
        return [
            (field["name"], field["required"], _shape(field["type"])) for field in type_["fields"]
        ]
    return {
        key: _shape(value) if key in _CHILD_TYPES else value
        for key, value in type_.items()
        if key not in _CHILD_IDS
    }


def _members(struct: Json, parent: _Path = ()) -> Iterator[tuple[_Path, Json]]:
    """Yields the columns and the members of structs, each with its path."""
    for field in struct["fields"]:
        yield (*parent, field["name"]), field
        if _is_struct(field["type"]):
            yield from _members(field["type"], (*parent, field["name"]))


def _types_by_id(schema: Json) -> dict[int, object]:
    return {field["id"]: _shape(field["type"]) for _, field in _members(schema)}


def partition_sources(metadata: Json) -> dict[_Path, int]:
    """Returns the id of each column that the table is or was partitioned by, by its path."""
    sources = {f["source-id"] for spec in metadata["partition-specs"] for f in spec["fields"]}
    paths: dict[int, _Path] = {}
    for schema in [*metadata["schemas"], _current_schema(metadata)]:
        paths |= {field["id"]: path for path, field in _members(schema) if field["id"] in sources}
    return {path: id_ for id_, path in paths.items()}


def _spec(metadata: Json, partitions: Sequence[Partition], columns: Json) -> Json:
    """Returns the spec for these partitions. A field or spec of the table's keeps its id."""
    wanted = schemas.to_spec(partition_fields(partitions, schemas.from_json(json.dumps(columns))))
    specs = [*metadata["partition-specs"], _default_spec(metadata)]
    known = {_partitioning(field): field for spec in specs for field in spec["fields"]}
    ids = count(_last_partition_id(metadata) + 1)
    fields = [
        known.get(_partitioning(field)) or field | {"field-id": next(ids)}
        for field in json.loads(wanted.model_dump_json())["fields"]
    ]
    present = _default_spec(metadata)
    if [field for field in present["fields"] if field["transform"] != "void"] == fields:
        return present
    if metadata["format-version"] == 1:
        raise IcefeedError(
            "A table in Iceberg's format version 1 cannot have its partitioning replaced. Set "
            "its property format-version to 2 first."
        )
    same = (spec["spec-id"] for spec in specs if spec["fields"] == fields)
    return {"spec-id": next(same, max(spec["spec-id"] for spec in specs) + 1), "fields": fields}


def _partitioning(field: Json) -> tuple[int, str]:
    """Returns what makes two partition fields the same, whatever their names and ids."""
    return field["source-id"], field["transform"]


def _field_ids(spec: Json) -> list[int]:
    return [field["field-id"] for field in spec["fields"]]


def _last_partition_id(metadata: Json) -> int:
    return int(metadata.get("last-partition-id") or PARTITION_FIELD_ID_START - 1)


def _schema_id(metadata: Json, schema: Json) -> int:
    """Returns the id of an equal schema that the table has had, or else the next free one."""
    identifiers = schema.get("identifier-field-ids", [])
    for known in [_current_schema(metadata), *metadata["schemas"]]:
        has_same_identifiers = known.get("identifier-field-ids", []) == identifiers
        if known["fields"] == schema["fields"] and has_same_identifiers:
            return int(known["schema-id"])
    return int(max(known["schema-id"] for known in metadata["schemas"]) + 1)


def _current_schema(metadata: Json) -> Json:
    return _with_id(metadata["schemas"], "schema-id", metadata["current-schema-id"])


def _default_spec(metadata: Json) -> Json:
    return _with_id(metadata["partition-specs"], "spec-id", metadata["default-spec-id"])


def _with_id(items: list[Json], key: str, id_: int) -> Json:
    return next(item for item in items if item[key] == id_)


def _without_markers(metadata: Json) -> dict[str, str]:
    properties = metadata.get("properties", {})
    return {key: value for key, value in properties.items() if not key.startswith(MARKER_PREFIX)}
