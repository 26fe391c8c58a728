"""Works out the least IAM policies with which a config can run, without any call to AWS."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from icefeed.config.folders import PLACEHOLDER
from icefeed.config.settings import DELETES, LEDGER, REJECTS, Settings
from icefeed.discovery.paths.folder import Folder
from icefeed.errors import ConfigError
from icefeed.storage.files import bucket_and_key, is_directory_bucket, is_s3

Statement = dict[str, Any]

_PARTITIONS = {
    "cn-": "aws-cn",
    "us-gov-": "aws-us-gov",
    "eusc-": "aws-eusc",
    "us-iso-": "aws-iso",
    "us-isob-": "aws-iso-b",
    "eu-isoe-": "aws-iso-e",
    "us-isof-": "aws-iso-f",
}
_AFTER_LOAD = {
    "move": ("MoveLoaded", ["s3:DeleteObject", "s3:GetObjectTagging"]),
    "delete": ("DeleteLoaded", ["s3:DeleteObject"]),
    "tag": (
        "TagLoaded",
        [
            "s3:GetObjectTagging",
            "s3:GetObjectVersionTagging",
            "s3:PutObjectTagging",
            "s3:PutObjectVersionTagging",
        ],
    ),
}
"""The Sid and the IAM actions for each `after_load.action`.

Each has a Sid of its own, so that no feed's files get another feed's action.
"""
_QUEUE_ACTIONS = (
    "ReceiveMessage",
    "DeleteMessage",
    "ChangeMessageVisibility",
    "GetQueueAttributes",
)


class FeedOnAws(NamedTuple):
    """A feed, with what its policy needs beyond its settings."""

    settings: Settings
    folders: Sequence[Folder]
    """Its source's folders on S3."""
    queue_region: str | None


class _Objects(NamedTuple):
    """The objects of a bucket whose keys match a pattern of IAM's."""

    bucket: str
    pattern: str


def policies(feeds: Sequence[FeedOnAws]) -> dict[str | None, dict[str, Any]]:
    """Returns one policy for each role that the feeds use. None is the job's own identity."""
    by_role: dict[str | None, dict[str, Statement]] = defaultdict(dict)
    for feed in feeds:
        for role, statements in _statements_by_role(feed).items():
            for statement in statements:
                sid = statement["Sid"]
                by_role[role][sid] = _union(by_role[role].get(sid, statement), statement)
    return {
        role: {"Version": "2012-10-17", "Statement": list(statements.values())}
        for role, statements in by_role.items()
    }


def _union(first: Any, second: Any) -> Any:
    """Returns a statement that allows what either does. A condition stays only if both have it."""
    if isinstance(first, dict):
        return {key: _union(value, second[key]) for key, value in first.items() if key in second}
    return list(dict.fromkeys(first + second)) if isinstance(first, list) else first


def _statements_by_role(feed: FeedOnAws) -> dict[str | None, list[Statement]]:
    settings, folders, region = feed
    aws = settings.aws
    queue = settings.source.queue
    partition = _partition(region or "")
    by_role: dict[str | None, list[Statement]] = defaultdict(list)
    by_role[aws.role_arn] += _source_statements(settings, folders, partition)
    by_role[aws.role_arn] += _after_load_statements(settings, folders, partition)
    if queue:
        if queue.url is None or queue.url.is_placeholder:
            raise ConfigError("source.queue.URL names no queue yet. Run `icefeed aws setup` first.")
        arn = f"arn:{partition}:sqs:{region or '*'}:{queue.url.account}:{queue.url.name}"
        actions = [f"sqs:{action}" for action in _QUEUE_ACTIONS]
        by_role[queue.role_arn or aws.role_arn].append(_allow("ConsumeQueue", actions, [arn]))
    if aws.kms_keys:
        for statements in by_role.values():
            statements.append(_allow("Decrypt", ["kms:Decrypt"], aws.kms_keys))
    if roles := [role for role in by_role if role]:
        by_role[None].append(_allow("AssumeRole", ["sts:AssumeRole"], roles))
    by_role[None] += _table_statements(settings, partition)
    return by_role


def _partition(region: str) -> str:
    """Returns the partition of AWS that the region is in, as ARNs name it."""
    for prefix, partition in _PARTITIONS.items():
        if region.startswith(prefix):
            return partition
    return "aws"


def _source_statements(
    settings: Settings, folders: Sequence[Folder], partition: str
) -> Iterator[Statement]:
    """Yields what it takes to list and read the source."""
    if not folders:
        return
    objects = _source_objects(folders)
    buckets = [bucket for bucket, _ in objects]
    actions = ["s3:GetObject"]
    if queue := settings.source.queue:
        actions.append("s3:GetObjectVersion")
        if queue.backfill:
            buckets.append(bucket_and_key(queue.backfill.path)[0])
        # Any key may be announced and then deleted, which only a listing can tell.
        condition = {}
    else:
        condition = {
            "Condition": {"StringLike": {"s3:prefix": [pattern for _, pattern in objects]}}
        }
    yield from _allow_objects("ReadSource", actions, objects, buckets, partition)
    for statement in _allow_listing("ListSource", buckets, partition):
        yield statement | condition


def _after_load_statements(
    settings: Settings, folders: Sequence[Folder], partition: str
) -> Iterator[Statement]:
    """Yields what it takes to move, delete or tag the files that have loaded."""
    after_load = settings.source.after_load
    if not folders or after_load.action == "keep":
        return
    sid, actions = _AFTER_LOAD[after_load.action]
    objects = _source_objects(folders)
    yield from _allow_objects(sid, actions, objects, [bucket for bucket, _ in objects], partition)
    if after_load.to and after_load.action == "move":
        archive = _objects_below(after_load.to)
        actions = ["s3:GetObject", "s3:PutObject", "s3:PutObjectTagging", "s3:AbortMultipartUpload"]
        yield from _allow_objects("WriteArchive", actions, [archive], [archive.bucket], partition)
        yield from _allow_listing("ListArchive", [archive.bucket], partition)
        yield from _allow_encrypting(settings)


def _table_statements(settings: Settings, partition: str) -> Iterator[Statement]:
    """Yields what it takes to write the table, its side tables and the checkpoint."""
    suffixes = ["", LEDGER, REJECTS]
    # Any upsert reads the deletes of the table's other jobs.
    if settings.destination.remembers_keys or settings.destination.mode == "upsert":
        suffixes.append(DELETES)
    location = (settings.destination.location or "").rstrip("/")
    urls = [location + suffix for suffix in suffixes] + [settings.checkpoint_location or ""]
    objects = [_objects_below(url) for url in urls if is_s3(url)]
    if not objects:
        return
    actions = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
    buckets = [bucket for bucket, _ in objects]
    yield from _allow_objects("WriteTables", actions, objects, buckets, partition)
    yield from _allow_listing("ListTables", buckets, partition)
    yield from _allow_encrypting(settings)


def _source_objects(folders: Sequence[Folder]) -> list[_Objects]:
    """Returns each whole folder that is listed, and the single object that a bare path may be."""
    objects = []
    for folder in folders:
        bucket, key = bucket_and_key(folder.root)
        objects.append(_Objects(bucket, f"{_escaped(key.rstrip('/'))}/*" if key else "*"))
        if key and not key.endswith("/"):
            objects.append(_Objects(bucket, _escaped(key)))
    return objects


def _objects_below(url: str) -> _Objects:
    """Returns all objects below the URL. A placeholder of `for_each_folder` matches any text."""
    bucket, key = bucket_and_key(url.rstrip("/"))
    return _Objects(bucket, f"{PLACEHOLDER.sub('*', _escaped(key))}/*".lstrip("/"))


def _allow_objects(
    sid: str,
    actions: Sequence[str],
    objects: Sequence[_Objects],
    buckets: Sequence[str],
    partition: str,
) -> Iterator[Statement]:
    """Yields the statements that allow the actions on the objects.

    `buckets` are those of the objects, and any that are only listed. A directory bucket among them
    has just one permission, for a session, which covers listing too.
    """
    arn_by_bucket = _bucket_arns(buckets, partition)
    if directory_buckets := [bucket for bucket in buckets if bucket not in arn_by_bucket]:
        resources = [f"arn:{partition}:s3express:*:*:bucket/{name}" for name in directory_buckets]
        yield _allow(f"{sid}Session", ["s3express:CreateSession"], resources)
    if arn_by_bucket:
        resources = []
        for bucket, pattern in objects:
            if bucket in arn_by_bucket:
                separator = "/object/" if _is_access_point(bucket) else "/"
                resources.append(arn_by_bucket[bucket] + separator + pattern)
        yield _allow(sid, actions, resources)


def _allow_listing(sid: str, buckets: Sequence[str], partition: str) -> Iterator[Statement]:
    if arn_by_bucket := _bucket_arns(buckets, partition):
        yield _allow(sid, ["s3:ListBucket"], list(arn_by_bucket.values()))


def _allow_encrypting(settings: Settings) -> Iterator[Statement]:
    if keys := settings.aws.kms_keys:  # An upload in parts needs both actions.
        yield _allow("Encrypt", ["kms:GenerateDataKey", "kms:Decrypt"], keys)


def _bucket_arns(buckets: Sequence[str], partition: str) -> dict[str, str]:
    """Returns the ARN of each bucket or access point, and leaves out directory buckets."""
    arn_by_bucket = {}
    for bucket in buckets:
        if bucket.endswith("-s3alias"):
            raise ConfigError(
                f"{bucket} is the alias of an access point, which a policy can only name by its "
                "ARN. Write the path as s3://arn:aws:s3:REGION:ACCOUNT:accesspoint/NAME/prefix/."
            )
        if is_directory_bucket(bucket):
            continue
        arn_by_bucket[bucket] = (
            bucket if _is_access_point(bucket) else f"arn:{partition}:s3:::{bucket}"
        )
    return arn_by_bucket


def _is_access_point(bucket: str) -> bool:
    return bucket.startswith("arn:")


def _allow(sid: str, actions: Sequence[str], resources: Sequence[str]) -> Statement:
    distinct = list(dict.fromkeys(resources))
    return {"Sid": sid, "Effect": "Allow", "Action": list(actions), "Resource": distinct}


def _escaped(key: str) -> str:
    """Escapes the characters that IAM would take for a wildcard or a variable."""
    return re.sub(r"[*?$]", r"${\g<0>}", key)
