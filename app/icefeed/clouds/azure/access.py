"""How to reach Azure. Whatever is not set here is left to the environment and the SDK's chain."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_ACCOUNT_KEY_SETTING = re.compile(r"(?:spark\.hadoop\.)?fs\.azure\.account\.key\.(\w+)\..+")


@dataclass(frozen=True)
class AzureAccess:
    """An endpoint, and the account keys that Spark's settings give."""

    endpoint: str | None = None
    keys: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """Pairs of an account's name and its key."""


def from_config(endpoint: str | None, spark_conf: Mapping[str, str]) -> AzureAccess:
    keys = []
    for setting, value in spark_conf.items():
        if match := _ACCOUNT_KEY_SETTING.fullmatch(setting):
            keys.append((match[1], value))
    return AzureAccess(endpoint, tuple(keys))
