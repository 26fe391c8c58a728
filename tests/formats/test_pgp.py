"""A PGP message gives its rows only if all of it is intact, and leaves nothing behind."""

import gzip
import io
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icefeed.errors import BrokenFile, ConfigError
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import members
from icefeed.formats.chunks import can_be_split
from icefeed.formats.pgp import decryption, keys
from icefeed.formats.pgp.keys import PgpKey, check_key
from icefeed.formats.plan import FormatOptions
from tests.formats.test_compression import tarred, zipped
from tests.support.feed import lines_of
from tests.support.pgp import OURS, PASSPHRASE, UNLOCKED, encrypted, sender, tampered
from tests.support.processes import wait_for
from tests.support.reading import read, schema_of
from tests.support.workbooks import workbook

IDS = schema_of(id="int")
CSV = b"id\n1\n2\n"
THEIRS = "theirs@example.com"
ONLY_PASSPHRASE = PgpKey(passphrase=PASSPHRASE)


def ids(data, format_="csv", key=None, **options):
    return read(data, IDS, format_, pgp=key or sender().key(), **options).column("id")


def first_member(data, key=None):
    """Returns the start of the text, as a reader sees it that stops early."""
    options = FormatOptions("csv", pgp=key or sender().key())
    return next(members(io.BytesIO(data), options)).source.start


def parquet():
    out = io.BytesIO()
    pq.write_table(pa.table({"id": [1, 2]}), out)
    return out.getvalue()


@pytest.fixture(params=["held", "streamed"])
def any_size(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(decryption, "_HELD_IN_MEMORY_BYTES", 4)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--armor",
        "--textmode --compress-algo bzip2",
        "--throw-keyids -z0",
        "--for-your-eyes-only",
        *(f"--cipher-algo {cipher}" for cipher in ("3DES", "CAST5", "IDEA", "BLOWFISH")),
    ],
)
def test_a_message_loads_however_gpg_has_written_it(options):
    assert ids(encrypted(CSV, *options.split())) == [1, 2]
    assert ids(encrypted(CSV, *options.split(), to=()), key=ONLY_PASSPHRASE) == [1, 2]


def test_a_message_loads_that_is_signed_or_is_for_others_too():
    assert ids(encrypted(CSV, "--sign", "--local-user", sender().made(THEIRS))) == [1, 2]
    assert ids(encrypted(CSV, to=(THEIRS, OURS))) == [1, 2]
    assert ids(encrypted(CSV, "--throw-keyids", to=(THEIRS, OURS))) == [1, 2]


def test_a_key_needs_no_passphrase_and_may_be_added_to_the_file_at_any_time(tmp_path):
    message = encrypted(CSV, to=(UNLOCKED,))
    assert ids(message, key=sender().key(UNLOCKED)) == [1, 2]
    key_file = tmp_path / "keys.asc"
    key = PgpKey(str(key_file), PASSPHRASE)
    key_file.write_text(Path(sender().key().key_file).read_text())
    assert ids(encrypted(CSV), key=key) == [1, 2]
    key_file.write_text(key_file.read_text() + Path(sender().key(UNLOCKED).key_file).read_text())
    assert ids(message, key=key) == ids(encrypted(CSV), key=key) == [1, 2]


@pytest.mark.parametrize(
    ("format_", "content"),
    [
        ("json", lambda: gzip.compress(lines_of([1, 2]).encode())),
        ("csv", lambda: zipped({"a": "id\n1\n", "b": "id\n2\n"})),
        ("csv", lambda: gzip.compress(tarred({"a.gz": gzip.compress(CSV)}))),
        ("csv", lambda: encrypted(CSV)),
        ("parquet", parquet),
        ("xlsx", lambda: workbook([["id"], [1], [2]])),
    ],
    ids=["gzip", "zip", "three layers", "twice", "parquet", "workbook"],
)
def test_a_message_may_hold_any_format(any_size, format_, content):
    assert ids(encrypted(content()), format_) == [1, 2]


def test_messages_may_be_the_members_of_an_archive():
    good = encrypted(CSV)
    assert ids(zipped({"a.pgp": good, "b.pgp": encrypted("id\n3\n")})) == [1, 2, 3]
    with pytest.raises(BrokenFile, match=r"^in 'b.pgp', the PGP message is damaged"):
        ids(zipped({"a.pgp": good, "b.pgp": tampered(good)}))


def test_a_whole_file_is_decrypted_only_with_a_key_and_never_unpacked():
    content = gzip.compress(bytes(1000), compresslevel=0)
    message = encrypted(content)
    schema = schema_of(size="bigint", content="binary")
    rows = read(message, schema, "binary", pgp=sender().key()).rows
    assert rows == [{"size": len(content), "content": content}]
    assert read(message, schema, "binary").column("content") == [message]


def test_what_a_transfer_adds_to_a_message_does_no_harm(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 7)
    armoured = encrypted(CSV, "--armor")
    assert ids(b"\xef\xbb\xbf\r\n" + armoured.replace(b"\n", b"\r\n") + b"\r\n\x1a") == [1, 2]
    assert ids(armoured.rstrip()) == ids(encrypted(CSV) + b"\r\n\0\0") == [1, 2]


def test_no_reader_sees_any_text_of_a_message_that_was_tampered_with(any_size):
    text = lines_of(range(20_000))
    message = encrypted(text, "-z0")
    assert first_member(message) == text.encode()[: streams.START_BYTES]
    assert ids(message, "json") == list(range(20_000))
    with pytest.raises(BrokenFile, match="tampered with"):
        first_member(tampered(message))


@pytest.mark.parametrize("options", [["-z0"], ["--armor"]])
@pytest.mark.parametrize("step", [17, pytest.param(1, marks=pytest.mark.long)])
def test_no_cut_or_changed_message_gives_other_text(options, step):
    message = encrypted(CSV, *options).rstrip(b"\n" if "--armor" in options else b"")
    for at in range(len(message) - 1, 27, -step):
        with pytest.raises(BrokenFile, match="cut off"):
            first_member(message[:at])
        try:
            text = first_member(message[:at] + bytes([message[at] ^ 1]) + message[at + 1 :])
        except BrokenFile:
            continue
        assert text == CSV  # Some bits, such as the last of base64, mean nothing.


def test_a_message_without_integrity_protection_fails():
    for to, key in (((OURS,), None), ((), ONLY_PASSPHRASE)):
        with pytest.raises(BrokenFile, match="no integrity protection"):
            first_member(encrypted(CSV, "--rfc2440", "--cipher-algo", "CAST5", to=to), key)


@pytest.mark.parametrize("how", ["--sign", "--sign -z0", "--sign --armor", "--clearsign"])
def test_a_message_that_is_only_signed_fails(how):
    with pytest.raises(BrokenFile, match="not encrypted"):
        first_member(sender().gpg("--local-user", sender().made(OURS), *how.split(), data=CSV))


@pytest.mark.parametrize("options", [[], ["--armor"]])
def test_a_message_fails_that_has_more_after_it(options):
    message = encrypted(CSV, *options)
    for more in (b"3\n", "\ufeff3\n".encode(), message, sender().gpg("--store", data=b"3\n")):
        with pytest.raises(BrokenFile, match="other content beside its PGP message"):
            first_member(message + more)


@pytest.mark.parametrize("rows", [1, 1000])
def test_text_fails_that_has_a_message_in_it(rows):
    with pytest.raises(BrokenFile, match="other content beside its PGP message"):
        ids(lines_of(range(rows)).encode() + encrypted(CSV, "--armor"), "json")


def test_a_plain_file_loads_with_a_note():
    result = read(CSV, IDS, "csv", pgp=sender().key())
    assert result.column("id") == [1, 2]
    assert "not encrypted: although source.file.pgp is set" in result.notes


@pytest.mark.parametrize("options", [[], ["--armor"]])
@pytest.mark.parametrize("to", [(OURS,), ()])
def test_without_a_key_a_message_fails_and_is_never_split(options, to):
    message = encrypted(CSV, *options, to=to)
    with pytest.raises(BrokenFile, match=r"set source.file.pgp.key_file"):
        read(message, IDS, "csv")
    assert not can_be_split(io.BytesIO(message))


def test_a_message_for_another_key_fails_and_names_that():
    for key in (None, ONLY_PASSPHRASE):
        with pytest.raises(BrokenFile, match=f"PGP key {sender().encryption_key_id(THEIRS)},"):
            ids(encrypted(CSV, to=(THEIRS,)), key=key)
    with pytest.raises(BrokenFile, match="a passphrase other than"):
        ids(encrypted(CSV, "--passphrase", "another", to=()))


def test_a_key_that_cannot_be_used_is_the_fault_of_the_config(tmp_path, monkeypatch):
    message, key_file = encrypted(CSV), sender().key().key_file
    public = tmp_path / "public.asc"
    public.write_bytes(sender().gpg("--armor", "--export", OURS))
    for key, mistake in {
        PgpKey(key_file, "wrong"): "passphrase: does not unlock the key",
        PgpKey(key_file): "passphrase: is needed for the key",
        PgpKey(str(tmp_path / "none")): "key_file: cannot read",
        PgpKey(Path(key_file).read_text()): "key_file: seems to hold the key itself",
        PgpKey(str(public)): "key_file: gpg finds no private key",
    }.items():
        with pytest.raises(ConfigError, match=mistake):
            ids(message, key=key)
    with pytest.raises(ConfigError, match="passphrase: does not decrypt file:///in/f"):
        ids(encrypted(CSV, to=()), key=PgpKey(passphrase="wrong"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="needs the program gpg"):
        check_key(PgpKey(passphrase="new"))


def running_in(folder):
    """Returns the processes whose arguments name the folder."""
    return [p for p in psutil.process_iter(["cmdline"]) if str(folder) in (p.info["cmdline"] or ())]


def test_an_idle_key_ring_is_removed_with_its_agent(monkeypatch):
    monkeypatch.setattr(keys, "_IDLE_SECONDS", 0)
    with keys.key_ring(sender().key()) as ring:
        assert "gpg-agent" in [process.name() for process in running_in(ring.folder)]
    wait_for(lambda: not (ring.folder.exists() or running_in(ring.folder)), "the ring's end", 30)
    assert ids(encrypted(CSV)) == [1, 2]


_DECRYPT_AND_WAIT = """
import io, pickle, sys
from icefeed.formats.bytes.compression import members
from icefeed.formats.pgp import decryption, keys

options, message = pickle.load(sys.stdin.buffer)
decryption._HELD_IN_MEMORY_BYTES = 4
with keys.key_ring(options.pgp) as ring:
    for member in members(io.BytesIO(message), options):
        print(ring.folder, flush=True)
        sys.stdin.read()
"""


def test_a_kill_leaves_no_text_key_ring_or_process_and_none_shows_a_secret(tmp_path):
    options = FormatOptions("csv", pgp=sender().key())
    assert PASSPHRASE not in repr(options)
    own = {name: str(tmp_path) for name in ("HOME", "GNUPGHOME", "TMPDIR")}
    with subprocess.Popen(
        [sys.executable, "-c", _DECRYPT_AND_WAIT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | own | {"PGP_PASSPHRASE": PASSPHRASE},
        start_new_session=True,
    ) as reader:
        pickle.dump((options, encrypted(CSV * 200_000)), reader.stdin)
        reader.stdin.flush()
        ring = Path(reader.stdout.readline().decode().strip())
        programs = {process.name(): process for process in running_in(ring)}
        for name in ("gpg", "gpg-agent"):
            shown = [*programs[name].cmdline(), *programs[name].environ().values()]
            assert PASSPHRASE not in " ".join(shown)
        os.killpg(reader.pid, signal.SIGKILL)
    wait_for(lambda: not (ring.exists() or running_in(ring)), "the ring's end", 30)
    assert list(tmp_path.iterdir()) == []
