"""The interface through which the tray icon, notifications, windows and dialogs use the app."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from PySide6.QtWidgets import QWidget

from lidloop.errors import LidloopError
from lidloop.protocol.frames import Request
from lidloop.protocol.records import Goal
from lidloop_desktop.broker_client import BrokerClient
from lidloop_desktop.preferences import Preferences

HOME_PAGE = "home"
EXTERNAL_PEERS_PAGE = "external_peers"


class UserAction(NamedTuple):
    """An operation that is offered as a button or a menu item."""

    label: str
    callback: Callable[[], object]


class AppActions(Protocol):
    """Shared state and user operations. `AppController` implements it, and no window imports that class."""

    broker: BrokerClient
    preferences: Preferences
    message_drafts: dict[str, str]  # Unsent text by page ID. It outlives the page and the window.

    def show_window(self, page_id: str = "", tab_name: str = "") -> QWidget:
        """Show the main window. `page_id` is a goal ID, `HOME_PAGE` or `EXTERNAL_PEERS_PAGE`."""

    def open_window[W: QWidget](self, key: str, create_window: Callable[[], W]) -> W:
        """Raise the open window that has `key`, or create it. A window is deleted when it is closed."""

    def open_new_goal(self) -> None: ...

    def open_settings(self) -> None: ...

    def open_checkpoint(self, checkpoint_id: str) -> None: ...

    def start_demo(self) -> None: ...

    def pause_all_goals(self) -> None: ...

    def get_goal_actions(self, goal: Goal) -> list[UserAction]:
        """Return the operations that the goal's state allows, the most likely one first."""

    def get_broker_action(self) -> UserAction:
        """Return the operation that may resolve `broker.connection_error`: a start or a restart."""

    def send_request[R](self, request: Request[R], on_success: Callable[[R], object] = ...) -> None:
        """Send `request` without blocking, and show an error dialog if it fails."""

    def show_error(self, error: LidloopError) -> None: ...
