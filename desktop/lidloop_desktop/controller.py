"""Implements `AppActions`, and owns the windows.

Windows are imported on first use and deleted on close, which keeps the idle app's memory low.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any
lazy import ctypes

from PySide6.QtCore import QObject, Qt
from PySide6.QtWidgets import QWidget
from shiboken6 import isValid

from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol import control, launch
from lidloop.protocol.enums import GoalState, StateReason
from lidloop.protocol.frames import Request
from lidloop.protocol.launch_requests import Requeue
from lidloop.protocol.records import ACTIVE_STATES, Goal
from lidloop.protocol.spend import RAISE_DAILY_LIMIT_LABEL, RaiseDailyLimit
from lidloop_desktop.actions import UserAction
from lidloop_desktop.broker_client import BrokerClient
from lidloop_desktop.preferences import Preferences
lazy from lidloop_desktop.dialogs.base import ConfirmDialog, ErrorDialog
lazy from lidloop_desktop.dialogs.checkpoint import CheckpointDialog
lazy from lidloop_desktop.dialogs.extend import ExtendBudgetDialog
lazy from lidloop_desktop.dialogs.new_goal import NewGoalDialog
lazy from lidloop_desktop.dialogs.settings import SettingsDialog
lazy from lidloop_desktop.dialogs.welcome import WelcomeDialog
lazy from lidloop_desktop.window.main import MainWindow


class AppController(QObject):
    """The user's operations, shared by the tray menu, notifications and windows. See `AppActions`."""

    def __init__(self, broker: BrokerClient) -> None:
        super().__init__()
        self.broker = broker
        self.preferences = Preferences()
        self.message_drafts: dict[str, str] = {}
        self._windows: dict[str, Any] = {}

    def show_window(self, page_id: str = "", tab_name: str = "") -> MainWindow:
        window = self.open_window("main", lambda: MainWindow(self))
        if page_id:
            window.show_page(page_id, tab_name)
        return window

    def open_window[W: QWidget](self, key: str, create_window: Callable[[], W]) -> W:
        window: W | None = self._windows.get(key)
        if not (window and isValid(window) and window.isVisible()):
            window = self._windows[key] = create_window()
            window.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            window.destroyed.connect(self._release_memory, Qt.ConnectionType.QueuedConnection)
        window.setWindowState(window.windowState() & ~Qt.WindowState.WindowMinimized)
        window.show()
        window.raise_()
        window.activateWindow()
        return window

    def open_new_goal(self) -> None:
        self.open_window("new goal", lambda: NewGoalDialog(self))

    def open_settings(self) -> None:
        self.open_window("settings", lambda: SettingsDialog(self))

    def open_welcome(self) -> None:
        self.open_window("welcome", lambda: WelcomeDialog(self))

    def open_checkpoint(self, checkpoint_id: str) -> None:
        if checkpoint := self.broker.get_checkpoint(checkpoint_id):
            self.open_window(f"checkpoint {checkpoint_id}", lambda: CheckpointDialog(self, checkpoint))

    def start_demo(self) -> None:
        self.show_window(goal_id := launch.generate_goal_id())
        self.send_request(control.LaunchDemo(goal_id))

    def pause_all_goals(self) -> None:
        for goal in self.broker.overview.goals:
            if goal.state in ACTIVE_STATES:
                self.send_request(control.Pause(goal.id))

    def get_goal_actions(self, goal: Goal) -> list[UserAction]:
        pause = UserAction("Pause", partial(self.send_request, control.Pause(goal.id)))
        resume = UserAction("Resume", partial(self._resume_goal, goal))
        extend = UserAction("Extend budget…", partial(self._open_extend_budget, goal))
        stop = UserAction("Stop…", partial(self._confirm_stop, goal))
        delete = UserAction("Delete…", partial(self._confirm_delete, goal))
        if goal.queue_position:
            return [*self._get_queue_actions(goal), pause, stop]
        if goal.state in ACTIVE_STATES:
            return [pause, extend, stop]
        if goal.state != GoalState.PAUSED:
            return [delete] if goal.is_over else [resume, delete]
        if goal.daily_limit:
            raise_limit = partial(self.send_request, RaiseDailyLimit(goal.daily_limit))
            return [UserAction(RAISE_DAILY_LIMIT_LABEL, raise_limit), resume, stop]
        if goal.reason == StateReason.ACCOUNT:
            return [UserAction("Enter a key…", self.open_settings), resume, stop]
        return [extend, stop] if goal.reason == StateReason.BUDGET else [resume, extend, stop]

    def get_broker_action(self) -> UserAction:
        error = self.broker.connection_error
        if not error or error.code == ErrorCode.BROKER_UNAVAILABLE:
            return UserAction("Start the broker", partial(self.broker.start_broker, self.show_error))
        return UserAction("Restart the broker", partial(self.broker.restart_broker, self.show_error))

    def send_request[R](
        self, request: Request[R], on_success: Callable[[R], object] = lambda _: None
    ) -> None:
        self.broker.send_request(self, request, on_success, self.show_error)

    def show_error(self, error: LidloopError) -> None:
        self.open_window(f"error {error}", lambda: ErrorDialog(error))

    def _get_queue_actions(self, goal: Goal) -> list[UserAction]:
        requests = {}
        if goal.queue_position != 1:
            requests["Move to front"] = Requeue(goal.id, position=1)
        if goal.reason == StateReason.TIMER:
            requests["Clear start time"] = Requeue(goal.id, clear_start_time=True)
        if goal.after and goal.remedy and not goal.started:
            requests["Start from working tree"] = Requeue(goal.id, clear_after=True)
        return [UserAction(label, partial(self.send_request, request)) for label, request in requests.items()]

    def _resume_goal(self, goal: Goal) -> None:
        self.send_request(control.Resume(goal.id, launch.get_client_environment()))

    def _open_extend_budget(self, goal: Goal) -> None:
        self.open_window(f"extend {goal.id}", lambda: ExtendBudgetDialog(self.broker, goal))

    def _confirm_stop(self, goal: Goal) -> None:
        consequence = "A stopped goal cannot be resumed. The work that it has done is saved."
        stop = UserAction("Stop", partial(self.send_request, control.Stop(goal.id)))
        self._confirm_action(goal, "Stop goal", consequence, stop)

    def _confirm_delete(self, goal: Goal) -> None:
        consequence = "Its log, transcripts and workspaces are deleted. Your working tree is not changed."
        self._confirm_action(
            goal, "Delete goal", consequence, UserAction("Delete", lambda: self._delete_goal(goal))
        )

    def _delete_goal(self, goal: Goal) -> None:
        """Delete without `force`. If the broker refuses because work would be lost, ask the user again."""

        def handle_error(error: LidloopError) -> None:
            if error.code == ErrorCode.UNDELIVERED_WORK:
                force_request = control.Remove(goal.id, force=True)
                force_delete = UserAction("Delete permanently", partial(self.send_request, force_request))
                self._confirm_action(goal, "Delete the only copy of this work", error.message, force_delete)
            else:
                self.show_error(error)

        self.broker.send_request(self, control.Remove(goal.id), lambda _: None, handle_error)

    def _confirm_action(self, goal: Goal, title: str, consequence: str, action: UserAction) -> None:
        self.open_window(
            f"{title} {goal.id}", lambda: ConfirmDialog(title, goal.outcome, consequence, action)
        )

    def _release_memory(self) -> None:
        self._windows = {key: window for key, window in self._windows.items() if isValid(window)}
        gc.collect()  # An idle app allocates too little to trigger a collection, and a window can be large.
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
            malloc_trim(0)
