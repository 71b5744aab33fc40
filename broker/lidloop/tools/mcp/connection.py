"""The connection to one MCP server. Every failure is raised as a `ToolError`."""

import asyncio
import json
import math
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import anyio
import mcp
from mcp import types

from lidloop.contract.mcp import McpServer
from lidloop.sandbox.environment import is_storable_name
from lidloop.tools.base import ToolError
from lidloop.tools.mcp.transports import create_http_transport, create_stdio_transport
from lidloop_resources import render_prompt

START_TIMEOUT_SECONDS = 60
CALL_TIMEOUT_SECONDS = 300
MAX_TOOLS = 500
MAX_STDERR_BYTES = 1000


class McpConnection:
    """Starts a server on first use, and again on the first use after it failed."""

    def __init__(self, server: McpServer, working_directory: Path, environment: dict[str, str]) -> None:
        self._server = server
        self._working_directory = working_directory
        self._environment = environment
        self._session: _ServerSession | None = None
        self._lock = asyncio.Lock()

    async def list_tools(self) -> list[types.Tool]:
        return (await self._get_session()).tools

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        session = await self._get_session()
        try:
            async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
                result = await session.client.result().call_tool(name, arguments)
        except Exception as error:
            if type(error) is mcp.MCPError:  # an error response from a server that still works
                raise ToolError(render_prompt("tools.mcp_call_failed", text=error)) from error
            await session.close()
            cause = session.describe_error(error, CALL_TIMEOUT_SECONDS)
            raise ToolError(
                render_prompt("tools.mcp_stopped", server=self._server.name, cause=cause)
            ) from error
        text = _format_result(result)
        if result.is_error:
            raise ToolError(render_prompt("tools.mcp_call_failed", text=text))
        return text

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _get_session(self) -> _ServerSession:
        async with self._lock:
            if self._session is None or self._session.is_closed:
                await self.close()
                self._session = _ServerSession(self._server, self._working_directory, self._environment)
            session = self._session
        await asyncio.shield(session.client)
        return session


class _ServerSession:
    """One run of a server. It has its own task, because one task must enter and exit the SDK's client."""

    def __init__(self, server: McpServer, working_directory: Path, environment: dict[str, str]) -> None:
        self.client: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        self.tools: list[types.Tool] = []
        self.is_closed = False
        self._server = server
        self._environment = environment
        self._stderr_tail = b""
        self._cancel_scope = anyio.CancelScope()
        self._task = asyncio.create_task(self._run_client(working_directory))

    async def close(self) -> None:
        self.is_closed = True
        self._cancel_scope.cancel()
        await asyncio.shield(self._task)

    def describe_error(self, error: BaseException, timeout_seconds: float) -> str:
        """Describe `error` for the model and the event log, with the server's secrets redacted."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = str(error) or type(error).__name__
        if isinstance(error, TimeoutError):
            cause = render_prompt("tools.mcp_timeout", seconds=timeout_seconds)
        text = f"{cause}\n{self._stderr_tail.decode(errors='replace')}".strip()
        for name in self._server.variable_names:
            if not is_storable_name(name) and (value := self._environment.get(name, "").strip()):
                text = text.replace(value, f"${{{name}}}")
        return text

    async def _run_client(self, working_directory: Path) -> None:
        start_error: Exception = TimeoutError()
        self._cancel_scope.deadline = anyio.current_time() + START_TIMEOUT_SECONDS
        try:
            server = self._server.expand_variables(self._environment)
            environment = self._environment | server.env
            async with AsyncExitStack() as stack:
                if server.url:
                    transport = await create_http_transport(server, server.url, environment, stack)
                else:
                    transport = create_stdio_transport(
                        server, working_directory, environment, self._record_stderr, stack
                    )
                with self._cancel_scope:
                    async with mcp.Client(transport, cache=None, validate_tool_results=False) as client:
                        await self._fetch_tools(client)
                        self._cancel_scope.deadline = math.inf
                        self.client.set_result(client)
                        await anyio.sleep_forever()
        except Exception as error:
            start_error = error
        self.is_closed = True
        if not self.client.done():
            cause = self.describe_error(start_error, START_TIMEOUT_SECONDS)
            message = render_prompt("tools.mcp_start_failed", server=self._server.name, cause=cause)
            self.client.set_exception(ToolError(message))

    async def _fetch_tools(self, client: mcp.Client) -> None:
        cursor = None
        while len(self.tools) <= MAX_TOOLS:
            page = await client.list_tools(cursor=cursor)
            self.tools += page.tools
            if not (cursor := page.next_cursor):
                break
        if len(self.tools) > MAX_TOOLS:
            raise ValueError(render_prompt("tools.mcp_too_many_tools", max_count=MAX_TOOLS))

    def _record_stderr(self, data: bytes) -> None:
        self._stderr_tail = (self._stderr_tail + data)[-MAX_STDERR_BYTES:]


def _format_result(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_format_block, result.content))


def _format_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink(uri=uri):
            return str(uri)
    return render_prompt("tools.mcp_block_omitted", kind=block.type)
