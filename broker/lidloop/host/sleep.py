"""Detects system sleep: from logind's signal on Linux, and everywhere from the drift between two clocks."""

import asyncio
import sys
import time
from collections.abc import Callable

from lidloop.host import dbus

CLOCK_POLL_INTERVAL_SECONDS = 0.5
MIN_SLEEP_SECONDS = 1.0


def get_suspended_seconds() -> float:
    """The total time that the system has been suspended since boot. Setting the wall clock has no effect."""
    if sys.platform == "linux":
        clock_with_sleep = time.CLOCK_BOOTTIME
    else:
        clock_with_sleep = time.CLOCK_MONOTONIC  # on macOS, time.monotonic() uses a different clock
    # In this order, a delay between the two readings can only make the result too small.
    return time.clock_gettime(clock_with_sleep) - time.monotonic()


class SleepMonitor:
    """Calls `on_wake` once after each sleep, with its duration in seconds."""

    def __init__(self, on_wake: Callable[[float], object]) -> None:
        self._on_wake = on_wake
        self._active = asyncio.Event()
        self._reported_seconds = get_suspended_seconds()
        self._is_sleep_announced = False

    def set_active(self, is_active: bool) -> None:
        """Turn clock polling on or off. It is off while no goal is active, so an idle broker has no timer."""
        if not is_active:
            self._active.clear()
        elif not self._active.is_set():
            self._reported_seconds = max(self._reported_seconds, get_suspended_seconds())
            self._active.set()

    async def run(self) -> None:
        async with dbus.connect_bus("SYSTEM") as system_bus:
            await system_bus.subscribe(dbus.LOGIND, "PrepareForSleep", self._handle_prepare_for_sleep)
            while await self._active.wait():
                await asyncio.sleep(CLOCK_POLL_INTERVAL_SECONDS)
                self._report_sleep()

    def _handle_prepare_for_sleep(self, is_suspending: bool) -> None:
        if is_suspending:
            self._is_sleep_announced = True
        else:
            # Even an aborted suspend has taken the network down.
            self._report_sleep(force=self._is_sleep_announced)

    def _report_sleep(self, force: bool = False) -> None:
        """Report the unreported sleep time if it is at least `MIN_SLEEP_SECONDS`, or if `force` is set."""
        sleep_seconds = max(get_suspended_seconds() - self._reported_seconds, 0)
        if force or sleep_seconds >= MIN_SLEEP_SECONDS:
            self._reported_seconds += sleep_seconds
            self._is_sleep_announced = False
            self._on_wake(sleep_seconds)
