"""The tools that are not specific to a session kind: SendMessage, ListAgents, Wait and Note."""

import time
from collections.abc import Callable
from typing import Literal

from lidloop.contract.types import Action, SessionKind
from lidloop.goal import documents
from lidloop.messaging.external_peers import is_reserved_name
from lidloop.messaging.service import USER_ADDRESS, get_address_goal_id
from lidloop.protocol.async_client import AsyncClient
from lidloop.protocol.events import NoteEvent
from lidloop.protocol.peers import Peers, Send
from lidloop.protocol.records import Note
from lidloop.team.session import AgentSession
from lidloop.tools.base import CallContext, Tool, ToolError, ToolParams, create_tool, validate_text
from lidloop_resources import render_prompt

MAX_NOTE_BYTES = 1000
MAX_NOTE_COUNT = 2000
MAX_WAIT_SECONDS = 7 * 24 * 3600
# After this many consecutive timeouts the session is polling, so Wait ignores `seconds` and waits for input.
MAX_TIMED_OUT_WAITS = 3
# The broker cannot tell whether an external peer will ever answer, so that wait has a default timeout.
EXTERNAL_ANSWER_TIMEOUT_SECONDS = 600


class SendMessageParams(ToolParams):
    """The parameters of SendMessage."""

    to: str
    message: str


class ListAgentsParams(ToolParams):
    """ListAgents has no parameters."""


class WaitParams(ToolParams):
    """The parameters of Wait."""

    seconds: float | None = None


class NoteParams(ToolParams):
    """The parameters of Note."""

    text: str
    kind: Literal["fact", "decision", "question"] = "fact"


def is_teammate(name: str) -> bool:
    """Return whether `name` refers to a session of the same goal. No external peer can have such a name."""
    return is_reserved_name(name)


class CommonTools:
    """The common tools of one session. `client` is its connection to the broker's internal socket."""

    def __init__(
        self, session: AgentSession, client: AsyncClient, has_running_commands: Callable[[], bool]
    ) -> None:
        self._session = session
        self._store = session.context.store
        self._stall_detector = session.context.stall_detector
        self._client = client
        self._has_running_commands = has_running_commands
        self._address_prefix = self._store.get_address("")
        self._timed_out_wait_count = 0
        self.tools: list[Tool] = [
            create_tool("SendMessage", SendMessageParams, self._send_message, idempotent=True),
            create_tool("ListAgents", ListAgentsParams, self._list_agents, parallel=True, idempotent=True),
            create_tool("Wait", WaitParams, self._wait_for_input, idempotent=True),
            create_tool("Note", NoteParams, self._add_note, idempotent=True),
        ]

    def record_tool_call(self, tool_name: str) -> None:
        """Reset the count of consecutive timed-out waits when the session calls any other tool."""
        if tool_name != "Wait":
            self._timed_out_wait_count = 0

    async def _send_message(self, params: SendMessageParams, call: CallContext) -> str:
        session = self._session
        name = params.to.strip().removeprefix(self._address_prefix)
        receipt = self._store.messages.find_receipt(session.address, call.key)
        if receipt is None:
            address = self._resolve_recipient(name)
            name = address.removeprefix(self._address_prefix)
            if not self._stall_detector.admit_message(session.name, name):
                raise ToolError(render_prompt("team.message_loop", name=name))
            receipt = await self._client.call(Send(session.address, address, params.message, call.key))
        if "?" in params.message:  # This distinguishes a deadlock from a wait for a background command.
            session.inbox.set_waiting_for(name)
        return render_prompt(f"team.message_state_{receipt.state}", name=name)

    def _resolve_recipient(self, name: str) -> str:
        """Return the address for `name`. Raise `ToolError` if the session may not send messages there."""
        session, store = self._session, self._store
        lead_name = store.settings.lead_name
        if name.lower() == USER_ADDRESS:
            raise ToolError(render_prompt("team.recipient_is_user"))
        name = lead_name if name in (SessionKind.COORDINATOR, SessionKind.SOLO) else name
        if name == session.name:
            raise ToolError(render_prompt("team.recipient_is_sender"))
        if session.record.kind == SessionKind.VERIFIER and name != lead_name:
            raise ToolError(render_prompt("team.recipient_is_not_lead", lead=lead_name))
        if is_teammate(name):
            return store.get_address(name)
        is_allowed = name in store.contract.permissions.peers or store.messages.has_sent_to(name, store.id)
        exists = "/" in name or store.messages.external_peers.find_peer(name) is not None
        if exists and not is_allowed and (request_id := session.check_permission(Action("message", name))):
            raise ToolError(render_prompt("team.recipient_needs_grant", name=name, request=request_id))
        return name

    async def _list_agents(self, params: ListAgentsParams, call: CallContext) -> str:
        peers = await self._client.call(Peers())
        teammates = [peer for peer in peers if get_address_goal_id(peer.name) == self._store.id]
        external_peers = [peer for peer in peers if not get_address_goal_id(peer.name)]
        lines = []
        for peer in teammates + external_peers:
            suffix = " (you)" if peer.name == self._session.address else ""
            lines.append(
                f"{peer.name.removeprefix(self._address_prefix)}{suffix}: {peer.state}. {peer.about}"
            )
        return "\n".join(lines)

    async def _wait_for_input(self, params: WaitParams, call: CallContext) -> str:
        session, timeout = self._session, params.seconds
        waiting_for = session.record.waiting_for
        if timeout is None and waiting_for and not is_teammate(waiting_for):
            timeout = EXTERNAL_ANSWER_TIMEOUT_SECONDS
        if timeout is not None and not 0 <= timeout <= MAX_WAIT_SECONDS:
            raise ToolError(render_prompt("team.wait_out_of_range", seconds=timeout, limit=MAX_WAIT_SECONDS))
        if timeout is None and session.parent_name and not self._has_running_commands():
            raise ToolError(render_prompt("team.wait_would_deadlock", parent=session.parent_name))
        if self._timed_out_wait_count >= MAX_TIMED_OUT_WAITS and not session.parent_name:
            timeout = None
        await session.wait_for_input(None if timeout is None else call.requested_at + timeout)
        if not session.inbox.has_pending_input():
            self._timed_out_wait_count += 1
            return render_prompt("team.wait_timed_out")
        self._timed_out_wait_count = 0
        self._stall_detector.record_wakeup(session.name)
        return render_prompt("team.wait_got_input")

    def _add_note(self, params: NoteParams, call: CallContext) -> str:
        store, author = self._store, self._session.name
        validate_text("text", params.text, MAX_NOTE_BYTES)
        note_id = store.notes.count() + 1
        if note_id > MAX_NOTE_COUNT:
            raise ToolError(render_prompt("team.too_many_notes", limit=MAX_NOTE_COUNT))
        note = store.notes.put(note_id, Note(note_id, author, params.kind, params.text, time.time()))
        store.add_event(note.text, NoteEvent(note_id=note_id, kind=note.kind), author)
        documents.append_note(store, note)
        return render_prompt("team.note_stored")
