"""The libraries that few need."""

from importlib.util import find_spec

from icefeed.errors import ConfigError

_MODULES = {
    "avro": ("pyruhvro",),
    "azure": ("azure.identity", "azure.storage.blob", "azure.storage.queue"),
    "gcs": ("google.cloud.storage", "google.pubsub_v1"),
    "orc": ("pyorc",),
    "xlsx": ("xlrd",),
    "xml": ("lxml",),
}


def lacking(extra: str) -> str | None:
    """What to do, if it is not installed."""
    for module in _MODULES[extra]:
        steps = module.split(".")
        if not all(find_spec(".".join(steps[: end + 1])) for end in range(len(steps))):
            return f'needs the library {module}: install icefeed with `pip install ".[{extra}]"`'
    return None


def require(extra: str, key: str) -> None:
    if step := lacking(extra):
        raise ConfigError.at(key, f"{step}.")
