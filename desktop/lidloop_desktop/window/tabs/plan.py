"""The Plan tab: the plan, the task board, open questions and decisions."""

from functools import partial
from typing import NamedTuple

from PySide6.QtWidgets import QWidget

from lidloop.protocol.enums import CheckpointState, TaskState
from lidloop.protocol.records import Checkpoint, GoalDetail, Note, Task
from lidloop.utils.text import format_single_line
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.dialogs.base import Dialog
from lidloop_desktop.ui.layouts import ALIGN_TOP, Card, Column, Panel, Row, ScrollArea, WidgetList
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel, StatusBadge, TextViewer
from lidloop_desktop.ui.theme import Tone
from lidloop_desktop.ui.widgets import Button
from lidloop_desktop.window.tabs.base import Tab

BOARD_COLUMNS = {
    "Queued": [TaskState.QUEUED],
    "Working": [TaskState.WORKING],
    "In review": [TaskState.HANDED_OVER],
    "Closed": [TaskState.ACCEPTED, TaskState.CANCELLED],
}
MAX_ENTRIES = 100  # The Activity tab has the older ones.
MAX_ENTRY_LENGTH = 2000
_NOTE_TONES: dict[str, Tone] = {"decision": "accent", "fact": "muted", "question": "warning"}
_CHECKPOINT_TONES: dict[CheckpointState, Tone] = {
    CheckpointState.OPEN: "warning",
    CheckpointState.APPROVED: "success",
    CheckpointState.DENIED: "error",
    CheckpointState.WITHDRAWN: "muted",
}


class _Entry(NamedTuple):
    """A note or a checkpoint, prepared for display."""

    created_at: float
    label: str
    tone: Tone
    text: str
    source: str

    @property
    def is_open(self) -> bool:
        return self.tone == "warning"


class PlanTab(Tab):
    """Shows the plan, the tasks by state, and the notes and checkpoints, newest first."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__(actions, goal)
        self._plan_label = PlainLabel()
        self._columns = {
            name: (PlainLabel("", "small"), WidgetList(self._create_task_card)) for name in BOARD_COLUMNS
        }
        panels = [
            Panel(Column(*widgets, None, margin=8), "board_column") for widgets in self._columns.values()
        ]
        self._board = Panel(Row(*((panel, 1) for panel in panels), spacing=10))
        self._open_entries = WidgetList(_create_entry_row, spacing=10)
        self._closed_entries = WidgetList(_create_entry_row, "Nothing yet.", spacing=10)
        self._open_card = Card(self._open_entries, title="Still open")
        closed_card = Card(self._closed_entries, title="Decisions and notes")
        self.setLayout(
            Column(
                ScrollArea(Card(self._plan_label, title="Plan"), self._board, self._open_card, closed_card)
            )
        )

    def refresh(self) -> None:
        goal = self.goal
        self._plan_label.set_text(goal.plan or "No plan has been written yet.")
        self._board.setVisible(bool(goal.tasks))
        for name, (title_label, task_cards) in self._columns.items():
            task_cards.set_items(tasks := [task for task in goal.tasks if task.state in BOARD_COLUMNS[name]])
            title_label.set_text(f"{name}  {len(tasks)}")
        entries = sorted(
            [*map(_build_note_entry, goal.notes), *map(_build_checkpoint_entry, goal.checkpoints)],
            reverse=True,
        )
        open_entries = [entry for entry in entries if entry.is_open]
        self._open_entries.set_items(open_entries[:MAX_ENTRIES])
        self._open_card.setVisible(bool(open_entries))
        self._closed_entries.set_items([entry for entry in entries if not entry.is_open][:MAX_ENTRIES])

    def _create_task_card(self, task: Task) -> QWidget:
        metadata = formatting.join_with_dots(
            task.id,
            "cancelled" if task.state == TaskState.CANCELLED else "",
            f"after {', '.join(task.dependencies)}"
            if task.dependencies and task.state == TaskState.QUEUED
            else "",
            formatting.format_count(task.reworks, "rework") if task.reworks else "",
        )
        open_details = partial(
            self._actions.open_window, f"task {self.goal.id} {task.id}", lambda: TaskDialog(task)
        )
        details_button = Button("Details", open_details, "link")
        details_button.setAccessibleName(f"Details of {task.id}")
        footer = Row((PlainLabel(metadata, "small"), 1), details_button)
        layout = Column(PlainLabel(format_single_line(task.title, 160)), footer, spacing=2)
        layout.setContentsMargins(10, 8, 2, 2)
        return Panel(layout, "card")


class TaskDialog(Dialog):
    """Shows a task's instructions, role, paths and last handover."""

    def __init__(self, task: Task) -> None:
        super().__init__(f"Task {task.id}")
        sections = {
            "Instructions": task.instructions,
            "Role": task.role,
            "May change": "\n".join(task.paths or []),
            "Handover": task.handover,
        }
        viewer = TextViewer("\n\n".join(f"{title}:\n{text}" for title, text in sections.items() if text))
        body = Column(ElidedLabel(task.title, "title"), viewer, margin=20, spacing=12)
        self.set_content(body, Row(None, Button("Close", self.close)), width=620, height=480)


def _build_note_entry(note: Note) -> _Entry:
    return _Entry(note.created_at, note.kind.capitalize(), _NOTE_TONES[note.kind], note.text, note.author)


def _build_checkpoint_entry(checkpoint: Checkpoint) -> _Entry:
    selected_option = checkpoint.options[checkpoint.option - 1] if checkpoint.option else ""
    answer = formatting.join_with_dots(selected_option, checkpoint.note)
    text = f"{checkpoint.question}\nYour answer: {answer}" if answer else checkpoint.question
    label, tone = checkpoint.state.capitalize(), _CHECKPOINT_TONES[checkpoint.state]
    return _Entry(checkpoint.created_at, label, tone, text, f"asked by {checkpoint.asker}")


def _create_entry_row(entry: _Entry) -> QWidget:
    badge_panel = Panel(Row(StatusBadge(entry.label, entry.tone), None))
    badge_panel.setFixedWidth(badge_panel.fontMetrics().horizontalAdvance("Withdrawn") + 24)
    metadata = formatting.join_with_dots(entry.source, formatting.format_timestamp(entry.created_at))
    text_column = Column(PlainLabel(entry.text[:MAX_ENTRY_LENGTH]), PlainLabel(metadata, "small"), spacing=1)
    row = Row(badge_panel, (text_column, 1))
    row.setAlignment(badge_panel, ALIGN_TOP)
    return Panel(row)
