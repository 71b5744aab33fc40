"""A loopback HTTP server that records requests, to test where headers and credentials are sent."""

import threading
from contextlib import contextmanager
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class RecordedRequest(NamedTuple):
    """A request as the server received it."""

    target: str
    headers: Message
    body: bytes


class RecordingServer(NamedTuple):
    """The address of a running server, and the requests that it has received."""

    port: int
    url: str
    requests: list[RecordedRequest]


@contextmanager
def record_requests(status=200, headers=None, body=b"hello"):
    """Run a server that gives every request the same response. It ignores `Connection: close`."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def send_fixed_response(self):
            request_body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            requests.append(RecordedRequest(self.path, self.headers, request_body))
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
            self.close_connection = False

        do_GET = do_POST = send_fixed_response

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield RecordingServer(server.server_port, f"http://127.0.0.1:{server.server_port}/", requests)
        finally:
            server.shutdown()
