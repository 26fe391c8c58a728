"""The clouds whose objects icefeed reads, by the schemes of their URLs."""

SCHEMES = {"s3": ("s3", "s3a", "s3n"), "gcs": ("gs",), "azure": ("abfss", "abfs", "wasbs", "wasb")}
"""Each cloud's URL schemes. The first is the canonical one, which the ledger stores."""

_CLOUDS = {f"{scheme}://": cloud for cloud, schemes in SCHEMES.items() for scheme in schemes}


def cloud_of(location: str) -> str | None:
    """Returns "s3", "gcs" or "azure", or None for a location on none of them."""
    return _CLOUDS.get(location[: location.find("://") + 3].lower())


def any_bucket(cloud: str) -> str:
    """Returns the canonical scheme, such as `s3://`. As a root it stands for every bucket."""
    return f"{SCHEMES[cloud][0]}://"


def is_any_bucket(root: str) -> bool:
    """Whether the root is a bare scheme, as `any_bucket` gives."""
    return root.endswith("://")
