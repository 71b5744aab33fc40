"""The base class of every dialog, and the error and confirmation dialogs."""

from PySide6.QtCore import QEvent
from PySide6.QtWidgets import QDialog

from lidloop.errors import LidloopError
from lidloop_desktop.actions import UserAction
from lidloop_desktop.ui.layouts import Column, LayoutItem, Panel, Row
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel, TextViewer
from lidloop_desktop.ui.widgets import Button, add_shortcut


class Dialog(QDialog):
    """A non-modal dialog with a body and a footer."""

    def __init__(self, title: str) -> None:
        self._fits_content = False  # Set first, because Qt calls `event` during construction.
        super().__init__()
        self.setWindowTitle(title)
        add_shortcut(self, "Ctrl+W", self.close)

    def set_content(
        self, body: LayoutItem, *footer: LayoutItem, width: int, height: int | None = None
    ) -> None:
        """Lay out the dialog. Without `height` it grows to fit its content. It never exceeds the screen."""
        self.setLayout(Column(body, Panel(Column(*footer, margin=14), "footer"), spacing=0))
        self._fits_content = height is None
        self._resize_within_screen(width, height or 0)

    def event(self, event: QEvent) -> bool:
        if (
            event.type() == QEvent.Type.LayoutRequest and self._fits_content
        ):  # An error label may have appeared.
            self._resize_within_screen(self.width(), self.height())
        return super().event(event)

    def _resize_within_screen(self, width: int, height: int) -> None:
        if self._fits_content:
            content_height = (
                self.heightForWidth(width) if self.hasHeightForWidth() else self.sizeHint().height()
            )
            height = max(height, content_height)
        self.resize(width, min(height, self.screen().availableGeometry().height() - 60))


class ErrorDialog(Dialog):
    """Shows the message and the remedy of a failed request."""

    def __init__(self, error: LidloopError) -> None:
        super().__init__("Lidloop error")
        details = TextViewer(str(error), (3, 14))
        body = Column(PlainLabel("The request failed", "title"), details, margin=20, spacing=12)
        close_button = Button("Close", self.close, "primary")
        self.set_content(body, Row(None, close_button), width=520)
        close_button.setFocus()


class ConfirmDialog(Dialog):
    """Asks for confirmation before a destructive `action` on `subject`. Cancel has the focus."""

    def __init__(self, title: str, subject: str, consequence: str, action: UserAction) -> None:
        super().__init__(title)
        self.accepted.connect(action.callback)
        body = Column(
            PlainLabel(f"{title}?", "title"),
            ElidedLabel(subject),
            PlainLabel(consequence, "muted"),
            margin=20,
        )
        cancel_button = Button("Cancel", self.close)
        self.set_content(
            body, Row(None, cancel_button, Button(action.label, self.accept, "danger")), width=460
        )
        cancel_button.setFocus()
