"""The base class of the tabs of a goal's page."""

from PySide6.QtWidgets import QWidget

from lidloop.protocol.records import GoalDetail
from lidloop_desktop.actions import AppActions


class Tab(QWidget):
    """One view of a goal. The page replaces `goal` and calls `refresh` while the tab is selected."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__()
        self._actions, self._broker = actions, actions.broker
        self.goal = goal

    def refresh(self) -> None:
        """Update the widgets from `goal`."""
        raise NotImplementedError

    def find_text(self, text: str) -> bool:
        """Show the next occurrence of `text`. If it returns False, the page searches the event log."""
        return False
