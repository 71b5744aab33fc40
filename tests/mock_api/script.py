"""The answers that a script can give, and functions that combine scripts.

A script is a function from a request to an answer. It runs on the request's own thread, so it may block.

    route_by_session({
        "solo": [call_tool("Bash", command="ls"), call_tool("Finish", status="done", summary="Done")],
        "verifier-*": report_verdicts,
    })
"""

import itertools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

from tests.mock_api.request import MockRequest
from tests.mock_api.schema import Text, Thinking, ToolUse, Usage, get_content_text

StreamFault = Literal["error", "cut", "silent", "early_end", "bad_json", "bad_utf8", "bad_input"]


@dataclass(frozen=True)
class MockResponse:
    """A model response. The server adds call ids and signatures, and truncates it at `max_tokens`."""

    blocks: tuple[Text | Thinking | ToolUse, ...] = ()
    stop: str | None = None  # by default "tool_use" if there is a call, else "end_turn"
    hidden_tokens: int = 0  # output that is billed but not sent, like hidden thinking
    progress_note: str = ""  # a thinking block that is blank unless the request asks to display it
    prompt_usage: Usage | None = None  # reported instead of the computed usage
    seconds_per_token: float = 0
    stream_fault: StreamFault | None = None
    events_before_fault: int = 0  # counted after `message_start`, or from the end if negative

    def __add__(self, other: MockResponse) -> MockResponse:
        return replace(self, blocks=self.blocks + other.blocks)

    def with_options(self, **changes: Any) -> MockResponse:
        return replace(self, **changes)


@dataclass(frozen=True)
class MockHttpError:
    """An HTTP error with the API's error body."""

    status: int
    message: str = "Scripted error"
    retry_after: float | None = None
    error_code: str | None = None
    location: str | None = None


@dataclass(frozen=True)
class MockOutage:
    """A network fault: the connection stays idle or closes, or a 200 response is empty or a login page."""

    kind: Literal["silent", "cut", "empty", "portal"]


MockAnswer = MockResponse | MockHttpError | MockOutage
Script = Callable[[MockRequest], MockAnswer]
type ScriptEntry = MockAnswer | Script | Sequence[ScriptEntry]
"""A sequence holds one entry for each step of a session. Its last entry is repeated."""


def emit_text(text: str) -> MockResponse:
    return MockResponse((Text(text),))


def emit_thinking(text: str = "") -> MockResponse:
    return MockResponse((Thinking(text, ""),))


def call_tool(tool: str, /, **arguments: Any) -> MockResponse:
    return MockResponse((ToolUse("", tool, arguments),))


def resolve_entry(entry: ScriptEntry, request: MockRequest) -> MockAnswer:
    if isinstance(entry, Sequence):
        return resolve_entry(entry[min(request.step, len(entry) - 1)], request)
    return entry(request) if callable(entry) else entry


def route_by_session(entries: Mapping[str, ScriptEntry], summary: ScriptEntry | None = None) -> Script:
    """Use the first entry whose pattern matches the session's name, and `summary` for summaries."""

    def script(request: MockRequest) -> MockAnswer:
        if request.purpose == "summary":
            return resolve_entry(summary or emit_text("The work goes on."), request)
        for pattern, entry in entries.items():
            if fnmatchcase(request.session, pattern):
                return resolve_entry(entry, request)
        raise LookupError(f"The script has no entry for the session {request.session!r}")

    return script


def vary_by_attempt(*entries: ScriptEntry) -> Script:
    """Use the next entry for each request, including retries. The last entry is repeated."""
    attempt_counter = itertools.count()
    return lambda request: resolve_entry(entries[min(next(attempt_counter), len(entries) - 1)], request)


def block_until(event: threading.Event, entry: ScriptEntry) -> Script:
    def script(request: MockRequest) -> MockAnswer:
        event.wait()
        return resolve_entry(entry, request)

    return script


def get_item_ids(request: MockRequest) -> list[str]:
    """Return the ids of the items that a verifier is asked to judge."""
    first_message = get_content_text(request.messages[0].content)
    return re.findall(
        r"(?m)^- (task|outcome|(?:constraint|criterion|correction|test-change)-\d+):", first_message
    )


def report_verdicts(request: MockRequest, **verdicts: str) -> MockResponse:
    """Return a Report call that passes every item except those in `verdicts`, such as criterion_1="fail"."""
    items = [
        {
            "id": item_id,
            "verdict": verdicts.get(item_id.replace("-", "_"), "pass"),
            "evidence": f"I looked at {item_id}.",
        }
        for item_id in get_item_ids(request)
    ]
    return call_tool("Report", items=items)
