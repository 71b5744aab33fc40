"""Suspension of an agent until a condition holds, without polling."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from lidloop.utils.deadline import Deadline

CLOCK_TOLERANCE_SECONDS = 1


class Waiter:
    """Suspends one agent, and calls `on_change` whenever the agent starts or stops waiting."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.is_suspended = False
        self.wake_at: float | None = None
        self._on_change = on_change
        self._wake_event = asyncio.Event()

    @property
    def is_waiting(self) -> bool:
        """Whether the agent is suspended and has not been notified since."""
        return self.is_suspended and not self._wake_event.is_set()

    def notify(self) -> bool:
        """Make `wait_until` evaluate its predicate again. Return whether the agent was waiting."""
        was_waiting = self.is_waiting
        self._wake_event.set()
        return was_waiting

    async def wait_until(self, predicate: Callable[[], object], deadline: float | None = None) -> None:
        """Wait until `predicate` is true or `deadline` has passed.

        `deadline` is wall-clock time, which keeps advancing while the system sleeps. A clock that is set
        back during the wait does not extend it.
        """
        timer = None if deadline is None else Deadline(deadline - time.time())
        while not predicate() and (timeout := timer.remaining_seconds if timer else None) != 0:
            self._wake_event.clear()
            self.is_suspended, self.wake_at = True, _calculate_wake_time(deadline, timeout)
            self._on_change()
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await self._wake_event.wait()
            finally:
                self.is_suspended, self.wake_at = False, None
                self._on_change()


def _calculate_wake_time(deadline: float | None, timeout: float | None) -> float | None:
    """Return `deadline` exactly, or the end of `timeout` if the wall clock was set back during the wait."""
    if deadline is None or timeout is None:
        return None
    wake_at = time.time() + timeout
    return wake_at if wake_at < deadline - CLOCK_TOLERANCE_SECONDS else deadline
