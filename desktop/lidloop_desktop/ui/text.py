"""Widgets that display untrusted text of any length as plain text, never as markup."""

import html
import re

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QPainter, QPaintEvent, QResizeEvent, QTextOption
from PySide6.QtWidgets import QLabel, QPlainTextEdit, QSizePolicy, QTextEdit, QWidget

from lidloop.utils.text import format_single_line, sanitize_text
from lidloop_desktop.ui import theme

MAX_LABEL_LENGTH = 10_000
MAX_LINE_LENGTH = 2000


def split_long_lines(text: str) -> str:
    """Sanitize `text` and split lines at `MAX_LINE_LENGTH`. Qt takes seconds to lay out a very long line."""
    return "\n".join(
        line[start : start + MAX_LINE_LENGTH]
        for line in sanitize_text(text).split("\n")
        for start in range(0, len(line) or 1, MAX_LINE_LENGTH)
    )


def format_tooltip(text: str) -> str:
    """Escape `text` for a tooltip, which has no plain text mode."""
    return f'<p style="white-space: pre-wrap">{html.escape(sanitize_text(text, 600))}</p>'


def set_style_property(widget: QWidget, name: str, value: object) -> None:
    """Set a property that the style sheet selects on, and reapply the style."""
    if widget.property(name) != value:
        widget.setProperty(name, value)
        widget.style().unpolish(widget)
        widget.style().polish(widget)


def find_next(view: QPlainTextEdit | QTextEdit, text: str) -> bool:
    """Select the next occurrence of `text`, wrapping around to the start. Return False if there is none."""
    if view.find(text):
        return True
    cursor = view.document().find(text)
    if not cursor.isNull():
        view.setTextCursor(cursor)
    return not cursor.isNull()


class PlainLabel(QLabel):
    """A paragraph of plain text that is hidden while it is empty."""

    def __init__(self, text: str = "", role: str = "", *, wrap: bool = True) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setProperty("role", role)
        self.setWordWrap(wrap)
        if wrap:
            self.setMinimumWidth(40)
            self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
            self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.set_text(text)

    def set_text(self, text: str, role: str = "") -> None:
        if role:
            set_style_property(self, "role", role)
        # QLabel wraps only between words, so insert zero-width spaces into very long words.
        self.setText(re.sub(r"\S{60}(?=\S)", "\\g<0>\u200b", sanitize_text(text, MAX_LABEL_LENGTH)))
        if self.parentWidget() or not text:  # Showing a widget that has no parent would open a window.
            self.setVisible(bool(text))


class ElidedLabel(QLabel):
    """One line of plain text, elided to the available width."""

    def __init__(self, text: str = "", role: str = "") -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setProperty("role", role)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.set_text(text)

    def set_text(self, text: str) -> None:
        self.setText(format_single_line(text, 400))
        self.setToolTip(format_tooltip(text) if len(text) > 40 else "")

    def paintEvent(self, event: QPaintEvent) -> None:
        elided_text = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideRight, self.width())
        with QPainter(self) as painter:
            painter.drawText(self.rect(), self.alignment(), elided_text)


class StatusBadge(PlainLabel):
    """A short label on a colored background."""

    def __init__(self, text: str = "", tone: theme.Tone = "muted") -> None:
        super().__init__(text, "badge", wrap=False)
        self.setProperty("tone", tone)
        self.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)

    def set_status(self, text: str, tone: theme.Tone) -> None:
        self.set_text(text)
        set_style_property(self, "tone", tone)


class TextEditor(QPlainTextEdit):
    """A multi-line input. With `line_range`, a minimum and a maximum, its height follows its content."""

    def __init__(
        self, placeholder: str = "", line_range: tuple[int, int] | None = None, *, monospace: bool = False
    ) -> None:
        super().__init__()
        self._line_range = line_range
        self.setPlaceholderText(placeholder)
        self.setTabChangesFocus(True)
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        if monospace:
            self.setFont(theme.get_font(monospace=True))
        if line_range:
            self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
            # Queued, because a layout ignores an invalidation that arrives during its own update.
            size_changed = self.document().documentLayout().documentSizeChanged
            size_changed.connect(self.updateGeometry, Qt.ConnectionType.QueuedConnection)

    def sizeHint(self) -> QSize:
        if not self._line_range:
            return super().sizeHint()
        min_lines, max_lines = self._line_range
        line_count = min(max(self.document().lineCount(), min_lines), max_lines)
        return QSize(200, line_count * self.fontMetrics().lineSpacing() + 16)

    def minimumSizeHint(self) -> QSize:
        return QSize(60, self.sizeHint().height() if self._line_range else 40)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if self._line_range:  # `lineCount` includes wrapped lines only after their block is laid out.
            document = self.document()
            for block_number in range(min(document.blockCount(), self._line_range[1])):
                document.documentLayout().blockBoundingRect(document.findBlockByNumber(block_number))


class TextViewer(TextEditor):
    """A read-only, selectable view of plain text of any length."""

    def __init__(
        self, text: str = "", line_range: tuple[int, int] | None = None, *, monospace: bool = False
    ) -> None:
        super().__init__("", line_range, monospace=monospace)
        self.setReadOnly(True)
        self.setUndoRedoEnabled(False)
        self.setProperty("role", "code" if monospace else "")
        self.set_text(text)

    def set_text(self, text: str) -> None:
        self.setPlainText(split_long_lines(text))
