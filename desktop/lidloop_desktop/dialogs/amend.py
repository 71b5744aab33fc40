"""The dialog that amends the contract of a goal that has not ended."""

from typing import Any

from PySide6.QtWidgets import QCheckBox
from shiboken6 import isValid

from lidloop.errors import LidloopError
from lidloop.protocol import launch
from lidloop.protocol.launch_requests import Amend
from lidloop.protocol.preflight import PreflightError
from lidloop.protocol.records import GoalDetail
from lidloop_desktop.actions import AppActions
from lidloop_desktop.dialogs.base import Dialog
from lidloop_desktop.dialogs.fields import Field, FormBinding, LineField, ListField
from lidloop_desktop.dialogs.preflight import GrantOfferPanel, ProgressPanel
from lidloop_desktop.ui.layouts import Column, EqualWidthRow, Row, ScrollArea
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel, TextViewer
from lidloop_desktop.ui.widgets import Button, add_shortcut


class AmendDialog(Dialog):
    """Adds to a goal's contract, and drops the checks that the user unticks."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__("Amend goal")
        self._actions, self._goal = actions, goal
        team = goal.contract.team
        self.check_boxes = [QCheckBox() for _ in goal.contract.done.checks]
        check_rows = []
        for check_box, check in zip(self.check_boxes, goal.contract.done.checks, strict=True):
            check_box.setChecked(True)
            check_box.setAccessibleName(f"Keep the check {check}")
            check_rows.append(Row(check_box, (PlainLabel(check), 1)))
        rows: list[list[Field[Any]]] = [
            [ListField("done.checks", "Add checks", "Commands that must exit 0", monospace=True)],
            [
                ListField("done.criteria", "Add criteria", "For the verifier to judge"),
                ListField("constraints", "Add constraints", "What must hold throughout"),
            ],
            [
                ListField("permissions.network", "Add hosts", "Example: localhost:5432", monospace=True),
                ListField("permissions.secrets", "Add secrets", "Example: .env", monospace=True),
            ],
            [
                ListField("permissions.read", "Add readable paths", "Example: ~/notes", monospace=True),
                ListField("done.protect", "Add protected paths", "Example: api/", monospace=True),
            ],
            [ListField("setup", "Add setup commands", "They may reach public hosts", monospace=True)],
            [
                LineField("team.model", "Model for every role", team.model or "Each role's own"),
                LineField("team.developers", "Developers", str(team.developers)),
            ],
        ]
        self._offer_panel: GrantOfferPanel
        self.binding = FormBinding([field for row in rows for field in row], lambda: self._offer_panel.hide())
        self._offer_panel = GrantOfferPanel(self.binding, "amend", self._amend_goal)
        self._form = ScrollArea(
            Column(PlainLabel("Amend the contract", "title"), ElidedLabel(goal.title, "muted"), spacing=4),
            Column(PlainLabel("Keep these checks" if check_rows else "", "heading"), *check_rows, spacing=4),
            *(EqualWidthRow(*row) for row in rows),
        )
        self._error_viewer = TextViewer("", (1, 8))
        self._error_viewer.setProperty("role", "error")
        self._error_viewer.hide()
        self._progress_panel = ProgressPanel(actions.broker)
        self._amend_button = Button("Amend", self._amend_goal, "primary")
        note = PlainLabel("Commands in progress are interrupted, and the result is judged again.", "small")
        self.set_content(
            (self._form, 1),
            self._error_viewer,
            self._offer_panel,
            self._progress_panel,
            Row((note, 1), Button("Cancel", self.close), self._amend_button),
            width=640,
            height=660,
        )
        add_shortcut(self, "Ctrl+Return", self._amend_button.click)
        self.finished.connect(lambda: self._progress_panel.show_text(""))
        rows[0][0].setFocus()

    def _amend_goal(self, ignore_denials: bool = False) -> None:
        self.binding.clear_errors()
        request = Amend(
            self._goal.id,
            self.binding.get_table(),
            [number for number, check_box in enumerate(self.check_boxes, 1) if not check_box.isChecked()],
            launch.get_client_environment(),
            ignore_denials,
            expected_amendment_count=len(self._goal.amendments),
        )
        self._set_progress("Amending the contract…")
        # The client owns the request, because the user may close this dialog before the reply arrives.
        broker = self._actions.broker
        broker.send_request(broker, request, lambda _: isValid(self) and self.close(), self._show_error)

    def _set_progress(self, text: str) -> None:
        self._progress_panel.show_text(text, self._goal.id if text else "")
        self._error_viewer.hide()
        self._offer_panel.hide()
        for widget in (self._form, self._amend_button):
            widget.setEnabled(not text)

    def _show_error(self, error: LidloopError) -> None:
        if not isValid(self):
            self._actions.show_error(error)
            return
        self._set_progress("")
        if isinstance(error, PreflightError) and error.failure.grants:
            self._offer_panel.show_failure(error.failure)
        elif field := self.binding.show_field_error(error):
            self._form.ensureWidgetVisible(field)
            field.setFocus()
        else:
            self._error_viewer.set_text(str(error))
            self._error_viewer.show()
