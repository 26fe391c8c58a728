"""SeaweedFS behind a proxy that delays and counts each request."""

import asyncio
import re
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import boto3

from tests.support.catalogs import seaweedfs
from tests.support.processes import free_port, wait_for_port

DELAY_SECONDS = 0.02
BUCKET = "landing"

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (\S+) HTTP/")


class Proxy:
    """It passes bytes on without parsing replies, to take little of the cores that it shares."""

    def __init__(self, behind):
        self.requests = Counter()
        self._behind = urlsplit(behind)
        port = free_port()
        self.endpoint = f"http://127.0.0.1:{port}"
        threading.Thread(target=asyncio.run, args=(self._serve(port),), daemon=True).start()
        wait_for_port(port)

    async def _serve(self, port):
        server = await asyncio.start_server(self._connect, "127.0.0.1", port)
        await server.serve_forever()

    async def _connect(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._behind.port)
        await asyncio.gather(self._pass(from_client, to_server), self._pass(from_server, to_client))

    async def _pass(self, reader, writer):
        with suppress(ConnectionError):  # A client may hang up in the middle of an object.
            while data := await reader.read(1 << 16):
                if request := _REQUEST.match(data):
                    is_listing = b"list-type=" in request[2]
                    self.requests["LIST" if is_listing else request[1].decode()] += 1
                    await asyncio.sleep(DELAY_SECONDS)
                writer.write(data)
        writer.close()


@contextmanager
def s3_server():
    """Its endpoint, and a client."""
    with tempfile.TemporaryDirectory() as folder, seaweedfs(Path(folder)) as (endpoint, _):
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket=BUCKET)
        yield endpoint, client


def upload(client, path):
    """Returns what a notification says of the object."""
    key, body = f"in/{path.name}", path.read_bytes()
    etag = client.put_object(Bucket=BUCKET, Key=key, Body=body)["ETag"].strip('"')
    return {"key": key, "bucket": BUCKET, "size": len(body), "eTag": etag}


def upload_all(client, paths):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: upload(client, path), paths))
