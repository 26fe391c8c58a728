"""Calls to a JSON service at half the SDK's cost, which is what limits the intake of a queue.

Only the SDK's signer and connection pool are used. Whatever does not plainly succeed is sent again
through the full client, so retries and errors stay the SDK's. Calls must be safe to repeat.
"""

import json
import socket
from typing import Any

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import BotoCoreError
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

from icefeed.logs import log
from icefeed.storage import aws
from icefeed.storage.access import AwsAccess


class LeanClient:
    def __init__(self, service: str, access: AwsAccess) -> None:
        self._service = service
        self._access = access
        meta = aws.client(service, access).meta
        self._url = meta.endpoint_url.rstrip("/") + "/"
        self._region = meta.region_name
        self._protocol = meta.service_model.metadata
        self._credentials, ca_bundle = aws.credentials_and_ca_bundle(access)
        self._http = URLLib3Session(
            verify=ca_bundle or True,
            proxies=get_environ_proxies(self._url),
            timeout=(meta.config.connect_timeout, meta.config.read_timeout),
            max_pool_connections=aws.MOST_CONNECTIONS,
            # Or the body waits 40 ms for the headers to be acknowledged.
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        )

    def call(self, operation: str, **arguments: Any) -> Any:
        """Takes and gives what the SDK's client does, and raises what it raises."""
        if self._credentials:
            try:
                reply = self._http.send(self._signed(operation, arguments))
                if reply.status_code == 200:
                    return json.loads(reply.content)
            except (BotoCoreError, ValueError) as error:
                log.debug("%s is sent again through the SDK: %s", operation, error)
        return aws.call(self._service, self._access, operation, **arguments)

    def _signed(self, operation: str, arguments: dict[str, Any]) -> Any:
        headers = {
            "X-Amz-Target": f"{self._protocol['targetPrefix']}.{operation}",
            "Content-Type": f"application/x-amz-json-{self._protocol['jsonVersion']}",
        }
        request = AWSRequest("POST", self._url, headers, json.dumps(arguments).encode())
        keys = self._credentials.get_frozen_credentials()
        SigV4Auth(keys, self._service, self._region).add_auth(request)
        return request.prepare()
