"""Another agent's connection to the peers socket, which survives broker restarts."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths, supervisor
from lidloop.protocol.async_client import AsyncClient
from lidloop.protocol.client import CONNECT_TIMEOUT_SECONDS, BrokerUnavailableError
from lidloop.protocol.frames import Request
from lidloop.protocol.peers import Join, Receive, Unread
from lidloop.protocol.records import Message

MAX_BATCH_CHARACTERS = 40_000  # agents truncate a longer tool result
STARTUP_POLL_INTERVAL_SECONDS = 0.2


class PeerSession:
    """Holds a peer name and reads its messages. With `allow_suffix`, a name in use gets a numeric suffix."""

    def __init__(self, name: str, description: str, allow_suffix: bool) -> None:
        self.name = name
        self._description = description
        self._allow_suffix = allow_suffix
        self._client: AsyncClient | None = None
        self._join_error: LidloopError | None = None
        self._changed = asyncio.Event()
        self._batch_lock = asyncio.Lock()
        self._prefetched: list[Message] = []  # a copy of the oldest unread messages; may span many batches
        self._next_batch: list[Message] = []  # may already be acknowledged, so this can be the only copy
        self._reader_count = 0
        self._newest_id = self._last_read_id = self._last_announced_id = 0

    @property
    def has_unread_messages(self) -> bool:
        return self._newest_id > self._last_read_id

    async def run(self) -> None:
        """Hold the name and track new messages. It never starts a broker, which would undo `broker stop`."""
        while True:
            try:
                with closing(AsyncClient(paths.peers_endpoint())) as client:
                    self.name = await client.call(Join(self.name, self._description, self._allow_suffix))
                    self._client = client
                    self._prefetched = []  # the broker may have assigned a different name
                    self._newest_id = self._last_read_id = self._last_announced_id = 0
                    while True:
                        self._notify_waiters()
                        self._newest_id = await client.call(Unread(self.name, self._newest_id))
            except BrokerUnavailableError:
                pass
            except LidloopError as error:
                self._join_error = error
                self._notify_waiters()
                await self._wait_until(lambda: not self._join_error)

    async def send_request[R](self, build_request: Callable[[str], Request[R]]) -> R:
        """Send the request that `build_request` returns for the peer name that the broker assigned."""
        await asyncio.to_thread(supervisor.start_broker)
        while True:
            client = await self._wait_for_client()
            request = build_request(self.name)
            try:
                return await client.call(request)
            except BrokerUnavailableError:
                if not request.idempotent:
                    raise

    async def read_messages(self, timeout_seconds: float) -> list[Message]:
        """Return the oldest unread messages, or [] after `timeout_seconds`. Cancellation loses none."""
        deadline = asyncio.get_running_loop().time() + timeout_seconds
        self._reader_count += 1
        try:
            with suppress(TimeoutError):
                while not (messages := await self._take_batch()):
                    async with asyncio.timeout_at(deadline):
                        await self._wait_until(lambda: self._next_batch or self.has_unread_messages)
            return messages
        finally:
            self._reader_count -= 1
            self._notify_waiters()

    def requeue_messages(self, messages: list[Message]) -> None:
        self._next_batch[:0] = messages
        self._notify_waiters()

    async def wait_for_new_message(self) -> None:
        """Return once for each arrival of messages that no pending `read_messages` will take."""
        await self._wait_until(
            lambda: (
                not self._reader_count and self._newest_id > max(self._last_read_id, self._last_announced_id)
            )
        )
        self._last_announced_id = self._newest_id

    async def _take_batch(self) -> list[Message]:
        async with self._batch_lock:
            if not self._next_batch:
                newest_id = self._newest_id
                messages = self._prefetched or await self.send_request(Receive)
                batch_size = _get_batch_size(messages)
                self._next_batch += messages[:batch_size]
                self._prefetched = messages[batch_size:]
                if not self._next_batch:
                    self._last_read_id = newest_id  # removing a goal deletes the messages that it sent
                    return []
            last_id = self._next_batch[-1].id
            await self.send_request(lambda name: Receive(name, acknowledge=last_id, limit=0))
            self._last_read_id = max(self._last_read_id, last_id)
            batch, self._next_batch = self._next_batch, []
            return batch

    async def _wait_for_client(self) -> AsyncClient:
        self._join_error = None  # makes `run` try to join again
        self._notify_waiters()
        deadline = asyncio.get_running_loop().time() + CONNECT_TIMEOUT_SECONDS
        while not (client := self._get_open_client()):
            if error := self._join_error or supervisor.get_startup_error():
                raise error
            if asyncio.get_running_loop().time() >= deadline:
                raise BrokerUnavailableError(
                    f"The broker did not respond in {CONNECT_TIMEOUT_SECONDS} s.",
                    code=ErrorCode.BROKER_UNAVAILABLE,
                    remedy="Run `lidloop doctor`.",
                )
            with suppress(TimeoutError):
                async with asyncio.timeout(STARTUP_POLL_INTERVAL_SECONDS):
                    await self._changed.wait()
        return client

    def _get_open_client(self) -> AsyncClient | None:
        return self._client if self._client and not self._client.is_closed else None

    async def _wait_until(self, predicate: Callable[[], object]) -> None:
        while not predicate():
            await self._changed.wait()

    def _notify_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()


def _get_batch_size(messages: list[Message]) -> int:
    """The number of leading `messages` that fit in `MAX_BATCH_CHARACTERS`. The first always counts."""
    character_count = 0
    for index, message in enumerate(messages):
        character_count += len(message.text)
        if index and character_count > MAX_BATCH_CHARACTERS:
            return index
    return len(messages)
