"""How to reach S3. Whatever is not set here is left to the SDK's own chain."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class S3Access:
    endpoint: str | None = None
    region: str | None = None
    access_key: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    upload_arguments: tuple[tuple[str, str], ...] = ()


def s3a_options(spark_conf: Mapping[str, str], bucket: str) -> dict[str, str]:
    """Spark's `fs.s3a.*` settings without the prefix; those for this bucket win."""
    return {
        key.removeprefix(prefix): value
        for prefix in ("spark.hadoop.fs.s3a.", f"spark.hadoop.fs.s3a.bucket.{bucket}.")
        for key, value in spark_conf.items()
        if key.startswith(prefix) and value.strip()
    }


def from_s3a(options: Mapping[str, str]) -> S3Access:
    endpoint = options.get("endpoint")
    if endpoint == "s3.amazonaws.com":  # Hadoop's way to say "any region".
        endpoint = None
    if endpoint and "://" not in endpoint:
        plain = options.get("connection.ssl.enabled", "").lower() == "false"
        endpoint = f"{'http' if plain else 'https'}://{endpoint}"
    return S3Access(
        endpoint,
        options.get("endpoint.region"),
        options.get("access.key"),
        options.get("secret.key"),
        options.get("session.token"),
    )
