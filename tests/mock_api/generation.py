"""Conversion of a scripted response to an API message, and of the message to stream events."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from tests.mock_api import signing, validation
from tests.mock_api.schema import Text, Thinking, ToolUse, Usage
from tests.mock_api.script import MockResponse

Event = dict[str, Any]


@dataclass(frozen=True)
class GeneratedBlock:
    """A content block as it is streamed and billed."""

    block: Text | Thinking | ToolUse
    streamed_text: str  # the text, or the call's input as JSON; truncated if the output limit was reached
    token_count: int


@dataclass(frozen=True)
class Generation:
    """A generated response, which can be sent whole or as a stream."""

    model: str
    blocks: list[GeneratedBlock]
    stop_reason: str
    usage: Usage
    hidden_tokens: int

    def build_message(self) -> Event:
        return self._build_initial_message() | self._build_stop_fields() | {
            "content": [generated.block for generated in self.blocks],
            "usage": _encode_usage(self.usage),
        }  # fmt: skip

    def generate_events(self, by_token: bool) -> Iterator[tuple[Event, int]]:
        """Yield each event with the output tokens that have been generated up to it."""
        output_tokens = min(self.usage.output, 1)
        yield {"type": "message_start", "message": self._build_initial_message()}, output_tokens
        output_tokens = max(output_tokens, self.hidden_tokens)
        yield {"type": "ping"}, output_tokens
        for index, generated in enumerate(self.blocks):
            empty_block, delta_type, field = _get_stream_format(generated.block)
            yield {"type": "content_block_start", "index": index, "content_block": empty_block}, output_tokens
            # Send at least two deltas, so that a client that does not join them fails.
            delta_count = max(generated.token_count, 2) if by_token else 2
            delta_length = math.ceil(len(generated.streamed_text) / delta_count) or 1
            for start in range(0, len(generated.streamed_text), delta_length):
                delta = {"type": delta_type, field: generated.streamed_text[start : start + delta_length]}
                generated_tokens = output_tokens + generated.token_count * start // len(
                    generated.streamed_text
                )
                yield {"type": "content_block_delta", "index": index, "delta": delta}, generated_tokens
            output_tokens = min(output_tokens + generated.token_count, self.usage.output)
            if isinstance(generated.block, Thinking):
                delta = {"type": "signature_delta", "signature": generated.block.signature}
                yield {"type": "content_block_delta", "index": index, "delta": delta}, output_tokens
            yield {"type": "content_block_stop", "index": index}, output_tokens
        output_tokens = self.usage.output
        yield (
            {
                "type": "message_delta",
                "delta": self._build_stop_fields(),
                "usage": {"output_tokens": output_tokens},
            },
            output_tokens,
        )
        yield {"type": "message_stop"}, output_tokens

    def _build_initial_message(self) -> Event:
        return {
            "id": f"msg_{os.urandom(12).hex()}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _encode_usage(replace(self.usage, output=min(self.usage.output, 1))),
        }

    def _build_stop_fields(self) -> Event:
        details = (
            {"type": "refusal", "category": "cyber", "explanation": None}
            if self.stop_reason == "refusal"
            else None
        )
        return {"stop_reason": self.stop_reason, "stop_sequence": None, "stop_details": details}


def generate_response(
    response: MockResponse,
    model: str,
    end: validation.Prefix,
    prompt_usage: Usage,
    limit: tuple[int, str],
    bytes_per_token: float,
) -> Generation:
    """Generate `response`. `limit` holds the maximum output tokens, and the stop reason at that limit."""
    max_tokens, limit_stop_reason = limit
    has_calls = any(isinstance(block, ToolUse) for block in response.blocks)
    stop_reason = response.stop or ("tool_use" if has_calls else "end_turn")
    hidden_tokens = output_tokens = min(response.hidden_tokens, max_tokens)
    binding_digest, thinking_digest = end.binding_digest, end.thinking_digest
    blocks = []
    for block in response.blocks:
        full_token_count = math.ceil(validation.get_billed_bytes(block) / bytes_per_token)
        token_count = min(full_token_count, max_tokens - output_tokens)
        generated = _truncate_block(block, token_count, full_token_count)
        if isinstance(generated.block, Thinking):
            signed = signing.sign_thinking(generated.streamed_text, binding_digest, thinking_digest)
            generated, thinking_digest = (
                GeneratedBlock(signed, generated.streamed_text, token_count),
                signing.get_thinking_digest(signed),
            )
        if token_count or not full_token_count:
            blocks.append(generated)
        binding_digest = validation.extend_binding_digest(binding_digest, "assistant", generated.block)
        output_tokens += token_count
        if token_count < full_token_count:
            stop_reason = limit_stop_reason
            break
    return Generation(
        model,
        blocks,
        stop_reason,
        replace(response.prompt_usage or prompt_usage, output=output_tokens),
        hidden_tokens,
    )


def _truncate_block(
    block: Text | Thinking | ToolUse, token_count: int, full_token_count: int
) -> GeneratedBlock:
    def truncate_text(text: str) -> str:
        return (
            text if token_count == full_token_count else text[: len(text) * token_count // full_token_count]
        )

    if isinstance(block, ToolUse):
        call = ToolUse(
            block.id or f"toolu_{os.urandom(12).hex()}",
            block.name,
            block.input if token_count == full_token_count else {},
        )
        return GeneratedBlock(call, truncate_text(msgspec.json.encode(block.input).decode()), token_count)
    if isinstance(block, Thinking):
        return GeneratedBlock(block, truncate_text(block.thinking), token_count)
    return GeneratedBlock(Text(truncate_text(block.text)), truncate_text(block.text), token_count)


def _get_stream_format(block: Text | Thinking | ToolUse) -> tuple[Text | Thinking | ToolUse, str, str]:
    if isinstance(block, ToolUse):
        return ToolUse(block.id, block.name, {}), "input_json_delta", "partial_json"
    if isinstance(block, Thinking):
        return Thinking("", ""), "thinking_delta", "thinking"
    return Text(""), "text_delta", "text"


def _encode_usage(usage: Usage) -> Event:
    return {
        "input_tokens": usage.input,
        "cache_creation_input_tokens": usage.cache_write + usage.cache_write_1h,
        "cache_read_input_tokens": usage.cache_read,
        "cache_creation": {
            "ephemeral_5m_input_tokens": usage.cache_write,
            "ephemeral_1h_input_tokens": usage.cache_write_1h,
        },
        "output_tokens": usage.output,
    }
