"""The least IAM policies for a config. No call to AWS is needed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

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
        [f"s3:{verb}Object{of}Tagging" for verb in ("Get", "Put") for of in ("", "Version")],
    ),
}
_QUEUE_ACTIONS = (
    "ReceiveMessage",
    "DeleteMessage",
    "ChangeMessageVisibility",
    "GetQueueAttributes",
)


def policies(
    feeds: Sequence[tuple[Settings, Sequence[Folder], str | None]],
) -> dict[str | None, dict[str, Any]]:
    """By the role that needs each; None stands for the job's own identity.

    Each feed comes with its folders and its queue's region.
    """
    by_role: dict[str | None, dict[str, Statement]] = defaultdict(dict)
    for feed in feeds:
        for role, statements in _needs(*feed).items():
            for one in statements:
                by_role[role][one["Sid"]] = _joined(by_role[role].get(one["Sid"], one), one)
    return {
        role: {"Version": "2012-10-17", "Statement": list(statements.values())}
        for role, statements in by_role.items()
    }


def _joined(first: Any, second: Any) -> Any:
    """What either allows: a condition stays only if both have it."""
    if isinstance(first, dict):
        return {key: _joined(value, second[key]) for key, value in first.items() if key in second}
    return list(dict.fromkeys(first + second)) if isinstance(first, list) else first


def _needs(
    settings: Settings, folders: Sequence[Folder], region: str | None
) -> dict[str | None, list[Statement]]:
    aws, queue = settings.aws, settings.source.queue
    partition = next(
        (p for start, p in _PARTITIONS.items() if (region or "").startswith(start)), "aws"
    )
    needs: dict[str | None, list[Statement]] = defaultdict(list)
    needs[aws.role_arn] += _reading(settings, folders, partition)
    needs[aws.role_arn] += _clearing(settings, folders, partition)
    if queue:
        if queue.url is None or queue.url.is_placeholder:
            raise ConfigError("source.queue.URL names no queue yet. Run `icefeed aws setup` first.")
        arn = f"arn:{partition}:sqs:{region or '*'}:{queue.url.account}:{queue.url.name}"
        actions = [f"sqs:{action}" for action in _QUEUE_ACTIONS]
        needs[queue.role_arn or aws.role_arn].append(_allow("ConsumeQueue", actions, [arn]))
    for statements in needs.values() if aws.kms_keys else ():
        statements.append(_allow("Decrypt", ["kms:Decrypt"], aws.kms_keys))
    if roles := [role for role in needs if role]:
        needs[None].append(_allow("AssumeRole", ["sts:AssumeRole"], roles))
    needs[None] += _writing(settings, partition)
    return needs


def _reading(settings: Settings, folders: Sequence[Folder], partition: str) -> Iterator[Statement]:
    if not folders:
        return
    queue = settings.source.queue
    patterns = [pattern for folder in folders for pattern in _patterns(folder)]
    actions = ["s3:GetObject", *(["s3:GetObjectVersion"] if queue else [])]
    buckets = [bucket for bucket, _ in patterns]
    buckets += [bucket_and_key(queue.backfill.path)[0]] if queue and queue.backfill else []
    # With a queue, any key may be announced and then deleted, which only a listing can tell.
    condition = {"Condition": {"StringLike": {"s3:prefix": [keys for _, keys in patterns]}}}
    yield from _on_s3(
        ("ReadSource", actions, patterns),
        ("ListSource", buckets, {} if queue else condition),
        partition,
    )


def _clearing(settings: Settings, folders: Sequence[Folder], partition: str) -> Iterator[Statement]:
    after_load = settings.source.after_load
    if not folders or after_load.action == "keep":
        return
    # Each has its own name, so that no feed's files get another feed's action.
    sid, actions = _AFTER_LOAD[after_load.action]
    patterns = [pattern for folder in folders for pattern in _patterns(folder)]
    buckets = [bucket for bucket, _ in patterns]
    statements = _on_s3((sid, actions, patterns), ("", buckets, {}), partition)
    yield from (one for one in statements if one["Sid"])
    if after_load.to and after_load.action == "move":
        bucket, key = bucket_and_key(after_load.to.rstrip("/"))
        objects = [(bucket, f"{PLACEHOLDER.sub('*', _literal(key))}/*".lstrip("/"))]
        actions = ["s3:GetObject", "s3:PutObject", "s3:PutObjectTagging", "s3:AbortMultipartUpload"]
        yield from _on_s3(
            ("WriteArchive", actions, objects), ("ListArchive", [bucket], {}), partition
        )
        if keys := settings.aws.kms_keys:
            yield _allow("Encrypt", ["kms:GenerateDataKey", "kms:Decrypt"], keys)


def _patterns(folder: Folder) -> Iterator[tuple[str, str]]:
    """The whole folder that is listed, and the single object that a bare path may be."""
    bucket, key = bucket_and_key(folder.root)
    yield bucket, f"{_literal(key.rstrip('/'))}/*" if key else "*"
    if key and not key.endswith("/"):
        yield bucket, _literal(key)


def _writing(settings: Settings, partition: str) -> Iterator[Statement]:
    location = (settings.destination.location or "").rstrip("/")
    tables = [
        location + suffix
        for suffix in ("", LEDGER, REJECTS, *[DELETES] * settings.destination.remembers_keys)
    ]
    places = [
        bucket_and_key(place.rstrip("/"))
        for place in (*tables, settings.checkpoint_location or "")
        if is_s3(place)
    ]
    if places:
        actions = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
        objects = [
            (bucket, f"{PLACEHOLDER.sub('*', _literal(key))}/*".lstrip("/"))
            for bucket, key in places
        ]
        buckets = [bucket for bucket, _ in places]
        yield from _on_s3(("WriteTables", actions, objects), ("ListTables", buckets, {}), partition)
        if keys := settings.aws.kms_keys:  # An upload in parts needs both.
            yield _allow("Encrypt", ["kms:GenerateDataKey", "kms:Decrypt"], keys)


def _on_s3(
    using: tuple[str, Sequence[str], Sequence[tuple[str, str]]],
    listing: tuple[str, Sequence[str], Statement],
    partition: str,
) -> Iterator[Statement]:
    """Each kind of bucket has its own ARNs. A directory bucket has only one permission."""
    (sid, actions, patterns), (list_sid, buckets, condition) = using, listing
    for alias in (bucket for bucket in buckets if bucket.endswith("-s3alias")):
        raise ConfigError(
            f"{alias} is the alias of an access point, which a policy can only name by its ARN. "
            "Write the path as s3://arn:aws:s3:REGION:ACCOUNT:accesspoint/NAME/prefix/."
        )
    others = (bucket for bucket in buckets if not is_directory_bucket(bucket))
    arns = {b: b if b.startswith("arn:") else f"arn:{partition}:s3:::{b}" for b in others}
    if directories := [bucket for bucket in buckets if bucket not in arns]:
        resources = [f"arn:{partition}:s3express:*:*:bucket/{bucket}" for bucket in directories]
        yield _allow(f"{sid}Session", ["s3express:CreateSession"], resources)
    if arns:
        objects = [
            f"{arns[bucket]}{'/object' * bucket.startswith('arn:')}/{keys}"
            for bucket, keys in patterns
            if bucket in arns
        ]
        yield _allow(sid, actions, objects)
        yield _allow(list_sid, ["s3:ListBucket"], list(arns.values())) | condition


def _allow(sid: str, actions: Sequence[str], resources: Sequence[str]) -> Statement:
    distinct = list(dict.fromkeys(resources))
    return {"Sid": sid, "Effect": "Allow", "Action": list(actions), "Resource": distinct}


def _literal(key: str) -> str:
    """IAM would take these for a wildcard or a variable."""
    return re.sub(r"[*?$]", r"${\g<0>}", key)
