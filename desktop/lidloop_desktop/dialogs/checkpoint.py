"""The full view of a checkpoint, which is the only place where a command, host or diff can be approved."""

from functools import partial

from PySide6.QtWidgets import QButtonGroup, QFrame, QRadioButton

from lidloop.errors import LidloopError
from lidloop.protocol.control import Answer
from lidloop.protocol.enums import CheckpointKind
from lidloop.protocol.launch import get_client_environment
from lidloop.protocol.records import Checkpoint, GrantScope
from lidloop.utils.text import format_single_line
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.dialogs.base import Dialog
from lidloop_desktop.ui.layouts import Column, LayoutItem, Row, ScrollArea
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel, StatusBadge, TextViewer
from lidloop_desktop.ui.widgets import Button, ComboBox, LineEdit

MAX_VISIBLE_LINES = 14
SCOPES_BY_LABEL: dict[str, GrantScope] = {
    "Allow once": "once",
    "Allow for this goal": "goal",
    "Always allow": "always",
}
_KIND_LABELS = {
    CheckpointKind.QUESTION: "Question",
    CheckpointKind.ACTION: "Permission",
    CheckpointKind.PLAN: "Plan",
    CheckpointKind.FINISH: "Result",
    CheckpointKind.PROTECTED: "Protected files",
    CheckpointKind.UNVERIFIED: "Not verified",
    CheckpointKind.PROPOSAL: "Proposed goal",
    CheckpointKind.EXTERNAL: "Permission",
}
_ACTION_TITLES = {
    "command": "Run this command",
    "host": "Connect to this host",
    "read": "Read this path",
    "write": "Change this path",
    "secret": "Give this withheld file to the sessions and the checks",
    "tool": "Use this tool",
    "message": "Write to this session",
}


class CheckpointForm:
    """The widgets that show and answer a checkpoint. The dialog and the card lay out `body` and `footer`."""

    def __init__(self, actions: AppActions, checkpoint: Checkpoint) -> None:
        self._actions, self._checkpoint = actions, checkpoint
        self.note_input = LineEdit("Note", "Add a note (optional)")
        self._scope_input = ComboBox("How long to allow it", SCOPES_BY_LABEL)
        self._option_group = QButtonGroup(self.note_input)
        self._error_label, self._progress_label = PlainLabel("", "error"), PlainLabel("", "muted")
        approve_label = "Answer" if checkpoint.options else "Approve"
        self._approve_button = Button(approve_label, lambda: self._send_answer(True), "primary")
        self._approve_button.setEnabled(not checkpoint.options)
        self._deny_button = Button("Deny", lambda: self._send_answer(False))
        self._option_group.idToggled.connect(lambda: self._approve_button.setEnabled(True))
        self.body = [
            self._create_header(),
            self._create_question(),
            *self._create_exact_view(),
            *self._create_options(),
        ]
        scope_inputs = [self._scope_input] if checkpoint.action else []
        self.footer: list[LayoutItem] = [
            self._error_label,
            self._progress_label,
            Row((self.note_input, 1), *scope_inputs, self._deny_button, self._approve_button),
        ]

    def _create_header(self) -> LayoutItem:
        checkpoint = self._checkpoint
        goal = self._actions.broker.get_goal(checkpoint.goal)
        origin = (formatting.format_project_name(goal), goal.outcome) if goal else ("external peer",)
        created_text = formatting.format_timestamp(checkpoint.created_at)
        source_label = ElidedLabel(
            formatting.join_with_dots(f"From {checkpoint.asker}", created_text, *origin), "small"
        )
        return Row(StatusBadge(_KIND_LABELS[checkpoint.kind], "warning"), (source_label, 1))

    def _create_question(self) -> LayoutItem:
        question = self._checkpoint.question
        return PlainLabel(question) if len(question) < 1500 else TextViewer(question, (4, MAX_VISIBLE_LINES))

    def _create_exact_view(self) -> list[LayoutItem]:
        checkpoint = self._checkpoint
        if not checkpoint.exact:
            return []
        title = _ACTION_TITLES[checkpoint.action.kind] if checkpoint.action else "What you would approve"
        line_count, length = checkpoint.exact.count("\n") + 1, len(checkpoint.exact)
        size_text = ""
        if line_count > MAX_VISIBLE_LINES or length > 600:  # State the size, since the viewer will scroll.
            size_text = f" ({formatting.format_count(line_count, 'line')}, {length:,} characters)"
        viewer = TextViewer(checkpoint.exact, (1, MAX_VISIBLE_LINES), monospace=True)
        viewer.setAccessibleName(title)
        caption = PlainLabel(f"{title}, exactly{size_text}:", "small")
        if checkpoint.is_truncated:
            caption.set_text(f"Only the start of what you would approve{size_text}:")
        if not checkpoint.has_diff:
            return [Column(caption, viewer, spacing=4)]
        show_changes = partial(self._actions.show_window, checkpoint.goal, "Changes")
        return [Column(Row((caption, 1), Button("See all changes", show_changes, "link")), viewer, spacing=4)]

    def _create_options(self) -> list[LayoutItem]:
        items: list[LayoutItem] = []
        for option_number, option in enumerate(self._checkpoint.options, 1):
            self._option_group.addButton(button := QRadioButton(), option_number)
            if len(option) <= 60:
                button.setText(format_single_line(option, 400).replace("&", "&&"))
                items.append(button)
            else:  # A button's own text cannot wrap.
                button.setAccessibleName(format_single_line(option, 400))
                items.append(Row(button, (PlainLabel(option), 1), spacing=0))
        return items

    def _send_answer(self, approve: bool) -> None:
        checkpoint = self._checkpoint
        option = self._option_group.checkedId() if approve and checkpoint.options else None
        scope = SCOPES_BY_LABEL[self._scope_input.currentText()]
        answer = Answer(
            checkpoint.id, approve, option, self.note_input.text(), scope, get_client_environment()
        )
        if approve and checkpoint.kind == CheckpointKind.PROPOSAL:  # The broker replies after preflight.
            self._set_launching(True)
        self._actions.broker.send_request(self.note_input, answer, lambda _: None, self._show_error)

    def _set_launching(self, is_launching: bool) -> None:
        self._error_label.set_text("")
        progress_text = "Starting the goal: copying the project and running its checks…"
        self._progress_label.set_text(progress_text if is_launching else "")
        for button in (self._deny_button, self._approve_button):
            button.setEnabled(not is_launching)

    def _show_error(self, error: LidloopError) -> None:
        if self._checkpoint.kind == CheckpointKind.PROPOSAL:
            self._set_launching(False)
        self._error_label.set_text(str(error))


class CheckpointCard(QFrame):
    """A checkpoint form inside a page of the main window."""

    def __init__(self, actions: AppActions, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._form = CheckpointForm(actions, checkpoint)
        self.setProperty("role", "attention")
        self.setLayout(Column(*self._form.body, *self._form.footer, spacing=10, margin=14))


class CheckpointDialog(Dialog):
    """A checkpoint form in its own window, which closes when any client answers the checkpoint."""

    def __init__(self, actions: AppActions, checkpoint: Checkpoint) -> None:
        super().__init__("Checkpoint")
        self._broker, self._checkpoint_id = actions.broker, checkpoint.id
        self._form = CheckpointForm(actions, checkpoint)
        line_count = len(checkpoint.question) // 70 + len(checkpoint.options) * 2
        if checkpoint.exact:
            line_count += min(
                checkpoint.exact.count("\n") + len(checkpoint.exact) // 70 + 4, MAX_VISIBLE_LINES + 3
            )
        height = min(170 + line_count * self.fontMetrics().lineSpacing(), 680)
        self.set_content(ScrollArea(*self._form.body), *self._form.footer, width=660, height=height)
        self._form.note_input.setFocus()
        self._broker.changed.connect(self._close_if_answered)

    def _close_if_answered(self) -> None:
        if not self._broker.get_checkpoint(self._checkpoint_id):
            self.close()
