"""Shows the broker's notifications as desktop notifications with buttons."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial

from PySide6.QtCore import QObject, QTimer

from lidloop.host.notify.notifier import Notifier
from lidloop.protocol.control import Extend
from lidloop.protocol.enums import GoalState, NotificationKind, StateReason
from lidloop.protocol.quick_answers import MAX_NOTIFICATION_OPTIONS, get_quick_answers
from lidloop.protocol.records import Notification
from lidloop.protocol.spend import RAISE_DAILY_LIMIT_LABEL, RaiseDailyLimit
from lidloop_desktop.actions import HOME_PAGE, AppActions
from lidloop_desktop.notifications.toast import Toast
from lidloop_desktop.ui.icons import APP_ICON_PATH

type ButtonCallbacks = dict[str, Callable[[], object]]

# More than `MAX_BURST_SIZE` notifications within `BURST_INTERVAL_MS` are grouped into one.
MAX_BURST_SIZE = 3
BURST_INTERVAL_MS = 2000

_KIND_LABELS = {
    NotificationKind.CHECKPOINT: "waiting for your answer",
    NotificationKind.BUDGET: "out of budget",
    NotificationKind.PAUSED: "paused",
    NotificationKind.FAILED: "failed",
    NotificationKind.DONE: "done",
    NotificationKind.BUDGET_NEAR: "near the budget",
    NotificationKind.OUTAGE: "disconnected from the server",
}
# A notification of one of these kinds is valid only while its goal has this state or reason.
_VALIDITY_CONDITIONS: dict[NotificationKind, GoalState | StateReason] = {
    NotificationKind.BUDGET: GoalState.PAUSED,
    NotificationKind.PAUSED: GoalState.PAUSED,
    NotificationKind.FAILED: GoalState.FAILED,
    NotificationKind.OUTAGE: StateReason.API,
}
_RESOLVABLE_KINDS = {NotificationKind.CHECKPOINT, *_VALIDITY_CONDITIONS}


class NotificationPresenter(QObject):
    """Shows each notification once, groups bursts, and closes a notification when its cause is resolved."""

    def __init__(self, actions: AppActions, parent: QObject) -> None:
        super().__init__(parent)
        self._actions, self._broker = actions, actions.broker
        self._notifier = Notifier(APP_ICON_PATH)
        self._deferred_notifications: list[Notification] = []
        self._burst_size = 0
        self._unresolved_by_key: dict[str, list[Notification]] = {}
        self._toasts: dict[str, Toast] = {}
        self._burst_timer = QTimer(self, singleShot=True, interval=BURST_INTERVAL_MS)
        self._burst_timer.timeout.connect(self._end_burst)
        self._broker.notifications_received.connect(self._handle_notifications)
        self._broker.changed.connect(self._close_resolved_notifications)

    def close_notifications(self) -> None:
        """Close the unresolved notifications. Call this before quitting, since their buttons stop working."""
        wait([self._notifier.clear(key) for key in self._unresolved_by_key], timeout=1)

    def _handle_notifications(self, notifications: list[Notification]) -> None:
        self._burst_size += len(notifications)
        if self._burst_size > MAX_BURST_SIZE:
            self._deferred_notifications += notifications
        else:
            for notification in notifications:
                self._show_group([notification])
        if not self._burst_timer.isActive():
            self._burst_timer.start()

    def _end_burst(self) -> None:
        notifications, self._deferred_notifications, self._burst_size = self._deferred_notifications, [], 0
        self._show_group(notifications)

    def _show_group(self, notifications: list[Notification]) -> None:
        """Show one desktop notification for those of `notifications` that are not resolved."""
        notifications = [
            notification for notification in notifications if not self._is_resolved(notification)
        ]
        if not notifications:
            return
        first = notifications[0]
        if len(notifications) == 1:
            title, body = first.title, first.body_without_remedy
            on_click, buttons = self._get_click_callback(first), self._get_buttons(first)
        else:
            kind_counts = Counter(notification.kind for notification in notifications)
            title = f"{len(notifications)} updates from your goals"
            body = ", ".join(
                f"{kind_counts[kind]} {label}" for kind, label in _KIND_LABELS.items() if kind_counts[kind]
            )
            on_click = partial(self._actions.show_window, HOME_PAGE)
            buttons = {"Open": on_click}
        if daily_limit := max(notification.daily_limit or 0 for notification in notifications):
            raise_limit = partial(self._actions.send_request, RaiseDailyLimit(daily_limit))
            buttons = {RAISE_DAILY_LIMIT_LABEL: raise_limit, "Open": on_click}
        key = f"notification-{first.id}"
        if all(notification.kind in _RESOLVABLE_KINDS for notification in notifications):
            self._unresolved_by_key[key] = notifications
        post = self._broker.post_to_ui_thread  # The notifier runs callbacks on its own thread.
        posted_buttons = {label: partial(post, callback) for label, callback in buttons.items()}
        show_toast = partial(self._show_toast, title, body, on_click, key)
        was_sent = self._notifier.send(title, body, posted_buttons, partial(post, on_click), key)
        was_sent.add_done_callback(lambda future: None if future.result() else post(show_toast))

    def _show_toast(self, title: str, body: str, on_click: Callable[[], object], key: str) -> None:
        self._toasts[key] = Toast(title, body, on_click)
        self._toasts[key].destroyed.connect(lambda: self._toasts.pop(key, None))

    def _get_click_callback(self, notification: Notification) -> Callable[[], object]:
        if notification.checkpoint:
            return partial(self._actions.open_checkpoint, notification.checkpoint)
        return partial(self._actions.show_window, notification.goal)

    def _get_buttons(self, notification: Notification) -> ButtonCallbacks:
        on_click = self._get_click_callback(notification)
        if checkpoint := self._broker.get_checkpoint(notification.checkpoint):
            buttons: ButtonCallbacks = {
                label: partial(self._actions.send_request, answer)
                for label, answer in get_quick_answers(checkpoint, MAX_NOTIFICATION_OPTIONS)
            }
            return buttons if len(buttons) > 1 else {"Review…": on_click, **buttons}
        if notification.kind == NotificationKind.BUDGET:
            return {"Extend by half": partial(self._extend_budget, notification), "Open": on_click}
        return {"Open": on_click}

    def _extend_budget(self, notification: Notification) -> None:
        if not self._is_resolved(notification):
            self._actions.send_request(Extend(notification.goal))

    def _is_resolved(self, notification: Notification) -> bool:
        """Return whether the checkpoint was answered or the goal has left the state that was reported."""
        if notification.kind == NotificationKind.CHECKPOINT:
            return self._broker.get_checkpoint(notification.checkpoint) is None
        goal, condition = (
            self._broker.get_goal(notification.goal),
            _VALIDITY_CONDITIONS.get(notification.kind),
        )
        return condition is not None and not (goal and condition in (goal.state, goal.reason))

    def _close_resolved_notifications(self) -> None:
        for key, notifications in list(self._unresolved_by_key.items()):
            if all(map(self._is_resolved, notifications)):
                del self._unresolved_by_key[key]
                self._notifier.clear(key)
                if toast := self._toasts.get(key):
                    toast.close()
