"""A small HTTP server on loopback, in a thread of the process that needs it."""

import contextlib
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    path: str
    headers: object
    body: bytes


class Server(contextlib.AbstractContextManager):
    """A subclass's `answer(request)` gives the status, headers and body; or None to hang up."""

    def __init__(self, port=0):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True
            wbufsize = -1

            def handle_expect_100(self):
                super().handle_expect_100()
                self.wfile.flush()
                return True

            def handle(self):
                with contextlib.suppress(ConnectionError):  # Tests kill their clients.
                    super().handle()

            def finish(self):
                with contextlib.suppress(ConnectionError):
                    super().finish()

            def respond(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                reply = answer(Request(self.command, self.path, self.headers, body))
                if reply is None:
                    self.close_connection = True
                    return
                status, headers, body = reply
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

        class Listener(ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Listener(("127.0.0.1", port), Handler)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
