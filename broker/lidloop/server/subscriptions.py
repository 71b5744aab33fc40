"""The readers of external peers' mailboxes, and their pending requests."""

import asyncio
from collections import defaultdict
from functools import partial
from itertools import count

from lidloop.errors import ErrorCode, LidloopError
from lidloop.messaging.external_peers import is_reserved_name
from lidloop.messaging.service import MessageService
from lidloop.protocol.peers import Join, Leave, Receive, Unread
from lidloop.protocol.records import Message
from lidloop.server.router import Connection
from lidloop.store.pages import take_page

MAX_RECEIVE_COUNT = 100
MAX_RECEIVE_SIZE = 4 * 1024 * 1024  # characters


class MailboxSubscriptions:
    """Gives each mailbox one reader, and completes `Receive` and `Unread` requests when messages arrive."""

    def __init__(self, messages: MessageService) -> None:
        self._messages = messages
        self._readers: dict[str, Connection] = {}
        # By mailbox name: the future of each request that is waiting.
        self._receives = defaultdict[str, dict[asyncio.Future[list[Message]], Receive]](dict)
        self._unread_waits = defaultdict[str, dict[asyncio.Future[int], Unread]](dict)

    def is_online(self, name: str) -> bool:
        return name in self._readers and self._readers[name].is_open()

    def join_mailbox(self, request: Join, connection: Connection) -> str:
        name = request.name
        if request.vary:
            candidates = (f"{request.name}-{number}" if number > 1 else request.name for number in count(1))
            name = next(
                candidate
                for candidate in candidates
                if not is_reserved_name(candidate) and self._is_available(candidate, connection)
            )
        self._claim_mailbox(name, connection, request.about)
        return name

    def receive_messages(
        self, request: Receive, connection: Connection
    ) -> list[Message] | asyncio.Future[list[Message]]:
        self._claim_mailbox(request.name, connection)
        if request.acknowledge:
            self._messages.acknowledge(request.name, request.acknowledge)
        messages = self._read_page(request)
        if messages or request.wait == 0 or request.limit <= 0:
            return messages
        future = _add_waiter(self._receives[request.name], request)
        if request.wait is not None:
            timer = future.get_loop().call_later(request.wait, _resolve_future, future, [])
            future.add_done_callback(lambda _: timer.cancel())
        return future

    def leave_mailbox(self, request: Leave, connection: Connection) -> None:
        self._claim_mailbox(request.name, connection)
        self._messages.acknowledge(request.name, request.acknowledge)
        for future in self._receives[request.name]:
            _resolve_future(future, [])
        del self._readers[request.name]

    def wait_for_unread(self, request: Unread, _: Connection) -> int | asyncio.Future[int]:
        self._subscribe(request.name)
        if (newest_id := self._messages.get_newest_unread_id(request.name)) > request.after:
            return newest_id
        return _add_waiter(self._unread_waits[request.name], request)

    def _is_available(self, name: str, connection: Connection) -> bool:
        return self._readers.get(name) == connection or not self.is_online(name)

    def _claim_mailbox(self, name: str, connection: Connection, about: str = "") -> None:
        if not self._is_available(name, connection):
            raise LidloopError(
                f"Another program is reading the messages of {name}.",
                code=ErrorCode.NAME_IN_USE,
                remedy="End that program, or choose another name.",
            )
        self._subscribe(name, about)
        self._readers[name] = connection

    def _subscribe(self, name: str, about: str = "") -> None:
        self._messages.external_peers.register(name, about)
        self._messages.set_listener(name, partial(self._complete_waiters, name))

    def _complete_waiters(self, name: str) -> bool:
        """Complete the requests that wait for a message to `name`. Return whether a `Receive` was one."""
        for id_future, unread in self._unread_waits[name].items():
            if (newest_id := self._messages.get_newest_unread_id(name)) > unread.after:
                _resolve_future(id_future, newest_id)
        is_delivered = False
        for future, receive in self._receives[name].items():
            if not future.done() and (messages := self._read_page(receive)):
                future.set_result(messages)
                is_delivered = True
        return is_delivered

    def _read_page(self, request: Receive) -> list[Message]:
        unread = self._messages.get_unread(request.name, min(max(request.limit, 0), MAX_RECEIVE_COUNT))
        return take_page(unread, lambda message: len(message.text), MAX_RECEIVE_SIZE)


def _add_waiter[R, Q](waiters: dict[asyncio.Future[R], Q], request: Q) -> asyncio.Future[R]:
    """Return a future that stays in `waiters` until it is resolved or cancelled."""
    future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
    waiters[future] = request
    future.add_done_callback(waiters.pop)
    return future


def _resolve_future[R](future: asyncio.Future[R], result: R) -> None:
    if not future.done():
        future.set_result(result)
