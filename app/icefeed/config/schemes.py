"""The clouds and SFTP servers whose files icefeed reads, by their URLs."""

import posixpath
import re
from typing import NamedTuple

SCHEMES = {"s3": ("s3", "s3a", "s3n"), "gcs": ("gs",), "azure": ("abfss", "abfs", "wasbs", "wasb")}
"""Each cloud's URL schemes. The first is the canonical one, which the ledger stores."""

_CLOUDS = {f"{scheme}://": cloud for cloud, schemes in SCHEMES.items() for scheme in schemes}
_SSH_PORT = 22
_SFTP_URL = re.compile(
    r"sftp://([^/:\s]+)@([\w.-]+|\[[\da-f:.]+\])(?::([0-9]{1,5}))?(/.*)?", re.IGNORECASE | re.DOTALL
)


def cloud_of(location: str) -> str | None:
    """Returns "s3", "gcs" or "azure", or None for a location on none of them."""
    return _CLOUDS.get(location[: location.find("://") + 3].lower())


def any_bucket(cloud: str) -> str:
    """Returns the canonical scheme, such as `s3://`. As a root it stands for every bucket."""
    return f"{SCHEMES[cloud][0]}://"


def is_any_bucket(root: str) -> bool:
    """Whether the root is a bare scheme, as `any_bucket` gives."""
    return root.endswith("://")


class SftpServer(NamedTuple):
    """An SFTP server, and the user who signs in to it."""

    user: str
    host: str
    port: int

    @property
    def has_default_port(self) -> bool:
        return self.port == _SSH_PORT

    def __str__(self) -> str:
        """Returns the canonical start of its URLs."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.has_default_port else f":{self.port}"
        return f"sftp://{self.user}@{host}{port}"


def is_sftp(location: str) -> bool:
    return location[:7].lower() == "sftp://"


def split_sftp(location: str) -> tuple[SftpServer, str] | None:
    """Returns the server and the absolute path, or None unless it is `sftp://user@host:port/path`.

    The port and the path may be left out. A password may not be put in.
    """
    if not (match := _SFTP_URL.fullmatch(location)):
        return None
    user, host, port, path = match.groups()
    server = SftpServer(user, host.strip("[]").lower(), int(port or _SSH_PORT))
    return server, posixpath.normpath("/" + (path or "").lstrip("/"))


def store_of(location: str) -> str | None:
    """Returns the location's cloud or SFTP server, or None if it is local."""
    sftp = split_sftp(location)
    return str(sftp[0]) if sftp else cloud_of(location)
