"""Model responses, and the usage of a stream that may end before its response does."""

import os
import time
from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from lidloop.model.content import Content
from lidloop.model.prices import Usage
from lidloop.model.request import PartialResponse

BYTES_PER_TOKEN = 3  # a conservative estimate, for text that no server has counted
MAX_BYTES_PER_TOKEN = 12  # a report of fewer tokens than this implies is not plausible
# Thinking may be hidden, so the only bound on unreported output is the time that the server had.
MAX_OUTPUT_TOKENS_PER_SECOND = float(os.environ.get("LIDLOOP_MAX_OUTPUT_RATE", 500))


class StopReason(Enum):
    """Why the model stopped generating."""

    END_TURN = auto()
    TOOL_USE = auto()
    PAUSE_TURN = auto()
    MAX_TOKENS = auto()
    CONTEXT_WINDOW_EXCEEDED = auto()
    REFUSAL = auto()
    INVALID_TOOL_ARGUMENTS = auto()
    UNKNOWN = auto()

    @property
    def has_content(self) -> bool:
        """Whether the response is complete, so that its content may be stored and its calls run."""
        return self in (StopReason.END_TURN, StopReason.TOOL_USE, StopReason.PAUSE_TURN)


class Refusal(Struct, frozen=True):
    """The server's reason for `StopReason.REFUSAL`."""

    category: str | None = None
    explanation: str | None = None


class ModelResponse(Struct, frozen=True):
    """The outcome of a request. `content` is empty unless `stop_reason.has_content`."""

    stop_reason: StopReason
    content: Content = Content()
    refusal: Refusal | None = None
    partial_response: PartialResponse | None = None  # set if the server can continue a truncated response


class UsageMeter:
    """Tracks the usage of one stream. The caller owns it, so it survives an error or a cancellation.

    Create it when the request is sent. `on_start` is called when the server begins to respond.
    """

    def __init__(self, on_start: Callable[[], None] = lambda: None) -> None:
        self.has_started = False
        self.may_be_billed = True
        self.is_final = False
        self.reported_usage = Usage()
        self.output_byte_count = 0
        self._on_start = on_start
        self._sent_at = time.monotonic(), time.time()

    def record_attempt(self) -> None:
        """Record that the request is being sent, possibly again after a rejection."""
        self.may_be_billed = True

    def record_rejection(self) -> None:
        """Record that the request reached no model, unless its response has started."""
        self.may_be_billed = self.has_started

    def record_start(self, usage: Usage) -> None:
        self.has_started = True
        self.reported_usage = usage
        self._on_start()

    def record_event(self, output_size: int = 0) -> None:
        """Record a stream event that carried `output_size` bytes of output."""
        self.output_byte_count += output_size

    def record_usage(self, usage: Usage, *, is_final: bool) -> None:
        """Record the server's cumulative counts. `is_final` means that they include all output."""
        self.reported_usage = usage
        self.is_final = is_final

    def get_usage(self, max_output_tokens: int) -> Usage:
        """Return the reported usage. Output that is not plausibly reported is the most that was possible."""
        usage, byte_count = self.reported_usage, self.output_byte_count
        # Servers that count nothing send 0 or 1.
        min_tokens = max(byte_count // MAX_BYTES_PER_TOKEN, 2) if byte_count > MAX_BYTES_PER_TOKEN else 0
        if self.is_final and usage.prompt_tokens > 1 and usage.output_tokens >= min_tokens:
            return usage
        # The server continues while this computer sleeps, which only the wall clock counts.
        elapsed_seconds = max(time.monotonic() - self._sent_at[0], time.time() - self._sent_at[1])
        max_tokens = min(byte_count + int(elapsed_seconds * MAX_OUTPUT_TOKENS_PER_SECOND), max_output_tokens)
        return replace(usage, output_tokens=max(usage.output_tokens, max_tokens))
