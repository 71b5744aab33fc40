"""Notifications for the user. Each is stored until a client claims it, so it is shown once."""

from lidloop.protocol.enums import GoalState, NotificationKind, StateReason
from lidloop.protocol.events import NotificationEvent
from lidloop.protocol.records import ACTIVE_STATES, Goal, Notification
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable
from lidloop.utils.text import format_single_line

MAX_OUTCOME_LENGTH = 200
MAX_UNPROVEN_LENGTH = 300


def add_notification(
    events: EventLog,
    goal_id: str,
    kind: NotificationKind,
    title: str,
    body: str,
    *,
    checkpoint_id: str | None = None,
    remedy: str = "",
    daily_limit: float | None = None,
) -> None:
    """Store a notification and log its event. `remedy` is the end of `body`, as in `Goal.remedy`."""
    notification = Notification(
        events.last_seq + 1, goal_id, kind, title, body, checkpoint_id, remedy, daily_limit
    )
    with events.database.transaction():
        _open_table(events, goal_id).put(notification.id, notification)
        data = NotificationEvent(notification.id, goal_id, kind, title, body, checkpoint_id)
        events.append(goal_id, "", title, data)


def add_goal_notification(
    events: EventLog, goal: Goal, kind: NotificationKind, title: str, detail: str, remedy: str = ""
) -> None:
    """Add a notification whose body is the goal's outcome followed by `detail`."""
    body = f"{goal.outcome[:MAX_OUTCOME_LENGTH]}\n{detail}"
    add_notification(events, goal.id, kind, title, body, remedy=remedy, daily_limit=goal.daily_limit)


def notify_state_change(events: EventLog, goal: Goal) -> None:
    """Delete the notifications that the new state of `goal` makes obsolete, and add the one it needs."""
    current_kinds = [NotificationKind.CHECKPOINT]
    if goal.state in ACTIVE_STATES:
        current_kinds.append(NotificationKind.BUDGET_NEAR)
    for notification in list_pending(events, goal.id):
        if notification.kind not in current_kinds:
            delete_notification(events, notification)
    if goal.state == GoalState.DONE:
        _notify_done(events, goal)
    elif goal.reason == StateReason.BUDGET:
        title = "Daily limit reached" if goal.daily_limit else "Budget hit"
        add_goal_notification(events, goal, NotificationKind.BUDGET, title, goal.detail, goal.remedy)
    elif goal.state in (GoalState.PAUSED, GoalState.FAILED) and goal.reason != StateReason.USER:
        kind = NotificationKind(goal.state.value)
        add_goal_notification(events, goal, kind, f"Goal {goal.state}", goal.detail, goal.remedy)


def _notify_done(events: EventLog, goal: Goal) -> None:
    if not goal.unproven:
        add_notification(events, goal.id, NotificationKind.DONE, "Goal done", goal.outcome)
        return
    title = f"Goal done, {len(goal.unproven)} not proven"
    detail = f"Not proven: {format_single_line('; '.join(goal.unproven), MAX_UNPROVEN_LENGTH)}"
    add_goal_notification(events, goal, NotificationKind.DONE, title, detail)


def list_pending(events: EventLog, goal_id: str | None = None) -> list[Notification]:
    """Return the unclaimed notifications of one goal, or of all goals if `goal_id` is None."""
    return _open_table(events, goal_id).get_all()


def claim_pending(events: EventLog) -> list[Notification]:
    """Delete and return every unclaimed notification. The caller must show them."""
    with events.database.transaction():
        for notification in (claimed := list_pending(events)):
            delete_notification(events, notification)
    return claimed


def delete_notification(events: EventLog, notification: Notification) -> None:
    _open_table(events, notification.goal).delete(notification.id)


def _open_table(events: EventLog, goal_id: str | None) -> RecordTable[Notification]:
    return RecordTable(events.database, "notice", Notification, goal_id)
