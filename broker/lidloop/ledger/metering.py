"""The usage to charge for one request: the server's report where it is plausible, or else an upper bound."""

from collections.abc import Callable

from msgspec.structs import replace

from lidloop.ledger.ledger import BillingContext
from lidloop.model.client import ModelClient
from lidloop.model.prices import Usage
from lidloop.model.request import MARGIN_TOKENS, ModelRequest
from lidloop.model.response import MAX_BYTES_PER_TOKEN, ModelResponse, UsageMeter

TOKEN_COUNT_TOLERANCE = 0.02  # the server's token count is approximate
_MAX_BYTES_PER_COUNTED_TOKEN = 32  # a lower count is a placeholder
# A refusal in one of these categories is not billed if it precedes all output.
_FREE_REFUSAL_CATEGORIES = (None, "cyber", "cryptanalysis", "general_harms")


class MeteredRequest:
    """Sends one request. `get_charge` is valid however `send_request` ends."""

    def __init__(
        self,
        client: ModelClient,
        request: ModelRequest,
        billing: BillingContext,
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        self.meter = UsageMeter(on_start)
        self._client = client
        self._request = request
        self._billing = billing
        prompt = request.prompt
        self._min_prompt_tokens = max(prompt.byte_count // MAX_BYTES_PER_TOKEN, 1)
        self._max_prompt_tokens = prompt.max_token_count
        self._is_free = False

    async def send_request(self) -> ModelResponse:
        response = await self._client.stream_response(self._request, self.meter)
        if self.meter.reported_usage.prompt_tokens < self._min_prompt_tokens:
            await self._count_prompt_tokens()
        elif response.refusal and response.refusal.category in _FREE_REFUSAL_CATEGORIES:
            self._is_free = not (self.meter.reported_usage.output_tokens or self.meter.output_byte_count)
        return response

    def get_charge(self) -> tuple[Usage, bool]:
        """Return the usage to charge, and whether it is an estimate."""
        if self._is_free or not self.meter.may_be_billed:
            return Usage(), False
        usage = self.meter.get_usage(self._request.max_output_tokens)
        if usage.prompt_tokens < self._min_prompt_tokens:
            return self._billing.get_worst_case_usage(self._max_prompt_tokens, usage.output_tokens), True
        return usage, not self.meter.is_final or usage != self.meter.reported_usage

    def get_context_usage(self) -> Usage:
        """Return the size of the prompt and the response in later requests, which omit hidden output."""
        usage, _ = self.get_charge()
        if usage.output_tokens == self.meter.reported_usage.output_tokens:
            return usage
        return replace(
            usage, output_tokens=min(usage.output_tokens, self.meter.output_byte_count + MARGIN_TOKENS)
        )

    async def _count_prompt_tokens(self) -> None:
        """Check an implausible report against the server's token count, which also tightens the bound."""
        prompt = self._request.prompt
        token_count = None if prompt.partial_response else await self._client.count_tokens(prompt)
        if not token_count or token_count * _MAX_BYTES_PER_COUNTED_TOKEN < self._max_prompt_tokens:
            return
        if self.meter.reported_usage.prompt_tokens >= token_count * (1 - TOKEN_COUNT_TOLERANCE):
            self._min_prompt_tokens = 1
        self._max_prompt_tokens = min(self._max_prompt_tokens, int(token_count * (1 + TOKEN_COUNT_TOLERANCE)))
