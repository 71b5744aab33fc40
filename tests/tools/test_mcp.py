import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from lidloop.contract.mcp import McpServer
from lidloop.contract.types import Contract, Permissions
from lidloop.tools.base import CallContext, ToolError
from lidloop.tools.guard import Guard
from lidloop.tools.mcp import connection, transports
from lidloop.tools.mcp.servers import McpServerPool
from tests.support.http_servers import record_requests

SCRIPT = str(Path(__file__).with_name("sample_mcp_server.py"))
SECRETS = {"SAMPLE_TOKEN": "token-1", "OTHER_TOKEN": "token-2", "SHARED_TOKEN": "token-3"}
SAMPLE_SERVER = McpServer(
    "sample",
    sys.executable,
    [SCRIPT],
    {"TOKEN": "${SAMPLE_TOKEN}", "API_KEY": "${ANTHROPIC_API_KEY:-default}"},
)
HEADERS = {"X-Api-Key": "${SAMPLE_TOKEN}"}

for_each_http_transport = pytest.mark.parametrize("transport", ["http", "sse"])


class McpHarness:
    """Calls the tools of a pool by their names on the server."""

    def __init__(self, tools, warnings):
        self.tools = {tool.name.split("__")[2]: tool for tool in tools}
        self.warnings = warnings

    async def call(self, tool, /, **arguments):
        return await self.tools[tool].run(arguments, CallContext("key", 0, 2000, step=1, first_step=1))

    async def spawn_processes(self):
        return [psutil.Process(int(pid)) for pid in (await self.call("spawn_child")).split()]


@asynccontextmanager
async def connect_servers(*servers, **permissions):
    warnings = []
    environment = {name: os.environ[name] for name in ("PATH", "HOME")} | {"ANTHROPIC_API_KEY": "made-up"}
    pool = McpServerPool(list(servers), Path.home(), environment | SECRETS, warnings.append)
    guard = Guard(Contract("x", "/", permissions=Permissions(**permissions)), [], None, lambda action: "r1")
    try:
        yield McpHarness(await pool.get_tools(guard), warnings)
    finally:
        await pool.close()


@contextmanager
def run_http_server(transport):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{'sse' if transport == 'sse' else 'mcp'}"
        descriptor = listener.fileno()
        server = subprocess.Popen([sys.executable, SCRIPT, transport, str(descriptor)], pass_fds=[descriptor])
    try:
        yield url
    finally:
        server.kill()
        server.wait()


def find_surviving_processes(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return [process for process in psutil.wait_procs(processes, 5)[1] if is_running(process)]


async def test_results_are_text_within_size_limit_and_close_kills_server():
    async with connect_servers(SAMPLE_SERVER) as harness:
        assert harness.tools["add"].definition["input_schema"]["required"] == ["a", "b"]
        assert await harness.call("add", a=40, b=2) == "42"
        assert len(await harness.call("text_of-size", size=3_000_000)) <= 2000
        assert "image omitted" in await harness.call("get_image")
        with pytest.raises(ToolError, match="no such ticket"):
            await harness.call("raise_error")
        processes = await harness.spawn_processes()
    assert not find_surviving_processes(processes)


async def test_server_gets_neither_api_key_nor_another_servers_secret():
    other_server = McpServer("other", "false", ["${OTHER_TOKEN}", "${HOME}"])
    expected = {
        "TOKEN": "token-1",
        "SHARED_TOKEN": "token-3",
        "HOME": os.environ["HOME"],
        "OTHER_TOKEN": "unset",
        "ANTHROPIC_API_KEY": "unset",
        "API_KEY": "default",
    }
    async with connect_servers(SAMPLE_SERVER, other_server) as harness:
        assert {name: await harness.call("get_variable", name=name) for name in expected} == expected


async def test_denied_tool_is_not_listed():
    async with connect_servers(SAMPLE_SERVER, deny=["mcp__sample__crash"]) as harness:
        assert "add" in harness.tools
        assert "crash" not in harness.tools


async def test_server_restarts_after_crash_oversized_message_or_timeout(monkeypatch):
    async with connect_servers(SAMPLE_SERVER) as harness:
        with pytest.raises(ToolError, match="fatal error 17"):
            await harness.call("crash")
        with pytest.raises(ToolError, match="more than 16 MiB"):
            await harness.call("text_of-size", size=transports.MAX_MESSAGE_BYTES)
        processes = await harness.spawn_processes()
        with monkeypatch.context() as patch:
            patch.setattr(connection, "CALL_TIMEOUT_SECONDS", 0.2)
            with pytest.raises(ToolError, match="no response"):
                await harness.call("hang")
        assert not find_surviving_processes(processes)
        assert await harness.call("add", a=1, b=1) == "2"


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (McpServer("bad", "no-such-program"), "no-such-program"),
        (McpServer("bad", "cat", ["${UNSET}"]), "UNSET"),
        (McpServer("bad", "sh", ["-c", "echo log in first >&2; cat >/dev/null"]), "log in first"),
    ],
)
async def test_start_failure_is_a_warning_with_cause(server, cause, monkeypatch):
    monkeypatch.setattr(connection, "START_TIMEOUT_SECONDS", 1)
    async with connect_servers(server) as harness:
        assert harness.tools == {}
        assert cause in harness.warnings[0]


@for_each_http_transport
async def test_http_server_returns_results_and_its_crash_is_a_tool_error(transport):
    with run_http_server(transport) as url:
        async with connect_servers(McpServer("web", url=url, type=transport)) as harness:
            assert await harness.call("add", a=1, b=2) == "3"
            assert "xxx" in await harness.call("text_of-size", size=3_000_000)
            with pytest.raises(ToolError, match="stopped during the call"):
                await harness.call("crash")
            with pytest.raises(ToolError, match="did not start"):
                await harness.call("add", a=1, b=2)


@for_each_http_transport
@pytest.mark.parametrize("status", [302, 307])
async def test_redirect_to_another_origin_is_not_followed(transport, status):
    with record_requests() as other, record_requests(status, {"Location": other.url}) as server:
        async with connect_servers(
            McpServer("web", url=server.url, headers=HEADERS, type=transport)
        ) as harness:
            assert harness.tools == {}
    assert server.requests[0].headers["X-Api-Key"] == "token-1"
    assert other.requests == []


async def test_sse_endpoint_on_another_origin_is_not_used(monkeypatch):
    monkeypatch.setattr(connection, "START_TIMEOUT_SECONDS", 2)
    with record_requests() as other:
        event = f"event: endpoint\ndata: {other.url}\n\n".encode()
        with record_requests(200, {"Content-Type": "text/event-stream"}, event) as server:
            async with connect_servers(
                McpServer("web", url=server.url, headers=HEADERS, type="sse")
            ) as harness:
                assert harness.tools == {}
    assert (len(server.requests), other.requests) == (1, [])


@for_each_http_transport
async def test_brokers_own_proxy_variable_is_not_used(transport, monkeypatch):
    with record_requests(500) as proxy, record_requests(500) as server:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        async with connect_servers(McpServer("web", url=server.url, headers=HEADERS, type=transport)):
            assert server.requests
    assert proxy.requests == []


async def test_proxy_in_server_env_is_used_only_for_that_server():
    with record_requests(500) as proxy, record_requests(500) as proxied, record_requests(500) as direct:
        servers = [
            McpServer("proxied", url=proxied.url, env={"HTTP_PROXY": f"127.0.0.1:{proxy.port}"}),
            McpServer("direct", url=direct.url),
            McpServer("exempt", url=direct.url, env={"HTTP_PROXY": proxy.url, "NO_PROXY": "127.0.0.1"}),
        ]
        async with connect_servers(*servers):
            assert {request.target for request in proxy.requests} == {proxied.url}
    assert proxied.requests == []
    assert direct.requests


async def test_secret_in_url_is_redacted_from_start_error():
    with record_requests(401) as server:
        url = server.url + "?key=${SAMPLE_TOKEN}"
        async with connect_servers(McpServer("web", url=url, type="sse")) as harness:
            [warning] = harness.warnings
    assert server.requests[0].target == "/?key=token-1"
    assert url in warning
    assert "token-1" not in warning
