"""A server on loopback that is posted JSON, as a webhook or a lineage service is."""

import json
import threading

from tests.support.servers import Server


class Receiver(Server):
    """It replies with `status`, or for None not until it is closed. `taken` has what it took."""

    def __init__(self):
        self.status = 200
        self.requests = []
        self.taken = []
        self._closed = threading.Event()
        super().__init__()

    def answer(self, request):
        self.requests.append(request)
        if self.status is None:
            self._closed.wait()
            return None
        if self.status == 200:
            self.taken.append(json.loads(request.body))
        return self.status, {"Location": f"{self.endpoint}/elsewhere"}, b""

    def __exit__(self, *_):
        self._closed.set()
        super().__exit__()


def closed_endpoint():
    """Returns the address of a server that has just gone down."""
    with Receiver() as receiver:
        return receiver.endpoint
