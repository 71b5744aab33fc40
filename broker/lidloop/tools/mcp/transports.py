"""The transports to an MCP server: a local process, streamable HTTP, or SSE."""

import asyncio
import shlex
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2
import mcp
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from lidloop.contract.mcp import McpServer
from lidloop.host import paths
from lidloop_resources import render_prompt

MAX_MESSAGE_BYTES = 16 << 20

# Runs the server in a process group with a watchdog. Standard error is a socket to the broker, so the
# watchdog's `read` returns when the broker exits, even by SIGKILL. The server then has 2 s to exit by itself.
# LINE_LIMIT is replaced with the command that runs line_limit.py.
_WRAPPER_SCRIPT = """
(read -r _ <&2 || sleep 2; kill -KILL 0) >/dev/null &
{ "$@" 2>&1 >&3 3>&- | cat >&2; } 3>&1 | { LINE_LIMIT || kill -KILL 0; }
kill -KILL 0
"""


def create_stdio_transport(
    server: McpServer,
    working_directory: Path,
    environment: dict[str, str],
    on_stderr: Callable[[bytes], None],
    stack: AsyncExitStack,
) -> Transport:
    """Create a transport that starts `server.command`. Closing `stack` kills its process group."""
    parent_socket, child_socket = map(stack.enter_context, socket.socketpair())
    parent_socket.setblocking(False)
    stderr_reader = asyncio.create_task(_read_stderr(parent_socket, on_stderr))
    stack.push_async_callback(_kill_process_group, parent_socket, child_socket, stderr_reader)
    size_error = render_prompt("tools.mcp_message_too_large", max_mebibytes=MAX_MESSAGE_BYTES >> 20)
    line_limit = [
        *paths.get_module_command("lidloop.tools.mcp.line_limit"),
        str(MAX_MESSAGE_BYTES),
        size_error,
    ]
    script = _WRAPPER_SCRIPT.replace("LINE_LIMIT", shlex.join(line_limit))
    parameters = mcp.StdioServerParameters(
        command="/bin/sh",
        args=["-c", script, server.name, str(server.command), *server.args],
        env=environment,
        cwd=working_directory,
    )
    return mcp.stdio_client(parameters, errlog=stack.enter_context(child_socket.makefile("w")))


async def create_http_transport(
    server: McpServer, url: str, environment: dict[str, str], stack: AsyncExitStack
) -> Transport:
    """Create a transport to `url`. The SDK follows no redirect and no SSE endpoint to another origin."""
    client = await asyncio.to_thread(_create_http_client, url, server.headers, environment)
    stack.push_async_callback(client.aclose)
    if server.type == "sse":
        return sse_client(
            url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=MAX_MESSAGE_BYTES
        )
    return streamable_http_client(url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES)


def _create_http_client(
    url: str, headers: dict[str, str], environment: Mapping[str, str]
) -> httpx2.AsyncClient:
    """Take proxy and certificate settings from `environment`.

    The broker's own variables are ignored: they belong to whichever shell happened to start it.
    """
    proxies = {
        name.lower().removesuffix("_proxy"): value
        for name, value in environment.items()
        if name.lower().endswith("_proxy")
    }
    parts = urlsplit(url)
    is_direct = proxy_bypass_environment(parts.netloc.rpartition("@")[2], proxies)
    proxy = None if is_direct else proxies.get(parts.scheme) or proxies.get("all") or None
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    ca_file, ca_directory = environment.get("SSL_CERT_FILE") or None, environment.get("SSL_CERT_DIR") or None
    has_custom_ca = parts.scheme == "https" and (ca_file or ca_directory)
    verify = ssl.create_default_context(cafile=ca_file, capath=ca_directory) if has_custom_ca else True
    return httpx2.AsyncClient(headers=headers, timeout=None, proxy=proxy, verify=verify, trust_env=False)


async def _read_stderr(parent_socket: socket.socket, on_stderr: Callable[[bytes], None]) -> None:
    with suppress(OSError):
        while data := await asyncio.get_running_loop().sock_recv(parent_socket, 1 << 16):
            on_stderr(data)


async def _kill_process_group(
    parent_socket: socket.socket, child_socket: socket.socket, stderr_reader: asyncio.Task[None]
) -> None:
    """Signal the watchdog, then wait for EOF on the socket, which means that the group has exited."""
    with suppress(OSError):
        parent_socket.send(b"\n")
    child_socket.close()
    with suppress(TimeoutError):
        await asyncio.wait_for(stderr_reader, 2)
