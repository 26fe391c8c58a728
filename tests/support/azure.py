"""Azurite, and a feed that reads it. It sends no events, so the feed sends Event Grid's."""

import base64
import contextlib
import json
import uuid
from datetime import UTC, datetime

from azure.storage.blob import BlobServiceClient, ContentSettings
from azure.storage.queue import QueueClient

from icefeed.clouds.azure.access import from_config
from tests.support.feed import Feed
from tests.support.gateway import Gateway
from tests.support.loopback import AZURE_KEY
from tests.support.processes import free_port, wait_for_port
from tests.support.tools import find_azurite

HOST = "acct.dfs.core.windows.net"
_CREDENTIAL = {"account_name": "acct", "account_key": AZURE_KEY}


def event(
    container,
    key,
    name="BlobCreated",
    api="PutBlob",
    host="acct.blob.core.windows.net",
    blob_type="BlockBlob",
):
    return {
        "subject": f"/blobServices/default/containers/{container}/blobs/{key}",
        "eventType": f"Microsoft.Storage.{name}",
        "eventTime": datetime.now(UTC).isoformat(),
        "data": {
            "api": api,
            "blobType": blob_type,
            "eTag": '"0x8D4BCC2E4835CD0"',
            "contentLength": 0,
            "destinationUrl" if "Renamed" in name else "url": f"https://{host}/{container}/{key}",
        },
    }


def encoded(content):
    return base64.b64encode(json.dumps(content).encode()).decode()


class Azure(contextlib.ExitStack):
    def __init__(self, processes):
        super().__init__()
        ports = {service: free_port() for service in ("blob", "queue", "table")}
        processes.start(
            *(find_azurite(), "--disableTelemetry", "--inMemoryPersistence", "--silent"),
            "--skipApiVersionCheck",
            *(f"--{service}Host=127.0.0.1" for service in ports),
            *(f"--{service}Port={port}" for service, port in ports.items()),
            env={"AZURITE_ACCOUNTS": f"acct:{AZURE_KEY}"},
        )
        for port in ports.values():
            wait_for_port(port)
        self.gateway = self.enter_context(Gateway(behind := f"http://127.0.0.1:{ports['blob']}"))
        self.endpoint = f"{self.gateway.endpoint}/acct"
        self.queue_endpoint = f"http://127.0.0.1:{ports['queue']}/acct"
        self.client = BlobServiceClient(f"{behind}/acct", _CREDENTIAL)
        self.access = from_config(self.endpoint, {})

    def new_bucket(self):
        self.client.create_container(name := f"box-{uuid.uuid4().hex[:8]}")
        return f"abfss://{name}@{HOST}"

    def new_queue(self):
        self.queue(url := f"{self.queue_endpoint}/q{uuid.uuid4().hex[:8]}").create_queue()
        return url

    def queue(self, url):
        return QueueClient.from_queue_url(url, _CREDENTIAL)

    def put(self, url, content, content_encoding=None, **options):
        _, _, bucket, key = url.split("/", 3)
        self.client.get_blob_client(bucket.partition("@")[0], key).upload_blob(
            content,
            overwrite=True,
            content_settings=ContentSettings(content_encoding=content_encoding),
            **options,
        )

    def send(self, queue, body):
        self.queue(queue).send_message(body)

    def text_of(self, message):
        return message.body


class AzureFeed(Feed):
    def __init__(self, folder, cloud):
        super().__init__(folder)
        self.cloud, self.bucket, self.url = cloud, cloud.new_bucket(), cloud.new_queue()
        self.container = self.bucket.partition("//")[2].partition("@")[0]
        self.set(
            f'source.file.path = "{self.bucket}/in", azure.endpoint = "{cloud.endpoint}"',
            f'source.queue.URL = "{self.url}"',
        )

    def write(self, name, content, modified=None):
        self.cloud.put(f"{self.bucket}/in/{name}", content)
        self.send(encoded(event(self.container, f"in/{name}")))

    def send(self, body):
        self.cloud.send(self.url, body)

    def is_done(self):
        return not self.cloud.queue(self.url).get_queue_properties().approximate_message_count
