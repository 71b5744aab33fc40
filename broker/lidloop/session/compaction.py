"""Compaction: summarize the context in the background, and replace the summarized turns."""

import asyncio
from typing import NamedTuple

from lidloop.model.errors import (
    ContentFilterError,
    ContextOverflowError,
    InvalidRequestError,
    ThinkingSignatureError,
)
from lidloop.model.request import Prompt, RequestPurpose
from lidloop.model.response import StopReason
from lidloop.protocol.enums import TurnKind
from lidloop.protocol.events import CompactionEvent
from lidloop.session import markup
from lidloop.session.archive import TurnRow
from lidloop.session.hooks import SessionHooks, create_stall_halt
from lidloop.session.requester import ChargedResponse, ModelRequester
from lidloop.session.transcript import CompactionBoundary, Transcript
from lidloop.session.window import ContextWindow
from lidloop.utils.text import truncate_middle
from lidloop_resources import render_prompt

MAX_SUMMARY_ATTEMPTS = 5
INITIAL_SUMMARY_OUTPUT_TOKENS = 16_000  # thinking counts toward it
RAPID_REFILL_STEPS = 3
MAX_RAPID_REFILLS = 4
WINDOW_SHRINK_FACTOR = 0.8
TOKEN_COUNT_SAFETY_FACTOR = 1.02  # the server's count is approximate
MIN_DIGEST_TURN_BYTES = 400
_INPUT_KINDS = (TurnKind.USER, TurnKind.SUMMARY)


class Summary(NamedTuple):
    """The model's summary of the turns before `boundary`."""

    text: str
    boundary: CompactionBoundary


class Compactor:
    """Keeps one session's context within `window`, with at most one summary request in flight."""

    def __init__(
        self,
        transcript: Transcript,
        requester: ModelRequester,
        hooks: SessionHooks,
        window: ContextWindow,
        max_output_tokens: int,
    ) -> None:
        self.window = window
        self._transcript = transcript
        self._requester = requester
        self._hooks = hooks
        self._max_output_tokens = max_output_tokens
        self._summary_task: asyncio.Task[Summary] | None = None
        self._last_boundary_step: int | None = None
        self._rapid_refill_count = 0
        self._counted_boundary: CompactionBoundary | None = None
        self._has_overflowed = False

    async def wait_for_output_capacity(self) -> int:
        """Return the tokens that are available for the next response.

        Return 0 after any wait, so that the caller delivers pending input and then calls this again.
        """
        transcript, window = self._transcript, self.window
        if self._summary_task and self._summary_task.done():
            self._apply_summary(self._summary_task.result())
        threshold = window.get_compaction_threshold(transcript.base_token_count)
        if not self._summary_task and transcript.last_request_boundary and transcript.token_count > threshold:
            # The last request is in the prompt cache, so it is the cheapest prefix to summarize.
            self._start_summary(transcript.last_request_boundary)
        if not self._has_overflowed:
            capacity = window.size - transcript.build_prompt().max_token_count
            if capacity >= window.min_response_tokens:
                return capacity
            if self._counted_boundary != transcript.end_boundary:
                await self._count_tokens()
                return 0
            if (capacity := window.size - transcript.token_count) >= window.min_response_tokens:
                return capacity
        if not self._summary_task and len(transcript.load_rows()) == 1:
            raise create_stall_halt(
                f"The instructions, the contract and the corrections fill the context window of "
                f"{window.size:,} tokens. Start the goal again with a larger window or model, "
                "or withdraw a correction."
            )
        await asyncio.wait([self._summary_task or self._start_summary(transcript.end_boundary)])
        return 0

    def handle_overflow(self) -> None:
        """Shrink the window and require a summary, because the server's limit is lower than expected."""
        rejected_size = min(self.window.size, self._transcript.token_count + self.window.min_response_tokens)
        self.window = ContextWindow(int(rejected_size * WINDOW_SHRINK_FACTOR))
        self._has_overflowed = True

    async def cancel_summary(self) -> None:
        if self._summary_task:
            self._summary_task.cancel()
            await asyncio.gather(self._summary_task, return_exceptions=True)
            self._summary_task = self._last_boundary_step = None

    async def rewind_context(self) -> bool:
        """Remove the last step, or else the last summary, and return whether there was either.

        No model writes a summary, because it would get the same context. The earlier turns become a digest.
        """
        await self.cancel_summary()
        transcript = self._transcript
        rows = transcript.load_rows()
        if response := transcript.last_response:
            kept_rows = [row for row in rows if row.step < response.step or row.kind in _INPUT_KINDS]
            text = _format_digest(kept_rows, self.window.max_summary_tokens * 4)
        elif rows[0].kind is TurnKind.SUMMARY:
            text = render_prompt("session.no_digest")
        else:
            return False
        header = render_prompt("session.rewind_header", last_step=transcript.step_count)
        self._apply_summary(Summary(text, transcript.end_boundary), header)
        return True

    async def _count_tokens(self) -> None:
        """Ask the server for the context's size, because the estimate is too coarse near the limit."""
        if token_count := await self._requester.client.count_tokens(self._transcript.build_prompt()):
            self._transcript.set_token_count(int(token_count * TOKEN_COUNT_SAFETY_FACTOR))
        self._counted_boundary = self._transcript.end_boundary

    def _start_summary(self, boundary: CompactionBoundary) -> asyncio.Task[Summary]:
        last_step, self._last_boundary_step = self._last_boundary_step, boundary.step
        is_rapid = last_step is not None and boundary.step - last_step <= RAPID_REFILL_STEPS
        self._rapid_refill_count = self._rapid_refill_count + 1 if is_rapid else 0
        if self._rapid_refill_count >= MAX_RAPID_REFILLS:
            raise create_stall_halt(
                f"The context of {self._transcript.archive.session} filled again within {RAPID_REFILL_STEPS} "
                f"steps of a summary, {MAX_RAPID_REFILLS} times in a row. Tell it to keep outputs short, "
                "or use a larger window."
            )
        self._summary_task = asyncio.create_task(self._generate_summary(boundary))
        return self._summary_task

    async def _generate_summary(self, boundary: CompactionBoundary) -> Summary:
        attempt_texts: list[str] = []  # empty for each attempt that failed
        output_tokens = INITIAL_SUMMARY_OUTPUT_TOKENS

        def record_attempt(charged: ChargedResponse) -> None:
            nonlocal output_tokens
            if charged.response.stop_reason is StopReason.MAX_TOKENS and not charged.is_cut_by_budget:
                output_tokens *= 2
            content = charged.response.content
            is_usable = charged.response.stop_reason is StopReason.END_TURN and not content.get_tool_calls()
            attempt_texts.append(content.get_text() if is_usable else "")

        digest_fraction: float | None = None  # set once the server has rejected the history itself
        while not any(attempt_texts):
            if len(attempt_texts) >= MAX_SUMMARY_ATTEMPTS:
                raise create_stall_halt(
                    f"{MAX_SUMMARY_ATTEMPTS} summaries in a row for {self._transcript.archive.session} were "
                    "rejected, empty or truncated. The context is unchanged."
                )
            prompt = self._build_summary_prompt(boundary, digest_fraction, is_retry=bool(attempt_texts))
            capacity = max(self.window.size - prompt.max_token_count, self.window.max_summary_tokens)
            step, max_tokens = (
                self._transcript.step_count,
                min(output_tokens, capacity, self._max_output_tokens),
            )
            try:
                await self._requester.send_request(
                    RequestPurpose.SUMMARY, step, prompt, max_tokens, record_attempt
                )
            except ContextOverflowError, ThinkingSignatureError:
                digest_fraction = digest_fraction / 2 if digest_fraction else 1
                attempt_texts.append("")
            except InvalidRequestError, ContentFilterError:
                attempt_texts.append("")
        return Summary(attempt_texts[-1], boundary)

    def _build_summary_prompt(
        self, boundary: CompactionBoundary, digest_fraction: float | None, *, is_retry: bool
    ) -> Prompt:
        """Use the history if it fits. Otherwise use a digest of `digest_fraction` of the free capacity."""
        max_summary_tokens = self.window.max_summary_tokens
        max_words = max_summary_tokens // (8 if is_retry else 4)
        instructions = render_prompt("session.summary_request", max_words=max_words)
        if is_retry:
            instructions += "\n" + render_prompt("session.summary_retry")
        question = self._hooks.format_corrections() + markup.wrap_broker_text(instructions)
        max_prompt_tokens = self.window.size - max_summary_tokens
        prompt = self._transcript.build_question_prompt(question, boundary)
        if digest_fraction is None and prompt.max_token_count <= max_prompt_tokens:
            return prompt
        # The base size is a conservative estimate, and the digest is counted as one token per byte.
        free_tokens = max_prompt_tokens - self._transcript.base_token_count - len(question)
        max_digest_bytes = int(max(free_tokens, max_summary_tokens) * (digest_fraction or 1))
        digest = markup.quote_text(self._build_digest(boundary, max_digest_bytes), "you", "history")
        return self._transcript.build_standalone_prompt(f"{digest}\n{question}")

    def _build_digest(self, boundary: CompactionBoundary, max_bytes: int) -> str:
        """Return the turns before `boundary` as plain text, truncated to `max_bytes`."""
        rows = self._transcript.load_rows()
        return _format_digest(
            [row for row in rows if row.seq < boundary.tail_start_seq or row.kind is TurnKind.SUMMARY],
            max_bytes,
        )

    def _apply_summary(self, summary: Summary, header: str = "") -> None:
        transcript, last_step = self._transcript, summary.boundary.step
        tokens_before, first_step = transcript.token_count, transcript.first_step
        text = truncate_middle(summary.text, self.window.max_summary_tokens * 4)
        with transcript.archive.database.transaction():
            parts = [
                markup.wrap_broker_text(
                    header or render_prompt("session.summary_header", last_step=last_step)
                ),
                markup.quote_text(text, "you", "summary"),
                self._hooks.build_context_message(),
            ]
            transcript.replace_with_summary("\n".join(parts), summary.boundary)
            event = CompactionEvent(tokens_before, transcript.token_count, first_step, last_step)
            self._hooks.add_event(text, event)
        self._summary_task, self._has_overflowed = None, False


def _format_digest(rows: list[TurnRow], max_bytes: int) -> str:
    first_turn, *later_turns = (row.to_turn() for row in rows)
    turn_bytes = max(max_bytes // max(len(later_turns), 1), MIN_DIGEST_TURN_BYTES)
    later_text = "\n".join(f"[{turn.kind}] {truncate_middle(turn.text, turn_bytes)}" for turn in later_turns)
    first_text = truncate_middle(first_turn.text, max_bytes // 3)
    return f"{first_text}\n{truncate_middle(later_text, max_bytes - len(first_text))}"
