"""Signing in to an SFTP server, the connection to it, and when its files count as complete."""

import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import asyncssh
import pytest

from icefeed.config.settings import FileSettings
from icefeed.config.values import source_path
from icefeed.discovery.candidates import BatchLimit
from icefeed.discovery.listing import Listing
from icefeed.discovery.paths.folder import Folder
from icefeed.errors import (
    AccessDenied,
    ConfigError,
    FileDenied,
    FileOverwritten,
    IcefeedError,
    TransientError,
)
from icefeed.storage.files import canonical
from tests.support.feed import retry
from tests.support.sftp import PASSWORD, openssh, sftp

__all__ = ["openssh", "sftp"]

MB = 1024**2


@pytest.fixture(params=["sftp", pytest.param("openssh", marks=pytest.mark.long)])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("icefeed.clouds.sftp.connection.SILENCE_SECONDS", 1)


def put(server, content=b"data"):
    """Returns the path and the URL of a new file."""
    path = server.new_folder() / "a"
    path.write_bytes(content)
    return path, server.url(path)


def listed(store, url):
    return list(store.list(url, lambda _: True))


def content_of(store, file):
    with store.open(file) as stream:
        return b"".join(iter(lambda: stream.read(MB), b""))


def refusal(store, url):
    with pytest.raises(IcefeedError) as raised:
        store.read(url)
    assert not isinstance(raised.value, TransientError | FileDenied)
    return str(raised.value)


# URLs


def test_spellings_of_one_folder_are_one_url():
    spellings = ["sftp://me@host/in", "SFTP://me@Host:22//x/../in/"]
    assert set(map(canonical, spellings)) == {"sftp://me@host/in"}
    assert canonical("sftp://me@corp.example@[::1]:2222") == "sftp://me@corp.example@[::1]:2222/"


@pytest.mark.parametrize(
    ("path", "root"), [("/in/*.csv", "/in"), ("/*.csv", "/"), ("/in/", "/in"), ("", "/")]
)
def test_a_glob_starts_after_the_server(path, root):
    folder = Folder(f"sftp://me@[::1]{path}", ())
    assert folder.root == f"sftp://me@[::1]{root}"
    assert folder.skip_reason(f"{folder.root.rstrip('/')}/a.csv") is None


@pytest.mark.parametrize("password", ["hunter2", "hun@ter2", "hun/ter2", "22/hunter2", "hun ter2"])
def test_a_password_in_the_url_is_refused_and_not_quoted(password):
    with pytest.raises(ValueError, match=r"sftp\.password") as raised:
        source_path(f"sftp://me:{password}@host/in")
    assert "ter2" not in str(raised.value)


@pytest.mark.parametrize("url", ["sftp://host/in", "sftp://me@host:in", "sftp://me@host:99999/in"])
def test_a_url_needs_a_user_and_a_real_port(url):
    with pytest.raises(ValueError, match="sftp://user@host/path"):
        source_path(url)


# Signing in


@pytest.mark.parametrize("known_kind", [None, "ssh-ed25519", "ecdsa-sha2-nistp256"])
def test_an_unknown_or_changed_host_key_is_refused_with_a_remedy_that_works(server, known_kind):
    _, url = put(server)
    server.known_hosts.unlink()
    if known_kind:
        other = asyncssh.generate_private_key(known_kind).export_public_key().decode()
        server.known_hosts.write_text(f"[127.0.0.1]:{server.port} {other}")
    message = refusal(server.store(), url)
    assert ("has changed" if known_kind else "is unknown") in message
    assert server.host_key.get_fingerprint() in message
    server.known_hosts.write_text(message.rpartition(": ")[2])
    assert server.store().read(url) == b"data"


def test_a_password_goes_only_to_a_known_host_and_into_no_message(sftp):
    _, url = put(sftp)
    refusal(sftp.store(key_file=None, password=PASSWORD, known_hosts=os.devnull), url)
    assert sftp.passwords == []
    message = refusal(sftp.store(key_file=None, password="hunter2"), url)
    assert ("does not accept the password" in message, "hunter2" in message) == (True, False)
    store = sftp.store(key_file=None, password=PASSWORD)
    assert (store.read(url), PASSWORD in repr(store)) == (b"data", False)


def test_a_passphrase_unlocks_the_key_and_is_not_sent(sftp):
    _, url = put(sftp)
    sftp.key.write_private_key(sftp.key_file, passphrase="opens", rounds=1, ignore_few_rounds=True)
    for wrong in (None, "wrong"):
        assert "if it has a passphrase" in refusal(sftp.store(password=wrong), url)
    sftp.key, own = asyncssh.generate_private_key("ssh-ed25519"), sftp.key
    assert "does not accept the key" in refusal(sftp.store(password="opens"), url)
    sftp.key = own
    assert (sftp.store(password="opens").read(url), sftp.passwords) == (b"data", [])


def test_a_key_in_the_wrong_place_is_not_quoted(sftp):
    key = sftp.key_file.read_text()
    with pytest.raises(ConfigError, match="cannot be read") as raised:
        sftp.store(key_file=key)
    message = refusal(sftp.store(known_hosts=str(sftp.key_file)), put(sftp)[1])
    assert key.splitlines()[1] not in f"{raised.value} {message}"


def test_without_settings_the_users_own_key_and_known_hosts_serve(sftp, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("ICEFEED_SFTP_PASSWORD")
    monkeypatch.delenv("ICEFEED_SFTP_KNOWN_HOSTS")
    _, url = put(sftp)
    assert "Set sftp.key_file" in refusal(sftp.store(key_file=None, known_hosts=None), url)
    (tmp_path / ".ssh").mkdir()
    sftp.key_file.rename(tmp_path / ".ssh/id_ed25519")
    sftp.known_hosts.rename(tmp_path / ".ssh/known_hosts")
    assert sftp.store(key_file=None, known_hosts=None).read(url) == b"data"


def test_with_settings_nothing_of_the_users_own_is_read(sftp, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    for name in ("config", "id_ed25519", "known_hosts", "ca-bundle.crt"):
        (tmp_path / ".ssh" / name).write_text('Port "damaged')
    _, url = put(sftp)
    assert "is unknown" in refusal(sftp.store(known_hosts=os.devnull), url)
    assert sftp.store().read(url) == b"data"


def test_a_worker_needs_none_of_the_drivers_files(sftp):
    sent = pickle.dumps(sftp.store())
    sftp.key_file.unlink()
    sftp.known_hosts.unlink()
    assert pickle.loads(sent).read(put(sftp)[1]) == b"data"


# The connection


def test_all_threads_and_stores_of_a_process_share_one_connection(sftp):
    _, url = put(sftp)
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: sftp.store().read(url), range(64))) == {b"data"}
    assert len(sftp.connections) == 1


def test_reads_are_asked_for_without_waiting_for_each_answer(sftp, monkeypatch):
    waiting = []
    read = asyncssh.sftp.SFTPClientHandler.read

    async def counted_read(*arguments):
        waiting.append(1)
        answer = await read(*arguments)
        waiting.append(-1)
        return answer

    monkeypatch.setattr(asyncssh.sftp.SFTPClientHandler, "read", counted_read)
    sftp.store().read(put(sftp, b"x" * 16 * MB)[1])
    assert waiting[:3] == [1, 1, 1]


def test_a_restarted_server_is_a_passing_fault(server):
    store = server.store()
    file = store.describe(put(server, b"x" * 3 * MB)[1])

    def read_through_a_restart():
        with store.open(file) as stream:
            server.stop()
            while stream.read(MB):
                continue

    with pytest.raises(TransientError, match="Cannot reach"):
        read_through_a_restart()
    with pytest.raises(TransientError, match="Cannot reach"):
        store.describe(file.url)
    server.start()
    assert content_of(store, file) == b"x" * 3 * MB


def test_a_server_whose_disk_hangs_is_a_passing_fault(sftp, impatient):
    _, url = put(sftp)
    sftp.is_frozen = True
    with pytest.raises(TransientError, match="has not answered"):
        sftp.store().read(url)
    sftp.is_frozen = False
    assert sftp.store().read(url) == b"data"


@pytest.mark.long
def test_a_frozen_server_is_a_passing_fault(openssh, impatient):
    _, url = put(openssh)
    store = openssh.store()
    store.read(url)
    openssh.send(signal.SIGSTOP)
    for _ in ("on the old connection", "on a new one"):
        with pytest.raises(TransientError, match="has not answered"):
            store.read(url)
    openssh.send(signal.SIGCONT)
    with pytest.raises(TransientError):  # The verdict stands a while, so no other thread waits.
        store.read(url)
    assert retry().call(lambda: store.read(url)) == b"data"


# Files and folders


@pytest.mark.parametrize("size", [1, 4 * MB, 5 * MB])
def test_a_file_that_changes_while_it_is_read_is_gone(server, size):
    path, url = put(server, b"x" * 4 * MB)
    os.utime(path, (1000, 1000))
    store = server.store()

    def read_through_a_change():
        with store.open(store.describe(url)) as stream:
            path.write_bytes(b"y" * size)
            while stream.read(MB):
                continue

    with pytest.raises(FileOverwritten):
        read_through_a_change()


def test_odd_names_and_links_are_listed_as_in_a_local_folder(server):
    path, _ = put(server)
    folder = server.new_folder()
    (folder / os.fsdecode(b"caf\xe9")).write_text("x")
    for name, target in {"a": path, "up": ".", "nowhere": "missing", "self": "self"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    store = server.store()
    found = {f.name: (f.target, content_of(store, f)) for f in listed(store, server.url(folder))}
    assert found == {"a": (server.url(path), b"data"), "caf\udce9": (None, b"x")}


def test_what_may_not_be_read_is_named_and_can_be_left_out(server):
    path, url = put(server)
    closed = path.parent / "closed"
    closed.mkdir()
    for denied in (path, closed):
        denied.chmod(0)
    server.denied = {path, closed}
    store = server.store()
    with pytest.raises(AccessDenied, match=r"closed: .* source\.file\.exclude"):
        listed(store, server.url(path.parent))
    (file,) = Folder(server.url(path.parent), ["closed"]).files(store)
    with pytest.raises(FileDenied, match=url):
        content_of(store, file)
    closed.chmod(0o700)


# Uploads in progress


class Watcher:
    """Lists a folder on the server, with a clock that the test moves."""

    def __init__(self, server, folder, **options):
        self.now = time.time()
        settings = FileSettings.model_validate({"format": "csv", **options})
        source = Folder(server.url(folder), ())
        self.listing = Listing(source, server.store(), settings, lambda: self.now)

    def ready_after(self, seconds):
        """Returns the sizes of the files that are ready so much later."""
        self.now += seconds
        self.listing.refresh(list)
        return [file.size for file in self.listing.backlog]


@pytest.mark.parametrize("hours_off", [-9, 0, 9])
def test_a_file_is_ready_only_once_it_was_seen_to_rest_whatever_its_time(sftp, hours_off):
    path, _ = put(sftp)
    watcher = Watcher(sftp, path.parent)
    for size in (1, 2, 3):
        path.write_bytes(b"x" * size)
        os.utime(path, (watcher.now + hours_off * 3600,) * 2)
        assert watcher.ready_after(0) == watcher.ready_after(29) == []
    os.utime(path, (1000, 1000))  # As `put -p` does at the end.
    assert watcher.ready_after(29) == []
    assert watcher.ready_after(31) == watcher.ready_after(0) == [3]


def test_no_file_is_ready_within_the_second_in_which_a_rewrite_would_not_show(sftp, monkeypatch):
    monkeypatch.undo()
    watcher = Watcher(sftp, put(sftp)[0].parent, min_file_age="0")
    assert [watcher.ready_after(seconds) for seconds in (0, 0.9, 0.2)] == [[], [], [4]]


def test_a_file_that_is_only_being_watched_does_not_grow_too_old(sftp):
    path, _ = put(sftp)
    os.utime(path, (1000, 1000))
    watcher = Watcher(sftp, path.parent, max_file_age="1h")
    watcher.ready_after(0)
    assert watcher.listing.take(BatchLimit(10, 100)).newest_micros is None
