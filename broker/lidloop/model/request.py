"""Model requests, and the append-only buffer from which they are built."""

from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, field

from lidloop.model.content import Content

MARGIN_TOKENS = 64  # allowance for the delimiters that a server inserts between messages
DEFAULT_EFFORT = "medium"


class Role(StrEnum):
    """The author of a turn. Tool results belong to the user's turn."""

    USER = "user"
    ASSISTANT = "assistant"


class RequestPurpose(StrEnum):
    """Why a request is sent. The value is stored with each charge."""

    STEP = "step"
    SUMMARY = "summary"
    DRAFT = "draft"
    REFRESH = "refresh"  # renews the prompt cache entry


class RequestPrefix(Struct, frozen=True):
    """The part of a request that precedes the turns.

    It is stored when a session starts and never changes: thinking blocks are signed against it, and the
    prompt cache is keyed by it.
    """

    model: str = field(name="model")
    system_prompt: str = field(name="system")
    tool_definitions: list[dict[str, Any]] = field(name="tools")
    effort: str | None = field(default=None, name="effort")
    uses_long_cache: bool = field(default=False, name="long_cache")
    streams_tool_input: bool = field(default=False, name="streams_tool_input")


class EffortChange(NamedTuple):
    """A new effort level for the responses after `offset`, which is the end of an encoded user turn."""

    offset: int
    effort: str


class PartialResponse(NamedTuple):
    """The complete blocks of a truncated response, and the server's `token` for generating the remainder."""

    content: Content
    token: str
    incomplete_size: int  # of the truncated block, which the server sends again and does not bill as output


class RequestEncoder(Protocol):
    """Encodes the parts of a request in one provider's format. The parts are concatenated in order."""

    def encode_prefix(self, prefix: RequestPrefix, *, use_cache: bool) -> bytes: ...

    def encode_turn(self, role: Role, content: Content, previous_role: Role | None) -> bytes:
        """Encode a turn. `previous_role` is None for the first turn, and may be equal to `role`."""


class Prompt(NamedTuple):
    """An encoded prefix and turns. Only the client whose encoder produced `parts` can interpret them.

    `max_token_count` is an upper bound: text that no server has counted is assumed to be one token per byte.
    """

    parts: tuple[bytes | bytearray, ...]
    max_token_count: int
    prefix: RequestPrefix
    effort_changes: tuple[EffortChange, ...] = ()
    partial_response: PartialResponse | None = None  # the response to continue

    @property
    def byte_count(self) -> int:
        return sum(map(len, self.parts))


class ModelRequest(NamedTuple):
    """One request for a response. `address`, `step` and `purpose` identify it to the server."""

    prompt: Prompt
    max_output_tokens: int
    address: str
    step: int
    purpose: RequestPurpose


class RequestBuffer:
    """A conversation in encoded form. Each turn is encoded once, so a step never re-encodes the history."""

    def __init__(self, encoder: RequestEncoder, prefix: RequestPrefix, *, use_cache: bool = True) -> None:
        self.last_role: Role | None = None
        self._encoder = encoder
        self._request_prefix = prefix
        self._effort_changes: list[EffortChange] = []
        self._prefix = encoder.encode_prefix(prefix, use_cache=use_cache)
        self._turns = bytearray()

    @property
    def prefix_byte_count(self) -> int:
        return len(self._prefix)

    @property
    def end_offset(self) -> int:
        """The size in bytes of the encoded turns."""
        return len(self._turns)

    def append_turn(self, role: Role, content: Content) -> None:
        self._turns += self._encoder.encode_turn(role, content, self.last_role)
        self.last_role = role

    def set_effort(self, effort: str | None) -> None:
        """Record the effort of the response that is appended next. None leaves it unchanged."""
        self._effort_changes = self._list_effort_changes(effort)

    def build_prompt(self, max_token_count: int, effort: str | None = None) -> Prompt:
        """Return the whole conversation without copying it. Send it before the next `append_turn`."""
        parts, changes = (self._prefix, self._turns), tuple(self._list_effort_changes(effort))
        return Prompt(parts, max_token_count + MARGIN_TOKENS, self._request_prefix, changes)

    def build_earlier_prompt(self, end_offset: int, max_token_count: int) -> Prompt:
        """Return the prompt of the response that starts at `end_offset`."""
        parts = (self._prefix, self._turns[:end_offset])
        changes = tuple(change for change in self._effort_changes if change.offset <= end_offset)
        return Prompt(parts, max_token_count + MARGIN_TOKENS, self._request_prefix, changes)

    def build_question_prompt(self, question: str, end_offset: int, max_token_count: int) -> Prompt:
        """Return the turns before `end_offset`, followed by `question`.

        `end_offset` is 0 or the end of a user turn. `max_token_count` bounds the prompt up to that offset.
        """
        previous_role = Role.USER if end_offset else None
        turn = self._encoder.encode_turn(Role.USER, Content.from_text(question), previous_role)
        prompt = self.build_earlier_prompt(end_offset, max_token_count + len(turn))
        changes = tuple(
            change._replace(offset=end_offset + len(turn)) if change.offset == end_offset else change
            for change in prompt.effort_changes
        )
        return prompt._replace(parts=(*prompt.parts, turn), effort_changes=changes)

    def build_standalone_prompt(self, question: str) -> Prompt:
        """Return the prefix followed by `question` alone."""
        return self.build_question_prompt(question, 0, self.prefix_byte_count)

    def _list_effort_changes(self, next_effort: str | None) -> list[EffortChange]:
        changes = self._effort_changes
        if next_effort is None or (changes and changes[-1].effort == next_effort):
            return changes
        return [*changes, EffortChange(self.end_offset, next_effort)]
