"""The page of one goal: a header with its status, budget and actions, and a tab bar."""

from functools import partial

from PySide6.QtCore import QEvent, QTimer
from PySide6.QtWidgets import QStackedWidget, QTabBar, QWidget

from lidloop.protocol.control import GetGoal
from lidloop.protocol.enums import GoalState
from lidloop.protocol.meters import WARNING_THRESHOLD, get_budget_meters
from lidloop.protocol.records import Goal, GoalDetail
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions, UserAction
from lidloop_desktop.broker_client import LiveQuery
from lidloop_desktop.ui.layouts import Column, Panel, Row, Separator
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel, StatusBadge, set_style_property
from lidloop_desktop.ui.widgets import Button, LineEdit, ProgressBar, add_shortcut
from lidloop_desktop.window.tabs.activity import ActivityTab
from lidloop_desktop.window.tabs.base import Tab
from lidloop_desktop.window.tabs.changes import ChangesTab
from lidloop_desktop.window.tabs.evidence import EvidenceTab
from lidloop_desktop.window.tabs.messages import MessagesTab
from lidloop_desktop.window.tabs.overview import OverviewTab
from lidloop_desktop.window.tabs.plan import PlanTab
from lidloop_desktop.window.tabs.report import ReportTab
from lidloop_desktop.window.tabs.sessions import SessionsTab
from lidloop_desktop.window.tabs.spend import SpendTab

TAB_CLASSES: dict[str, type[Tab]] = {
    "Overview": OverviewTab,
    "Plan": PlanTab,
    "Messages": MessagesTab,
    "Sessions": SessionsTab,
    "Activity": ActivityTab,
    "Spend": SpendTab,
    "Evidence": EvidenceTab,
    "Changes": ChangesTab,
    "Report": ReportTab,
}


class MeterBar(QWidget):
    """A progress bar with a name and a value."""

    def __init__(self) -> None:
        super().__init__()
        self._name_label, self._value_label = PlainLabel("", "muted", wrap=False), ElidedLabel()
        self._progress_bar = ProgressBar()
        self.setLayout(Column(Row(self._name_label, (self._value_label, 1)), self._progress_bar, spacing=4))

    def set_value(self, name: str, text: str, fraction: float, is_warning: bool = False) -> None:
        self._name_label.set_text(name)
        self._value_label.set_text(text)
        self._progress_bar.setAccessibleName(name)
        self._progress_bar.setValue(round(min(fraction, 1) * self._progress_bar.maximum()))
        set_style_property(self._progress_bar, "tone", "warning" if is_warning else "")


class GoalPage(QWidget):
    """Shows one goal. A tab is created when it is first selected, and refreshed only while it is."""

    def __init__(self, actions: AppActions, goal: Goal) -> None:
        super().__init__()
        self._actions, self._goal = actions, goal
        self._detail: GoalDetail | None = None
        self._detail_query = LiveQuery(actions.broker, self, lambda: GetGoal(goal.id), self._set_detail)
        self._tabs_by_name: dict[str, Tab] = {}
        self._status_badge = StatusBadge()
        self._button_row = Row()
        self._button_labels: list[str] = []
        self._task_bar, self._budget_bars = MeterBar(), [MeterBar() for _ in range(3)]
        self.search_input = LineEdit("Search", "Search  (Ctrl+F)")
        self.search_input.setClearButtonEnabled(True)
        self.search_input.setFixedWidth(self.fontMetrics().height() * 10)
        self.search_input.returnPressed.connect(self._run_search)
        self.search_input.textChanged.connect(lambda text: None if text else self._run_search())
        self._tab_bar, self._tab_stack = QTabBar(), QStackedWidget()
        self._tab_bar.setExpanding(False)
        for tab_number, name in enumerate(TAB_CLASSES, 1):
            self._tab_bar.addTab(name)
            add_shortcut(self, f"Ctrl+{tab_number}", partial(self.show_tab, name))
        self._tab_bar.currentChanged.connect(self._refresh_current_tab)
        add_shortcut(self, "Ctrl+F", self.search_input.setFocus)
        self._elapsed_timer = QTimer(self, interval=1000)
        self._elapsed_timer.timeout.connect(self._refresh_header)
        self.setLayout(Column(self._create_header(), Separator(), (self._tab_stack, 1), spacing=0))

    @property
    def current_tab(self) -> Tab | None:
        """The selected tab, or None until the goal's details have been loaded."""
        return self._tabs_by_name.get(self._tab_bar.tabText(self._tab_bar.currentIndex()))

    def show_tab(self, name: str) -> None:
        self._tab_bar.setCurrentIndex(list(TAB_CLASSES).index(name))

    def refresh(self) -> None:
        self._goal = self._actions.broker.get_goal(self._goal.id) or self._goal
        self._refresh_header()
        self._detail_query.refresh()

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.PaletteChange and self._tabs_by_name:
            # Text documents keep the old theme's colors. Overview has none, and may hold an unsent note.
            for name in self._tabs_by_name.keys() - {"Overview"}:
                self._tabs_by_name.pop(name).deleteLater()
            QTimer.singleShot(0, self, self._refresh_current_tab)

    def _create_header(self) -> QWidget:
        goal = self._goal
        metadata = formatting.join_with_dots(
            formatting.format_project_name(goal),
            goal.id,
            f"created {formatting.format_timestamp(goal.created_at)}",
            "scripted, nothing is spent" if goal.demo else "",
        )
        layout = Column(
            ElidedLabel(goal.outcome, "title"),
            Row(self._status_badge, (ElidedLabel(metadata, "muted"), 1), self._button_row),
            Row(*((meter_bar, 1) for meter_bar in (self._task_bar, *self._budget_bars)), spacing=20),
            Row((self._tab_bar, 1), self.search_input),
            spacing=10,
        )
        layout.setContentsMargins(20, 18, 20, 0)
        return Panel(layout)

    def _refresh_header(self) -> None:
        goal = self._goal
        self._status_badge.set_status(*formatting.get_status(goal))
        done_count, task_count = goal.tasks_done, goal.tasks_total
        self._task_bar.setVisible(bool(task_count))
        self._task_bar.set_value("Tasks", f"{done_count} of {task_count}", done_count / (task_count or 1))
        meters = get_budget_meters(goal, formatting.format_rounded_duration)
        for meter_bar, meter in zip(self._budget_bars, meters, strict=True):
            meter_bar.set_value(
                meter.name.capitalize(), meter.text, meter.fraction, meter.fraction >= WARNING_THRESHOLD
            )
        (self._elapsed_timer.start if goal.state == GoalState.RUNNING else self._elapsed_timer.stop)()
        self._refresh_buttons()

    def _refresh_buttons(self) -> None:
        goal = self._goal
        goal_actions = self._actions.get_goal_actions(goal)
        needs_review = goal.state == GoalState.DONE and not goal.applied
        if needs_review:
            goal_actions.insert(0, UserAction("Review changes", partial(self.show_tab, "Changes")))
        if (labels := [action.label for action in goal_actions]) == self._button_labels:
            return
        self._button_labels = labels
        while (item := self._button_row.takeAt(0)) and (old_button := item.widget()):
            old_button.deleteLater()
        for index, action in enumerate(goal_actions):
            is_primary = index == 0 and (needs_review or goal.state == GoalState.PAUSED)
            self._button_row.addWidget(Button(*action, role="primary" if is_primary else ""))

    def _set_detail(self, detail: GoalDetail) -> None:
        self._detail = detail
        self._refresh_current_tab()

    def _refresh_current_tab(self) -> None:
        if not self._detail:
            return
        name = self._tab_bar.tabText(self._tab_bar.currentIndex())
        if name not in self._tabs_by_name:
            self._tabs_by_name[name] = TAB_CLASSES[name](self._actions, self._detail)
            self._tab_stack.addWidget(self._tabs_by_name[name])
        tab = self._tabs_by_name[name]
        tab.goal = self._detail
        tab.refresh()  # Before it is shown: each widget added to a visible tab lays out the whole tab again.
        self._tab_stack.setCurrentWidget(tab)

    def _run_search(self) -> None:
        """Search the current tab and, if it has no match, the event log. Empty text ends the search."""
        text = self.search_input.text()
        if not text and "Activity" in self._tabs_by_name:
            self._tabs_by_name["Activity"].find_text("")
        elif text and self.current_tab and not self.current_tab.find_text(text):
            self.show_tab("Activity")
            self._tabs_by_name["Activity"].find_text(text)
