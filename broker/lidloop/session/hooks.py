"""The interface between the agent loop and the agent that runs it."""

from typing import Protocol

from lidloop.model.content import ToolCall
from lidloop.protocol.enums import GoalState, StateReason
from lidloop.protocol.events import EventData


class GoalHalted(Exception):
    """Stops every session and puts the goal in `state`. `detail` is the cause, and names no CLI command.

    `remedy` replaces the usual one for `reason`, and may have `{id}` for the goal's id. `daily_limit` is set
    if that limit is the cause.
    """

    def __init__(
        self,
        state: GoalState,
        reason: StateReason | None,
        detail: str,
        remedy: str = "",
        daily_limit: float | None = None,
    ) -> None:
        super().__init__(detail)
        self.state = state
        self.reason = reason
        self.detail = detail
        self.remedy = remedy
        self.daily_limit = daily_limit


def create_stall_halt(detail: str, remedy: str = "") -> GoalHalted:
    return GoalHalted(GoalState.PAUSED, StateReason.STALLED, detail, remedy)


class SessionHooks(Protocol):
    """The callbacks of an `AgentLoop`. The loop ends once `finished` is true."""

    @property
    def finished(self) -> bool: ...

    def build_context_message(self) -> str:
        """Return the current state that must survive compaction."""

    def format_corrections(self) -> str:
        """Return the user's corrections, which a summary request must also contain."""

    def has_pending_corrections(self) -> bool:
        """Return whether the transcript lacks a correction."""

    async def deliver_pending_input(self) -> None:
        """Append pending messages and corrections to the transcript.

        Do not await after the final check for corrections, or the next request can miss one.
        """

    async def handle_turn_end(self, text: str, key: str) -> None:
        """Handle a turn that ended with `text`. Return once input is pending or the session has finished.

        After a restart this may be called again for the same turn, with the same idempotency `key`.
        """

    def check_tool_allowed(self, tool_name: str) -> None:
        """Raise `ToolError` if the session may not use the tool now."""

    def handle_tool_result(
        self, call: ToolCall, result: str, *, is_error: bool, duration_seconds: float
    ) -> None:
        """Handle a completed call, inside the transaction that stores its result."""

    def add_event(self, text: str, data: EventData) -> None:
        """Add an event of this session to the goal's log."""
