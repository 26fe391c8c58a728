"""How to reach Azure. Whatever is not set here is left to the variables and the SDK's chain."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_KEY = re.compile(r"(?:spark\.hadoop\.)?fs\.azure\.account\.key\.(\w+)\..+")


@dataclass(frozen=True)
class AzureAccess:
    endpoint: str | None = None
    keys: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """By account."""


def from_config(endpoint: str | None, spark_conf: Mapping[str, str]) -> AzureAccess:
    found = ((_KEY.fullmatch(key), value) for key, value in spark_conf.items())
    return AzureAccess(endpoint, tuple((name[1], value) for name, value in found if name))
