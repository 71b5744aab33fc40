"""The tools of the MCP servers that a contract names."""

import asyncio
import gc
import hashlib
import logging
import re
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lidloop.contract.mcp import McpServer
from lidloop.sandbox.environment import is_storable_name
from lidloop.tools.base import CallContext, Tool, ToolError
from lidloop.tools.guard import Guard
from lidloop.tools.mcp.schema import sanitize_schema
from lidloop.utils.text import truncate_middle
from lidloop_resources import render_prompt
lazy from lidloop.tools.mcp.connection import McpConnection

MAX_TOOL_NAME_LENGTH = 64  # the API's limit
MAX_DESCRIPTION_BYTES = 4000

logger = logging.getLogger(__name__)


class McpServerPool:
    """The MCP servers of one goal, shared by its sessions.

    `on_warning` is called for a server that does not start. The session then works without its tools.
    """

    def __init__(
        self,
        servers: list[McpServer],
        project_directory: Path,
        environment: dict[str, str],
        on_warning: Callable[[str], None] = logger.warning,
    ) -> None:
        self._servers = servers
        self._project_directory = project_directory
        self._environment = environment
        self._on_warning = on_warning
        self._connections: dict[str, McpConnection] = {}

    async def get_tools(self, guard: Guard) -> list[Tool]:
        tool_lists = await asyncio.gather(
            *(self._get_server_tools(server, guard) for server in self._servers)
        )
        return list({tool.name: tool for tools in tool_lists for tool in tools}.values())

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))

    async def _get_server_tools(self, server: McpServer, guard: Guard) -> list[Tool]:
        await asyncio.to_thread(_import_sdk)
        connection = self._connections.setdefault(
            server.name, McpConnection(server, self._project_directory, self._filter_environment(server))
        )
        try:
            server_tools = await connection.list_tools()
        except ToolError as error:
            self._on_warning(str(error))
            return []
        tools = []
        for server_tool in sorted(server_tools, key=lambda tool: tool.name):
            name = format_tool_name(server.name, server_tool.name)
            if not guard.is_tool_available(name):
                continue
            definition = {
                "name": name,
                "description": truncate_middle(
                    server_tool.description or server_tool.name, MAX_DESCRIPTION_BYTES
                ),
                "input_schema": sanitize_schema(server_tool.input_schema),
            }
            tools.append(Tool(definition, partial(_call_tool, guard, connection, name, server_tool.name)))
        return tools

    def _filter_environment(self, server: McpServer) -> dict[str, str]:
        """Return the goal's variables, except Anthropic's and the secrets that only other servers use."""
        referenced_names = {name for other in self._servers for name in other.variable_names}
        foreign_secrets = {
            name for name in referenced_names - server.variable_names if not is_storable_name(name)
        }
        return {
            name: value
            for name, value in self._environment.items()
            if not name.startswith("ANTHROPIC_") and name not in foreign_secrets
        }


def format_tool_name(server_name: str, tool_name: str) -> str:
    """Format a name as Claude Code does, so that users' rules match. A name over the limit ends in a hash."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"mcp__{server_name}__{tool_name}")
    if len(name) <= MAX_TOOL_NAME_LENGTH:
        return name
    return f"{name[: MAX_TOOL_NAME_LENGTH - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


async def _call_tool(
    guard: Guard,
    connection: McpConnection,
    name: str,
    server_tool_name: str,
    arguments: dict[str, Any],
    context: CallContext,
) -> str:
    guard.check_tool(name)
    try:
        text = await connection.call_tool(server_tool_name, arguments)
    except ToolError as error:
        raise ToolError(truncate_middle(str(error), context.max_result_bytes)) from error
    return truncate_middle(text or render_prompt("tools.no_output"), context.max_result_bytes)


@cache
def _import_sdk() -> None:
    """Import the MCP SDK. It takes most of a second, so call this in a thread."""
    # The import allocates enough objects to trigger a full collection, which would block every thread.
    gc.disable()
    try:
        import_module("lidloop.tools.mcp.connection")
    finally:
        gc.freeze()
        gc.enable()
