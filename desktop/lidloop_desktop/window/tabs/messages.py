"""The Messages tab."""

from lidloop.protocol.enums import SessionState
from lidloop.protocol.records import ACTIVE_STATES, GoalDetail
from lidloop_desktop.actions import AppActions
from lidloop_desktop.ui.layouts import Column
from lidloop_desktop.window.tabs.base import Tab
from lidloop_desktop.window.widgets.threads import ThreadBrowser


class MessagesTab(Tab):
    """Shows the message threads of the goal's sessions."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__(actions, goal)
        self.thread_browser = ThreadBrowser(self._broker, goal.id)
        self.setLayout(Column(self.thread_browser, margin=20))

    def refresh(self) -> None:
        sessions = self.goal.sessions if self.goal.state in ACTIVE_STATES else []
        states_by_address = {f"{self.goal.id}/{session.id}": session.state for session in sessions}
        self.thread_browser.refresh(
            [address for address, state in states_by_address.items() if state != SessionState.ENDED],
            {address for address, state in states_by_address.items() if state == SessionState.WORKING},
        )
