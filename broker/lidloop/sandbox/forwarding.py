"""The proxy's data path: parses HTTP with h11, and forwards requests and byte streams."""

import asyncio
import re
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

READ_CHUNK_BYTES = 1 << 16
# Headers that describe one connection. So do those that start with "proxy-" or that `Connection` names.
HOP_BY_HOP_HEADERS = frozenset({b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"})

type Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class HttpStream:
    """An h11 connection on a pair of asyncio streams. `role` is the proxy's role on that connection."""

    def __init__(self, role: type[h11.CLIENT | h11.SERVER], streams: Streams) -> None:
        self.connection = h11.Connection(role)
        self.streams = streams

    async def receive_event(self) -> h11.Event | type[h11.NEED_DATA | h11.PAUSED]:
        while (event := self.connection.next_event()) is h11.NEED_DATA:
            self.connection.receive_data(await self.streams[0].read(READ_CHUNK_BYTES))
        return event

    async def send_event(self, event: h11.Event) -> None:
        self.streams[1].write(self.connection.send(event) or b"")
        await self.streams[1].drain()


class ProxyRequest(NamedTuple):
    """A client's request, and the endpoint that it names."""

    host: str
    port: int
    upstream_request: h11.Request | None  # None for CONNECT


async def read_request(client: HttpStream) -> ProxyRequest:
    """Read a CONNECT, or a request for an absolute http:// URL. Raise `ValueError` for anything else."""
    try:
        request = await client.receive_event()
    except h11.RemoteProtocolError as error:
        raise ValueError(str(error)) from error
    if not isinstance(request, h11.Request):
        raise EOFError
    target, is_tunnel = request.target.decode("ascii"), request.method == b"CONNECT"
    url = urlsplit(f"//{target}" if is_tunnel else target)
    host = (url.hostname or "").rstrip(".")
    if not re.fullmatch(r"[a-z0-9_.:-]{1,253}", host) or url.scheme != ("" if is_tunnel else "http"):
        raise ValueError(f"invalid request target {target!r}")
    if is_tunnel:
        return ProxyRequest(host, url.port or 443, None)
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    # The Host header is taken from the URL, which is what the permission check covers.
    headers = [(b"Host", url.netloc.rpartition("@")[2].encode()), *_filter_headers(request, b"host")]
    return ProxyRequest(
        host, url.port or 80, h11.Request(method=request.method, target=path, headers=headers)
    )


async def send_error(client: HttpStream, status: HTTPStatus, text: str) -> None:
    body = f"{text}\n".encode()
    headers = [("Content-Length", str(len(body))), ("Connection", "close")]
    await client.send_event(h11.Response(status_code=status, reason=status.phrase, headers=headers))
    with suppress(h11.LocalProtocolError):  # the response to a HEAD request has no body
        await client.send_event(h11.Data(body))


async def forward_request(client: HttpStream, request: ProxyRequest, upstream: Streams) -> None:
    """Open the tunnel, or forward exactly one request and its response.

    A client may reuse a proxy connection for another host, so a later request, with its credentials, must
    never reach `upstream`. The response has `Connection: close`, and the caller closes the connection.
    """
    if request.upstream_request is None:
        await client.receive_event()  # the end of the request
        await client.send_event(h11.Response(status_code=200, reason="Connection established", headers=[]))
        upstream[1].write(client.connection.trailing_data[0])
        await relay_streams(client.streams, upstream)
        return
    server = HttpStream(h11.CLIENT, upstream)
    await server.send_event(request.upstream_request)
    # The two directions run concurrently, for "100 Continue" and for a response that precedes the body's end.
    upload = asyncio.create_task(_forward_request_body(client, server))
    try:
        while isinstance(response := await server.receive_event(), h11.InformationalResponse):
            await client.send_event(response)
        if isinstance(response, h11.Response):
            headers = _filter_headers(response)
            await client.send_event(
                h11.Response(status_code=response.status_code, reason=response.reason, headers=headers)
            )
            await _forward_body(server, client)
    finally:
        upload.cancel()


async def relay_streams(client: Streams, upstream: Streams) -> None:
    """Copy bytes in both directions until both reach EOF."""
    await asyncio.gather(_copy_stream(client[0], upstream[1]), _copy_stream(upstream[0], client[1]))


def _filter_headers(message: h11.Request | h11.Response, *excluded: bytes) -> list[tuple[bytes, bytes]]:
    """Return the end-to-end headers of `message` except `excluded`, followed by `Connection: close`."""
    tokens = b",".join(value for name, value in message.headers if name == b"connection").lower().split(b",")
    # h11 frames the forwarded body by these two headers, so `Connection` cannot remove them.
    dropped = {token.strip() for token in tokens} - {b"content-length", b"transfer-encoding"}
    dropped |= {*HOP_BY_HOP_HEADERS, *excluded}
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        dropped.add(b"content-length")
    headers = [
        (name, value)
        for name, value in message.headers.raw_items()
        if name.lower() not in dropped and not name.lower().startswith(b"proxy-")
    ]
    return [*headers, (b"Connection", b"close")]


async def _forward_request_body(client: HttpStream, server: HttpStream) -> None:
    """Forward the body. Then discard the client's further data, and pass its EOF on to the server."""
    with suppress(OSError):
        with suppress(h11.ProtocolError):
            await _forward_body(client, server)
            while await client.streams[0].read(READ_CHUNK_BYTES):
                pass
        server.streams[1].write_eof()


async def _forward_body(source: HttpStream, destination: HttpStream) -> None:
    while isinstance(event := await source.receive_event(), h11.Data):
        await destination.send_event(event)
    await destination.send_event(h11.EndOfMessage())


async def _copy_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(READ_CHUNK_BYTES):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
