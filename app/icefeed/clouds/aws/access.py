"""How to reach AWS. Whatever is not set here is left to the SDK's own chain."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from icefeed.config.queue_url import is_aws
from icefeed.errors import NeedsSpark
from icefeed.logs import hide_secrets

_NEEDS_JVM = (
    "client.factory",
    "client.credentials-provider",
    "s3.client-factory-impl",
    "s3.write.tags.",
    "s3.access-points.",
)
_JVM_FLAGS = ("s3.remote-signing-enabled", "s3.access-grants.enabled")
_ENCRYPTIONS = {"none": None, "s3": "AES256", "kms": "aws:kms", "dsse-kms": "aws:kms:dsse"}
_S3A_ENCRYPTIONS = {"AES256": "s3", "SSE-KMS": "kms", "DSSE-KMS": "dsse-kms"}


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
    pays: bool = False
    """For a bucket whose requester pays."""
    is_anonymous: bool = False
    may_delete: bool = True

    def beside(self) -> "AwsAccess":
        """For another service: AWS has an endpoint for each, other vendors one for all."""
        return replace(self, endpoint=None) if is_aws(self.endpoint or "") else self

    def without_role(self) -> "AwsAccess":
        return replace(self, role_arn=None, external_id=None)

    def keys_only(self) -> "AwsAccess":
        return AwsAccess(None, self.region, self.access_key, self.secret_key, self.session_token)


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
    providers = options.get("aws.credentials.provider", "").strip()
    assumes = "AssumedRoleCredentialProvider" in providers
    return AwsAccess(
        endpoint,
        options.get("endpoint.region"),
        options.get("access.key"),
        options.get("secret.key"),
        options.get("session.token"),
        role_arn=options.get("assumed.role.arn") if assumes else None,
        external_id=options.get("assumed.role.external.id") if assumes else None,
        pays=options.get("requester.pays.enabled", "").lower() == "true",
        is_anonymous="Anonymous" in providers.partition(",")[0],
    )


def s3a_encryption(options: Mapping[str, str]) -> dict[str, str]:
    """Under either of Hadoop's names, as Iceberg's properties. Raises NeedsSpark."""
    kind = options.get("encryption.algorithm") or options.get("server-side-encryption-algorithm")
    key = options.get("encryption.key") or options.get("server-side-encryption.key")
    if not kind:
        return {}
    if (kind := kind.strip().upper()) not in _S3A_ENCRYPTIONS or "encryption.context" in options:
        raise NeedsSpark(f"only Hadoop's client can encrypt as fs.s3a.encryption says ({kind})")
    return {"s3.sse.type": _S3A_ENCRYPTIONS[kind]} | ({"s3.sse.key": key} if key else {})


def writing_as_s3a(options: Mapping[str, str]) -> AwsAccess:
    """For an object that holds no data. The bucket may still insist on its key."""
    access = from_s3a(options)
    with suppress(NeedsSpark):
        encrypting = from_iceberg(s3a_encryption(options))
        return replace(access, upload_arguments=encrypting.upload_arguments)
    return access


def from_iceberg(options: Mapping[str, str]) -> AwsAccess:
    """By the properties of a catalog, and those that it hands out with a table."""
    hide_secrets(options, are_vended=True)
    for key, value in options.items():
        if key.startswith(_NEEDS_JVM) or (key in _JVM_FLAGS and value.lower() == "true"):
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
        may_delete=options.get("s3.delete-enabled", "").lower() != "false",
    )
