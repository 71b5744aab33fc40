"""Typed content blocks, and their stored form.

A turn is stored as a JSON array of blocks. The keys and tags below are that storage format. They match the
Messages API, so the Anthropic encoder sends stored bytes unchanged, which signed thinking requires.
"""

from typing import Any, Self

import msgspec
from msgspec import Struct, field

THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")


class TextBlock(Struct, frozen=True, tag="text"):
    """Text written by the model or addressed to it."""

    text: str


class ToolCall(Struct, frozen=True, tag="tool_use"):
    """The model's request to run the tool `name`."""

    id: str
    name: str
    arguments: dict[str, Any] = field(name="input")


class ToolResult(Struct, frozen=True, tag="tool_result", omit_defaults=True):
    """The result of the `ToolCall` whose id is `call_id`."""

    call_id: str = field(name="tool_use_id")
    text: str = field(name="content")
    is_error: bool = False


class OpaqueBlock(Struct, frozen=True):
    """A provider-specific block, such as signed thinking. `text` is its readable part, if it has one."""

    text: str


type ContentBlock = TextBlock | ToolCall | ToolResult | OpaqueBlock

_BLOCK_TYPES: dict[str, type[ContentBlock]] = {
    "text": TextBlock,
    "tool_use": ToolCall,
    "tool_result": ToolResult,
}


class Content(Struct, frozen=True):
    """The blocks of one turn. They stay encoded, so fields that the typed blocks omit are preserved."""

    encoded: bytes = b"[]"

    @classmethod
    def from_blocks(cls, *blocks: TextBlock | ToolCall | ToolResult) -> Self:
        return cls(msgspec.json.encode(blocks))

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls.from_blocks(TextBlock(replace_surrogates(text)))

    @property
    def is_empty(self) -> bool:
        return self.encoded == b"[]"

    def decode_blocks(self) -> list[ContentBlock]:
        return [
            msgspec.convert(block, _BLOCK_TYPES[block["type"]])
            if block["type"] in _BLOCK_TYPES
            else OpaqueBlock(block.get("text") or block.get("thinking") or "")
            for block in msgspec.json.decode(self.encoded)
        ]

    def get_text(self) -> str:
        """Return the text blocks, joined by newlines."""
        return "\n".join(block.text for block in self.decode_blocks() if isinstance(block, TextBlock))

    def get_narration(self) -> str:
        """Return the text blocks and the readable thinking, which has the model's progress notes."""
        texts = (block.text for block in self.decode_blocks() if isinstance(block, TextBlock | OpaqueBlock))
        return "\n".join(filter(str.strip, texts))

    def get_tool_calls(self) -> list[ToolCall]:
        return [block for block in self.decode_blocks() if isinstance(block, ToolCall)]

    def get_tool_results(self) -> list[ToolResult]:
        return [block for block in self.decode_blocks() if isinstance(block, ToolResult)]

    def remove_thinking(self) -> Content:
        """Return a copy without the thinking blocks."""
        blocks = msgspec.json.decode(self.encoded)
        return Content(
            msgspec.json.encode([block for block in blocks if block["type"] not in THINKING_BLOCK_TYPES])
        )


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with U+FFFD, because UTF-8 cannot encode it and the API rejects it."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
