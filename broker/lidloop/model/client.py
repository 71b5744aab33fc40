"""The interface between sessions and a model provider."""

from typing import NamedTuple, Protocol

from lidloop.model.prices import ModelInfo
from lidloop.model.request import ModelRequest, Prompt, RequestEncoder
from lidloop.model.response import ModelResponse, UsageMeter
from lidloop.model.retry import RetryScheduler

DEFAULT_MAX_OUTPUT_TOKENS = 64_000


class ModelLimits(NamedTuple):
    """A model's limits on one server. `context_tokens` is None if it is unknown."""

    context_tokens: int | None
    max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS
    has_capabilities: bool = False  # whether the server lists the model and its features, as the API does
    supports_effort: bool = False


class ModelClient(Protocol):
    """A connection to one model server, shared by every session that uses it.

    A failure of the server or the network raises a `ModelError`. Any other exception is a bug, and callers
    do not retry it.
    """

    @property
    def encoder(self) -> RequestEncoder:
        """The encoder for every prompt that is passed to this client."""

    @property
    def retry_scheduler(self) -> RetryScheduler: ...

    async def stream_response(self, request: ModelRequest, meter: UsageMeter) -> ModelResponse:
        """Send `request` once, and record its usage in `meter` as the response arrives."""

    async def count_tokens(self, prompt: Prompt) -> int | None:
        """Return the size of `prompt`, or None if the server does not report it."""

    async def get_limits(self, model: ModelInfo) -> ModelLimits:
        """Return the server's limits for `model`, or the listed ones if the server does not report them."""

    async def validate_credentials(self) -> None:
        """Raise `AccountError` if the server rejects the credentials."""

    def close_idle_connections(self) -> None:
        """Close the pooled connections as soon as no request is in flight. The client stays usable."""

    def handle_system_wake(self) -> None:
        """Fail the requests in flight, end retry delays, and discard the pooled connections."""
