"""One attempt of a model request: reserve the budget, stream the response, and settle the charge."""

from collections.abc import Callable
from typing import NamedTuple

from lidloop.ledger.ledger import MIN_OUTPUT_TOKENS, BillingContext, Ledger, Reservation
from lidloop.ledger.metering import MeteredRequest
from lidloop.model.client import ModelClient
from lidloop.model.errors import AccountError, TransientModelError, UnexpectedPeerError
from lidloop.model.prices import Usage
from lidloop.model.request import ModelRequest, Prompt, RequestPurpose
from lidloop.model.response import ModelResponse, StopReason
from lidloop.store.database import Database


class ChargedResponse(NamedTuple):
    """A response and its size in the context. `is_cut_by_budget` means that it hit a reduced output limit."""

    response: ModelResponse
    usage: Usage
    is_cut_by_budget: bool


class ModelRequester:
    """Sends one session's requests within the goal's budget.

    `error_message` is the cause of the current retries, or empty. `on_error_change` is called when it is set
    or cleared.
    """

    def __init__(
        self,
        database: Database,
        client: ModelClient,
        ledger: Ledger,
        billing: BillingContext,
        address: str,
        on_error_change: Callable[[], None],
    ) -> None:
        self.client = client
        self.error_message = ""
        self._database = database
        self._ledger = ledger
        self._billing = billing
        self._address = address
        self._on_error_change = on_error_change
        self._min_output_tokens = MIN_OUTPUT_TOKENS
        self._failure_count = 0
        self._unexpected_count = 0
        self._seen_wake_count = client.retry_scheduler.wake_count

    async def send_request(
        self,
        purpose: RequestPurpose,
        step: int,
        prompt: Prompt,
        max_output_tokens: int,
        on_response: Callable[[ChargedResponse], None],
    ) -> None:
        """Send `prompt` once, and call `on_response` inside the transaction that stores the charge.

        After waiting for budget, a rate limit or a backoff, return without a response, so that the caller
        can update the prompt before it tries again.
        """
        if self.client.retry_scheduler.is_rate_limited:
            await self._wait_before_retry(TransientModelError("the rate limit has been reached"))
            return
        reservation = await self._ledger.reserve_budget(
            self._billing, purpose, prompt.max_token_count, max_output_tokens, self._min_output_tokens
        )
        if reservation is None:
            return
        reserved_tokens = reservation.max_usage.output_tokens
        request = ModelRequest(prompt, reserved_tokens, self._address, step, purpose)
        metered = MeteredRequest(self.client, request, self._billing, self._clear_error)
        try:
            response = await metered.send_request()
        except BaseException as error:
            self._settle(reservation, metered)
            if not isinstance(error, TransientModelError):
                raise
            await self._wait_before_retry(error, was_charged=metered.meter.may_be_billed)
            return
        self._failure_count = self._unexpected_count = 0
        self.client.retry_scheduler.record_success()
        is_cut_by_budget = (
            response.stop_reason is StopReason.MAX_TOKENS and reserved_tokens < max_output_tokens
        )
        # A retry with a similar output limit would be cut off again, and would only add cost.
        self._min_output_tokens = reserved_tokens * 2 if is_cut_by_budget else MIN_OUTPUT_TOKENS
        with self._database.transaction():
            self._settle(reservation, metered)
            on_response(ChargedResponse(response, metered.get_context_usage(), is_cut_by_budget))

    def _settle(self, reservation: Reservation, metered: MeteredRequest) -> None:
        usage, is_estimate = metered.get_charge()
        self._ledger.settle_reservation(reservation, usage, is_estimate=is_estimate)

    async def _wait_before_retry(self, error: TransientModelError, *, was_charged: bool = False) -> None:
        scheduler = self.client.retry_scheduler
        has_woken = self._seen_wake_count != scheduler.wake_count
        self._seen_wake_count = scheduler.wake_count
        self._failure_count = 0 if has_woken else self._failure_count + 1
        self._unexpected_count = self._unexpected_count + 1 if isinstance(error, UnexpectedPeerError) else 0
        if (
            isinstance(error, UnexpectedPeerError)
            and self._unexpected_count >= scheduler.max_unexpected_attempts
        ):
            raise AccountError(str(error), error.remedy) from error
        self.error_message = str(error)
        self._on_error_change()
        await scheduler.wait_before_retry(error, self._failure_count, was_charged=was_charged)

    def _clear_error(self) -> None:
        if self.error_message:
            self.error_message = ""
            self._on_error_change()
