"""Which endpoint, region and credentials reach the source's bucket and its queue."""

import os
from collections.abc import Mapping
from dataclasses import replace

from icefeed.clouds.aws.access import AwsAccess, from_s3a, s3a_options
from icefeed.config.queue_url import is_aws
from icefeed.config.settings import QueueSettings, Settings


def bucket_access(settings: Settings, spark_conf: Mapping[str, str], bucket: str) -> AwsAccess:
    aws, queue = settings.aws, settings.source.queue or QueueSettings()
    s3a = from_s3a(s3a_options(spark_conf, bucket))
    return replace(
        s3a,
        endpoint=aws.endpoint or s3a.endpoint,
        region=aws.region or s3a.region or _region_of(queue),
        role_arn=aws.role_arn or s3a.role_arn,
        external_id=aws.external_id if aws.role_arn else s3a.external_id,
        pays=aws.requester_pays or s3a.pays,
        is_anonymous=aws.anonymous or (s3a.is_anonymous and not aws.role_arn),
    )


def queue_access(settings: Settings, spark_conf: Mapping[str, str], bucket: str) -> AwsAccess:
    aws, queue = settings.aws, settings.source.queue or QueueSettings()
    s3a = from_s3a(s3a_options(spark_conf, bucket))
    endpoint = queue.endpoint or _endpoint_of(queue, AwsAccess(aws.endpoint).beside().endpoint)
    reached = endpoint or _endpoint_in_environment()
    # Keys for another vendor's store mean nothing to AWS.
    are_foreign = s3a.beside().endpoint and (reached is None or is_aws(reached))
    return replace(
        AwsAccess() if are_foreign else s3a.keys_only(),
        endpoint=endpoint,
        region=_region_of(queue) or aws.region or s3a.region,
        role_arn=queue.role_arn or aws.role_arn,
        external_id=queue.external_id or aws.external_id,
    )


def _region_of(queue: QueueSettings) -> str | None:
    return queue.region or (queue.url.region if queue.url else None)


def _endpoint_of(queue: QueueSettings, configured: str | None) -> str | None:
    """A URL at AWS gives way to an endpoint that stands in for AWS. Any other is the address."""
    if queue.url is None:
        return configured
    if is_aws(queue.url.text) and (configured or _endpoint_in_environment()):
        return configured
    return queue.url.own_endpoint


def _endpoint_in_environment() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_SQS") or os.environ.get("AWS_ENDPOINT_URL") or None
