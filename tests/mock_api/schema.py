"""The JSON of the Messages API. Decoding rejects unknown fields, as the API does."""

from typing import Any, Literal

from msgspec import Raw, Struct


class RequestValidationError(Exception):
    """The API would reject this request."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class StrictStruct(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A struct that rejects unknown fields."""


class CacheControl(StrictStruct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class Text(StrictStruct, tag="text"):
    text: str
    citations: list[Any] | None = None
    cache_control: CacheControl | None = None


class Image(StrictStruct, tag="image"):
    source: dict[str, Any]
    cache_control: CacheControl | None = None


class Thinking(StrictStruct, tag="thinking"):
    thinking: str
    signature: str


class ToolUse(StrictStruct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    cache_control: CacheControl | None = None


class ToolResult(StrictStruct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | Image] = ""
    is_error: bool = False
    cache_control: CacheControl | None = None

    @property
    def text(self) -> str:
        return get_content_text(self.content)


Block = Text | Image | Thinking | ToolUse | ToolResult


class Message(StrictStruct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]
    output_config: dict[str, Any] | None = None

    @property
    def blocks(self) -> list[Block]:
        return [Text(self.content)] if isinstance(self.content, str) else self.content


class Tool(StrictStruct):
    name: str
    type: str | None = None
    description: str = ""
    input_schema: dict[str, Any] = {}
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool | None = None
    cache_control: CacheControl | None = None


class RequestBody(StrictStruct):
    """A request body. `system`, `tools` and the messages stay encoded, so repeated ones are not decoded."""

    model: str
    messages: list[Raw]
    max_tokens: int | None = None
    system: Raw = Raw(b"[]")
    tools: Raw = Raw(b"[]")
    stream: bool = False
    cache_control: CacheControl | None = None
    thinking: dict[str, Any] = {}
    tool_choice: dict[str, Any] = {}
    output_config: dict[str, Any] = {}
    resumption: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    context_management: dict[str, Any] | None = None
    stop_sequences: list[str] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


class Usage(Struct, frozen=True):
    """Billed token counts, computed independently of the product's accounting."""

    input: int = 0
    cache_write: int = 0  # with the five-minute TTL
    cache_write_1h: int = 0
    cache_read: int = 0
    output: int = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_write + self.cache_write_1h + self.cache_read

    @property
    def tokens(self) -> int:
        """The tokens that count toward a goal's token budget."""
        return self.prompt - self.cache_read + self.output

    def __add__(self, other: Usage) -> Usage:
        return Usage(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))


def get_content_text(content: str | list[Text | Image] | list[Block]) -> str:
    """Return the text of a message or a tool result."""
    if isinstance(content, str):
        return content
    return "\n".join(block.text for block in content if isinstance(block, Text | ToolResult))
