"""The fallback for a desktop without a notification server.

`QSystemTrayIcon.showMessage` is not used: it shows nothing with a StatusNotifier tray or without a tray.
"""

from collections.abc import Callable

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QApplication, QWidget

from lidloop.utils.text import format_single_line
from lidloop_desktop.ui.layouts import Card, Column
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel

WIDTH = 340
MARGIN = 12
TIMEOUT_MS = 10_000


class Toast(QWidget):
    """A notification window in the top right corner, below any other toasts. It never takes the focus."""

    def __init__(self, title: str, body: str, on_click: Callable[[], object]) -> None:
        super().__init__(None, Qt.WindowType.ToolTip)
        self._on_click = on_click
        self.setWindowTitle("Lidloop notification")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        content = Card(ElidedLabel(title, "heading"), PlainLabel(format_single_line(body, 300)))
        content.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setLayout(Column(content))
        self.setFixedSize(WIDTH, self.heightForWidth(WIDTH))
        screen_rect = self.screen().availableGeometry()
        toasts = [window for window in QApplication.topLevelWidgets() if isinstance(window, Toast)]
        top = max(
            (toast.geometry().bottom() for toast in toasts if toast.isVisible()), default=screen_rect.top()
        )
        self.move(screen_rect.right() - WIDTH - MARGIN, top + MARGIN)
        QTimer.singleShot(TIMEOUT_MS, self, self.close)
        self.show()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._on_click()
        self.close()
