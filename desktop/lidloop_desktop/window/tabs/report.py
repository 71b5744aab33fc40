"""The Report tab."""

from PySide6.QtCore import QUrl
from PySide6.QtGui import (
    QDesktopServices,
    QGuiApplication,
    QTextCharFormat,
    QTextCursor,
    QTextDocument,
    QTextFormat,
)
from PySide6.QtWidgets import QTextBrowser

from lidloop.protocol.control import GetReport
from lidloop.protocol.records import GoalDetail
from lidloop_desktop.actions import AppActions
from lidloop_desktop.broker_client import LiveQuery
from lidloop_desktop.ui.layouts import Column, Row
from lidloop_desktop.ui.text import PlainLabel, find_next, split_long_lines
from lidloop_desktop.ui.widgets import Button
from lidloop_desktop.window.tabs.base import Tab

MAX_REPORT_LENGTH = 300_000


class ReportTab(Tab):
    """Renders the goal's Markdown report."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__(actions, goal)
        self._markdown = ""
        self._report_version: object = None
        self._report_query = LiveQuery(self._broker, self, lambda: GetReport(goal.id), self._show_report)
        self._viewer = MarkdownViewer()
        header = Row(
            (PlainLabel("Built from the broker's records, not from what a model says it did.", "muted"), 1),
            Button("Copy as Markdown", lambda: QGuiApplication.clipboard().setText(self._markdown)),
            Button(
                "Open its directory",
                lambda: QDesktopServices.openUrl(QUrl.fromLocalFile(goal.data_directory)),
            ),
        )
        self.setLayout(Column(header, self._viewer, margin=20))

    def refresh(self) -> None:
        goal = self.goal
        if (
            version := (goal.state, goal.applied, goal.tasks_done, len(goal.evidence))
        ) != self._report_version:
            self._report_version = version
            self._report_query.refresh()

    def find_text(self, text: str) -> bool:
        return find_next(self._viewer, text)

    def _show_report(self, markdown: str) -> None:
        self._markdown = markdown
        self._viewer.set_markdown(markdown[:MAX_REPORT_LENGTH])


class MarkdownViewer(QTextBrowser):
    """Renders untrusted Markdown. It shows HTML as text, loads no images and follows no links."""

    def __init__(self) -> None:
        super().__init__()
        self.setAccessibleName("Report")
        self.setOpenLinks(False)
        self.setTabChangesFocus(True)
        self.document().setDocumentMargin(18)
        self.document().setIndentWidth(18)

    def set_markdown(self, markdown: str) -> None:
        # Qt reads an image's file even if `loadResource` rejects it, so break the image syntax.
        text = split_long_lines(markdown).replace("![", "!\u200b[")
        self.document().setMarkdown(text, QTextDocument.MarkdownFeature.MarkdownNoHTML)
        cursor = QTextCursor(self.document())
        cursor.beginEditBlock()
        _format_block(cursor)
        while cursor.movePosition(QTextCursor.MoveOperation.NextBlock):
            _format_block(cursor)
        cursor.endEditBlock()


def _format_block(cursor: QTextCursor) -> None:
    """Let the block at `cursor` wrap and, if it is a heading, give it margins and a smaller font."""
    block_format = cursor.blockFormat()
    if heading_level := block_format.headingLevel():
        block_format.setTopMargin(18 if cursor.blockNumber() else 0)
        block_format.setBottomMargin(6)
        char_format = QTextCharFormat()
        char_format.setProperty(QTextFormat.Property.FontSizeAdjustment, int(heading_level == 1))
        selection = QTextCursor(cursor)
        selection.movePosition(QTextCursor.MoveOperation.EndOfBlock, QTextCursor.MoveMode.KeepAnchor)
        selection.mergeCharFormat(char_format)
    block_format.setNonBreakableLines(False)
    cursor.setBlockFormat(block_format)
