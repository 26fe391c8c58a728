"""Opens an SSH connection: checks the host's key, signs in, and words the refusals."""

import asyncssh

from icefeed.clouds.sftp.access import SftpAccess
from icefeed.config.schemes import SftpServer
from icefeed.errors import ConfigError, IcefeedError

_KEEPALIVE_SECONDS = 30
# After the kinds that are known for the host, so that a key of a new kind is shown as changed.
_FURTHER_HOST_KEY_KINDS = "+ssh-ed25519,ecdsa-sha2-nistp???,rsa-sha2-512,rsa-sha2-256"


class _Doubter(asyncssh.SSHClient):
    """Refuses a host key that the known hosts lack, and keeps it for the message."""

    offered: asyncssh.SSHKey | None = None

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        self.offered = key
        return False


async def sign_in(server: SftpServer, access: SftpAccess) -> asyncssh.SSHClientConnection:
    """Returns a new connection. It uses nothing but `access`: no agent, and no file of `~/.ssh`."""
    key, password = _credentials(access)
    known_hosts = _known_hosts(access)
    doubter = _Doubter()
    try:
        return await asyncssh.connect(
            server.host,
            server.port,
            username=server.user,
            client_keys=[key] if key else None,
            password=password,
            known_hosts=known_hosts,
            server_host_key_algs=_FURTHER_HOST_KEY_KINDS,
            client_factory=lambda: doubter,
            keepalive_interval=_KEEPALIVE_SECONDS,
            config=None,
            agent_path=None,
            gss_host=None,
            x509_trusted_certs=None,
            x509_trusted_cert_paths=[],
        )
    except asyncssh.HostKeyNotVerifiable as error:
        if doubter.offered is None:
            raise IcefeedError(
                f"{server} is refused: {error.reason}. Ask its operator for the host's public "
                f"key, and put that in {access.known_hosts_file}."
            ) from error
        raise _untrusted(server, doubter.offered, known_hosts, access.known_hosts_file) from error
    except asyncssh.PermissionDenied as error:
        tried = [f"the key in {access.key_file}"] if key else []
        if password:
            tried.append("the password")
        raise IcefeedError(
            f"{server} does not accept {' or '.join(tried)}. Check the user's name, "
            "sftp.key_file and sftp.password."
        ) from error
    except asyncssh.KeyExchangeFailed as error:
        raise IcefeedError(
            f"Cannot agree on encryption with {server}: {error.reason}. Ask its operator to "
            "enable current algorithms."
        ) from error


def _credentials(access: SftpAccess) -> tuple[asyncssh.SSHKey | None, str | None]:
    """Returns the key and the password to offer. A password that unlocks the key is not sent."""
    if access.key is None:
        if access.password is None:
            raise ConfigError(
                "There is nothing to sign in to the SFTP server with. Set sftp.key_file or "
                "sftp.password, or the variable ICEFEED_SFTP_KEY_FILE or ICEFEED_SFTP_PASSWORD."
            )
        return None, access.password
    try:
        return asyncssh.import_private_key(access.key), access.password
    except asyncssh.KeyImportError:
        try:
            return asyncssh.import_private_key(access.key, access.password), None
        except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError) as error:
            raise ConfigError.at(
                "sftp.key_file",
                f"{access.key_file} cannot be used: {error}. Name a private key in OpenSSH's or "
                "PEM format and, if it has a passphrase, set sftp.password to that.",
            ) from error


def _known_hosts(access: SftpAccess) -> asyncssh.SSHKnownHosts:
    try:
        return asyncssh.import_known_hosts(access.known_hosts)
    except ValueError:  # Its text quotes the line, which may be one of a private key.
        raise ConfigError.at(
            "sftp.known_hosts",
            f"{access.known_hosts_file} has a line that is not of the form HOST KIND KEY. "
            "Correct it, or name another file.",
        ) from None


def _untrusted(
    server: SftpServer, offered: asyncssh.SSHKey, known_hosts: asyncssh.SSHKnownHosts, file: str
) -> IcefeedError:
    port = None if server.has_default_port else server.port
    name = f"[{server.host}]:{port}" if port else server.host
    line = f"{name} {offered.export_public_key().decode().strip()}"
    if known_hosts.match(server.host, "", port)[0]:
        return IcefeedError(
            f"The host key of {server} has changed to {offered.get_fingerprint()}, so it may be "
            "another machine. Ask its operator. Only if that fingerprint is theirs, put this line "
            f"in {file} in place of the host's old one: {line}"
        )
    return IcefeedError(
        f"The host key of {server} is unknown. Its fingerprint is {offered.get_fingerprint()}. If "
        f"the server's operator confirms that, add this line to {file}: {line}"
    )
