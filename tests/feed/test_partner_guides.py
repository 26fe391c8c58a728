"""The guides for a partner's files, with servers on loopback."""

import os
import re
import shutil
import subprocess
import threading
from decimal import Decimal
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

from tests.formats.test_compression import zipped
from tests.support.feed import lines_of
from tests.support.pgp import PASSPHRASE, encrypted, sender, tampered
from tests.support.processes import ROOT
from tests.support.sftp import sftp

__all__ = ["sftp"]

GUIDES = (ROOT / "docs" / "guides.md").read_text()


def test_the_example_takes_an_encrypted_zip_from_sftp_to_a_table(
    lone_feed, sftp, icefeed, monkeypatch
):
    feed = lone_feed
    monkeypatch.chdir(feed.folder)
    monkeypatch.setenv("PGP_PASSPHRASE", PASSPHRASE)
    (keys := feed.folder / "keys").mkdir()
    shutil.copy(sender().key().key_file, keys / "private-key.asc")
    shutil.copy(sftp.key_file, keys / "id_ed25519")
    shutil.copy(sftp.known_hosts, keys / "known_hosts")
    example = (ROOT / "conf" / "sftp" / "partner.conf").read_text()
    feed.conf.write_text(re.sub(r'sftp://[^"]+', sftp.url(feed.source), example))
    feed.set("source.file.min_file_age = 0").table = "partner_orders"

    def delivery(order_id):
        orders = f"order_id,customer,amount\n{order_id},Ada,9.50\n"
        others = {"README.txt": "Dear customer", "customers_1.csv": "name\nAda\n"}
        return encrypted(zipped({f"orders_{order_id}.csv": orders, **others}))

    feed.write("orders_1.zip.pgp", delivery(1))
    commands = re.findall(r"icefeed (\w+) conf/sftp/partner.conf(.*)", GUIDES)
    assert [command for command, _ in commands] == ["check", "preview", "run"]
    for command, flags in commands:
        status, out, err = icefeed(command, feed.conf, *flags.split())
        assert (status, PASSPHRASE in out + err) == (0, False), err
    feed.write("orders_2.zip.pgp", tampered(delivery(2)))
    assert icefeed("run", feed.conf, "--once")[0] == 3
    assert [(row["order_id"], row["amount"]) for row in feed.rows()] == [(1, Decimal("9.50"))]
    assert icefeed("status", feed.conf, "--check")[0] == 1


def test_the_recipe_with_curl_loads_a_download_once_and_no_error_page(feed):
    (served := feed.folder / "served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        recipe = re.search(r"```sh\n(curl .*?)```", GUIDES, re.DOTALL)[1]
        recipe = recipe.replace("https://example.com", f"http://127.0.0.1:{server.server_port}")

        def download_and_load():
            threading.Thread(target=server.handle_request, daemon=True).start()
            subprocess.run(recipe, shell=True, cwd=feed.folder, env={"PATH": os.environ["PATH"]})
            result = feed.run()
            return result.rows_loaded, result.set_aside

        assert download_and_load() == (0, False)
        (served / "rates.csv").write_text(lines_of([1]))
        assert [download_and_load(), download_and_load()] == [(1, False), (0, False)]
    assert feed.ids() == [1]
