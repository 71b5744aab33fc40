"""The system tray icon and its menu."""

import sys
import textwrap
from functools import partial

from PySide6.QtCore import QCoreApplication, QObject, QTimer
from PySide6.QtDBus import QDBusConnection, QDBusServiceWatcher
from PySide6.QtWidgets import QSystemTrayIcon

from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol.quick_answers import MAX_QUESTION_LENGTH, get_quick_answers
from lidloop.protocol.records import ACTIVE_STATES, ENDED_STATES, Checkpoint, Goal
from lidloop.utils.text import format_single_line
from lidloop_desktop import formatting
from lidloop_desktop.actions import HOME_PAGE, AppActions
from lidloop_desktop.ui import icons
from lidloop_desktop.ui.menus import Menu, MenuItem

STATUS_NOTIFIER_WATCHER = "org.kde.StatusNotifierWatcher"
MAX_SECTION_ITEMS = 8
MAX_RECENT_GOALS = 3
MAX_MENU_OPTIONS = 9
CAPTION_WIDTH = 50  # characters


class TrayIcon(QObject):
    """The tray icon, its tooltip and its menu, updated whenever the broker's state changes."""

    def __init__(self, actions: AppActions, parent: QObject) -> None:
        super().__init__(parent)
        self._actions, self._broker = actions, actions.broker
        self._icon_state: tuple[bool, int] | None = None
        self.menu = self._create_menu()
        self._icon = self._create_icon()
        self._show_icon()
        self._broker.changed.connect(self._refresh)
        if sys.platform == "linux":
            # Qt registers the icon with an XEmbed tray that starts later, but not with a StatusNotifier one.
            mode = QDBusServiceWatcher.WatchModeFlag.WatchForRegistration
            watcher = QDBusServiceWatcher(STATUS_NOTIFIER_WATCHER, QDBusConnection.sessionBus(), mode, self)
            watcher.serviceRegistered.connect(lambda: QTimer.singleShot(500, self._recreate_icon))

    def _create_menu(self) -> Menu:
        menu = Menu(is_exported=_has_status_notifier_tray())
        menu.aboutToShow.connect(lambda: self._handle_menu_visibility(True))
        menu.aboutToHide.connect(lambda: self._handle_menu_visibility(False))
        return menu

    def _create_icon(self) -> QSystemTrayIcon:
        icon = QSystemTrayIcon(self)
        icon.setContextMenu(self.menu)
        icon.activated.connect(self._handle_activation)
        return icon

    def _show_icon(self) -> None:
        self._icon_state = None
        self._refresh()
        self._icon.show()

    def _recreate_icon(self) -> None:
        self._icon.hide()
        self._icon.deleteLater()
        self.menu.deleteLater()
        self.menu = self._create_menu()
        self._icon = self._create_icon()
        self._show_icon()

    def _handle_menu_visibility(self, is_visible: bool) -> None:
        self._broker.set_watching(self, is_visible)
        if is_visible:
            self._refresh()

    def _handle_activation(self, reason: QSystemTrayIcon.ActivationReason) -> None:
        if reason == QSystemTrayIcon.ActivationReason.Trigger and sys.platform != "darwin":
            self._actions.show_window()

    def _refresh(self) -> None:
        if error := self._broker.connection_error:
            active_count, badge_count = 0, int(error.code != ErrorCode.BROKER_UNAVAILABLE)
            summary, status_items = (
                formatting.summarize_connection_error(error),
                self._build_error_items(error),
            )
        else:
            active_count = sum(goal.state in ACTIVE_STATES for goal in self._broker.overview.goals)
            badge_count = formatting.count_pending_decisions(self._broker.overview)
            summary, status_items = _format_summary(active_count, badge_count), self._build_overview_items()
        if (icon_state := (bool(active_count), badge_count)) != self._icon_state:
            self._icon_state = icon_state
            self._icon.setIcon(icons.create_tray_icon(*icon_state))
        self._icon.setToolTip(f"Lidloop: {summary}")
        command_items = self._build_command_items(has_active_goals=bool(active_count))
        self.menu.set_items([MenuItem("summary", summary), *status_items, *command_items])

    def _build_error_items(self, error: LidloopError) -> list[MenuItem]:
        broker_action = MenuItem("broker action", *self._actions.get_broker_action())
        if error.code == ErrorCode.BROKER_UNAVAILABLE:
            return [broker_action]
        return [
            MenuItem("error separator"),
            *_build_caption_items(format_single_line(error.message, MAX_QUESTION_LENGTH)),
            MenuItem("error details", "Details…", self._actions.show_window),
            broker_action,
        ]

    def _build_overview_items(self) -> list[MenuItem]:
        overview = self._broker.overview
        open_goals = [goal for goal in overview.goals if goal.state not in ENDED_STATES]
        recent_goals = formatting.get_ended_goals(overview)[:MAX_RECENT_GOALS]
        return [
            *self._build_section("Needs you", list(map(self._build_checkpoint_item, overview.checkpoints))),
            *self._build_section("Goals", list(map(self._build_goal_item, open_goals))),
            *self._build_section("Recent", list(map(self._build_result_item, recent_goals))),
        ]

    def _build_command_items(self, has_active_goals: bool) -> list[MenuItem]:
        return [
            MenuItem("commands separator"),
            MenuItem("new goal", "New goal…", self._actions.open_new_goal),
            MenuItem("window", "Open Lidloop", self._actions.show_window),
            MenuItem("pause all", "Pause all", self._actions.pause_all_goals if has_active_goals else None),
            MenuItem("settings separator"),
            MenuItem("settings", "Settings…", self._actions.open_settings),
            MenuItem(
                "quit", "Quit (goals keep running)" if has_active_goals else "Quit", QCoreApplication.quit
            ),
        ]

    def _build_section(self, title: str, items: list[MenuItem]) -> list[MenuItem]:
        if len(items) > MAX_SECTION_ITEMS:
            label = f"{len(items) - MAX_SECTION_ITEMS} more…"
            show_home = partial(self._actions.show_window, HOME_PAGE)
            items[MAX_SECTION_ITEMS:] = [MenuItem(f"{title} overflow", label, show_home)]
        return [MenuItem(f"{title} separator"), MenuItem(title, title), *items] if items else []

    def _build_checkpoint_item(self, checkpoint: Checkpoint) -> MenuItem:
        title = format_single_line(checkpoint.question, 60)
        question = format_single_line(checkpoint.question, MAX_QUESTION_LENGTH)
        children = [*_build_caption_items(question), MenuItem("separator")] if question != title else []
        answers = get_quick_answers(checkpoint, MAX_MENU_OPTIONS)
        children += [
            MenuItem(label, label, partial(self._actions.send_request, answer)) for label, answer in answers
        ]
        open_checkpoint = partial(self._actions.open_checkpoint, checkpoint.id)
        if len(answers) == 1:  # The menu can only deny it, so the dialog comes first.
            children.insert(-1, MenuItem("review", "Review…", open_checkpoint))
        else:
            children.append(MenuItem("review", "Details…", open_checkpoint))
        return MenuItem(f"checkpoint {checkpoint.id}", title, children=children, tone="warning")

    def _build_goal_item(self, goal: Goal) -> MenuItem:
        children = [
            MenuItem("open", "Open", partial(self._actions.show_window, goal.id)),
            *(MenuItem(action.label, *action) for action in self._actions.get_goal_actions(goal)),
        ]
        text = f"{format_single_line(goal.outcome, 32)} — {formatting.format_progress(goal)}"
        return MenuItem(f"goal {goal.id}", text, children=children, tone=formatting.get_status(goal).tone)

    def _build_result_item(self, goal: Goal) -> MenuItem:
        text = f"{format_single_line(goal.outcome, 32)} — {formatting.format_result(goal)}"
        show_goal = partial(self._actions.show_window, goal.id)
        return MenuItem(f"result {goal.id}", text, show_goal, tone=formatting.get_status(goal).tone)


def _has_status_notifier_tray() -> bool:
    if sys.platform != "linux":
        return False
    bus = QDBusConnection.sessionBus()
    return bus.isConnected() and bool(bus.interface().isServiceRegistered(STATUS_NOTIFIER_WATCHER).value())


def _format_summary(active_count: int, pending_count: int) -> str:
    summary = formatting.join_with_dots(
        f"{pending_count} waiting for you" if pending_count else "",
        f"{formatting.format_count(active_count, 'goal')} running" if active_count else "",
    )
    return summary or "No goal is running"


def _build_caption_items(text: str) -> list[MenuItem]:
    return [MenuItem(f"line {index}", line) for index, line in enumerate(textwrap.wrap(text, CAPTION_WIDTH))]
