"""Parses the manifests of Redshift, cost reports, data exports, S3 Inventory and DynamoDB."""

import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from icefeed.schema import types
from icefeed.schema.types import Scalar
from icefeed.storage.declared import Column, Declared
from icefeed.storage.files import SourceFile, bucket_and_key
from icefeed.storage.store import Store

_MOST_BYTES = 64 * 1024**2
_MOST_DECIMAL_DIGITS = 38
_MD5 = re.compile(r"[0-9a-f]{32}")
# The fields of `_Manifest` that list files. A manifest has at least one of them.
_FILE_LISTS = {"entries", "data_files", "report_keys", "files"}
# Any other column is a string.
_REDSHIFT_TYPES = {
    "smallint": types.INT,
    "integer": types.INT,
    "bigint": types.BIGINT,
    "real": types.DOUBLE,
    "double precision": types.DOUBLE,
    "boolean": types.BOOLEAN,
    "date": types.DATE,
    "timestamp without time zone": types.TIMESTAMP_NTZ,
    "timestamp with time zone": types.TIMESTAMP,
}
_INVENTORY_TYPES = {
    "Size": types.BIGINT,
    "IsLatest": types.BOOLEAN,
    "IsDeleteMarker": types.BOOLEAN,
    "IsMultipartUploaded": types.BOOLEAN,
    "LastModifiedDate": types.TIMESTAMP,
    "ObjectLockRetainUntilDate": types.TIMESTAMP,
}


@dataclass(frozen=True)
class ManifestEntry:
    """A manifest's entry for one file."""

    size: int | None = None
    declared: Declared | None = None
    """What else the manifest says of it, such as its columns or its number of records."""


class _RedshiftMeta(BaseModel):
    content_length: int | None = None
    record_count: int | None = None


class _RedshiftFile(BaseModel):
    url: str
    # UNLOAD does not write this key, and needs all of its files.
    mandatory: bool = True
    meta: _RedshiftMeta = _RedshiftMeta()


class _RedshiftType(BaseModel):
    base: str = ""
    precision: int = 0
    scale: int = 0


class _RedshiftColumn(BaseModel):
    name: str
    type: _RedshiftType = _RedshiftType()

    def column(self) -> Column:
        precision, scale = self.type.precision, self.type.scale
        fits_decimal = precision > 0 and 0 <= scale <= precision <= _MOST_DECIMAL_DIGITS
        if self.type.base == "numeric" and fits_decimal:
            return Column(self.name, Scalar("decimal", precision, scale))
        return Column(self.name, _REDSHIFT_TYPES.get(self.type.base, types.STRING))


class _RedshiftSchema(BaseModel):
    elements: list[_RedshiftColumn] = []


class _InventoryFile(BaseModel):
    key: str
    size: int | None = None
    md5: str = Field("", alias="MD5checksum")


class _DynamoDbFile(BaseModel):
    """A line of DynamoDB's manifest-files.json."""

    key: str = Field(alias="dataFileS3Key")
    items: int | None = Field(None, alias="itemCount")


class _Manifest(BaseModel):
    """The keys of all the kinds of manifest that are one JSON object."""

    # Redshift. Other writers use the key `schema` for other things.
    entries: list[_RedshiftFile] = []
    redshift_schema: _RedshiftSchema | Any = Field(None, alias="schema", union_mode="left_to_right")
    # A data export
    data_files: list[str] = Field([], alias="dataFiles")
    # A cost report
    bucket: str = ""
    report_keys: list[str] = Field([], alias="reportKeys")
    # S3 Inventory
    destination: str = Field("", alias="destinationBucket")
    file_format: str = Field("CSV", alias="fileFormat")
    file_schema: str = Field("", alias="fileSchema")
    files: list[_InventoryFile] = []

    def entries_by_url(self) -> dict[str, ManifestEntry]:
        report_urls = (f"s3://{self.bucket}/{key}" for key in self.report_keys)
        return {
            **self._redshift_entries(),
            **dict.fromkeys(self.data_files, ManifestEntry()),
            **dict.fromkeys(report_urls, ManifestEntry()),
            **self._inventory_entries(),
        }

    def _redshift_entries(self) -> dict[str, ManifestEntry]:
        columns: tuple[Column, ...] = ()
        if isinstance(self.redshift_schema, _RedshiftSchema):
            columns = tuple(element.column() for element in self.redshift_schema.elements)
        entries = {}
        for file in self.entries:
            declared = Declared(columns, file.meta.record_count, is_optional=not file.mandatory)
            entries[file.url] = _entry(file.meta.content_length, declared)
        return entries

    def _inventory_entries(self) -> dict[str, ManifestEntry]:
        columns: tuple[Column, ...] = ()
        if self.file_schema and self.file_format.upper() == "CSV":
            columns = tuple(
                Column(name, _INVENTORY_TYPES.get(name, types.STRING), is_url_encoded=name == "Key")
                for name in map(str.strip, self.file_schema.split(","))
            )
        bucket = self.destination.rpartition(":")[2]
        entries = {}
        for file in self.files:
            md5 = file.md5.lower() if _MD5.fullmatch(file.md5.lower()) else None
            entries[f"s3://{bucket}/{file.key}"] = _entry(file.size, Declared(columns, md5=md5))
        return entries


def read_manifest(manifest: SourceFile, store: Store) -> dict[str, ManifestEntry]:
    """Returns the entries by the URLs as they are written. Raises BrokenFile and FileGone."""
    if manifest.size > _MOST_BYTES:
        raise _unreadable(manifest, "it is too large")
    with store.open(manifest) as stream:
        content = b"".join(streams.raw_blocks(stream))
    try:
        if b'"dataFileS3Key"' in content.partition(b"\n")[0]:
            return _dynamodb_entries(content, bucket_and_key(manifest.url)[0])
        parsed = _Manifest.model_validate(json.loads(content))
        if parsed.model_fields_set & _FILE_LISTS:
            return parsed.entries_by_url()
        cause = "it has none of the keys entries, reportKeys, dataFiles and files"
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        cause = f"{key or 'its content'} is of another kind"
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON ({error})"
    raise _unreadable(manifest, cause)


def _dynamodb_entries(content: bytes, bucket: str) -> dict[str, ManifestEntry]:
    entries = {}
    for line in filter(bytes.strip, content.splitlines()):
        file = _DynamoDbFile.model_validate(json.loads(line))
        entries[f"s3://{bucket}/{file.key}"] = _entry(None, Declared(records=file.items))
    return entries


def _entry(size: int | None, declared: Declared) -> ManifestEntry:
    """Returns an entry, whose `declared` is None if that says nothing."""
    return ManifestEntry(size, None if declared == Declared() else declared)


def _unreadable(manifest: SourceFile, cause: str) -> BrokenFile:
    return BrokenFile(f"{manifest.url} is not a manifest that icefeed can read: {cause}")
