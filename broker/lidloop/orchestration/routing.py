"""Resolves the recipient of a message, and lists the addresses that can receive one."""

from collections.abc import Callable

from lidloop.contract.types import SessionKind
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import blockers
from lidloop.goal.store import GoalStore
from lidloop.messaging.service import get_address_goal_id
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.enums import GoalState, PeerState, SessionState, TaskState
from lidloop.protocol.records import ACTIVE_STATES, PeerInfo


def resolve_address(manager: GoalManager, sender: str, recipient: str) -> str:
    """Return the full address of `recipient`. Raise `LidloopError` if the message must bounce."""
    if "/" not in recipient:
        if manager.messages.external_peers.get_peer(recipient).muted:
            raise LidloopError(f"Bounced: the user has muted {recipient}.", code=ErrorCode.MUTED)
        return recipient
    goal_prefix, _, session_id = recipient.partition("/")
    store = manager.find_store(goal_prefix)
    if store.goal.is_over:
        raise _create_bounce(f"the goal {store.id} has ended.")
    if session_id in (SessionKind.COORDINATOR, SessionKind.SOLO):  # both name the lead
        return store.get_address(store.settings.lead_name)
    _check_session_accepts(store, session_id, sender)
    return store.get_address(session_id)


def list_peers(manager: GoalManager, is_online: Callable[[str], bool]) -> list[PeerInfo]:
    """Return the addressable sessions of all unfinished goals, followed by the external peers."""
    peers, count_unread = [], manager.messages.count_unread
    for goal in manager.goals.find_by_state(*ACTIVE_STATES, GoalState.PAUSED):
        store = manager.get_store(goal.id)
        for session in blockers.list_sessions(store, manager.get_agent_statuses(goal.id)):
            if session.state != SessionState.ENDED and session.kind != SessionKind.SUBAGENT:
                address = store.get_address(session.id)
                state = PeerState.PAUSED if goal.state == GoalState.PAUSED else PeerState(session.state.value)
                peers.append(PeerInfo(address, state, session.description, count_unread(address)))
    for peer in manager.messages.external_peers.get_all():
        state = PeerState.ONLINE if is_online(peer.name) else PeerState.OFFLINE
        peers.append(
            PeerInfo(peer.name, PeerState.MUTED if peer.muted else state, peer.about, count_unread(peer.name))
        )
    return peers


def _check_session_accepts(store: GoalStore, session_id: str, sender: str) -> None:
    """Raise unless `session_id`, which is not the lead, exists and accepts messages from `sender`."""
    lead_name, address = store.settings.lead_name, store.get_address(session_id)
    session, task = store.sessions.get(session_id), store.tasks.get(session_id)
    if session is None and not (task and task.state == TaskState.QUEUED):
        raise _create_bounce(
            f"there is no session named {session_id[:80]!r}.", "List the peers to see the valid names."
        )
    if session and session.state == SessionState.ENDED:
        raise _create_bounce(f"{session_id} has ended.", f"Write to {lead_name} instead.")
    is_lead_only = session and session.kind in (SessionKind.SUBAGENT, SessionKind.VERIFIER)
    if is_lead_only and sender != store.get_address(lead_name):
        raise _create_bounce(f"{session_id} accepts no messages from you.", f"Write to {lead_name} instead.")
    if get_address_goal_id(sender) != store.id and not store.messages.has_sent_to(address, sender):
        raise _create_bounce(
            f"{address} has not written to you.", f"Write to {store.get_address(lead_name)} instead."
        )


def _create_bounce(cause: str, remedy: str = "") -> LidloopError:
    return LidloopError(f"Bounced: {cause}", code=ErrorCode.UNDELIVERABLE, remedy=remedy)
