"""The clouds whose objects icefeed reads, by the schemes of their URLs."""

SCHEMES = {"s3": ("s3", "s3a", "s3n"), "gcs": ("gs",), "azure": ("abfss", "abfs", "wasbs", "wasb")}
"""The ledger has the first of each."""

_CLOUDS = {f"{scheme}://": cloud for cloud, schemes in SCHEMES.items() for scheme in schemes}


def cloud_of(location: str) -> str | None:
    return _CLOUDS.get(location[: location.find("://") + 3].lower())


def any_bucket(cloud: str) -> str:
    return f"{SCHEMES[cloud][0]}://"


def is_any_bucket(root: str) -> bool:
    return root.endswith("://")
