"""Checks for the optional libraries, which are installed as the package's extras."""

from importlib.util import find_spec

from icefeed.errors import ConfigError

_MODULES = {
    "avro": ("pyruhvro",),
    "azure": ("azure.identity", "azure.storage.blob", "azure.storage.queue"),
    "gcs": ("google.cloud.storage", "google.pubsub_v1"),
    "openlineage": ("openlineage.client",),
    "orc": ("pyorc",),
    "sftp": ("asyncssh",),
    "xlsx": ("xlrd",),
    "xml": ("lxml",),
}


def install_advice(extra: str) -> str | None:
    """Returns advice to install the extra, as "needs the library ...", or None if it is there."""
    for module in _MODULES[extra]:
        if not _is_installed(module):
            return f'needs the library {module}: install icefeed with `pip install ".[{extra}]"`'
    return None


def require(extra: str, key: str) -> None:
    """Raises ConfigError unless the extra is installed. `key` is the setting that needs it."""
    if advice := install_advice(extra):
        raise ConfigError.at(key, f"{advice}.")


def _is_installed(module: str) -> bool:
    """Looks for each parent package first, since `find_spec` raises if one is missing."""
    steps = module.split(".")
    return all(find_spec(".".join(steps[: end + 1])) for end in range(len(steps)))
