"""Keeps a session's prompt cache entry from expiring during a long command or a bounded wait."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from lidloop.ledger.daily import DailyLimitError
from lidloop.ledger.ledger import BillingContext, BudgetExceededError
from lidloop.model.errors import ModelError
from lidloop.model.prices import Usage
from lidloop.model.request import RequestPurpose
from lidloop.session.requester import ChargedResponse, ModelRequester
from lidloop.session.transcript import Transcript

SHORT_TTL_SECONDS = 300
LONG_TTL_SECONDS = 3600
REFRESH_MARGIN_SECONDS = 30
REFRESH_OUTPUT_TOKENS = 1  # the API accepts 0 only without streaming, and gateways may not accept it at all

logger = logging.getLogger(__name__)


class _CacheEntry(NamedTuple):
    """The prompt of the last answered request. `used_at` is wall-clock time, which advances during sleep."""

    usage: Usage
    used_at: float
    refresh_count: int = 0


class CacheRefresher:
    """Resends the last prompt shortly before its cache entry expires, while that is cheaper than a miss.

    `get_wait_seconds` is given the time since the last step. It returns the minimum time until the next
    step, or `math.inf` if the wait is open-ended.
    """

    def __init__(
        self,
        transcript: Transcript,
        requester: ModelRequester,
        billing: BillingContext,
        get_wait_seconds: Callable[[float], float],
    ) -> None:
        self._transcript = transcript
        self._requester = requester
        self._billing = billing
        self._get_wait_seconds = get_wait_seconds
        self._ttl_seconds = LONG_TTL_SECONDS if billing.uses_long_cache else SHORT_TTL_SECONDS
        self._interval_seconds = self._ttl_seconds - REFRESH_MARGIN_SECONDS
        self._requested_at = 0.0
        self._entry: _CacheEntry | None = None
        self._entry_event = asyncio.Event()

    def record_request(self) -> None:
        """Record the start of a step's request, from which the server counts the entry's lifetime."""
        self._entry, self._requested_at = None, time.time()

    def record_response(self, usage: Usage) -> None:
        if usage.prompt_tokens > usage.input_tokens:  # otherwise the server cached nothing
            self._entry = _CacheEntry(usage, self._requested_at)
            self._entry_event.set()

    async def run(self) -> None:
        """Send refreshes until cancelled. Between them, a step costs this task no time."""
        while True:
            if (entry := self._entry) is None:
                self._entry_event.clear()
                await self._entry_event.wait()
            elif (delay := entry.used_at + self._interval_seconds - time.time()) > 0:
                await asyncio.sleep(min(delay, self._interval_seconds))
            elif self._is_refresh_economical(entry):
                await self._refresh_entry(entry)
            else:
                self._entry = None

    def _is_refresh_economical(self, entry: _CacheEntry) -> bool:
        """Whether the entry still exists, and the refreshes of this wait cost less than one miss."""
        now = time.time()
        wait_seconds = self._get_wait_seconds(now - self._requested_at)
        if now >= entry.used_at + self._ttl_seconds or math.isinf(wait_seconds):
            return False
        model, token_count = self._billing.model, entry.usage.prompt_tokens
        read_cost = model.calculate_cost(Usage(cache_read_tokens=token_count))
        miss_cost = model.calculate_cost(self._billing.get_worst_case_usage(token_count, 0)) - read_cost
        refresh_count = entry.refresh_count + 1 + int(wait_seconds // self._interval_seconds)
        return refresh_count * read_cost < miss_cost

    async def _refresh_entry(self, entry: _CacheEntry) -> None:
        """Make one attempt. If it fails or misses the cache, the entry gets no other."""
        started_at, self._entry = time.time(), None
        requested_at = self._requested_at

        def renew_entry(charged: ChargedResponse) -> None:
            if charged.usage.cache_read_tokens and self._requested_at == requested_at:
                self._entry = _CacheEntry(entry.usage, started_at, entry.refresh_count + 1)

        if (prompt := self._transcript.build_last_prompt()) is None:
            return
        step = self._transcript.step_count
        try:
            await self._requester.send_request(
                RequestPurpose.REFRESH, step, prompt, REFRESH_OUTPUT_TOKENS, renew_entry
            )
        except (
            ModelError,
            BudgetExceededError,
            DailyLimitError,
        ) as error:
            logger.info("The cache of %s was not refreshed: %s", self._transcript.archive.session, error)
