"""Copies an object to a key that is free, and never over another.

CopyObject is not used, since many compatible stores ignore its condition on the new key. They
hold that of PutObject and of CompleteMultipartUpload.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any
from urllib.parse import quote, urlencode

from botocore.exceptions import ClientError

from icefeed.clouds.aws.clients import object_at
from icefeed.storage.files import SourceFile

_LARGEST_PUT = 2 * 1024**2
"""Up to this size an object passes through this process, which keeps its ETag."""
_PART_BYTES = 512 * 1024**2
_MOST_PARTS = 10_000
_PARALLEL_PARTS = 10
_KEY_TAKEN_CODES = ("PreconditionFailed", "412", "ConditionalRequestConflict")
_KEPT_HEADERS = (
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Expires",
    "Metadata",
)


def copy(client: Any, file: SourceFile, url: str, arguments: dict[str, Any]) -> bool:
    """Copies the file to `url`, and returns False if that key is taken.

    The copy keeps the metadata, tags and KMS key. `arguments` are further ones for the upload.
    """
    is_small = file.size <= _LARGEST_PUT
    # Of a large object, only the headers are needed.
    part = {} if is_small else {"Range": "bytes=0-0"}
    original = client.get_object(**object_at(file.url), IfMatch=f'"{file.etag}"', **part)
    with closing(original["Body"]) as body:
        content = body.read()
    arguments = arguments | _inherited_arguments(client, file, original) | object_at(url)
    if is_small:
        return _create_unless_taken(client.put_object, Body=content, **arguments)
    upload = object_at(url) | {"UploadId": client.create_multipart_upload(**arguments)["UploadId"]}
    is_created = False
    try:
        parts = {"Parts": _copy_parts(client, file, upload)}
        is_created = _create_unless_taken(
            client.complete_multipart_upload, MultipartUpload=parts, **upload
        )
    finally:
        if not is_created:
            _abort(client, upload)
    return is_created


def _inherited_arguments(client: Any, file: SourceFile, original: dict[str, Any]) -> dict[str, Any]:
    """Returns the upload arguments that give a copy the original's metadata, KMS key and tags."""
    kept = {name: original[name] for name in _KEPT_HEADERS if original.get(name)}
    if key_id := original.get("SSEKMSKeyId"):  # Else it would get the bucket's.
        kept |= {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key_id}
    if original.get("TagCount"):
        tags = client.get_object_tagging(**object_at(file.url))["TagSet"]
        kept["Tagging"] = urlencode({tag["Key"]: tag["Value"] for tag in tags}, quote_via=quote)
    return kept


def _copy_parts(client: Any, file: SourceFile, upload: dict[str, str]) -> list[dict[str, Any]]:
    """Has the store copy the file into the upload, part by part. Returns the list of parts."""
    length = max(_PART_BYTES, file.size // _MOST_PARTS + 1)

    def copy_part(start: int) -> dict[str, Any]:
        number = start // length + 1
        last = min(start + length, file.size) - 1
        # S3 takes no range of an object under 5 MB.
        part = {"CopySourceRange": f"bytes={start}-{last}"} if file.size > length else {}
        reply = client.upload_part_copy(
            CopySource=object_at(file.url),
            CopySourceIfMatch=f'"{file.etag}"',
            PartNumber=number,
            **part,
            **upload,
        )
        return {"PartNumber": number, "ETag": reply["CopyPartResult"]["ETag"]}

    with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
        return list(pool.map(copy_part, range(0, file.size, length)))


def _create_unless_taken(create: Any, **arguments: Any) -> bool:
    """Makes a call that creates an object, unless the key is taken. Returns whether it did."""
    try:
        create(IfNoneMatch="*", **arguments)
    except ClientError as error:
        if _error_code(error) not in _KEY_TAKEN_CODES:
            raise
        return False
    return True


def _abort(client: Any, upload: dict[str, str]) -> None:
    try:
        client.abort_multipart_upload(**upload)
    except ClientError as error:
        if _error_code(error) != "NoSuchUpload":
            raise


def _error_code(error: Any) -> str | None:
    code: str | None = error.response.get("Error", {}).get("Code")
    return code
