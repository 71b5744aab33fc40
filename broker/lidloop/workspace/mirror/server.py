"""Answers one sandbox's requests to a registry. It never opens a tunnel, and it answers only GET and HEAD."""

import asyncio
import os
from collections.abc import Callable
from enum import Enum, auto
from http import HTTPStatus
from typing import Protocol
from urllib.parse import urlsplit

import h11

from lidloop.sandbox.forwarding import READ_CHUNK_BYTES, HttpStream, ProxyRequest, send_error
from lidloop.sandbox.hosts import format_endpoint
from lidloop.workspace.mirror.mirror import PackageMirror
from lidloop.workspace.mirror.store import StoredResponse, is_immutable
from lidloop_resources import render_prompt
lazy from lidloop.workspace.mirror.upstream import UpstreamError

MAX_MISSED_URLS = 200
# Node.js 26 resets a tunnel that has unread data when a request takes it, as after an immediate handshake.
HANDSHAKE_DELAY_SECONDS = 0.03
DEFAULT_PORTS = {"http": 80, "https": 443}
FORWARDED_HEADERS = frozenset({"accept", "authorization", "user-agent"})
SOURCE_ARCHIVE_SUFFIXES = (".tar.gz", ".zip", ".tar.bz2", ".tar.xz", ".tar", ".tgz", ".tbz")


class MirrorMode(Enum):
    """What a request for a URL does."""

    REPLAY = auto()  # only recorded responses: for a sandbox that may run a session's code
    RECORD = auto()  # it is sent to the registry
    DISCOVER = auto()  # it is refused and listed in `missed_urls`, whatever its host


class RegistryDirectory(Protocol):
    """Knows which endpoints are the project's registries."""

    async def find_scheme(self, endpoint: str) -> str | None:
        """Return the URL scheme of the registry at `endpoint`, or None if there is none."""

    def add_linked_hosts(self, url: str, response: StoredResponse) -> None:
        """Add the hosts from which the index page `url` says that packages are downloaded."""


class MirrorServer:
    """The mirror as one sandbox's proxy uses it. `build_variables` receives the proxy's port."""

    def __init__(
        self,
        mirror: PackageMirror,
        registries: RegistryDirectory,
        mode: MirrorMode,
        build_variables: Callable[[int], dict[str, str]],
    ) -> None:
        self.mode = mode
        self.build_variables = build_variables
        self.refuses_source_archives = False
        self.missed_urls: dict[str, str] = {}  # each with its `Accept` header
        self.upstream_errors: dict[str, str] = {}  # the latest for each host
        self._mirror = mirror
        self._registries = registries

    async def serve_request(self, client: HttpStream, request: ProxyRequest) -> bool:
        """Serve the connection that starts with `request`. Return False if it is not for a registry."""
        if self.mode == MirrorMode.DISCOVER:
            scheme: str | None = "http" if request.port == DEFAULT_PORTS["http"] else "https"
        else:
            scheme = await self._registries.find_scheme(format_endpoint(request.host, request.port))
        if scheme is None:
            return False
        if request.upstream_request:
            if scheme == "http" or self.mode == MirrorMode.DISCOVER:
                await self._answer_request(client, _format_origin("http", request), request.upstream_request)
            return True
        await client.receive_event()  # the end of the CONNECT request
        await client.send_event(h11.Response(status_code=200, reason="Connection established", headers=[]))
        if scheme == "https":
            await asyncio.sleep(HANDSHAKE_DELAY_SECONDS)
            await client.streams[1].start_tls(self._mirror.authority.get_server_context(request.host))
        tunnel = HttpStream(h11.SERVER, client.streams)
        while isinstance(inner_request := await tunnel.receive_event(), h11.Request):
            await self._answer_request(tunnel, _format_origin(scheme, request), inner_request)
            if tunnel.connection.our_state is not h11.DONE:
                break
            tunnel.connection.start_next_cycle()
        return True

    async def _answer_request(self, client: HttpStream, origin: str, request: h11.Request) -> None:
        while isinstance(await client.receive_event(), h11.Data):
            pass
        if request.method not in (b"GET", b"HEAD") or not request.target.startswith(b"/"):
            return await send_error(
                client, HTTPStatus.METHOD_NOT_ALLOWED, render_prompt("dependencies.read_only")
            )
        url = origin + request.target.decode("ascii")
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        accept = headers.get("accept", "")
        if self.refuses_source_archives and urlsplit(url).path.lower().endswith(SOURCE_ARCHIVE_SUFFIXES):
            return await send_error(client, HTTPStatus.FORBIDDEN, "Source archives are not built here.")
        failure = await self._record_response(url, headers) if self.mode == MirrorMode.RECORD else None
        response = None if self.mode == MirrorMode.DISCOVER else self._mirror.store.find_response(url, accept)
        if response:
            self._registries.add_linked_hosts(url, response)
            return await _send_response(client, url, response, has_body=request.method == b"GET")
        if failure:
            self.upstream_errors[origin] = str(failure)
            status = HTTPStatus(failure.status) if failure.status in (401, 403) else HTTPStatus.BAD_GATEWAY
            return await send_error(client, status, str(failure))
        if self.mode == MirrorMode.REPLAY and ("if-none-match" in headers or "if-modified-since" in headers):
            # The package manager has a copy in the user's cache, which is as good as a recorded one.
            await client.send_event(h11.Response(status_code=304, reason="Not Modified", headers=[]))
            return await client.send_event(h11.EndOfMessage())
        if len(self.missed_urls) < MAX_MISSED_URLS:
            self.missed_urls[url] = accept
        # After a 404, Maven would cache the absence, and Go would try the module's own host.
        return await send_error(client, HTTPStatus.FORBIDDEN, render_prompt("dependencies.not_recorded"))

    async def _record_response(self, url: str, headers: dict[str, str]) -> UpstreamError | None:
        try:
            await self._mirror.record_response(
                url, {name: headers[name] for name in FORWARDED_HEADERS & set(headers)}
            )
        except UpstreamError as error:
            return error
        return None


def _format_origin(scheme: str, request: ProxyRequest) -> str:
    host = f"[{request.host}]" if ":" in request.host else request.host
    return f"{scheme}://{host}" + ("" if request.port == DEFAULT_PORTS[scheme] else f":{request.port}")


async def _send_response(client: HttpStream, url: str, response: StoredResponse, *, has_body: bool) -> None:
    status = HTTPStatus(response.head.status)
    is_cacheable = status == HTTPStatus.OK and is_immutable(url)
    with response.file.open("rb") as file:
        file.readline()
        headers = response.head.headers | {
            "Content-Length": str(os.fstat(file.fileno()).st_size - file.tell()),
            "Cache-Control": "max-age=31536000, immutable" if is_cacheable else "no-cache",
        }
        if not url.startswith("https:"):
            headers["Connection"] = "close"  # a plain proxy connection may continue with another host
        await client.send_event(
            h11.Response(status_code=status, reason=status.phrase, headers=list(headers.items()))
        )
        while has_body and (chunk := file.read(READ_CHUNK_BYTES)):
            await client.send_event(h11.Data(chunk))
    await client.send_event(h11.EndOfMessage())
