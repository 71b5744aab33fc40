"""The Activity tab: the event log with one row for each event, and the selected event in full."""

import json

import shiboken6
from PySide6.QtCore import QAbstractListModel, QModelIndex, QRect, QSize, Qt
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import QStyle, QStyledItemDelegate, QStyleOptionViewItem, QTableView

from lidloop.protocol.control import GetEvents
from lidloop.protocol.enums import EventKind
from lidloop.protocol.events import EvidenceEvent, ToolResultEvent
from lidloop.protocol.records import Event, GoalDetail
from lidloop.utils.text import format_single_line
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.ui import theme
from lidloop_desktop.ui.layouts import Column, Row, Splitter
from lidloop_desktop.ui.lists import ModelIndex, draw_elided_text
from lidloop_desktop.ui.text import ElidedLabel, TextViewer
from lidloop_desktop.ui.widgets import ComboBox, enable_auto_scroll, is_scrolled_to_end
from lidloop_desktop.window.tabs.base import Tab
from lidloop_desktop.window.widgets.paging import Pager

PAGE_SIZE = 400
KINDS_BY_FILTER: dict[str, list[EventKind]] = {
    "Everything": [],
    "Milestones": [
        EventKind.STATE, EventKind.PLAN, EventKind.TASK, EventKind.NOTE, EventKind.CORRECTION,
        EventKind.CHECKPOINT, EventKind.EVIDENCE, EventKind.GATE, EventKind.STALL, EventKind.COMPACTION,
        EventKind.SLEEP, EventKind.APPLIED, EventKind.ESCALATION, EventKind.AMENDMENT,
    ],
    "Model text and messages": [EventKind.MODEL_TEXT, EventKind.MESSAGE],
    "Tool calls": [EventKind.TOOL_CALL, EventKind.TOOL_RESULT],
    "Warnings": [EventKind.PERMISSION_REQUEST, EventKind.STALL, EventKind.WARNING],
    "Compactions": [EventKind.COMPACTION],
}  # fmt: skip
_KINDS_BY_TONE: dict[theme.Tone, list[EventKind]] = {
    "accent": [
        EventKind.STATE, EventKind.TASK, EventKind.PLAN, EventKind.MESSAGE, EventKind.CORRECTION,
        EventKind.GATE, EventKind.AMENDMENT,
    ],
    "warning": [
        EventKind.CHECKPOINT, EventKind.COMPACTION, EventKind.SLEEP, EventKind.STALL, EventKind.WARNING,
        EventKind.ESCALATION,
    ],
    "success": [EventKind.EVIDENCE, EventKind.APPLIED],
    "error": [EventKind.PERMISSION_REQUEST],
}  # fmt: skip


class ActivityTab(Tab):
    """The goal's event log, loaded from its end, with a filter and a search."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__(actions, goal)
        self._search_text = ""
        self.filter_input, self._status_label = ComboBox("Show", KINDS_BY_FILTER), ElidedLabel("", "muted")
        self.filter_input.currentIndexChanged.connect(self._reload_events)
        self._pager = self._create_pager()
        self.model = _EventListModel()
        self.view = _create_event_view(self.model)
        self._detail_viewer = TextViewer()
        self._detail_viewer.setPlaceholderText("Select an event to see all of it.")
        self.view.selectionModel().currentChanged.connect(self._show_event_detail)
        self.view.verticalScrollBar().valueChanged.connect(self._handle_scroll)
        enable_auto_scroll(self.view.verticalScrollBar())
        splitter = Splitter(self.view, self._detail_viewer, (400, 110), vertical=True)
        self.setLayout(
            Column(Row(self.filter_input, (self._status_label, 1), spacing=12), (splitter, 1), margin=20)
        )

    def refresh(self) -> None:
        if self._pager.is_over_limit and is_scrolled_to_end(self.view.verticalScrollBar()):
            self._reload_events()
        else:
            self._pager.load_newer()

    def find_text(self, text: str) -> bool:
        self._search_text = text
        self._reload_events()
        return True

    def _reload_events(self) -> None:
        shiboken6.delete(self._pager)
        self._pager = self._create_pager()
        self.model.clear()
        self._detail_viewer.clear()

    def _create_pager(self) -> Pager[Event]:
        kinds = KINDS_BY_FILTER[self.filter_input.currentText()]
        request = GetEvents(self.goal.id, kinds=list(kinds), search=self._search_text, limit=PAGE_SIZE)
        return Pager(self._broker, self, request, self._prepend_events, self._append_events)

    def _handle_scroll(self, first_row: int) -> None:
        if first_row < PAGE_SIZE // 4:
            self._pager.load_older()

    def _prepend_events(self, events: list[Event]) -> None:
        scroll_bar = self.view.verticalScrollBar()
        value, maximum = scroll_bar.value(), scroll_bar.maximum()
        row_count = self.model.insert_events(0, events)
        scroll_bar.setMaximum(maximum + row_count)
        scroll_bar.setValue(value + row_count)

    def _append_events(self, events: list[Event]) -> None:
        self.model.insert_events(len(self.model.events), events)
        if self._search_text:
            prefix = "Events that contain" if self.model.events else "No event contains"
            self._status_label.set_text(f"{prefix} “{self._search_text}”")
        else:
            self._status_label.set_text("" if self.model.events else "No events yet.")

    def _show_event_detail(self, index: QModelIndex) -> None:
        if index.isValid():
            event = self.model.events[index.row()]
            data_text = json.dumps(event.data, ensure_ascii=False, indent=2) if event.data else ""
            self._detail_viewer.set_text(f"{event.text}\n\n{data_text}".strip())


class _EventListModel(QAbstractListModel):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []

    def rowCount(self, parent: ModelIndex | None = None) -> int:
        return len(self.events)

    def data(self, index: ModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> str | None:
        if role != Qt.ItemDataRole.AccessibleTextRole:
            return None
        event = self.events[index.row()]
        return format_single_line(f"{event.session} {event.kind} {event.text}", 300)

    def insert_events(self, index: int, events: list[Event]) -> int:
        """Insert `events`, except those of the kind `ACTIVITY`, at `index`. Return the number of new rows."""
        if visible_events := [event for event in events if event.kind != EventKind.ACTIVITY]:
            self.beginInsertRows(QModelIndex(), index, index + len(visible_events) - 1)
            self.events[index:index] = visible_events
            self.endInsertRows()
        return len(visible_events)

    def clear(self) -> None:
        self.beginResetModel()
        self.events = []
        self.endResetModel()


class _EventDelegate(QStyledItemDelegate):
    def __init__(self, model: _EventListModel, view: QTableView) -> None:
        super().__init__(view)
        self._model, self._line_height = model, view.fontMetrics().height()

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: ModelIndex) -> None:
        event = self._model.events[index.row()]
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(option.rect, theme.get_color("selection"))
        time_text = formatting.format_timestamp(event.timestamp, with_seconds=True)
        cells = [  # (text, width in line heights, color name)
            (time_text, 4 if len(time_text) < 9 else 7, "muted"),
            (event.session, 5.5, "text"),
            (event.kind, 5.5, _get_event_tone(event)),
        ]
        rect = option.rect.adjusted(8, 0, -8, 0)
        for text, relative_width, color_name in cells:
            width = round(relative_width * self._line_height)
            draw_elided_text(
                painter, QRect(rect.topLeft(), QSize(width, rect.height())), text, 0.9, color_name
            )
            rect.adjust(width + 8, 0, 0, 0)
        is_secondary = event.kind in (EventKind.SPEND, EventKind.TOOL_RESULT)
        draw_elided_text(painter, rect, event.text, 1, "muted" if is_secondary else "text")


def _get_event_tone(event: Event) -> theme.Tone:
    match event.payload:
        case ToolResultEvent(is_error=True) | EvidenceEvent(passed=False):
            return "error"
    return next((tone for tone, kinds in _KINDS_BY_TONE.items() if event.kind in kinds), "muted")


def _create_event_view(model: _EventListModel) -> QTableView:
    view = QTableView()  # A QListView would visit every row whenever one is inserted.
    view.setAccessibleName("Events")
    view.setShowGrid(False)
    view.setTabKeyNavigation(False)
    view.setSelectionMode(QTableView.SelectionMode.SingleSelection)
    view.horizontalHeader().hide()
    view.horizontalHeader().setStretchLastSection(True)
    view.verticalHeader().hide()
    view.verticalHeader().setDefaultSectionSize(view.fontMetrics().height() + 7)
    view.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    view.setModel(model)
    view.setItemDelegate(_EventDelegate(model, view))
    return view
