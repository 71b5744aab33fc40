"""An editor with a send button, for corrections and messages."""

from collections.abc import Callable
from typing import Any

from PySide6.QtWidgets import QWidget

from lidloop.errors import LidloopError
from lidloop.protocol.frames import Request
from lidloop_desktop.actions import AppActions
from lidloop_desktop.ui.layouts import Column, Row
from lidloop_desktop.ui.text import PlainLabel, TextEditor
from lidloop_desktop.ui.widgets import Button, add_shortcut


class Composer(QWidget):
    """Sends its text with `build_request`. The text is kept under `draft_key` until it is accepted."""

    def __init__(
        self,
        actions: AppActions,
        draft_key: str,
        button_label: str,
        build_request: Callable[[str], Request[Any]],
    ) -> None:
        super().__init__()
        self._actions, self._draft_key, self._build_request = actions, draft_key, build_request
        self.editor, self._error_label = TextEditor("", (1, 6)), PlainLabel("", "error")
        self._send_button = Button(button_label, self._send_text)
        self._send_button.setToolTip("Ctrl+Enter")
        self.editor.setPlainText(actions.message_drafts.get(draft_key, ""))
        self.editor.textChanged.connect(self._save_draft)
        add_shortcut(self.editor, "Ctrl+Return", self._send_button.click, requires_focus=True)
        self.setLayout(Column(Row((self.editor, 1), self._send_button), self._error_label))
        self._save_draft()

    def set_placeholder(self, text: str) -> None:
        self.editor.setPlaceholderText(text)
        self.editor.setAccessibleName(text)

    def _save_draft(self) -> None:
        self._actions.message_drafts[self._draft_key] = text = self.editor.toPlainText()
        self._send_button.setEnabled(bool(text.strip()) and not self.editor.isReadOnly())

    def _send_text(self) -> None:
        self.editor.setReadOnly(True)
        self._save_draft()
        request = self._build_request(self.editor.toPlainText())
        self._actions.broker.send_request(
            self, request, lambda _: self._finish_sending(), self._finish_sending
        )

    def _finish_sending(self, error: LidloopError | None = None) -> None:
        self.editor.setReadOnly(False)
        self._error_label.set_text(str(error or ""))
        if not error:
            self.editor.clear()
        self._save_draft()
