"""Which endpoint, region and credentials reach the source's bucket and its queue."""

import os
from collections.abc import Mapping
from dataclasses import replace

from icefeed.clouds.aws.access import AwsAccess, from_s3a, s3a_options
from icefeed.config.queue_url import is_aws
from icefeed.config.settings import QueueSettings, Settings


def bucket_access(settings: Settings, spark_conf: Mapping[str, str], bucket: str) -> AwsAccess:
    """Returns the access to a source's bucket. The `aws` section wins over Spark's settings."""
    aws = settings.aws
    queue = settings.source.queue or QueueSettings()
    s3a = from_s3a(s3a_options(spark_conf, bucket))
    return replace(
        s3a,
        endpoint=aws.endpoint or s3a.endpoint,
        region=aws.region or s3a.region or _queue_region(queue),
        role_arn=aws.role_arn or s3a.role_arn,
        external_id=aws.external_id if aws.role_arn else s3a.external_id,
        requester_pays=aws.requester_pays or s3a.requester_pays,
        is_anonymous=aws.anonymous or (s3a.is_anonymous and not aws.role_arn),
    )


def queue_access(settings: Settings, spark_conf: Mapping[str, str], bucket: str) -> AwsAccess:
    """Returns the access to the queue: by its own keys, then the `aws` section, then Spark's."""
    aws = settings.aws
    queue = settings.source.queue or QueueSettings()
    s3a = from_s3a(s3a_options(spark_conf, bucket))
    shared_endpoint = AwsAccess(aws.endpoint).for_other_service().endpoint
    endpoint = queue.endpoint or _queue_endpoint(queue, shared_endpoint)
    effective_endpoint = endpoint or _endpoint_in_environment()
    # Keys for another vendor's store mean nothing to AWS.
    is_queue_at_aws = effective_endpoint is None or is_aws(effective_endpoint)
    has_foreign_keys = is_queue_at_aws and s3a.for_other_service().endpoint
    return replace(
        AwsAccess() if has_foreign_keys else s3a.keys_only(),
        endpoint=endpoint,
        region=_queue_region(queue) or aws.region or s3a.region,
        role_arn=queue.role_arn or aws.role_arn,
        external_id=queue.external_id or aws.external_id,
    )


def _queue_region(queue: QueueSettings) -> str | None:
    return queue.region or (queue.url.region if queue.url else None)


def _queue_endpoint(queue: QueueSettings, configured: str | None) -> str | None:
    """Returns the endpoint for the queue's URL, or None to leave the choice to the SDK.

    A URL at AWS gives way to an endpoint that stands in for AWS. Any other is itself the address.
    """
    if queue.url is None:
        return configured
    if is_aws(queue.url.text) and (configured or _endpoint_in_environment()):
        return configured
    return queue.url.own_endpoint


def _endpoint_in_environment() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_SQS") or os.environ.get("AWS_ENDPOINT_URL") or None
