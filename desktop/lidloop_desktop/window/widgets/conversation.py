"""Shows a transcript or a message thread as one selectable document."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from PySide6.QtGui import QColor, QTextBlockFormat, QTextCharFormat, QTextCursor

from lidloop.utils.text import format_single_line
from lidloop_desktop.ui import theme
from lidloop_desktop.ui.text import TextViewer, split_long_lines
from lidloop_desktop.ui.widgets import enable_auto_scroll

MAX_ENTRY_LENGTH = 64_000
MAX_ENTRY_LINES = 400


class ConversationEntry(NamedTuple):
    """One turn or message. `color` and `highlighted` apply to its header."""

    author: str
    caption: str
    text: str
    color: QColor
    monospace: bool = False
    highlighted: bool = False


class ConversationView(TextViewer):
    """A viewer that follows new entries while it is scrolled to the end, and reports a scroll to the top."""

    def __init__(
        self, name: str, placeholder: str, on_scroll_to_top: Callable[[], object] = lambda: None
    ) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setPlaceholderText(placeholder)
        self.document().setDocumentMargin(10)
        enable_auto_scroll(self.verticalScrollBar())
        self.verticalScrollBar().valueChanged.connect(lambda value: value == 0 and on_scroll_to_top())

    def append_entries(self, entries: Sequence[ConversationEntry]) -> None:
        self._insert_entries(QTextCursor.MoveOperation.End, entries)

    def prepend_entries(self, entries: Sequence[ConversationEntry]) -> None:
        """Insert `entries` at the top, and keep the visible text in view."""
        first_visible_number, previous_block_count = self.firstVisibleBlock().blockNumber(), self.blockCount()
        self._insert_entries(QTextCursor.MoveOperation.Start, entries)
        block = self.document().findBlockByNumber(
            first_visible_number + self.blockCount() - previous_block_count
        )
        self.verticalScrollBar().setValue(block.firstLineNumber())

    def _insert_entries(
        self, position: QTextCursor.MoveOperation, entries: Sequence[ConversationEntry]
    ) -> None:
        muted_color = theme.get_color("muted")
        cursor = QTextCursor(self.document())
        cursor.movePosition(position)
        cursor.beginEditBlock()
        for entry in entries:
            header_format = QTextBlockFormat()
            if entry.highlighted:
                header_format.setBackground(theme.get_tint("warning"))
            cursor.setBlockFormat(header_format)
            cursor.insertText(
                format_single_line(entry.author, 200), _create_char_format(entry.color, bold=True)
            )
            cursor.insertText(f"   {entry.caption}", _create_char_format(muted_color, 0.9))
            cursor.insertBlock(QTextBlockFormat())
            body_format = (
                _create_char_format(muted_color, monospace=True) if entry.monospace else _create_char_format()
            )
            cursor.insertText(split_long_lines(_truncate_entry(entry.text.strip("\n"))), body_format)
            cursor.insertBlock(QTextBlockFormat(), _create_char_format(scale=0.6))
            cursor.insertBlock()
        cursor.endEditBlock()


def _truncate_entry(text: str) -> str:
    """Remove the middle of `text` to meet both limits. The end holds a command's result or a tool call."""
    max_length, max_lines = MAX_ENTRY_LENGTH // 2, MAX_ENTRY_LINES // 2
    head = "\n".join(text[:max_length].split("\n", max_lines)[:max_lines])
    tail = "\n".join(text[-max_length:].rsplit("\n", max_lines)[-max_lines:])
    omitted_count = len(text) - len(head) - len(tail)
    return (
        f"{head}\n… {omitted_count:,} characters are not shown here …\n{tail}"
        if omitted_count > 100
        else text
    )


def _create_char_format(
    color: QColor | None = None, scale: float = 1, **font_options: bool
) -> QTextCharFormat:
    char_format = QTextCharFormat()
    char_format.setFont(theme.get_font(scale, **font_options))
    if color:
        char_format.setForeground(color)
    return char_format
