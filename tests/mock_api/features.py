"""The rules of the beta features: per-message effort, thinking display and resumption."""

import os
import re
from dataclasses import dataclass

import msgspec

from tests.mock_api.generation import Generation
from tests.mock_api.schema import Block, Message, RequestBody, RequestValidationError, Thinking
from tests.mock_api.script import MockResponse

MESSAGE_EFFORT_BETA = "mid-conversation-output-config-2026-07-01"
THINKING_DISPLAY_BETA = "thinking-display-updates-2026-08-18"
RESUMPTION_BETA = "resumption-2026-10-08"
MIN_RESUMABLE_TOKENS = 1000  # a short response may get no token
# Anthropic's list for per-message effort has no 5.6 model, but neither does it list its removal from one.
_MESSAGE_EFFORT_MODELS = re.compile(r"claude-((fable|mythos)-5-[12]|(opus|sonnet|haiku)-5-[56]|opus-5)")


def validate_features(body: RequestBody, messages: list[Message], headers: dict[str, str]) -> None:
    betas = headers.get("anthropic-beta", "").split(",")
    if body.resumption and RESUMPTION_BETA not in betas:
        raise RequestValidationError("resumption: Extra inputs are not permitted")
    if body.thinking.get("display") == "updates" and (
        THINKING_DISPLAY_BETA not in betas or "haiku" in body.model
    ):
        raise RequestValidationError("thinking.display: 'updates' is not supported")
    has_message_effort = any(message.output_config for message in messages)
    if has_message_effort and "lidloop-session" in headers and MESSAGE_EFFORT_BETA not in betas:
        raise RequestValidationError("messages.output_config: Extra inputs are not permitted")


def has_unsupported_effort(model: str, messages: list[Message]) -> bool:
    return not _MESSAGE_EFFORT_MODELS.fullmatch(model) and any(message.output_config for message in messages)


def apply_thinking_display(body: RequestBody, response: MockResponse) -> MockResponse:
    """Start `response` with its progress note, which is blank unless the request asks to display it."""
    if not response.progress_note:
        return response
    text = response.progress_note if body.thinking.get("display") in ("updates", "summarized") else ""
    return response.with_options(blocks=(Thinking(text, ""), *response.blocks))


@dataclass(frozen=True)
class PausedTurn:
    """The remainder of a response that stopped at `max_tokens`, and what a resuming request must contain."""

    response: MockResponse
    expected_blocks: list[Block]
    generated_tokens: int  # of the incomplete block. They are replayed, and billed as input


class ResumptionRegistry:
    """Issues resumption tokens, and checks the requests that use them."""

    def __init__(self) -> None:
        self._turns: dict[str, PausedTurn] = {}

    def find_turn(self, body: RequestBody, messages: list[Message]) -> PausedTurn | None:
        if (token := body.resumption.get("token")) is None:
            return None
        if token not in self._turns:
            raise RequestValidationError("resumption.token: the token is not valid")
        blocks = messages[-1].blocks if messages[-1].role == "assistant" else []
        if blocks != self._turns[token].expected_blocks:
            raise RequestValidationError("resumption: the appended blocks are not the complete blocks")
        return self._turns[token]

    def pause_turn(
        self, body: RequestBody, response: MockResponse, generation: Generation, previous: PausedTurn | None
    ) -> str | None:
        """Return a token if `generation` was truncated and can be resumed."""
        is_resumable = body.resumption.get("type") == "enabled" and not response.stop
        is_long = generation.usage.output >= MIN_RESUMABLE_TOKENS
        if not (is_resumable and is_long and generation.stop_reason == "max_tokens"):
            return None
        complete = [generated.block for generated in generation.blocks if generated.is_complete]
        token = os.urandom(16).hex()
        self._turns[token] = PausedTurn(
            MockResponse(response.blocks[len(complete) :]),
            (previous.expected_blocks if previous else [])
            + msgspec.json.decode(msgspec.json.encode(complete), type=list[Block]),
            sum(generated.token_count for generated in generation.blocks if not generated.is_complete),
        )
        return token
