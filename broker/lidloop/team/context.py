"""The interface between a team and the run that executes it."""

from typing import Protocol

from lidloop.goal.blockers import AgentStatus
from lidloop.goal.stall_detector import StallDetector
from lidloop.goal.store import GoalStore
from lidloop.ledger.ledger import Ledger
from lidloop.model.client import ModelClient
from lidloop.session.hooks import GoalHalted
from lidloop.tools.base import Tool
from lidloop.tools.guard import Guard
from lidloop.utils.tasks import CancelSignal
from lidloop.workspace.project import Project


class RunningAgent(Protocol):
    """An agent as the run sees it."""

    @property
    def name(self) -> str: ...

    def get_status(self) -> AgentStatus: ...

    def notify(self) -> bool:
        """Make the agent re-evaluate what it waits for. Return whether it was waiting."""

    def add_deferred_input(self, text: str) -> None:
        """Queue a broker message for the agent's next step, without causing a step."""

    async def run(self) -> None:
        """Run the agent until its session ends."""


class RunContext(Protocol):
    """The services that a run provides to its agents."""

    gate_commit: str | None  # the commit that the done gate is judging or has passed

    @property
    def store(self) -> GoalStore: ...

    @property
    def project(self) -> Project: ...

    @property
    def ledger(self) -> Ledger: ...

    @property
    def stall_detector(self) -> StallDetector: ...

    @property
    def correction_signal(self) -> CancelSignal:
        """The signal that cancels its scopes when the user adds or withdraws a correction."""

    @property
    def is_halted(self) -> bool: ...

    async def get_model_client(self) -> ModelClient: ...

    async def get_mcp_tools(self, guard: Guard) -> list[Tool]:
        """Return the tools of the contract's MCP servers that `guard` allows."""

    def halt(self, halt: GoalHalted, /) -> None:
        """Cancel all agents and end the run. Only the first call has an effect."""

    def request_state_update(self) -> None:
        """Report that an agent's status may have changed."""

    async def yield_to_event_loop(self) -> None:
        """Let pending client requests run before the next step."""

    def start_agent(self, agent: RunningAgent, /) -> None:
        """Register `agent` and run it in a new task. Discard its workspace when its session ends."""

    async def run_agent(self, agent: RunningAgent, /) -> None:
        """Register `agent` and run it in the calling task, for a parent that waits in a tool call."""

    def end_agent(self, name: str, /) -> None:
        """End the session `name` permanently, and cancel its agent if that is running."""

    def is_agent_running(self, name: str, /) -> bool: ...
