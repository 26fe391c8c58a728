"""fake-gcs-server and pstest, behind the limits which they hide, and a feed that reads them."""

import contextlib
import json
import threading
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import grpc
import requests
from google import pubsub_v1 as pubsub
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from icefeed.clouds.gcs.access import from_config
from tests.support.feed import Feed
from tests.support.gateway import Gateway
from tests.support.processes import free_port, wait_for_port
from tests.support.tools import find_for_gcs

TOPIC = "projects/p/topics/t"


class StrictGcs(Gateway):
    """The stand-in ignores ifGenerationMatch on GET, DELETE and a rewrite."""

    _rewriting = threading.Lock()

    def answer(self, request):
        url = urlsplit(request.path)
        wanted = parse_qs(url.query).get("ifGenerationMatch")
        if wanted and request.method in ("GET", "DELETE"):
            now = requests.get(f"http://{self._behind}{url.path.removeprefix('/download')}")
            if now.ok and [now.json()["generation"]] != wanted:
                return 412, {}, b""
        if wanted == ["0"] and (copy := url.path.partition("/rewriteTo")[2]):
            with self._rewriting:
                if requests.get(f"http://{self._behind}/storage/v1{copy}").ok:
                    return 412, {}, b""
                return super().answer(request)
        return super().answer(request)


class StrictPubSub(grpc.GenericRpcHandler):
    """The stand-in takes any deadline and any number of messages."""

    def __init__(self, channel):
        self.violations = []
        self.refusal = None
        self.handles, self.acked = defaultdict(dict), defaultdict(set)
        self._channel = channel

    def service(self, details):
        def answer(raw, context):
            if self.refusal:
                context.abort(self.refusal, "refused")
            method = details.method.rpartition("/")[2]
            request = getattr(pubsub, f"{method}Request").deserialize(raw)
            if not (
                0 <= getattr(request, "ack_deadline_seconds", 0) <= 600
                and 0 < getattr(request, "max_messages", 1) <= 1000
                and 0 < len(getattr(request, "ack_ids", "-")) <= 1000
            ):
                self.violations.append(method)
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, method)
            try:
                reply = self._channel.unary_unary(details.method)(raw, context.time_remaining())
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())
            if method == "Pull":
                found = pubsub.PullResponse.deserialize(reply).received_messages
                self.handles[request.subscription] |= {
                    m.message.message_id: m.ack_id for m in found
                }
            elif method == "Acknowledge":
                self.acked[request.subscription].update(request.ack_ids)
            return reply

        return grpc.unary_unary_rpc_method_handler(answer)


class Gcs(contextlib.ExitStack):
    def __init__(self, processes):
        super().__init__()
        port, queue_port = free_port(), free_port()
        processes.start(find_for_gcs("pubsub"), address := f"127.0.0.1:{queue_port}")
        wait_for_port(queue_port)
        channel = self.enter_context(grpc.insecure_channel(address))
        self.publisher = pubsub.PublisherClient(transport=PublisherGrpcTransport(channel=channel))
        self.subscriber = pubsub.SubscriberClient(
            transport=SubscriberGrpcTransport(channel=channel)
        )
        self.publisher.create_topic(name=TOPIC)
        self.strict = StrictPubSub(channel)
        server = grpc.server(ThreadPoolExecutor(64), [self.strict])
        self.queue_endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self.callback(server.stop, 0)

        self.gateway = self.enter_context(StrictGcs(behind := f"http://127.0.0.1:{port}"))
        self.endpoint = self.gateway.endpoint
        processes.start(
            *(find_for_gcs("fake-gcs-server"), "-scheme", "http", "-host", "127.0.0.1"),
            *("-port", port, "-backend", "memory", "-log-level", "error"),
            *("-public-host", f"127.0.0.1:{port}", "-external-url", behind),
            *(
                "-event.pubsub-project-id",
                "p",
                "-event.pubsub-topic",
                "t",
                "-event.list",
                "finalize",
            ),
            env={"PUBSUB_EMULATOR_HOST": address},
        )
        wait_for_port(port)
        self.client = storage.Client(
            "p", AnonymousCredentials(), None, None, {"api_endpoint": behind}
        )
        self.access = from_config(self.endpoint, {})

    def new_bucket(self):
        return f"gs://{self.client.create_bucket(f'bucket-{uuid.uuid4().hex[:8]}').name}"

    def new_queue(self):
        name = f"projects/p/subscriptions/s{uuid.uuid4().hex[:8]}"
        self.subscriber.create_subscription(name=name, topic=TOPIC, ack_deadline_seconds=10)
        return name

    def put(self, url, content, content_encoding=None):
        blob = storage.Blob.from_uri("/".join(url.split("/")[:3]) + "/-", self.client)
        blob.name, blob.content_encoding = url.split("/", 3)[3], content_encoding
        blob.upload_from_string(content)

    def send(self, _queue, body):
        self.publisher.publish(topic=TOPIC, messages=[pubsub.PubsubMessage(data=body.encode())])

    def text_of(self, message):
        return json.loads(message.body)["data"]


class GcsFeed(Feed):
    def __init__(self, folder, cloud):
        super().__init__(folder)
        self.cloud, self.bucket, self.url = cloud, cloud.new_bucket(), cloud.new_queue()
        self._sent = 0
        self.set(
            f'source.file.path = "{self.bucket}/in", gcs.endpoint = "{cloud.endpoint}"',
            f'source.queue {{ URL = "{self.url}", endpoint = "{cloud.queue_endpoint}" }}',
        )

    def write(self, name, content, modified=None):
        self._sent += 1
        self.cloud.put(f"{self.bucket}/in/{name}", content)

    def send(self, body):
        self._sent += 1
        self.cloud.send(self.url, body)

    def is_done(self):
        latest = set(self.cloud.strict.handles[self.url].values())
        return len(latest) >= self._sent and latest <= self.cloud.strict.acked[self.url]
