"""The input of a script."""

import threading
from dataclasses import dataclass, field
from functools import cached_property

from tests.mock_api.schema import Message, RequestBody, Text, ToolResult, ToolUse, Usage, get_content_text


@dataclass(eq=False, kw_only=True)
class MockRequest:
    """A validated request. `text in request` searches everything that the model is given."""

    goal: str
    session: str  # such as "solo", "t1" or "verifier-2"; empty for another program
    step: int  # the number of earlier responses in this session; unchanged on a retry
    purpose: str  # "step", "summary", "draft" or "refresh"
    body: RequestBody = field(repr=False)
    headers: dict[str, str] = field(repr=False)  # with names in lower case
    system: str = field(repr=False)
    tools: list[str] = field(repr=False)
    messages: list[Message] = field(repr=False)
    tokens: int  # the size of the prompt
    received_at: float  # the arrival time, from time.monotonic
    answered_at: float | None = None  # when the end of the response was sent
    usage: Usage = field(default_factory=Usage)  # what has been billed for it
    finished: threading.Event = field(default_factory=threading.Event, repr=False)  # answered or dropped

    @cached_property
    def text(self) -> str:
        """The system prompt, the messages and the tool results."""
        return "\n".join([self.system, *(get_content_text(message.content) for message in self.messages)])

    def __contains__(self, text: str) -> bool:
        return text in self.text

    @property
    def effort(self) -> str | None:
        """The effort level of the response. A system message's level starts at user text."""
        effort = pending_effort = self.body.output_config.get("effort")
        has_new_text = False
        for message in self.messages:
            if message.role == "system":
                pending_effort = (message.output_config or {}).get("effort", pending_effort)
            else:
                has_new_text = message.role == "user" and any(
                    isinstance(block, Text) for block in message.blocks
                )
            effort = pending_effort if has_new_text else effort
        return effort

    @property
    def latest_text(self) -> str:
        """All text since the previous response."""
        return "\n".join(get_content_text(message.content) for message in self._latest_messages)

    @property
    def latest_user_text(self) -> str:
        """The text since the previous response, without tool results."""
        blocks = (block for message in self._latest_messages for block in message.blocks)
        return "\n".join(block.text for block in blocks if isinstance(block, Text))

    @property
    def results(self) -> list[ToolResult]:
        """The results of the previous response's calls."""
        blocks = (block for message in self._latest_messages for block in message.blocks)
        return [block for block in blocks if isinstance(block, ToolResult)]

    @property
    def result(self) -> ToolResult:
        return self.results[-1]

    def get_tool_calls(self, tool: str) -> list[tuple[ToolUse, ToolResult]]:
        """Return each call of `tool` that is still in the context, with its result."""
        blocks = [block for message in self.messages for block in message.blocks]
        results = {block.tool_use_id: block for block in blocks if isinstance(block, ToolResult)}
        return [
            (block, results[block.id])
            for block in blocks
            if isinstance(block, ToolUse) and block.name == tool
        ]

    @property
    def _latest_messages(self) -> list[Message]:
        start = len(self.messages)
        while start and self.messages[start - 1].role != "assistant":
            start -= 1
        return self.messages[start:]
