"""The agent loop: deliver input, request a response, and run its tool calls."""

import asyncio
from typing import assert_never

from lidloop.model.errors import (
    ContentFilterError,
    ContextOverflowError,
    InvalidRequestError,
    ThinkingSignatureError,
)
from lidloop.model.request import Prompt, RequestPurpose
from lidloop.model.response import Refusal, StopReason
from lidloop.protocol.events import ModelTextEvent
from lidloop.session import markup
from lidloop.session.cache_refresher import CacheRefresher
from lidloop.session.compaction import Compactor
from lidloop.session.hooks import GoalHalted, SessionHooks, create_stall_halt
from lidloop.session.requester import ChargedResponse, ModelRequester
from lidloop.session.tool_executor import ToolExecutor, log_tool_call
from lidloop.session.transcript import Transcript
from lidloop.session.window import ContextWindow
from lidloop.store.table import RecordTable
from lidloop.tools.base import Tool
from lidloop.utils.text import format_single_line
from lidloop_resources import render_prompt

INITIAL_OUTPUT_TOKENS = 64_000  # Anthropic's advice for agentic work
MAX_INVALID_RESPONSES = 4


class _StepLimit:
    """A role's `maxTurns`: the most steps in one turn. The turn's start is stored, to survive a restart."""

    def __init__(self, transcript: Transcript, max_steps: int) -> None:
        self.max_steps = max_steps
        self._transcript = transcript
        self._session = transcript.archive.session
        self._table = RecordTable(transcript.archive.database, "turn_start", int, transcript.archive.goal_id)
        stored_step = self._table.get(self._session)
        self._start_step = stored_step or 0
        if stored_step is None:
            self.start_turn()

    @property
    def is_reached(self) -> bool:
        return self._transcript.step_count - self._start_step >= self.max_steps

    def start_turn(self) -> None:
        self._start_step = self._table.put(self._session, self._transcript.step_count)


class AgentLoop:
    """Runs one session. It continues from its transcript, so start, resume and recovery are one code path."""

    def __init__(
        self,
        transcript: Transcript,
        requester: ModelRequester,
        tools: list[Tool],
        hooks: SessionHooks,
        window: ContextWindow,
        *,
        max_output_tokens: int,
        max_turns: int | None,
        cache_refresher: CacheRefresher,
    ) -> None:
        self.transcript = transcript
        self.requester = requester
        self.compactor = Compactor(transcript, requester, hooks, window, max_output_tokens)
        self.tool_executor = ToolExecutor(
            transcript, tools, hooks, lambda: self.compactor.window.max_result_bytes
        )
        self._hooks = hooks
        self._cache_refresher = cache_refresher
        self._truncated_response: ChargedResponse | None = None  # one that the server can continue
        self._step_limit = _StepLimit(transcript, max_turns) if max_turns else None
        self._max_output_tokens = max_output_tokens
        self._requested_output_tokens = min(INITIAL_OUTPUT_TOKENS, max_output_tokens)
        self._invalid_response_count = 0
        # Raised at the next step, because raising it in `_handle_response` would roll back the charge.
        self._pending_halt: GoalHalted | None = None
        self._refusal: Refusal | None = None

    async def run(self) -> None:
        """Take steps until `hooks.finished` is true."""
        refresher_task = asyncio.create_task(self._cache_refresher.run())
        try:
            await self.tool_executor.execute_calls(is_resumed=True)
            while not self._hooks.finished:
                if (final_text := self._get_final_text()) is not None:
                    key = f"{self.transcript.archive.session}:{self.transcript.step_count}"
                    await self._hooks.handle_turn_end(final_text, key)
                    if self._step_limit and not self._hooks.finished:
                        self._step_limit.start_turn()
                if not self._hooks.finished:
                    await self._run_step()
        finally:
            refresher_task.cancel()
            await self.compactor.cancel_summary()
            await asyncio.wait([refresher_task])

    def _get_final_text(self) -> str | None:
        """Return the text that ended the turn, or None if the turn continues."""
        response = self.transcript.last_response
        if response and self.transcript.ends_with_assistant:
            return response.content.get_text()
        if self._step_limit and self._step_limit.is_reached:
            return render_prompt("session.step_limit_reached", max_steps=self._step_limit.max_steps)
        return None

    async def _run_step(self) -> None:
        if self._refusal:
            raise _create_refusal_halt(self._refusal, is_rewound=await self.compactor.rewind_context())
        if self._pending_halt:
            raise self._pending_halt
        await self._hooks.deliver_pending_input()
        if self.transcript.ends_with_assistant:
            return
        if not (capacity := await self.compactor.wait_for_output_capacity()):
            return
        step, max_tokens = self.transcript.step_count, min(self._requested_output_tokens, capacity)
        try:
            await self._send_request(self.transcript.build_prompt(), max_tokens)
            if self._truncated_response:
                await self._resume_response(capacity)
        except ContextOverflowError:
            self.compactor.handle_overflow()
        except ContentFilterError:
            self._record_invalid_response(render_prompt("session.filtered_response"))
        except ThinkingSignatureError:
            await self.compactor.cancel_summary()  # its boundary is invalid once the context is rewritten
            if not self.transcript.remove_thinking():
                raise
        if self.transcript.step_count > step:
            await self.tool_executor.execute_calls()

    async def _send_request(self, prompt: Prompt, max_tokens: int) -> None:
        self._cache_refresher.record_request()
        await self.requester.send_request(
            RequestPurpose.STEP, self.transcript.step_count, prompt, max_tokens, self._handle_response
        )

    async def _resume_response(self, capacity: int) -> None:
        """Request the remainder of a truncated response, which may have `capacity` tokens in total.

        The prompt must stay unchanged, so a new correction discards the response.
        """
        prompt, output_tokens = self.transcript.build_prompt(), 0
        counted_response = None
        while (charged := self._truncated_response) and not self._hooks.has_pending_corrections():
            if charged is not counted_response:  # after a wait or a transient error, it is the same
                counted_response, output_tokens = charged, output_tokens + charged.usage.output_tokens
            if capacity - output_tokens < self.compactor.window.min_response_tokens:
                break
            resuming_prompt = prompt._replace(
                max_token_count=prompt.max_token_count + output_tokens,
                partial_response=charged.response.partial_response,
            )
            try:
                await self._send_request(
                    resuming_prompt, min(self._requested_output_tokens, capacity - output_tokens)
                )
            except InvalidRequestError, ContentFilterError, ContextOverflowError, ThinkingSignatureError:
                break
        if charged := self._truncated_response:
            self._truncated_response = None
            self._discard_truncated_response(charged)

    def _discard_truncated_response(self, charged: ChargedResponse) -> None:
        # If the budget set the limit, the next attempt reserves more, or the goal pauses.
        if not charged.is_cut_by_budget:
            self._requested_output_tokens = min(self._requested_output_tokens * 2, self._max_output_tokens)
            self._record_invalid_response(render_prompt("session.truncated_response"))

    def _handle_response(self, charged: ChargedResponse) -> None:
        """Store a complete response. Discard any other, so that none of its calls runs."""
        self._truncated_response = None
        match charged.response.stop_reason:
            case StopReason.END_TURN | StopReason.TOOL_USE | StopReason.PAUSE_TURN:
                self._store_response(charged)
            case StopReason.MAX_TOKENS if charged.response.partial_response:
                self._truncated_response = charged
            case StopReason.MAX_TOKENS:
                self._discard_truncated_response(charged)
            case StopReason.CONTEXT_WINDOW_EXCEEDED:
                self.compactor.handle_overflow()
            case StopReason.REFUSAL:
                self._refusal = charged.response.refusal or Refusal()
            case StopReason.INVALID_TOOL_ARGUMENTS:
                self._record_invalid_response(render_prompt("session.malformed_response"))
            case StopReason.UNKNOWN:
                self._record_invalid_response(None)
            case unhandled:
                assert_never(unhandled)

    def _store_response(self, charged: ChargedResponse) -> None:
        content = charged.response.content
        if content.is_empty:
            self._record_invalid_response(render_prompt("session.empty_response"))
            return
        self._invalid_response_count = 0
        self.transcript.add_response(content, charged.usage)
        step, calls = self.transcript.step_count, content.get_tool_calls()
        self._cache_refresher.record_response(charged.usage)
        if text := content.get_narration():
            self._hooks.add_event(text, ModelTextEvent(step))
        for call in calls:
            log_tool_call(self._hooks, step, call)
        if charged.response.stop_reason is StopReason.PAUSE_TURN and not calls:
            self.transcript.add_user_text(markup.wrap_broker_text(render_prompt("session.continue")))

    def _record_invalid_response(self, advice: str | None) -> None:
        self._invalid_response_count += 1
        if self._invalid_response_count >= MAX_INVALID_RESPONSES:
            self._pending_halt = create_stall_halt(
                f"{self.transcript.archive.session} sent {MAX_INVALID_RESPONSES} responses in a row that "
                "were empty, truncated, filtered or malformed."
            )
        if advice:
            self.transcript.add_user_text(markup.wrap_broker_text(advice))


def _create_refusal_halt(refusal: Refusal, *, is_rewound: bool) -> GoalHalted:
    reason = ": ".join(filter(None, (refusal.category or "no category given", refusal.explanation)))
    cause = f"The model declined to continue ({format_single_line(reason, 500)})."
    remedy = "Choose another model with `lidloop amend {id} --model NAME`, then run `lidloop resume {id}`."
    if is_rewound:
        cause += " The step that led to this has been removed from its context."
        remedy = (
            "Run `lidloop resume {id}`, or first choose another model with `lidloop amend {id} --model NAME`."
        )
    return create_stall_halt(cause, remedy)
