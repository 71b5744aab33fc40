"""The main window: a sidebar and the selected page. Pages other than Home are imported on first use."""

from PySide6.QtCore import QEvent, QSize
from PySide6.QtGui import QCloseEvent, QColor
from PySide6.QtWidgets import QWidget

from lidloop.protocol.records import ENDED_STATES, Goal
from lidloop_desktop import formatting
from lidloop_desktop.actions import EXTERNAL_PEERS_PAGE, HOME_PAGE, AppActions
from lidloop_desktop.ui import icons, theme
from lidloop_desktop.ui.layouts import Column, Panel, Row
from lidloop_desktop.ui.lists import ListRow, SelectionList
from lidloop_desktop.ui.widgets import Button, add_shortcut
from lidloop_desktop.window.home import HomePage
from lidloop_desktop.window.widgets.banner import ConnectionBanner
lazy from lidloop_desktop.window.external_peers import ExternalPeersPage
lazy from lidloop_desktop.window.goal import GoalPage


class MainWindow(QWidget):
    """Lists the pages and goals in a sidebar, and shows the selected one."""

    def __init__(self, actions: AppActions) -> None:
        super().__init__()
        self._actions, self._broker = actions, actions.broker
        self._pending_page_id = ""
        self._missed_goal_ids: set[str] = set()
        self._has_overview = False
        self.page: HomePage | ExternalPeersPage | GoalPage | None = None
        self.sidebar = SelectionList("Pages and goals", self._open_page, "frameless")
        self._banner = ConnectionBanner(actions)
        self._content_layout = Column(self._banner, spacing=0)
        self.setLayout(Row(self._create_sidebar_panel(), (self._content_layout, 1), spacing=0))
        self.setWindowTitle("Lidloop")
        self.resize(QSize(1180, 780).boundedTo(self.screen().availableSize() * 0.92))
        if geometry := actions.preferences.get_window_geometry():
            self.restoreGeometry(geometry)
        add_shortcut(self, "Ctrl+N", actions.open_new_goal)
        add_shortcut(self, "Ctrl+,", actions.open_settings)
        add_shortcut(self, "Ctrl+W", self.close)
        add_shortcut(self, "Ctrl+L", self.sidebar.setFocus)
        self._broker.set_watching(self, True)
        self._broker.changed.connect(self._refresh)
        self._refresh()
        self.sidebar.setFocus()

    def show_page(self, page_id: str, tab_name: str) -> None:
        """Select `page_id`. A goal that is not listed yet is selected as soon as it is."""
        self._pending_page_id = page_id
        self._refresh()
        if tab_name and self.sidebar.current_key == page_id and isinstance(self.page, GoalPage):
            self.page.show_tab(tab_name)

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.ActivationChange and self.isActiveWindow():
            self._update_missed_goals()

    def closeEvent(self, event: QCloseEvent) -> None:
        self._actions.preferences.set_window_geometry(self.saveGeometry())
        self._broker.set_watching(self, False)

    def _create_sidebar_panel(self) -> QWidget:
        new_goal_button = Button(" New goal", self._actions.open_new_goal, "primary")
        new_goal_button.setIcon(icons.create_glyph_icon("plus", QColor("white")))
        settings_button = Button(" Settings", self._actions.open_settings, "flat")
        settings_button.setIcon(icons.create_glyph_icon("settings", theme.get_color("placeholder")))
        panel = Panel(
            Column(new_goal_button, (self.sidebar, 1), settings_button, spacing=10, margin=12), "sidebar"
        )
        panel.setFixedWidth(self.fontMetrics().height() * 15)
        return panel

    def _update_missed_goals(self) -> None:
        """Record the goals that ended while this window was closed or inactive."""
        overview, preferences = self._broker.overview, self._actions.preferences
        last_seen_at = preferences.get_last_seen_at()
        unseen_goals = [
            goal for goal in formatting.get_ended_goals(overview) if goal.changed_at > last_seen_at
        ]
        if unseen_goals and not (self._has_overview and self.isActiveWindow()):
            unseen_ids = {goal.id for goal in unseen_goals}
            if self._missed_goal_ids.isdisjoint(unseen_ids):
                self._missed_goal_ids.clear()  # They are from an earlier inactive period.
            self._missed_goal_ids.update(unseen_ids)
        if unseen_goals and self.isActiveWindow():
            preferences.set_last_seen_at(unseen_goals[0].changed_at)
        self._has_overview = overview.seq >= 0

    def _refresh(self) -> None:
        self._update_missed_goals()
        overview = self._broker.overview
        rows = [
            ListRow(
                HOME_PAGE, "Home", icon_name="home", badge_count=formatting.count_pending_decisions(overview)
            ),
            ListRow(EXTERNAL_PEERS_PAGE, "External peers", icon_name="peers"),
        ]
        for title, is_ended in (("Goals", False), ("Ended", True)):
            if goals := [goal for goal in overview.goals if (goal.state in ENDED_STATES) == is_ended]:
                rows += [ListRow("", title), *map(self._build_goal_row, goals)]
        previous_page = self.page
        self.sidebar.set_rows(rows)
        if self._pending_page_id and any(row.key == self._pending_page_id for row in rows):
            self.sidebar.select_key(self._pending_page_id)
            self._pending_page_id = ""
        self._banner.refresh()
        if self.page and self.page is previous_page:  # `_open_page` has already refreshed a new page.
            self.page.refresh()

    def _build_goal_row(self, goal: Goal) -> ListRow:
        status = formatting.get_status(goal)
        subtitle = formatting.join_with_dots(status.label, formatting.format_project_name(goal))
        checkpoint_count = sum(checkpoint.goal == goal.id for checkpoint in self._broker.overview.checkpoints)
        return ListRow(goal.id, goal.outcome, subtitle, status.tone, badge_count=checkpoint_count)

    def _open_page(self, page_id: str) -> None:
        if self.page:
            self.page.hide()
            self.page.deleteLater()
        if goal := self._broker.get_goal(page_id):
            self.page = GoalPage(self._actions, goal)
        elif page_id == EXTERNAL_PEERS_PAGE:
            self.page = ExternalPeersPage(self._actions)
        else:
            self.page = HomePage(self._actions, self._missed_goal_ids)
        self._content_layout.addWidget(self.page, 1)
        self.page.refresh()
