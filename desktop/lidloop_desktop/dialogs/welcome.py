"""The dialog that is shown on the first run."""

from collections.abc import Callable

from PySide6.QtCore import QSize
from PySide6.QtWidgets import QLabel

from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.dialogs.account import ApiKeyPanel, AutostartPanel
from lidloop_desktop.dialogs.base import Dialog
from lidloop_desktop.ui import icons
from lidloop_desktop.ui.layouts import Column, Row, Separator
from lidloop_desktop.ui.text import PlainLabel
from lidloop_desktop.ui.widgets import Button


class WelcomeDialog(Dialog):
    """Asks for an API key, and offers autostart and the demo."""

    def __init__(self, actions: AppActions) -> None:
        super().__init__("Welcome to Lidloop")
        self.finished.connect(lambda: actions.preferences.set_welcome_shown())
        logo = QLabel()
        logo.setPixmap(icons.create_app_icon().pixmap(QSize(44, 44), self.devicePixelRatioF()))
        api_key_panel = ApiKeyPanel(actions.broker)
        body = Column(
            Row(logo, (PlainLabel("Welcome to Lidloop", "title"), 1), spacing=14),
            PlainLabel(formatting.PRODUCT_DESCRIPTION),
            Separator(),
            api_key_panel,
            AutostartPanel(),
            Separator(),
            PlainLabel("The demo needs no key: its model is scripted, and everything else is real.", "muted"),
            None,
            spacing=14,
            margin=24,
        )
        footer = Row(
            Button("Try the demo", lambda: self._run_and_close(actions.start_demo)),
            None,
            Button("Later", self.close),
            Button("New goal…", lambda: self._run_and_close(actions.open_new_goal), "primary"),
        )
        self.set_content(body, footer, width=580)
        api_key_panel.setFocus()

    def _run_and_close(self, callback: Callable[[], None]) -> None:
        callback()
        self.close()
