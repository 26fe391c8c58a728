"""The folder to watch and the queue that watches it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from icefeed.clouds.aws.provisioning.cloud import Cloud
from icefeed.clouds.aws.provisioning.rules import digest
from icefeed.config.settings import Settings
from icefeed.discovery.paths.folder import Folder
from icefeed.errors import ConfigError
from icefeed.storage.files import bucket_and_key

_LONGEST_STEM = 50


@dataclass(frozen=True)
class Step:
    """One change. All are planned before the first is made, so a refusal changes nothing."""

    description: str
    make: Callable[[], None]


def bucket_and_prefix(folder: Folder) -> tuple[str, str]:
    return bucket_and_key(folder.prefix)


def queue_arn(settings: Settings, folder: Folder | None, cloud: Cloud) -> str:
    """That of the config's URL, else one that the same job and folder will give again."""
    queue = settings.source.queue
    url = queue.url if queue and queue.url and not queue.url.is_placeholder else None
    region = (queue.region if queue else None) or (url.region if url else None)
    if folder:
        region = region or cloud.bucket_region(bucket_and_prefix(folder)[0])
    if url:
        return cloud.arn("sqs", region or cloud.queue_region, url.name, url.account)
    if folder is None or region is None:
        raise no_folder()
    to = settings.destination
    job = (settings.job, to.catalog or "", to.namespace, to.table, to.location or "")
    return cloud.arn("sqs", region, resource_name(settings.job, folder.prefix, *job))


def resource_name(stem: str, *identity: str) -> str:
    return f"icefeed-{re.sub(r'[^A-Za-z0-9_]+', '-', stem)[:_LONGEST_STEM]}-{digest(*identity)}"


def no_folder() -> ConfigError:
    return ConfigError(
        "The config does not name one folder on S3. Give it: --path s3://bucket/prefix/."
    )
