"""The dialog that adds to a goal's budget."""

from lidloop.contract import amounts
from lidloop.errors import LidloopError
from lidloop.protocol import control
from lidloop.protocol.enums import GoalState
from lidloop.protocol.meters import WARNING_THRESHOLD, get_budget_meters
from lidloop.protocol.records import Goal
from lidloop_desktop import formatting
from lidloop_desktop.broker_client import BrokerClient
from lidloop_desktop.dialogs.base import Dialog
from lidloop_desktop.ui.layouts import Column, Row
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel
from lidloop_desktop.ui.widgets import Button, LineEdit


class ExtendBudgetDialog(Dialog):
    """Asks for more time, tokens or cost. A nearly exhausted limit is prefilled with half its size."""

    def __init__(self, broker: BrokerClient, goal: Goal) -> None:
        super().__init__("Extend budget")
        self._broker, self._goal_id = broker, goal.id
        self._error_label = PlainLabel("", "error")
        self._inputs: list[LineEdit] = []
        suggestions = (
            formatting.format_rounded_duration(max(goal.budget.seconds / 2, 1)),
            amounts.format_tokens(goal.budget.tokens // 2),
            amounts.format_cost(max(goal.budget.cost / 2, 0.01)),
        )
        prefill_threshold = min(WARNING_THRESHOLD, formatting.get_max_budget_fraction(goal) - 0.01)
        columns = []
        for meter, suggestion in zip(
            get_budget_meters(goal, formatting.format_rounded_duration), suggestions, strict=True
        ):
            title = f"More {meter.name}"
            self._inputs.append(line_edit := LineEdit(title, "Nothing"))
            if meter.fraction >= prefill_threshold:
                line_edit.setText(suggestion)
            line_edit.returnPressed.connect(self._extend_budget)
            usage_label = ElidedLabel(f"{meter.text} used", "small")
            columns.append(
                Column(PlainLabel(title, "heading", wrap=False), line_edit, usage_label, spacing=4)
            )
        body = Column(
            PlainLabel("Extend the budget", "title"),
            ElidedLabel(goal.outcome, "muted"),
            Row(*columns, spacing=12),
            spacing=12,
            margin=20,
        )
        submit_label = "Extend and resume" if goal.state == GoalState.PAUSED else "Extend"
        self._submit_button = Button(submit_label, self._extend_budget, "primary")
        footer = Row((self._error_label, 1), None, Button("Cancel", self.close), self._submit_button)
        self.set_content(body, footer, width=560)
        next(line_edit for line_edit in self._inputs if line_edit.text()).setFocus()

    def _extend_budget(self) -> None:
        time_text, tokens_text, cost_text = (line_edit.text().strip() for line_edit in self._inputs)
        if not (time_text or tokens_text or cost_text):
            self._error_label.set_text("Enter at least one amount.")
            return
        try:
            request = control.Extend(
                self._goal_id,
                amounts.parse_duration(time_text) if time_text else 0,
                amounts.parse_tokens(tokens_text) if tokens_text else 0,
                amounts.parse_cost(cost_text) if cost_text else 0,
            )
        except LidloopError as error:
            self._show_error(error)
            return
        if self._submit_button.isEnabled():
            self._submit_button.setEnabled(False)
            self._broker.send_request(self, request, lambda _: self.close(), self._show_error)

    def _show_error(self, error: LidloopError) -> None:
        self._submit_button.setEnabled(True)
        self._error_label.set_text(str(error))
