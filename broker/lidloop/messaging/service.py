"""The service through which every message is sent, stored and read."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lidloop.messaging.external_peers import ExternalPeerRegistry
from lidloop.messaging.limits import MessageLimiter, check_message_key
from lidloop.protocol.enums import DeliveryState
from lidloop.protocol.events import MessageEvent
from lidloop.protocol.peers import Receipt, Send
from lidloop.protocol.records import Message, ThreadSummary
from lidloop.store.events import EventLog

# A full address is `<goal id>/<session id>`, the name of an external peer, or one of these.
BROKER_ADDRESS = "broker"
USER_ADDRESS = "user"

RETENTION_SECONDS = 30 * 24 * 3600
_SELECT_MESSAGES = "SELECT id, sender, recipient, text, at FROM mail"

type MessageListener = Callable[[], bool]
"""Called after a message for its address commits. Returns whether a waiting reader received it."""


def get_address_goal_id(address: str) -> str:
    """Return the goal id in `<goal id>/<session id>`, or "" for any other address."""
    return address.rpartition("/")[0]


class MessageService:
    """Applies limits to messages, stores them until they are acknowledged, and notifies their readers."""

    def __init__(self, events: EventLog) -> None:
        self.external_peers = ExternalPeerRegistry(events)
        self._listeners: dict[str, MessageListener] = {}
        self._events = events
        self._database = events.database
        self._limiter = MessageLimiter(self.count_unread)

    def send_message(self, request: Send, resolve_address: Callable[[str, str], str]) -> Receipt:
        """Store a message from an authenticated sender, within the limits and once for each key.

        `resolve_address(sender, to)` returns the recipient's full address, or raises the bounce error.
        """
        if receipt := self.find_receipt(request.sender, request.key):
            return receipt
        check_message_key(request.key)
        recipient = resolve_address(request.sender, request.to)
        is_session = bool(get_address_goal_id(recipient))
        self._limiter.check_message(request.sender, recipient, request.text, is_session=is_session)
        return self.enqueue_message(request.sender, recipient, request.text, request.key)

    def send_user_message(self, peer_name: str, text: str) -> None:
        """Store a message from the user to an external peer, even a muted one, within the limits."""
        self._limiter.check_message(USER_ADDRESS, self.external_peers.get_peer(peer_name).name, text)
        self.enqueue_message(USER_ADDRESS, peer_name, text)

    def enqueue_message(self, sender: str, recipient: str, text: str, key: str | None = None) -> Receipt:
        """Store a message between two full addresses, without applying limits.

        The broker calls this for a message that commits with a state change, such as a handover or a bounce,
        because refusing it would undo that change. The receipt's state is final after the commit.
        """
        goal_id = get_address_goal_id(recipient) or get_address_goal_id(sender)
        session_id = (sender if get_address_goal_id(sender) == goal_id else recipient).rpartition("/")[2]
        sql = "INSERT INTO mail (goal, sender, recipient, key, at, unread, text) VALUES (?, ?, ?, ?, ?, 1, ?)"
        with self._database.transaction():
            message_id = self._database.insert(sql, goal_id, sender, recipient, key, time.time(), text)
            self._events.append(goal_id, session_id, text, MessageEvent(message_id, sender, recipient))
            receipt = Receipt(message_id, DeliveryState.QUEUED)
            self._database.after_commit(lambda: self._notify_listener(recipient, receipt))
        return receipt

    def set_listener(self, address: str, listener: MessageListener) -> None:
        """Call `listener` for each later message to `address`, in place of any previous listener."""
        self._listeners[address] = listener

    @contextmanager
    def listen(self, address: str, listener: MessageListener) -> Iterator[None]:
        """Call `listener` for each message to `address` while the block runs."""
        self.set_listener(address, listener)
        try:
            yield
        finally:
            del self._listeners[address]

    def find_receipt(self, sender: str, key: str) -> Receipt | None:
        """Return the receipt of the message that `sender` has already sent with `key`, if any."""
        sql = "SELECT id, unread FROM mail WHERE sender = ? AND key = ?"
        if (row := self._database.execute(sql, sender, key).fetchone()) is None:
            return None
        message_id, is_unread = row
        return Receipt(message_id, DeliveryState.QUEUED if is_unread else DeliveryState.DELIVERED)

    def get_unread(self, address: str, limit: int = -1) -> Iterator[Message]:
        """Yield the unacknowledged messages to `address`, oldest first. A negative `limit` means all."""
        sql = f"{_SELECT_MESSAGES} WHERE recipient = ? AND unread ORDER BY id LIMIT ?"
        return (Message(*row) for row in self._database.execute(sql, address, limit))

    def count_unread(self, address: str) -> int:
        return self._database.query_int("SELECT count(*) FROM mail WHERE recipient = ? AND unread", address)

    def get_newest_unread_id(self, address: str) -> int:
        """Return the id of the newest unacknowledged message to `address`, or 0 if there is none."""
        return self._database.query_int("SELECT max(id) FROM mail WHERE recipient = ? AND unread", address)

    def acknowledge(self, address: str, last_message_id: int) -> None:
        """Mark the messages to `address` as read, up to and including `last_message_id`."""
        sql = "UPDATE mail SET unread = 0 WHERE recipient = ? AND unread AND id <= ?"
        self._database.execute(sql, address, last_message_id)

    def has_sent_to(self, sender: str, recipient: str) -> bool:
        """Return whether `sender` has written to `recipient`, which is a full address or a goal id."""
        sql = "SELECT 1 FROM mail WHERE sender = ? AND ? IN (recipient, goal) LIMIT 1"
        return bool(self._database.query_int(sql, sender, recipient))

    async def list_threads(self, goal_id: str) -> list[ThreadSummary]:
        sql = "SELECT sender, recipient, count(*), max(at) FROM mail WHERE goal = ? GROUP BY 1, 2"
        return [ThreadSummary(*row) for row in await self._database.query_in_thread(sql, goal_id)]

    async def get_thread(self, first_address: str, second_address: str, limit: int) -> list[Message]:
        """Return one page of the last `limit` messages between two addresses, oldest first."""
        direction = "sender = ? AND recipient = ?"
        sql = f"{_SELECT_MESSAGES} WHERE ({direction}) OR ({direction}) ORDER BY id DESC LIMIT ?"
        values = (first_address, second_address, second_address, first_address, limit)
        rows = await self._database.query_in_thread(sql, *values, size=lambda row: len(row[3]))
        return [Message(*row) for row in reversed(rows)]

    def delete_expired(self) -> None:
        """Delete old read messages and events of external peers. A goal's are deleted with the goal."""
        cutoff = time.time() - RETENTION_SECONDS
        self._database.execute("DELETE FROM mail WHERE goal = '' AND NOT unread AND at < ?", cutoff)
        self._database.execute("DELETE FROM events WHERE goal = '' AND at < ?", cutoff)

    def _notify_listener(self, address: str, receipt: Receipt) -> None:
        if (listener := self._listeners.get(address)) and listener():
            receipt.state = DeliveryState.DELIVERED
