"""Input controls, keyboard shortcuts and scroll bar behavior."""

from collections.abc import Callable, Iterable

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QKeyEvent, QKeySequence, QMouseEvent, QShortcut, QWheelEvent
from PySide6.QtWidgets import (
    QComboBox,
    QLineEdit,
    QProgressBar,
    QPushButton,
    QScrollBar,
    QStyledItemDelegate,
    QWidget,
)


class Button(QPushButton):
    """A push button that is never a dialog's default, so Enter activates it only when it has the focus."""

    def __init__(self, text: str, on_click: Callable[[], object], role: str = "") -> None:
        super().__init__(text)
        self.setProperty("role", role)
        self.setAutoDefault(False)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.clicked.connect(lambda: on_click())

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """Ignore the second click: the next checkpoint's button may have moved under the pointer."""

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.click()
        else:
            super().keyPressEvent(event)


class ComboBox(QComboBox):
    """A drop-down list of labels that ignores the mouse wheel."""

    def __init__(self, name: str, labels: Iterable[str]) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setItemDelegate(QStyledItemDelegate(self))
        self.addItems(list(labels))
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # Scrolling the page must not change "Allow once" to "Always allow".


class LineEdit(QLineEdit):
    """A single-line input with an accessible name."""

    def __init__(self, name: str, placeholder: str = "") -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setPlaceholderText(placeholder)


class ProgressBar(QProgressBar):
    """A thin progress bar without text."""

    def __init__(self, *, indeterminate: bool = False) -> None:
        super().__init__()
        self.setTextVisible(False)
        self.setRange(0, 0 if indeterminate else 1000)


def add_shortcut(
    widget: QWidget, keys: str, callback: Callable[[], object], *, requires_focus: bool = False
) -> None:
    """Bind `keys` in the widget's window or, with `requires_focus`, only while the widget has the focus."""
    shortcut = QShortcut(QKeySequence(keys), widget)
    if requires_focus:
        shortcut.setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)
    shortcut.activated.connect(callback)


def is_scrolled_to_end(scroll_bar: QScrollBar) -> bool:
    return scroll_bar.value() == scroll_bar.maximum()


def enable_auto_scroll(scroll_bar: QScrollBar) -> None:
    """Keep `scroll_bar` at its maximum as content is added, until the user scrolls up."""
    is_following, previous_value = True, 0

    def handle_value_change() -> None:
        nonlocal is_following, previous_value
        is_following = is_scrolled_to_end(scroll_bar) or (
            is_following and scroll_bar.value() >= previous_value
        )
        previous_value = scroll_bar.value()

    def handle_range_change() -> None:
        if is_following:
            scroll_bar.setValue(scroll_bar.maximum())

    scroll_bar.valueChanged.connect(handle_value_change)
    # Deferred, because scrolling a text view lays out wrapped lines, which changes the range again.
    scroll_bar.rangeChanged.connect(lambda: QTimer.singleShot(0, scroll_bar, handle_range_change))
