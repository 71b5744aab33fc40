"""`lidloop mcp`: exposes the peers socket as MCP tools. It has no access to the control socket."""

import asyncio
import functools
import json
import tomllib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcp.server import MCPServer, ServerRequestContext
from mcp.server.context import CallNext, HandlerResult
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from lidloop._version import __version__
from lidloop.errors import LidloopError
from lidloop.host import supervisor
from lidloop.integrations.peer_session import PeerSession
from lidloop.integrations.wake_client import derive_peer_name
from lidloop.integrations.wake_server import serve_wake_socket
from lidloop.protocol import launch
from lidloop.protocol.peer import generate_message_key
from lidloop.protocol.peers import GoalStatus, Peers, Propose, Send
from lidloop.protocol.records import Goal, Message
from lidloop.utils.text import sanitize_text
from lidloop_resources import render_prompt

MAX_WAIT_SECONDS = 600
MAX_PEERS = 200  # agents truncate a longer tool result, and pay for its tokens


class McpTools:
    """The implementations of the MCP tools. Their parameter names are part of each tool's schema."""

    def __init__(self, session: PeerSession, project_directory: Path) -> None:
        self._session = session
        self._project_directory = project_directory
        self._last_read: tuple[str, list[Message]] = ("", [])  # a request id and the messages it returned

    async def list_peers(self) -> str:
        peers = await self._session.send_request(lambda _: Peers())
        peers.sort(key=lambda peer: peer.state in ("offline", "muted"))
        rows = [{"name": peer.name, "state": peer.state, "about": peer.about} for peer in peers[:MAX_PEERS]]
        text = render_prompt("mcp.peers", name=self._session.name, rows=_format_json_lines(rows))
        if len(peers) > MAX_PEERS:
            text += "\n" + render_prompt("mcp.more_peers", count=len(peers) - MAX_PEERS)
        return text

    async def send_message(self, to: str, message: str) -> str:
        key = generate_message_key()
        receipt = await self._session.send_request(lambda name: Send(name, to, message, key))
        if receipt.state == "delivered":
            return render_prompt("mcp.delivered", name=self._session.name)
        return render_prompt("mcp.queued", name=self._session.name)

    async def read_messages(self, context: Context[Any, Any], wait_seconds: float = 0) -> str:
        timeout_seconds = min(wait_seconds, MAX_WAIT_SECONDS) if wait_seconds > 0 else 0
        if not (messages := await self._session.read_messages(timeout_seconds)):
            return render_prompt("mcp.no_messages", name=self._session.name)
        self._last_read = context.request_id, messages
        paragraphs = [render_prompt("mcp.messages", name=self._session.name), *map(_quote_message, messages)]
        if self._session.has_unread_messages:
            paragraphs.append(render_prompt("mcp.more_messages"))
        return "\n\n".join(paragraphs)

    async def get_goal_status(self, goal: str = "") -> str:
        goals = await self._session.send_request(lambda _: GoalStatus(goal or None))
        return render_prompt("mcp.goals", rows=_format_json_lines(list(map(_summarize_goal, goals))))

    async def propose_goal(self, goal_file: str) -> str:
        try:
            table = tomllib.loads(goal_file)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise ToolError(render_prompt("mcp.invalid_toml", error=error)) from error
        # A goal must not use the proposing agent's API key or server.
        environment = {
            name: value
            for name, value in launch.get_client_environment().items()
            if not name.startswith("ANTHROPIC_")
        }
        checkpoint = await self._session.send_request(
            lambda name: Propose(name, table, str(self._project_directory), environment)
        )
        return render_prompt("mcp.proposed", id=checkpoint.id)

    async def requeue_on_cancel(self, ctx: ServerRequestContext[Any], call_next: CallNext) -> HandlerResult:
        """Middleware that requeues the messages of a cancelled read, whose response the client discards."""
        request_id, messages = self._last_read
        if ctx.method == "notifications/cancelled" and str((ctx.params or {}).get("requestId")) == request_id:
            self._session.requeue_messages(messages)
            self._last_read = ("", [])
        return await call_next(ctx)


async def serve_mcp(name: str | None) -> None:
    """Serve MCP on standard input and output, as the peer `name` or one named after the current directory."""
    directory = Path.cwd()
    description = f"an agent in {sanitize_text(str(directory), 200)}"
    session = PeerSession(name or derive_peer_name(directory), description, allow_suffix=not name)
    tools = McpTools(session, directory)
    server = MCPServer(
        "lidloop",
        instructions=render_prompt("mcp.instructions"),
        version=__version__,
        log_level="WARNING",
        middleware=[tools.requeue_on_cancel],
    )
    _add_tool(server, "list_peers", tools.list_peers, read_only=True)
    _add_tool(server, "read_mail", tools.read_messages, read_only=True)
    _add_tool(server, "goal_status", tools.get_goal_status, read_only=True)
    _add_tool(server, "send_message", tools.send_message, read_only=False)
    _add_tool(server, "propose_goal", tools.propose_goal, read_only=False)
    with suppress(LidloopError):  # each tool call tries again, and reports the error to the agent
        supervisor.start_broker()
    async with asyncio.TaskGroup() as task_group, serve_wake_socket(session):
        session_task = task_group.create_task(session.run())
        await server.run_stdio_async()
        session_task.cancel()


def _add_tool(
    server: MCPServer[Any], name: str, function: Callable[..., Awaitable[str]], *, read_only: bool
) -> None:
    @functools.wraps(function)
    async def call_tool(**arguments: Any) -> str:
        try:
            return await function(**arguments)
        except LidloopError as error:
            raise ToolError(str(error)) from error  # the SDK hides the message of any other exception

    server.add_tool(
        call_tool,
        name=name,
        description=render_prompt(f"mcp.{name}", max_wait=MAX_WAIT_SECONDS),
        annotations=ToolAnnotations(read_only_hint=read_only, destructive_hint=False, open_world_hint=False),
        structured_output=False,
    )


def _summarize_goal(goal: Goal) -> dict[str, Any]:
    return {
        "id": goal.id,
        "state": goal.state,
        "reason": goal.reason,
        "detail": goal.detail,
        "outcome": goal.outcome,
        "folder": goal.project_directory,
        "branch": goal.branch,
        "unproven": goal.unproven,
        "tasks_done": goal.tasks_done,
        "tasks_total": goal.tasks_total,
        "spent_dollars": round(goal.spent.cost, 2),
        "budget_dollars": goal.budget.cost,
    }


def _quote_message(message: Message) -> str:
    """Prefix every line of the text with "> ", so that none can be mistaken for a heading."""
    text = sanitize_text(message.text).replace("\n", "\n> ")
    return render_prompt("mcp.message", sender=message.sender, text=text)


def _format_json_lines(rows: list[dict[str, Any]]) -> str:
    text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    return sanitize_text(text) or render_prompt("mcp.none")
