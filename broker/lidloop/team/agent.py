"""The base class of agents: the behaviour that differs between session kinds."""

import math
import time
from abc import ABC, abstractmethod

from lidloop.contract.types import SessionKind
from lidloop.goal import lifecycle
from lidloop.goal.permissions import commit_work
from lidloop.team.common_tools import is_teammate
from lidloop.team.session import AgentSession
from lidloop.tools.base import Tool
from lidloop.tools.shell import ShellTools
from lidloop.utils.text import truncate_middle
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

MAX_LOST_COMMANDS_BYTES = 1000


class TeamAgent(ABC):
    """A session with an open workspace and a shell. `AgentRunner` creates it and runs its step loop."""

    uses_long_cache = False  # whether its requests use the one-hour prompt cache
    is_gate_verifier = False  # whether its requests may spend the budget that is reserved for the done gate

    def __init__(self, session: AgentSession, workspace: Workspace) -> None:
        self.session = session
        self.context = session.context
        self.store = session.context.store
        self.name = session.name
        self.workspace = workspace
        self.shell = ShellTools(
            workspace, session.guard, self._handle_background_exit, self.handle_command_exit
        )
        self.is_finished = False
        self._stored_commands = self.store.background_commands.get(self.name) or []

    @abstractmethod
    async def create_tools(self) -> list[Tool]:
        """Return the tools of this session kind. Each replaces a standard tool of the same name."""

    @abstractmethod
    def format_assignment(self) -> str:
        """Return the last section of the context message, which says what the session must do."""

    @abstractmethod
    async def handle_turn_end(self, text: str, key: str) -> None:
        """Handle a response without tool calls. See `SessionHooks.handle_turn_end`."""

    def check_tool_allowed(self, tool_name: str) -> None:
        """Raise `ToolError` if the session may not call `tool_name` now."""
        if not tool_name.startswith("mcp__"):  # An MCP tool consults the guard itself.
            self.session.guard.check_tool(tool_name)

    def handle_command_exit(self, command: str, exit_code: int | None) -> None:  # noqa: B027
        """Observe the end of one of the session's commands. `exit_code` is None if it was killed."""

    @property
    def awaits_command(self) -> bool:
        """Whether a background command can wake the session.

        While it waits for a teammate's answer, a running command is assumed to be a server and is ignored.
        """
        return bool(self.shell.running_commands) and not is_teammate(self.session.record.waiting_for)

    def get_min_wait_seconds(self, elapsed_seconds: float) -> float:
        """Return the least time until the session's next step, or `math.inf` if that is open-ended.

        `elapsed_seconds` is the time since its last step. A background command has no timeout, so one that
        outlasts the timeout of a check is assumed to be a server.
        """
        waiter = self.session.waiter
        if not waiter.is_suspended or (
            self.awaits_command and elapsed_seconds < self.store.contract.done.timeout
        ):
            return 0
        return math.inf if waiter.wake_at is None else max(waiter.wake_at - time.time(), 0)

    def end_session(self) -> None:
        self.is_finished = True
        lifecycle.end_session(self.store, self.name)

    async def close(self) -> None:
        """Kill the session's background commands without reporting their exit to it."""
        self.is_finished = True
        await self.shell.close()

    async def commit_work(self, message: str) -> str:
        """Commit the workspace and return the commit."""
        is_solo = self.session.record.kind == SessionKind.SOLO
        project, guard = self.context.project, self.session.guard
        return await commit_work(self.store, project, self.workspace, guard, message, is_solo=is_solo)

    def store_running_commands(self) -> None:
        """Persist the list of background commands, for `report_lost_commands` after a pause or a restart."""
        if (commands := self.shell.running_commands) != self._stored_commands:
            self._stored_commands = self.store.background_commands.put(self.name, commands)

    def report_lost_commands(self) -> None:
        """Send the session a message that lists the background commands of its previous run."""
        lost_commands = [
            command for command in self._stored_commands if command not in self.shell.running_commands
        ]
        if commands := truncate_middle("; ".join(lost_commands), MAX_LOST_COMMANDS_BYTES):
            self.store.send_broker_message(self.name, render_prompt("team.commands_lost", commands=commands))
            self.store_running_commands()

    def _handle_background_exit(self, text: str) -> None:
        if not self.is_finished and not self.context.is_halted:
            with self.store.database.transaction():
                self.store.send_broker_message(self.name, text)
                self.store_running_commands()
            self.context.stall_detector.clear_call_history(self.name)
