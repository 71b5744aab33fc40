"""Validation of a conversation, block by block. Messages from the previous request are not decoded again."""

import math
import re
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from tests.mock_api import signing
from tests.mock_api.schema import (
    Block,
    CacheControl,
    Image,
    Message,
    RequestBody,
    RequestValidationError,
    Text,
    Thinking,
    Tool,
    ToolResult,
    ToolUse,
)

MAX_MESSAGES = 100_000
_IMAGE_TOKENS = 1500


class Prefix(Struct, frozen=True):
    """A request from its start to the end of one tool definition or block."""

    previous: Prefix | None = None
    role: str = ""  # empty within `tools` and `system`
    block: Block | Tool | None = None
    token_count: int = 0
    cache_digest: bytes = b""  # the prompt cache's key
    binding_digest: bytes = b""  # the digest without thinking blocks, which they are signed against
    thinking_digest: str = signing.NO_THINKING
    has_unbound_thinking: bool = False
    unanswered_ids: frozenset[str] = frozenset()
    breakpoints: tuple[tuple[Prefix, CacheControl], ...] = ()


def decode_json[T](data: bytes | Raw, data_type: type[T] | Any, location: str) -> T:
    try:
        return msgspec.json.decode(data, type=data_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestValidationError(f"{location}: {error}") from error


def extend_binding_digest(binding_digest: bytes, role: str, block: Block | Tool) -> bytes:
    if isinstance(block, Thinking):
        return binding_digest
    return signing.compute_digest(binding_digest, role.encode(), _encode_canonically(block))


def get_billed_bytes(block: Block | Tool) -> int:
    """Return the size in bytes for which `block` is billed."""
    match block:
        case Text():
            return len(block.text.encode())
        case Thinking():
            return len(block.thinking.encode())
        case ToolResult():
            return len(block.text.encode())
        case ToolUse():
            return len(block.name) + len(msgspec.json.encode(block.input))
    return len(_encode_canonically(block))


class ConversationValidator:
    """Validates the successive requests of one conversation."""

    def __init__(self, body: RequestBody, bytes_per_token: float) -> None:
        self._bytes_per_token = bytes_per_token
        self.tools: list[Tool] = decode_json(body.tools, list[Tool], "tools")
        system: str | list[Text] = decode_json(body.system, str | list[Text], "system")
        self.system = system if isinstance(system, list) else [Text(system)] if system else []
        _validate_tools(self.tools)
        prefix = Prefix()
        initial_blocks: list[Tool | Text] = [*self.tools, *self.system]
        for block in initial_blocks:
            prefix = self._append_block(prefix, "", block)
        self.messages: list[Message] = []
        self._raw_messages: list[Raw] = []
        self._prefixes = [prefix]
        self._call_ids: dict[str, int] = {}

    def validate_messages(self, raw_messages: list[Raw], is_resuming: bool = False) -> Prefix:
        """Return the prefix that spans the whole request, or raise `RequestValidationError`."""
        if not 0 < len(raw_messages) <= MAX_MESSAGES:
            raise RequestValidationError(f"messages: there must be between 1 and {MAX_MESSAGES}")
        self._truncate_messages(self._count_shared_messages(raw_messages))
        for index in range(len(self._raw_messages), len(raw_messages)):
            message: Message = decode_json(raw_messages[index], Message, f"messages.{index}")
            try:
                self._prefixes.append(self._append_message(message, index, is_resuming))
            except RequestValidationError as error:
                raise RequestValidationError(f"messages.{index}: {error}") from error
            self.messages.append(message)
            self._raw_messages.append(raw_messages[index].copy())
        end = self._prefixes[-1]
        if is_resuming:
            return end
        if end.role == "assistant":
            raise RequestValidationError(
                "This model does not support prefill. The conversation must end with a user message"
            )
        _validate_calls_answered(end)
        return end

    def _count_shared_messages(self, raw_messages: list[Raw]) -> int:
        pairs = enumerate(zip(raw_messages, self._raw_messages, strict=False))
        return next(
            (index for index, (new, old) in pairs if new != old),
            min(len(raw_messages), len(self._raw_messages)),
        )

    def _truncate_messages(self, count: int) -> None:
        del self.messages[count:], self._raw_messages[count:], self._prefixes[count + 1 :]
        while self._call_ids and next(reversed(self._call_ids.values())) >= count:
            self._call_ids.popitem()

    def _append_message(self, message: Message, index: int, is_resuming: bool) -> Prefix:
        end = self._prefixes[-1]
        if message.role == "system" and message.output_config and not message.blocks:
            # It is valid at any position, and both the cache and later thinking are bound to that position.
            digest = signing.compute_digest(end.binding_digest, msgspec.json.encode(message.output_config))
            return replace(end, binding_digest=digest)
        if not message.blocks:
            raise RequestValidationError("all messages must have non-empty content")
        if message.role == "assistant" and isinstance(message.blocks[-1], Thinking) and not is_resuming:
            raise RequestValidationError("the final block in an assistant message cannot be `thinking`")
        if (message.role == "system" and end.role not in ("user", "system")) or (
            message.role == "user" and end.role == "system"
        ):
            raise RequestValidationError(
                "a system message must follow a user turn and precede an assistant turn"
            )
        for block in message.blocks:
            if isinstance(block, ToolUse):
                if block.id in self._call_ids:
                    raise RequestValidationError("`tool_use` ids must be unique")
                self._call_ids[block.id] = index
            end = self._append_block(end, message.role, block)
        return end

    def _append_block(self, end: Prefix, role: str, block: Block | Tool) -> Prefix:
        _validate_block(role, block)
        thinking_digest, has_unbound_thinking = end.thinking_digest, end.has_unbound_thinking
        if isinstance(block, Thinking):
            has_unbound_thinking = (
                not signing.is_bound(block, end.binding_digest, thinking_digest) or has_unbound_thinking
            )
            thinking_digest = signing.get_thinking_digest(block)
        binding_digest = extend_binding_digest(end.binding_digest, role, block)
        token_count = (
            _IMAGE_TOKENS
            if isinstance(block, Image)
            else math.ceil(get_billed_bytes(block) / self._bytes_per_token)
        )
        prefix = Prefix(
            end,
            role,
            block,
            end.token_count + token_count + 1,
            signing.compute_digest(end.cache_digest, binding_digest, thinking_digest.encode()),
            binding_digest,
            thinking_digest,
            has_unbound_thinking,
            _get_unanswered_ids(end, role, block),
            end.breakpoints,
        )
        if isinstance(block, Thinking) or not block.cache_control:
            return prefix
        return replace(prefix, breakpoints=(*end.breakpoints, (prefix, block.cache_control)))


def _encode_canonically(block: Text | Image | ToolUse | ToolResult | Tool) -> bytes:
    return msgspec.json.encode(replace(block, cache_control=None), order="sorted")


def _get_unanswered_ids(end: Prefix, role: str, block: Block | Tool) -> frozenset[str]:
    if isinstance(block, ToolResult):
        if block.tool_use_id not in end.unanswered_ids:
            raise RequestValidationError(
                f"unexpected `tool_use_id` found in `tool_result` blocks: {block.tool_use_id}"
            )
        return end.unanswered_ids - {block.tool_use_id}
    if not role == end.role == "assistant":
        _validate_calls_answered(end)
    return end.unanswered_ids | {block.id} if isinstance(block, ToolUse) else end.unanswered_ids


def _validate_calls_answered(end: Prefix) -> None:
    if end.unanswered_ids:
        ids = ", ".join(sorted(end.unanswered_ids))
        raise RequestValidationError(
            f"`tool_use` ids were found without `tool_result` blocks immediately after: {ids}"
        )


def _validate_block(role: str, block: Block | Tool) -> None:
    match block:
        case Text() if not block.text.strip():
            raise RequestValidationError("text content blocks must contain non-whitespace text")
        case Thinking() | ToolUse() if role != "assistant":
            raise RequestValidationError("`thinking` and `tool_use` blocks can only be in assistant messages")
        case ToolResult() if role != "user":
            raise RequestValidationError("`tool_result` blocks can only be in user messages")
        case ToolResult():
            parts = [] if isinstance(block.content, str) else block.content
            if block.is_error and (not block.text or any(isinstance(part, Image) for part in parts)):
                raise RequestValidationError(
                    "`tool_result` content must be text, and not empty, if `is_error` is true"
                )
            for part in parts:
                _validate_block(role, part)


def _validate_tools(tools: list[Tool]) -> None:
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestValidationError("tools: tool names must be unique")
    for tool in tools:
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool.name):
            raise RequestValidationError(f"tools: {tool.name!r} is not a valid name")
        if tool.input_schema.keys() & {"oneOf", "anyOf", "allOf"}:
            raise RequestValidationError(
                "tools: input_schema does not support oneOf, allOf, or anyOf at the top level"
            )
        if tool.type in (None, "custom") and tool.input_schema.get("type") != "object":
            raise RequestValidationError(f"tools: the input_schema of {tool.name} must be of type object")
