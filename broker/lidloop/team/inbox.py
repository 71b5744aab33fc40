"""A session's pending input: corrections, messages and deferred broker messages."""

from lidloop.goal.stall_detector import StallDetector
from lidloop.goal.store import GoalStore
from lidloop.messaging.service import BROKER_ADDRESS, USER_ADDRESS
from lidloop.protocol.async_client import AsyncClient
from lidloop.protocol.peers import Receive
from lidloop.protocol.records import Amendment, Message, Session
from lidloop.session import markup
from lidloop.session.transcript import Transcript
from lidloop.team.prompts import format_correction
from lidloop.utils.text import truncate_middle
from lidloop_resources import render_prompt

MAX_MESSAGES_PER_STEP = 20


class Inbox:
    """Adds each item of a session's pending input to its transcript exactly once."""

    def __init__(self, store: GoalStore, session: Session, stall_detector: StallDetector) -> None:
        self._store = store
        self._session = session
        self._stall_detector = stall_detector
        self._address = store.get_address(session.id)
        self._deferred_input: list[str] = []
        self._delivered_corrections = store.delivered_corrections.get(session.id) or {}
        # Read once, because an amendment replaces the run.
        self._pending_amendments = store.amendments.get_all()[
            store.delivered_amendments.get(session.id) or 0 :
        ]

    def has_pending_input(self) -> bool:
        """Return whether there is a message or a correction. Deferred input does not count."""
        return self._has_unread_messages() or self.has_pending_corrections()

    def has_pending_corrections(self) -> bool:
        """Return whether there is a correction or an amendment that the session has not read."""
        return bool(self._pending_amendments) or self._get_correction_states() != self._delivered_corrections

    def add_deferred_input(self, text: str) -> None:
        """Queue a broker message for the session's next step, without causing a step."""
        self._deferred_input.append(text)

    def mark_corrections_delivered(self) -> None:
        states = self._get_correction_states()
        self._delivered_corrections = self._store.delivered_corrections.put(self._session.id, states)
        if self._pending_amendments:
            self._store.delivered_amendments.put(self._session.id, self._pending_amendments[-1].id)
            self._pending_amendments = []

    def set_waiting_for(self, name: str) -> None:
        """Record that the session expects an answer from `name`, or from nobody if `name` is empty."""
        self._session.waiting_for = name
        self._store.sessions.put(self._session.id, self._session)

    async def fetch_messages(self, client: AsyncClient) -> list[Message]:
        """Return unread messages without acknowledging them."""
        if not self._has_unread_messages():
            return []
        return await client.call(Receive(self._address, limit=MAX_MESSAGES_PER_STEP))

    def deliver_input(self, messages: list[Message], transcript: Transcript, max_bytes: int) -> None:
        """Add deferred input, changed corrections and `messages` to `transcript`.

        Messages beyond `max_bytes` stay unread until the next step.
        """
        store = self._store
        changed_corrections = [
            correction
            for correction in store.corrections.get_all()
            if self._delivered_corrections.get(correction.id) != correction.withdrawn
        ]
        if not (messages or changed_corrections or self._pending_amendments or self._deferred_input):
            return
        sections = [
            *map(markup.format_broker_message, self._deferred_input),
            *map(_format_amendment, self._pending_amendments),
            *map(format_correction, changed_corrections),
        ]
        remaining_bytes = max_bytes
        # The budget reservation of the request that follows makes this transaction durable.
        with store.database.unsynced_transaction():
            for index, message in enumerate(messages):
                if index > 0 and len(message.text) > remaining_bytes:
                    break
                remaining_bytes -= len(message.text)
                sections.append(self._read_message(message, max_bytes))
                store.messages.acknowledge(self._address, message.id)
            if changed_corrections or self._pending_amendments:
                self.mark_corrections_delivered()
            transcript.add_user_text("\n".join(sections))
        self._deferred_input.clear()

    def _read_message(self, message: Message, max_bytes: int) -> str:
        """Return `message` in the markup for its sender, and record that an expected answer has arrived."""
        if message.sender == USER_ADDRESS:
            return markup.wrap_user_text(message.text, "note on a checkpoint")
        text = truncate_middle(message.text, max_bytes)
        if message.sender == BROKER_ADDRESS:
            return markup.format_broker_message(text)
        sender = message.sender.removeprefix(self._store.get_address(""))
        self._stall_detector.clear_call_history(self._session.id)
        if sender == self._session.waiting_for:
            self.set_waiting_for("")
        return markup.quote_text(text, sender, "message")

    def _has_unread_messages(self) -> bool:
        return bool(self._store.messages.get_newest_unread_id(self._address))

    def _get_correction_states(self) -> dict[int, bool]:
        """Map each correction's id to whether it is withdrawn."""
        return {correction.id: correction.withdrawn for correction in self._store.corrections.get_all()}


def _format_amendment(amendment: Amendment) -> str:
    changes = markup.wrap_user_text("\n".join(amendment.changes), f"amendment-{amendment.id}")
    return f"{changes}\n{markup.wrap_broker_text(render_prompt('context.amended'))}"
