"""The History tool, with which a session reads the turns that compaction removed from its context."""

from collections.abc import Callable

from lidloop.protocol.records import Turn
from lidloop.session.transcript import Transcript
from lidloop.tools.base import CallContext, Tool, ToolError, ToolParams, create_tool
from lidloop.utils.text import truncate_middle
from lidloop_resources import render_prompt

MAX_MATCHES = 20
CONTEXT_CHARACTERS = 150  # shown on each side of a match


class HistoryParams(ToolParams):
    """The parameters of the History tool. `step` takes precedence over `query`."""

    query: str | None = None
    step: int | None = None


def create_history_tool(get_transcript: Callable[[], Transcript]) -> Tool:
    async def read_history(params: HistoryParams, context: CallContext) -> str:
        archive, last_step = get_transcript().archive, get_transcript().step_count
        if params.step is not None:
            if not 0 <= params.step <= last_step:
                raise ToolError(render_prompt("session.unknown_step", step=params.step, last_step=last_step))
            text = "\n".join(f"[{turn.kind}] {turn.text}" for turn in await archive.get_step(params.step))
            return truncate_middle(text, context.max_result_bytes)
        if not params.query:
            raise ToolError(render_prompt("session.missing_history_parameter"))
        turns = await archive.search_turns(params.query, last_step, MAX_MATCHES)
        text = "\n\n".join(_format_match(turn, params.query) for turn in turns)
        return truncate_middle(text, context.max_result_bytes) or render_prompt("session.no_history_match")

    return create_tool("History", HistoryParams, read_history, parallel=True, idempotent=True)


def _format_match(turn: Turn, query: str) -> str:
    start = max(turn.text.lower().find(query.lower()) - CONTEXT_CHARACTERS, 0)
    return f"step {turn.step} [{turn.kind}] {turn.text[start : start + len(query) + 2 * CONTEXT_CHARACTERS]}"
