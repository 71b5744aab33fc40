"""A `ModelClient` whose responses come from a function. It needs no server and no API key."""

import asyncio
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from lidloop.model.client import ModelLimits
from lidloop.model.content import Content, ContentBlock, TextBlock, ToolCall, ToolResult
from lidloop.model.prices import ModelInfo, Usage
from lidloop.model.request import ModelRequest, Prompt, RequestPrefix, RequestPurpose, Role
from lidloop.model.response import ModelResponse, StopReason, UsageMeter
from lidloop.model.retry import RetryScheduler

_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class ScriptInput:
    """A request as a script sees it. `blocks` holds the blocks of every turn, in order."""

    session: str
    purpose: RequestPurpose
    system_prompt: str
    blocks: list[ContentBlock]

    @cached_property
    def text(self) -> str:
        """The system prompt, the messages and the tool results."""
        texts = (block.text for block in self.blocks if isinstance(block, TextBlock | ToolResult))
        return "\n".join([self.system_prompt, *texts])

    def get_tool_calls(self, tool_name: str) -> list[tuple[ToolCall, ToolResult]]:
        """Return each call of `tool_name` with its result."""
        results = {block.call_id: block for block in self.blocks if isinstance(block, ToolResult)}
        calls = (block for block in self.blocks if isinstance(block, ToolCall) and block.name == tool_name)
        return [(call, results[call.id]) for call in calls]


type ScriptOutput = Sequence[TextBlock | ToolCall]
"""The blocks of a response. The client assigns the ids of the tool calls."""


class _LineEncoder:
    """Encodes the system prompt and each turn as one line: the role, a space, and the content's JSON."""

    def encode_prefix(self, prefix: RequestPrefix, *, use_cache: bool) -> bytes:
        return self.encode_turn(Role.USER, Content.from_text(prefix.system_prompt), None)

    def encode_turn(self, role: Role, content: Content, previous_role: Role | None) -> bytes:
        return b"%b %b\n" % (role.encode(), content.encoded)


class ScriptedClient:
    """Answers each request with `script`, after `seconds_per_token` for each output token.

    Usage is estimated from sizes, with everything before the previous response counted as a cache read.
    """

    def __init__(self, script: Callable[[ScriptInput], ScriptOutput], seconds_per_token: float = 0) -> None:
        self.encoder = _LineEncoder()
        self.retry_scheduler = RetryScheduler()
        self._script = script
        self._seconds_per_token = seconds_per_token

    async def stream_response(self, request: ModelRequest, meter: UsageMeter) -> ModelResponse:
        body = b"".join(request.prompt.parts)
        prefix, *turns = (Content(line.partition(b" ")[2]) for line in body.splitlines())
        input_blocks = [block for turn in turns for block in turn.decode_blocks()]
        session = request.address.rpartition("/")[2]
        blocks = self._script(ScriptInput(session, request.purpose, prefix.get_text(), input_blocks))
        content = Content.from_blocks(*map(_assign_id, blocks))

        cached_tokens = _estimate_tokens(max(body.rfind(b"\n%b " % Role.ASSISTANT.encode()), 0))
        new_tokens = _estimate_tokens(len(body)) - cached_tokens
        usage = Usage(cache_write_5m_tokens=new_tokens, cache_read_tokens=cached_tokens)
        meter.record_start(usage)
        required_tokens = _estimate_tokens(sum(map(_get_output_size, blocks)))
        output_tokens = min(required_tokens, request.max_output_tokens)
        await asyncio.sleep(output_tokens * self._seconds_per_token)
        meter.record_usage(replace(usage, output_tokens=output_tokens), is_final=True)
        if output_tokens < required_tokens:
            return ModelResponse(StopReason.MAX_TOKENS)
        return ModelResponse(
            StopReason.TOOL_USE if content.get_tool_calls() else StopReason.END_TURN, content
        )

    async def count_tokens(self, prompt: Prompt) -> int | None:
        return _estimate_tokens(prompt.byte_count)

    async def get_limits(self, model: ModelInfo) -> ModelLimits:
        return ModelLimits(model.context_tokens)

    async def validate_credentials(self) -> None:
        """Do nothing: a script needs no credentials."""

    def close_idle_connections(self) -> None:
        """Do nothing: a script has no connections."""

    def handle_system_wake(self) -> None:
        """Do nothing: a script is unaffected by system sleep."""


def _assign_id(block: TextBlock | ToolCall) -> TextBlock | ToolCall:
    return replace(block, id=f"call_{os.urandom(12).hex()}") if isinstance(block, ToolCall) else block


def _get_output_size(block: TextBlock | ToolCall) -> int:
    return len(block.text if isinstance(block, TextBlock) else f"{block.name}{block.arguments}")


def _estimate_tokens(byte_count: int) -> int:
    return math.ceil(byte_count / _BYTES_PER_TOKEN)
