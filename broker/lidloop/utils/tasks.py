"""Asyncio helpers: a set of background tasks, and scopes that another task can cancel."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any


class BackgroundTasks:
    """A set of strong references to unawaited tasks, which the event loop references only weakly."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, coroutine: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel(self) -> None:
        """Cancel every task except the calling one."""
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()

    async def wait(self) -> None:
        """Wait for every current task to finish, ignoring its exception."""
        await asyncio.gather(*self._tasks, return_exceptions=True)


class ScopeCancelledError(Exception):
    """Raised from a scope that `CancelSignal.cancel` ended."""


class CancelSignal:
    """A source of scopes that are cancelled together, without cancelling the tasks that opened them."""

    def __init__(self) -> None:
        self._timeouts: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def open_scope(self) -> AsyncIterator[None]:
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self._timeouts.add(timeout)
                try:
                    yield
                finally:
                    self._timeouts.discard(timeout)
        except TimeoutError:
            if timeout.expired():
                raise ScopeCancelledError from None
            raise

    def cancel(self) -> None:
        """Raise `ScopeCancelledError` in every open scope."""
        while self._timeouts:
            self._timeouts.pop().reschedule(0)
