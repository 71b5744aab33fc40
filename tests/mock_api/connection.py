"""HTTP/1.1 and server-sent events on one connection, with fault injection."""

import contextlib
import socket
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

import msgspec

from tests.mock_api.billing import MeteredResponse, MockRawError
from tests.mock_api.generation import Event, Generation
from tests.mock_api.script import MockHttpError, MockOutage, MockResponse

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_HIDDEN_BATCH_TOKENS = 100
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_STREAM_END = b"0\r\n\r\n"
_PORTAL_PAGE = b"<html><body><h1>Sign in to use this network</h1></body></html>"


class Connection(BaseHTTPRequestHandler):
    """Serves one socket from its constructor until it closes, and passes each request to `serve`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, client: socket.socket, serve: Callable[[Connection], None]) -> None:
        self._serve = serve
        with contextlib.suppress(OSError):
            super().__init__(client, ("", 0), None)  # type: ignore[arg-type]

    def do_POST(self) -> None:
        self._serve(self)

    do_GET = do_HEAD = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def read_body(self) -> bytes:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError("The client disconnected before the end of the request body")
        return body

    def is_client_disconnected(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False

    def send_json(self, value: object, status: int = 200, headers: str = "") -> None:
        self._send_body(status, "application/json", msgspec.json.encode(value), headers)

    def send_error_response(self, http_error: MockHttpError) -> None:
        if isinstance(http_error, MockRawError):
            if isinstance(body := http_error.body, str):
                self._send_body(
                    http_error.status, "text/html" if "<" in body else "text/plain", body.encode()
                )
            else:
                self.send_json(body, http_error.status)
            return
        retry_after = "" if http_error.retry_after is None else f"Retry-After: {http_error.retry_after:g}\r\n"
        location = f"Location: {http_error.location}\r\n" if http_error.location else ""
        self.send_json(_build_error_body(http_error), http_error.status, retry_after + location)

    def send_outage(self, outage: MockOutage) -> None:
        if outage.kind == "portal":
            self._send_body(200, "text/html", _PORTAL_PAGE)
        elif outage.kind == "empty":
            self.wfile.write(_STREAM_HEAD + _STREAM_END)
        else:
            self._drop_connection(stay_idle=outage.kind == "silent")

    def send_stream(
        self, generation: Generation, response: MockResponse, bill_output: Callable[[int], None]
    ) -> None:
        """Send the events. `bill_output` receives the output token count before the client can see it."""
        events = list(generation.generate_events(by_token=bool(response.seconds_per_token)))
        final_bytes = _STREAM_END
        if response.stream_fault == "bad_input":
            events = [(_corrupt_tool_input(event), output_tokens) for event, output_tokens in events]
        elif response.stream_fault:
            events = events[:1] + events[1:-1][: response.events_before_fault]
            final_bytes = {
                "error": _encode_event(_build_error_body(MockHttpError(529, "Overloaded"))) + _STREAM_END,
                "bad_json": _encode_chunk(b"event: message_delta\ndata: {not json\n\n") + _STREAM_END,
                "bad_utf8": _encode_chunk(b'event: message_delta\ndata: {"type": "\xff"}\n\n') + _STREAM_END,
                "early_end": _STREAM_END,
            }.get(response.stream_fault, b"")
        pending_chunks = [_STREAM_HEAD]
        if isinstance(response, MeteredResponse):
            start_usage = events[0][0]["message"]["usage"]
            (start, _), *events = [
                (response.rewrite_event(event, start_usage), count) for event, count in events
            ]
            bill_output(min(generation.usage.output, 1))
            self.wfile.write(pending_chunks.pop() + _encode_event(start))
            events = events or [({"type": "ping"}, generation.hidden_tokens)]
            if not self._generate_hidden_output(generation.hidden_tokens, response, bill_output):
                return
        for event, output_tokens in events:
            pending_chunks.append(_encode_event(event))
            if response.seconds_per_token and event["type"] == "content_block_delta":
                bill_output(output_tokens)
                self.wfile.write(b"".join(pending_chunks))
                pending_chunks.clear()
                time.sleep(response.seconds_per_token)
        bill_output(events[-1][1])
        self.wfile.write(b"".join([*pending_chunks, final_bytes]))
        if not final_bytes:
            self._drop_connection(stay_idle=response.stream_fault == "silent")

    def _generate_hidden_output(
        self, token_count: int, response: MeteredResponse, bill_output: Callable[[int], None]
    ) -> bool:
        """Bill `token_count` tokens at the response's rate. Return False if the client disconnects first."""
        for billed_count in range(_HIDDEN_BATCH_TOKENS, token_count + 1, _HIDDEN_BATCH_TOKENS):
            time.sleep(_HIDDEN_BATCH_TOKENS / response.hidden_tokens_per_second)
            if self.is_client_disconnected():
                return False
            bill_output(billed_count)
        return True

    def _send_body(self, status: int, content_type: str, body: bytes, headers: str = "") -> None:
        headers += f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n"
        head = f"HTTP/1.1 {status} -\r\n{headers}\r\n"
        self.wfile.write(head.encode() + (b"" if self.command == "HEAD" else body))

    def _drop_connection(self, stay_idle: bool) -> None:
        if stay_idle:
            self.rfile.read()  # block until the client disconnects
        self.close_connection = True


def _build_error_body(http_error: MockHttpError) -> Event:
    error: Event = {"type": _ERROR_TYPES.get(http_error.status, "api_error"), "message": http_error.message}
    if http_error.error_code:
        error["details"] = {"error_code": http_error.error_code}
    return {"type": "error", "error": error}


def _corrupt_tool_input(event: Event) -> Event:
    if "partial_json" not in event.get("delta", {}):
        return event
    return event | {"delta": event["delta"] | {"partial_json": "}{"}}


def _encode_event(event: Event) -> bytes:
    return _encode_chunk(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event)))


def _encode_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
