"""The banner that reports why the broker cannot be used."""

from lidloop.errors import ErrorCode
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.ui.layouts import Column, Panel, Row
from lidloop_desktop.ui.text import PlainLabel
from lidloop_desktop.ui.widgets import Button


class ConnectionBanner(Panel):
    """Shows the connection error and its remedy, with a button that starts or restarts the broker."""

    def __init__(self, actions: AppActions) -> None:
        title_label, message_label, remedy_label = PlainLabel("", "heading"), PlainLabel(), PlainLabel()
        button = Button("", lambda: actions.get_broker_action().callback(), "primary")
        text_column = Column(title_label, message_label, remedy_label, spacing=4)
        super().__init__(Row((text_column, 1), button, spacing=16, margin=12), "banner")
        self._actions, self._button = actions, button
        self._title_label, self._message_label, self._remedy_label = title_label, message_label, remedy_label

    def refresh(self) -> None:
        error = self._actions.broker.connection_error
        self.setVisible(error is not None)
        if error:
            is_failure = error.code != ErrorCode.BROKER_UNAVAILABLE
            self._title_label.set_text(formatting.summarize_connection_error(error) if is_failure else "")
            self._message_label.set_text(error.message)
            self._remedy_label.set_text(error.remedy)
            self._button.setText(self._actions.get_broker_action().label)
