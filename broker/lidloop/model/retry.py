"""Delays between attempts of a model request."""

import asyncio
import random
from contextlib import suppress

from lidloop.model.errors import ModelConnectionError, TransientModelError
from lidloop.utils.deadline import Deadline
from lidloop.utils.tasks import CancelSignal, ScopeCancelledError

MAX_BACKOFF_SECONDS = 30
MAX_OFFLINE_BACKOFF_SECONDS = 10
MAX_CHARGED_BACKOFF_SECONDS = 1800  # each attempt of a stream that keeps breaking is billed
# The attempts after which an `UnexpectedPeerError` is permanent. Settings that have worked get about half an
# hour, because the likely cause is then a captive portal.
MAX_UNEXPECTED_ATTEMPTS = 3
MAX_UNEXPECTED_ATTEMPTS_AFTER_SUCCESS = 75


class RetryScheduler:
    """The rate limit and backoff that all sessions of one client share. A system wake ends every delay."""

    def __init__(self) -> None:
        self.wake_count = 0
        self.max_unexpected_attempts = MAX_UNEXPECTED_ATTEMPTS
        self._wake_signal = CancelSignal()
        self._rate_limit_deadline = Deadline(0)

    @property
    def is_rate_limited(self) -> bool:
        return self._rate_limit_deadline.remaining_seconds > 0

    def record_rate_limit(self, retry_after_seconds: float) -> None:
        self._rate_limit_deadline = Deadline(
            max(self._rate_limit_deadline.remaining_seconds, retry_after_seconds)
        )

    def record_success(self) -> None:
        self.max_unexpected_attempts = MAX_UNEXPECTED_ATTEMPTS_AFTER_SUCCESS

    def handle_system_wake(self) -> None:
        self.wake_count += 1
        self._wake_signal.cancel()

    async def wait_before_retry(
        self, error: TransientModelError, failure_count: int, *, was_charged: bool
    ) -> None:
        """Wait until the rate limit expires or, if there is none, for an exponential backoff with jitter."""
        max_seconds: float = MAX_CHARGED_BACKOFF_SECONDS if was_charged else MAX_BACKOFF_SECONDS
        if isinstance(error, ModelConnectionError):  # poll each second at first: Wi-Fi usually returns soon
            max_seconds = min(max(failure_count / 60, 1), MAX_OFFLINE_BACKOFF_SECONDS)
        delay_seconds = min(0.1 * 2 ** min(failure_count, 16), max_seconds) * random.uniform(0.75, 1)
        if self.is_rate_limited:
            delay_seconds = self._rate_limit_deadline.remaining_seconds
        with suppress(ScopeCancelledError):
            async with self._wake_signal.open_scope():
                await asyncio.sleep(delay_seconds)
