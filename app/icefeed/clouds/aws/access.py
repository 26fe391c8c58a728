"""How to reach AWS. Whatever is not set here is left to the SDK's own chain."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from icefeed.config.queue_url import is_aws
from icefeed.errors import NeedsSpark
from icefeed.logs import hide_secrets

_NEEDS_JVM = (
    "client.factory",
    "client.credentials-provider",
    "s3.write.tags.",
    "s3.access-points.",
)
_ENCRYPTIONS = {"none": None, "s3": "AES256", "kms": "aws:kms", "dsse-kms": "aws:kms:dsse"}


@dataclass(frozen=True)
class AwsAccess:
    """An endpoint, a region and whose credentials to use there."""

    endpoint: str | None = None
    region: str | None = None
    access_key: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    upload_arguments: tuple[tuple[str, str], ...] = ()
    role_arn: str | None = None
    external_id: str | None = field(default=None, repr=False)

    def beside(self) -> "AwsAccess":
        """For another service: AWS has an endpoint for each, other vendors one for all."""
        return replace(self, endpoint=None) if is_aws(self.endpoint or "") else self

    def without_role(self) -> "AwsAccess":
        return replace(self, role_arn=None, external_id=None)


def s3a_options(spark_conf: Mapping[str, str], bucket: str) -> dict[str, str]:
    """Spark's `fs.s3a.*` settings without the prefix; those for this bucket win."""
    return {
        key.removeprefix(prefix): value
        for prefix in ("spark.hadoop.fs.s3a.", f"spark.hadoop.fs.s3a.bucket.{bucket}.")
        for key, value in spark_conf.items()
        if key.startswith(prefix) and value.strip()
    }


def from_s3a(options: Mapping[str, str]) -> AwsAccess:
    endpoint = options.get("endpoint")
    if endpoint == "s3.amazonaws.com":  # Hadoop's way to say "any region".
        endpoint = None
    if endpoint and "://" not in endpoint:
        plain = options.get("connection.ssl.enabled", "").lower() == "false"
        endpoint = f"{'http' if plain else 'https'}://{endpoint}"
    return AwsAccess(
        endpoint,
        options.get("endpoint.region"),
        options.get("access.key"),
        options.get("secret.key"),
        options.get("session.token"),
    )


def from_iceberg(options: Mapping[str, str]) -> AwsAccess:
    """By the properties of a catalog, and those that it hands out with a table."""
    hide_secrets(options)
    if options.get("s3.remote-signing-enabled", "").lower() == "true":
        raise NeedsSpark("the catalog signs each request")
    for key in (key for key in options if key.startswith(_NEEDS_JVM)):
        raise NeedsSpark(f"the catalog sets {key}")
    encryption = options.get("s3.sse.type", "none").lower()
    if encryption not in _ENCRYPTIONS:
        raise NeedsSpark(f"the catalog sets s3.sse.type={encryption}")
    arguments = {
        "ServerSideEncryption": _ENCRYPTIONS[encryption],
        "SSEKMSKeyId": options.get("s3.sse.key") if "kms" in encryption else None,
        "ACL": options.get("s3.acl"),
        "StorageClass": options.get("s3.write.storage-class"),
    }
    return AwsAccess(
        options.get("s3.endpoint"),
        options.get("client.region") or options.get("s3.region"),
        options.get("s3.access-key-id"),
        options.get("s3.secret-access-key"),
        options.get("s3.session-token"),
        tuple((name, value) for name, value in arguments.items() if value),
    )
