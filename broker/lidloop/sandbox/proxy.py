"""A sandbox's only route to the network: an HTTP proxy, and a TCP relay for each granted host port."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus
from typing import Protocol

import h11

from lidloop.contract.types import Action, PermissionCheck
from lidloop.sandbox import forwarding
from lidloop.sandbox.environment import build_proxy_variables
from lidloop.sandbox.forwarding import HttpStream, ProxyRequest, Streams
from lidloop.sandbox.hosts import (
    LOOPBACK_HOSTS,
    find_refused_ports,
    format_endpoint,
    get_local_ports,
    is_listed,
    is_public,
)
from lidloop.utils.tasks import BackgroundTasks
from lidloop_resources import render_prompt

MAX_CONNECTIONS = 128
MAX_DENIED_HOSTS = 100
CONNECT_TIMEOUT_SECONDS = 60  # to read a request's headers, resolve its host and connect

type _ConnectionHandler = Callable[[Streams], Awaitable[None]]


class ConnectionDeniedError(Exception):
    """The endpoint is neither listed nor granted. The message is for the model."""


class Mirror(Protocol):
    """Answers requests for package registries in place of those registries."""

    build_variables: Callable[[int], dict[str, str]]  # from the proxy's port, when a sandbox starts

    async def serve_request(self, client: HttpStream, request: ProxyRequest) -> bool:
        """Serve the connection that starts with `request`. Return False if it is not for a registry."""


class NetworkProxy:
    """Connects a sandbox's commands to `allowed_hosts`, and to the endpoints that `check_permission` grants.

    A grant is cached until `clear_temporary_grants`, so a single-use grant covers a whole installation.
    """

    def __init__(self, allowed_hosts: list[str], check_permission: PermissionCheck) -> None:
        self.allowed_hosts = allowed_hosts
        self.check_permission = check_permission
        self.setup_hosts: list[str] = []  # also allowed while `setup` runs
        self.discovered_hosts: set[str] | None = (
            None  # if set, every public host is allowed and recorded here
        )
        self.mirror: Mirror | None = None
        self.on_denial: Callable[[str], None] = lambda message: None
        self._denied_endpoints: set[str] = set()
        self._granted_endpoints: set[str] = set()
        self._pending_ports: set[int] = set()  # requested host ports that have no relay yet
        self._unused_granted_ports: set[int] = set()  # granted, but not yet connected to
        self._relayed_ports: set[int] = set()
        self._servers: list[asyncio.Server] = []
        self._connections = BackgroundTasks()

    def build_variables(self, port: int) -> dict[str, str]:
        return build_proxy_variables(port) | (self.mirror.build_variables(port) if self.mirror else {})

    async def start_server(self, listener: socket.socket) -> None:
        await self._listen(listener, self._handle_proxy_client)

    async def start_relays(self, listeners: list[socket.socket]) -> None:
        """Relay each of `listeners` to the same port on the host's loopback interface."""
        for listener in listeners:
            self._relayed_ports.add(port := listener.getsockname()[1])
            await self._listen(listener, partial(self._handle_relay_client, port))

    def request_refused_ports(self, output: str) -> None:
        """Request each host port that `output` reports as refused. Plain TCP clients do not use the proxy."""
        for port in set(find_refused_ports(output)) - self._relayed_ports:
            self._pending_ports.add(port)
            if request_id := self._request_grant(format_endpoint("localhost", port)):
                self.on_denial(render_prompt("workspace.port_denied", port=port, request=request_id))
            else:
                self._unused_granted_ports.add(port)
                self.on_denial(render_prompt("workspace.port_opened", port=port))

    @property
    def has_pending_ports(self) -> bool:
        return bool(self._pending_ports)

    def take_granted_ports(self) -> list[int]:
        """Remove and return the pending ports that have been granted. The caller starts their relays."""
        ports = [
            port
            for port in self._pending_ports
            if port in self._unused_granted_ports
            or not self._request_grant(format_endpoint("localhost", port))
        ]
        self._pending_ports.difference_update(ports)
        self._unused_granted_ports.update(ports)
        return ports

    def clear_temporary_grants(self) -> None:
        self._granted_endpoints.clear()

    def close(self) -> None:
        self._pending_ports |= self._relayed_ports - set(get_local_ports(self.allowed_hosts))
        self._relayed_ports.clear()
        while self._servers:
            self._servers.pop().close()
        self._connections.cancel()

    async def _listen(self, listener: socket.socket, handler: _ConnectionHandler) -> None:
        def accept_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if len(self._connections) >= MAX_CONNECTIONS:
                writer.close()
            else:
                self._connections.start(_serve_connection(handler, (reader, writer)))

        self._servers.append(await asyncio.start_server(accept_connection, sock=listener))

    async def _handle_relay_client(self, port: int, client: Streams) -> None:
        endpoint = format_endpoint("localhost", port)
        if port in self._unused_granted_ports or is_listed(self.allowed_hosts, "localhost", port):
            self._unused_granted_ports.discard(port)
            self._granted_endpoints.add(endpoint)
        self._require_grant(endpoint, "workspace.host_denied", "localhost")
        async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
            upstream = await _open_connection(["127.0.0.1", "::1"], port)
        with closing(upstream[1]):
            await forwarding.relay_streams(client, upstream)

    async def _handle_proxy_client(self, streams: Streams) -> None:
        client = HttpStream(h11.SERVER, streams)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                request = await forwarding.read_request(client)
            is_allowed = is_listed(self.allowed_hosts, request.host, request.port)
            if self.mirror and not is_allowed and await self._serve_from_mirror(self.mirror, client, request):
                return
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
                addresses = await self._resolve_allowed_addresses(request.host, request.port)
                upstream = await _open_connection(addresses, request.port)
        except ConnectionDeniedError as error:
            await forwarding.send_error(client, HTTPStatus.FORBIDDEN, str(error))
        except ValueError:
            await forwarding.send_error(
                client, HTTPStatus.BAD_REQUEST, render_prompt("workspace.bad_request")
            )
        except OSError as error:
            text = render_prompt("workspace.host_unreachable", error=str(error) or type(error).__name__)
            await forwarding.send_error(client, HTTPStatus.BAD_GATEWAY, text)
        else:
            with closing(upstream[1]):
                await forwarding.forward_request(client, request, upstream)

    async def _serve_from_mirror(self, mirror: Mirror, client: HttpStream, request: ProxyRequest) -> bool:
        try:
            return await mirror.serve_request(client, request)
        except OSError, ValueError:  # the response may have started, so no error response can follow
            return True

    async def _resolve_allowed_addresses(self, host: str, port: int) -> list[str]:
        """Return the addresses of `host` that may be connected to, or raise `ConnectionDeniedError`.

        The name is resolved only after it is allowed, because a DNS query can itself carry data out.
        """
        discovered_hosts = self.discovered_hosts
        if discovered_hosts is None and not is_listed([*self.allowed_hosts, *self.setup_hosts], host, port):
            self._require_grant(format_endpoint(host, port), "workspace.host_denied", host)
        records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(socket_address[0]) for *_, socket_address in records))
        allowed = [
            address
            for address in addresses
            if is_public(address) or is_listed(self.allowed_hosts, address, port)
        ]
        if not allowed:
            allowed = addresses if all(address in LOOPBACK_HOSTS for address in addresses) else addresses[:1]
            self._require_grant(format_endpoint(allowed[0], port), "workspace.private_address_denied", host)
        if discovered_hosts is not None:
            discovered_hosts.add(format_endpoint(host, port))
        return allowed

    def _require_grant(self, endpoint: str, prompt_key: str, host: str) -> None:
        if endpoint not in self._granted_endpoints and (request_id := self._request_grant(endpoint)):
            message = render_prompt(prompt_key, endpoint=endpoint, host=host, request=request_id)
            self.on_denial(message)
            raise ConnectionDeniedError(message)
        self._granted_endpoints.add(endpoint)

    def _request_grant(self, endpoint: str) -> str | None:
        """Return None if `endpoint` is granted, or else the id of its permission request."""
        if len(self._denied_endpoints) >= MAX_DENIED_HOSTS and endpoint not in self._denied_endpoints:
            return render_prompt("workspace.too_many_hosts")
        if request_id := self.check_permission(Action("host", endpoint)):
            self._denied_endpoints.add(endpoint)
        return request_id


async def _open_connection(addresses: list[str], port: int) -> Streams:
    """Connect to the first of `addresses` that accepts."""
    for address in addresses[:-1]:
        with suppress(OSError):
            async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS / 2 / len(addresses)):
                return await asyncio.open_connection(address, port)
    return await asyncio.open_connection(addresses[-1], port)


async def _serve_connection(handler: _ConnectionHandler, client: Streams) -> None:
    with closing(client[1]), suppress(ConnectionDeniedError, OSError, EOFError, h11.ProtocolError):
        await handler(client)
