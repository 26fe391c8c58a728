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
_MOST_DIGITS = 38
_MD5 = re.compile(r"[0-9a-f]{32}")
_LISTS = {"entries", "data_files", "report_keys", "files"}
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


class _Meta(BaseModel):
    content_length: int | None = None
    record_count: int | None = None


class _Unloaded(BaseModel):
    url: str
    # UNLOAD does not write this key, and needs all of its files.
    mandatory: bool = True
    meta: _Meta = _Meta()


class _ColumnType(BaseModel):
    base: str = ""
    precision: int = 0
    scale: int = 0


class _Element(BaseModel):
    name: str
    type: _ColumnType = _ColumnType()

    def column(self) -> Column:
        precision, scale = self.type.precision, self.type.scale
        if self.type.base == "numeric" and 0 <= scale <= precision <= _MOST_DIGITS and precision:
            return Column(self.name, Scalar("decimal", precision, scale))
        return Column(self.name, _REDSHIFT_TYPES.get(self.type.base, types.STRING))


class _Schema(BaseModel):
    elements: list[_Element] = []


class _Inventoried(BaseModel):
    key: str
    size: int | None = None
    md5: str = Field("", alias="MD5checksum")


class _Exported(BaseModel):
    """A line of DynamoDB's manifest-files.json."""

    key: str = Field(alias="dataFileS3Key")
    items: int | None = Field(None, alias="itemCount")


class _Manifest(BaseModel):
    entries: list[_Unloaded] = []
    # Other writers use this key for other things.
    of_redshift: _Schema | Any = Field(None, alias="schema", union_mode="left_to_right")
    data_files: list[str] = Field([], alias="dataFiles")
    bucket: str = ""
    report_keys: list[str] = Field([], alias="reportKeys")
    destination: str = Field("", alias="destinationBucket")
    file_format: str = Field("CSV", alias="fileFormat")
    file_schema: str = Field("", alias="fileSchema")
    files: list[_Inventoried] = []

    def listed(self) -> dict[str, ManifestEntry]:
        return {
            **self._unloaded(),
            **dict.fromkeys(self.data_files, ManifestEntry()),
            **dict.fromkeys(
                (f"s3://{self.bucket}/{key}" for key in self.report_keys), ManifestEntry()
            ),
            **self._inventoried(),
        }

    def _unloaded(self) -> dict[str, ManifestEntry]:
        elements = self.of_redshift.elements if isinstance(self.of_redshift, _Schema) else []
        columns = tuple(element.column() for element in elements)
        return {
            one.url: ManifestEntry(
                one.meta.content_length,
                _if_any(Declared(columns, one.meta.record_count, is_optional=not one.mandatory)),
            )
            for one in self.entries
        }

    def _inventoried(self) -> dict[str, ManifestEntry]:
        columns: tuple[Column, ...] = ()
        if self.file_schema and self.file_format.upper() == "CSV":
            columns = tuple(
                Column(name, _INVENTORY_TYPES.get(name, types.STRING), name == "Key")
                for name in map(str.strip, self.file_schema.split(","))
            )
        bucket = self.destination.rpartition(":")[2]
        listed = {}
        for one in self.files:
            md5 = one.md5.lower() if _MD5.fullmatch(one.md5.lower()) else None
            listed[f"s3://{bucket}/{one.key}"] = ManifestEntry(
                one.size, _if_any(Declared(columns, md5=md5))
            )
        return listed


def _if_any(declared: Declared) -> Declared | None:
    return None if declared == Declared() else declared


def read_manifest(manifest: SourceFile, store: Store) -> dict[str, ManifestEntry]:
    """Returns the entries by the URLs as they are written. Raises BrokenFile and FileGone."""
    cause = "it is too large"
    if manifest.size <= _MOST_BYTES:
        with store.open(manifest) as stream:
            content = b"".join(streams.raw_blocks(stream))
        try:
            if b'"dataFileS3Key"' in content.partition(b"\n")[0]:
                return _of_dynamodb(content, bucket_and_key(manifest.url)[0])
            parsed = _Manifest.model_validate(json.loads(content))
            if parsed.model_fields_set & _LISTS:
                return parsed.listed()
            cause = "it has none of the keys entries, reportKeys, dataFiles and files"
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'its content'} is of another kind"
        except (ValueError, RecursionError) as error:
            cause = f"it is not JSON ({error})"
    raise BrokenFile(f"{manifest.url} is not a manifest that icefeed can read: {cause}")


def _of_dynamodb(content: bytes, bucket: str) -> dict[str, ManifestEntry]:
    lines = filter(bytes.strip, content.splitlines())
    return {
        f"s3://{bucket}/{one.key}": ManifestEntry(declared=_if_any(Declared(records=one.items)))
        for one in (_Exported.model_validate(json.loads(line)) for line in lines)
    }
