"""Polling for conditions that emit no event, such as a D-Bus name or a process exit."""

import asyncio
import inspect
import time

TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.02


def wait_until(predicate):
    """Poll `predicate` until it returns a true value, and return that value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := predicate()):
        assert time.monotonic() < deadline, (
            f"Still false after {TIMEOUT_SECONDS} s: {_format_predicate(predicate)}"
        )
        time.sleep(_POLL_INTERVAL_SECONDS)
    return value


async def wait_until_async(predicate):
    """Run `wait_until` without blocking the event loop."""
    return await asyncio.to_thread(wait_until, predicate)


def _format_predicate(predicate):
    return inspect.getsource(predicate).strip() if inspect.isfunction(predicate) else repr(predicate)
