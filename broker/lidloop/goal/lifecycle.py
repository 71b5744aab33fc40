"""The state machine of a goal, and the end of its sessions."""

import time
from typing import NamedTuple

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import notifications
from lidloop.goal.store import GoalStore
from lidloop.messaging.service import BROKER_ADDRESS, USER_ADDRESS, get_address_goal_id
from lidloop.protocol.enums import BudgetKind, GoalState, SessionState, StateReason
from lidloop.protocol.events import SessionEvent, StateEvent
from lidloop.protocol.meters import LIMIT_NAMES
from lidloop.protocol.records import ACTIVE_STATES, Goal
from lidloop.session.hooks import GoalHalted


class StateRule(NamedTuple):
    """The valid `reasons` of a state (none if it takes no reason), and the states that may follow it."""

    reasons: tuple[StateReason, ...]
    next_states: tuple[GoalState, ...]


_ANY_STATE = tuple(GoalState)
_RESUME_OR_STOP = (GoalState.RUNNING, GoalState.WAITING, GoalState.STOPPED)

TRANSITIONS = {
    GoalState.RUNNING: StateRule((), _ANY_STATE),
    GoalState.WAITING: StateRule(
        (StateReason.CHECKPOINT, StateReason.TIMER, StateReason.API, StateReason.QUEUE), _ANY_STATE
    ),
    GoalState.PAUSED: StateRule(
        (
            StateReason.USER,
            StateReason.BUDGET,
            StateReason.STALLED,
            StateReason.ACCOUNT,
            StateReason.REJECTED,
            StateReason.DISK,
        ),
        _RESUME_OR_STOP,
    ),
    GoalState.FAILED: StateRule((StateReason.ERROR, StateReason.IMPOSSIBLE), _RESUME_OR_STOP),
    GoalState.DONE: StateRule((), ()),
    GoalState.STOPPED: StateRule((), ()),
}
"""The transition table. A goal for which `Goal.is_over` holds changes state only by `reopen_goal`."""

_REMEDIES = {
    StateReason.CHECKPOINT: "See `lidloop checkpoints`.",
    StateReason.USER: "Run `lidloop resume {id}` to continue.",
    StateReason.BUDGET: "Extend it with `lidloop extend {id} --{limit} AMOUNT`.",
    StateReason.STALLED: "Give direction with `lidloop tell {id} TEXT`, then run `lidloop resume {id}`.",
    StateReason.ACCOUNT: "Run `lidloop login` with a valid key, or add credit and run `lidloop resume {id}`.",
    StateReason.DISK: "Free some disk space, then run `lidloop resume {id}`.",
    StateReason.ERROR: "Fix the cause, then run `lidloop resume {id}`.",
}


def set_state(
    store: GoalStore,
    state: GoalState,
    reason: StateReason | None = None,
    cause: str = "",
    remedy: str = "",
    daily_limit: float | None = None,
) -> None:
    """Change the state as `TRANSITIONS` allows. The detail is `cause`, then `remedy` or that of `reason`."""
    if reason not in (TRANSITIONS[state].reasons or (None,)):
        raise ValueError(f"{reason!r} is not a reason of the state {state!r}")
    with store.database.transaction():
        with store.edit_goal() as goal:
            if goal.is_over or state not in TRANSITIONS[goal.state].next_states:
                raise LidloopError(
                    f"Goal {goal.id} cannot change from {goal.state} to {state}.",
                    code=ErrorCode.INVALID_STATE,
                )
            goal.state, goal.reason, goal.daily_limit = state, reason, daily_limit
            goal.remedy = remedy or _format_remedy(store, reason)
            if state != GoalState.WAITING:
                goal.queue_position = None
            goal.detail = " ".join(filter(None, (cause, goal.remedy)))
            goal.changed_at = goal.counted_at = time.time()
        text = state + (f" ({reason})" if reason else "") + (f": {goal.detail}" if goal.detail else "")
        store.add_event(text, StateEvent(state, reason))
        if goal.is_over:
            _close_goal(store)
        notifications.notify_state_change(store.events, goal)


def reopen_goal(store: GoalStore) -> None:
    """Make a goal that is over run again. This is the only transition out of those states."""
    with store.database.transaction():
        with store.edit_goal() as goal:
            goal.state, goal.reason, goal.review, goal.start_at = GoalState.RUNNING, None, None, None
            goal.applied, goal.unproven = False, []
            goal.followup_count += 1
        store.unschedule_cleanup()
        set_state(store, GoalState.RUNNING)


def store_halt(store: GoalStore, halt: GoalHalted) -> None:
    """Put the goal in the state of `halt`, unless an earlier halt has been stored."""
    if store.goal.state in ACTIVE_STATES:
        remedy = halt.remedy.replace("{id}", store.id)
        set_state(store, halt.state, halt.reason, halt.detail, remedy, halt.daily_limit)


def require_started(goal: Goal) -> None:
    """Raise if `goal` has no snapshot, and therefore no changes."""
    if not goal.started:
        raise LidloopError(
            f"Goal {goal.id} has not started, so it has no changes.",
            code=ErrorCode.INVALID_STATE,
            remedy=f"See `lidloop why {goal.id}`.",
        )


def end_session(store: GoalStore, session_id: str) -> None:
    """End a session and its subagents, and bounce its unread messages."""
    with store.database.transaction():
        for session in store.sessions.find_by_prefix(session_id):
            is_affected = session.id == session_id or session.id.startswith(f"{session_id}.")
            if is_affected and session.state != SessionState.ENDED:
                session.state = SessionState.ENDED
                store.sessions.put(session.id, session)
                store.add_event(f"{session.id} ended", SessionEvent(session.state), session.id)
        address = store.get_address(session_id)
        for message in list(store.messages.get_unread(address)):
            store.messages.acknowledge(address, message.id)
            if _needs_bounce(store, message.sender):
                bounce = f"Bounced: {address} ended before it read message {message.id}."
                store.messages.enqueue_message(BROKER_ADDRESS, message.sender, bounce)


def _format_remedy(store: GoalStore, reason: StateReason | None) -> str:
    if reason is None or reason not in _REMEDIES:
        return ""
    limit = BudgetKind(store.internal_state.exhausted_limit or BudgetKind.COST)
    return _REMEDIES[reason].format(id=store.id, limit=LIMIT_NAMES[limit])


def _needs_bounce(store: GoalStore, sender: str) -> bool:
    if sender in (BROKER_ADDRESS, USER_ADDRESS):
        return False
    if get_address_goal_id(sender) != store.id:
        return True
    session_id = sender.removeprefix(store.get_address(""))
    if session_id == store.settings.lead_name:  # the lead ended the recipient itself
        return False
    return store.sessions[session_id].state != SessionState.ENDED and not store.goal.is_over


def _close_goal(store: GoalStore) -> None:
    store.schedule_cleanup()
    for checkpoint in store.checkpoints.list_open():
        store.checkpoints.withdraw(checkpoint)
    for session in store.sessions.find_by_state(SessionState.WORKING):
        end_session(store, session.id)
