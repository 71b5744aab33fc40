"""The dialog that edits a contract and launches its goal."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import shiboken6
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QFileDialog

from lidloop.contract import goalfile, values
from lidloop.contract.amounts import format_cost
from lidloop.contract.config import Config, load_config
from lidloop.contract.types import Contract
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths
from lidloop.protocol import control, launch
from lidloop.protocol.launch_requests import CheckSuggestion, SuggestChecks
from lidloop.protocol.preflight import PreflightError
from lidloop.protocol.records import GoalDetail
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.dialogs.account import ApiKeyPanel
from lidloop_desktop.dialogs.base import Dialog
from lidloop_desktop.dialogs.estimate import format_budget_estimate
from lidloop_desktop.dialogs.fields import FormBinding, Table
from lidloop_desktop.dialogs.goal_form import GoalForm
from lidloop_desktop.dialogs.preflight import GrantOfferPanel, ProgressPanel
from lidloop_desktop.ui.layouts import Column, Panel, Row
from lidloop_desktop.ui.text import PlainLabel, TextViewer
from lidloop_desktop.ui.widgets import Button, add_shortcut

GOAL_FILE_FILTER = "Goal files (*.toml)"
MAX_RECENT_PROJECTS = 8
DEBOUNCE_INTERVAL_MS = 250


class NewGoalDialog(Dialog):
    """Edits and launches a contract. The form's content is saved as a draft until a goal starts from it."""

    def __init__(self, actions: AppActions) -> None:
        super().__init__("New goal")
        self._actions, self._broker = actions, actions.broker
        self._suggestion_directory = ""
        self._suggested_checks: list[str] | None = None
        self._shown_grants: list[str] = []
        self._suggestion_origin = ""
        self._debounce_timer = QTimer(self, singleShot=True, interval=DEBOUNCE_INTERVAL_MS)
        self._debounce_timer.timeout.connect(self._handle_form_change)

        max_cost = format_cost(control.MAX_DRAFT_COST)
        self._draft_label = PlainLabel(
            f"A model reads the project and proposes the rest, for at most {max_cost}.", "small"
        )
        draft_panel = Panel(Row(Button("Draft for me", self._request_draft, "link"), (self._draft_label, 1)))
        goals = self._broker.overview.goals
        recent_directories = list(dict.fromkeys(goal.project_directory for goal in goals if not goal.demo))
        self.form = GoalForm(
            _load_config_or_defaults(), recent_directories[:MAX_RECENT_PROJECTS], draft_panel
        )
        self.binding = FormBinding(self.form.fields, self._debounce_timer.start)

        self._grants_viewer = TextViewer("", (1, 6))
        self._grants_viewer.setAccessibleName("What this goal grants")
        grants_heading = PlainLabel("This goal would be allowed to", "heading")
        self._grants_panel = Panel(Column(grants_heading, self._grants_viewer, spacing=4))
        self._error_viewer = TextViewer("", (1, 8))
        self._error_viewer.setProperty("role", "error")
        self._api_key_layout = Column()
        self._progress_panel = ProgressPanel(self._broker)
        self._offer_panel = GrantOfferPanel(
            self.binding, "start", self._launch_after_offer, lambda: _load_config_or_defaults().permissions
        )
        self._start_button = Button("Start goal", self._launch_goal, "primary")
        self._start_button.setToolTip("Ctrl+Enter")
        open_button, save_button = (
            Button("Open…", self._choose_file_to_open),
            Button("Save…", self._choose_file_to_save),
        )
        self._file_buttons = [open_button, save_button, Button("Clear", lambda: self.load_table({}), "flat")]
        self.set_content(
            (self.form, 1),
            self._grants_panel,
            self._error_viewer,
            self._offer_panel,
            self._api_key_layout,
            self._progress_panel,
            Row(*self._file_buttons, None, Button("Close", self.close), self._start_button),
            width=660,
            height=700,
        )
        add_shortcut(self, "Ctrl+Return", self._start_button.click)
        add_shortcut(self, "Ctrl+O", open_button.click)
        add_shortcut(self, "Ctrl+S", save_button.click)

        self._set_progress("")
        default_table = (
            {"folder": formatting.format_path(recent_directories[0])} if recent_directories else {}
        )
        self.load_table(actions.preferences.get_goal_draft() or default_table)
        self.finished.connect(self._handle_close)

    def load_table(self, table: Table) -> None:
        self._error_viewer.hide()
        self._suggestion_directory = str(table.get("folder")) if "done" in table else ""
        self._suggested_checks = None
        self.binding.load_table(table)
        self._handle_form_change()
        (self.form.outcome_field if table.get("folder") else self.form.project_field).setFocus()

    def open_file(self, path: Path) -> None:
        try:
            table = goalfile.read_goal_file(path)
            project_directory = values.resolve_path(values.parse_text(table.get("folder", ".")), path.parent)
        except LidloopError as error:
            self._show_form_error(str(error))
        else:
            self.load_table({**table, "folder": formatting.format_path(project_directory)})

    def save_file(self, path: Path) -> None:
        table = self.binding.get_table()
        if "folder" in table:
            project_directory, file_directory = self._get_project_directory(), path.parent.resolve()
            if project_directory.is_relative_to(file_directory):
                table["folder"] = str(project_directory.relative_to(file_directory))
            else:
                table["folder"] = formatting.format_path(str(project_directory))
        try:
            path.write_text(goalfile.format_goal_file(table), encoding="utf-8")
        except OSError as error:
            self._show_form_error(f"Cannot save {path}: {error.strerror}.")

    def _choose_file_to_open(self) -> None:
        initial_directory = str(self._get_project_directory())
        if path := QFileDialog.getOpenFileName(self, "Open a goal file", initial_directory, GOAL_FILE_FILTER)[
            0
        ]:
            self.open_file(Path(path))

    def _choose_file_to_save(self) -> None:
        initial_path = str(self._get_project_directory() / "goal.toml")
        if path := QFileDialog.getSaveFileName(self, "Save the goal", initial_path, GOAL_FILE_FILTER)[0]:
            self.save_file(Path(path))

    def _get_project_directory(self) -> Path:
        text = self.form.project_field.editor.text().strip().replace("\0", "")
        return Path(values.resolve_path(text, Path.home()))

    def _handle_close(self) -> None:
        self._debounce_timer.stop()
        self._progress_panel.show_text("")
        self._actions.preferences.set_goal_draft(self.binding.get_table())

    def _handle_form_change(self) -> None:
        """Save the draft, and update the suggested checks, the estimate and the grants."""
        self._debounce_timer.stop()
        self._suggest_checks()
        self._actions.preferences.set_goal_draft(table := self.binding.get_table())
        # Fill in the required keys, so that an incomplete form still gets its estimate and grants.
        table["outcome"] = "?"
        table["folder"] = str(
            self._get_project_directory() if "folder" in table else paths.get_data_directory()
        )
        table["done"] = {**table.get("done", {}), "criteria": ["?"]}
        with suppress(LidloopError):
            contract = goalfile.build_contract(table, Path.home(), _load_config_or_defaults())
            estimate = format_budget_estimate(
                contract.budget, contract.team.developers, self._broker.overview.goals
            )
            self.form.estimate_label.set_text(estimate)
            self._show_grants(contract)
        self._grants_panel.setVisible(bool(self._shown_grants))

    def _suggest_checks(self) -> None:
        """Suggest checks when the project changes, unless the user has edited them."""
        checks_field, directory_text = self.form.checks_field, self.form.project_field.editor.text().strip()
        if directory_text != self._suggestion_directory and self._are_checks_unedited():
            self._suggestion_directory, self._suggested_checks = directory_text, None
            checks_field.load_value(None)
            if directory_text:
                request = SuggestChecks(str(self._get_project_directory()))
                show_suggestion = partial(self._show_suggestion, directory_text)
                self._broker.send_request(self, request, show_suggestion, lambda _: None)
        shows_suggestion = self._suggested_checks and checks_field.get_value() == self._suggested_checks
        checks_field.hint_label.set_text(f"Suggested: {self._suggestion_origin}." if shows_suggestion else "")

    def _are_checks_unedited(self) -> bool:
        return self.form.checks_field.get_value() in (None, self._suggested_checks)

    def _show_suggestion(self, directory_text: str, suggestion: CheckSuggestion) -> None:
        if directory_text == self._suggestion_directory and self._are_checks_unedited():
            self._suggested_checks, self._suggestion_origin = suggestion.checks or None, suggestion.origin
            # A loaded value is kept exactly, although the editor shows a multi-line check as several.
            self.form.checks_field.load_value(self._suggested_checks)
            self._suggest_checks()

    def _show_grants(self, contract: Contract) -> bool:
        """Show the grants of `contract`. Return whether all of them were already shown."""
        previous_grants, self._shown_grants = self._shown_grants, goalfile.describe_grants(contract)
        if previous_grants != self._shown_grants:
            self._grants_viewer.set_text("\n".join(self._shown_grants))
        self._grants_panel.setVisible(bool(self._shown_grants))
        return set(self._shown_grants) <= set(previous_grants)

    def _require_field(self, key: str, message: str) -> bool:
        """Return whether the field at `key` has a value. If it is blank, show `message` below it."""
        field = self.binding.fields_by_key[key]
        if field.get_value() is not None:
            return True
        self._error_viewer.hide()
        field.set_error(message)
        self.form.focus_field(field)
        return False

    def _request_draft(self) -> None:
        has_project = self._require_field("folder", "Choose the project first.")
        if has_project and self._require_field("outcome", "State the outcome first."):
            self._set_progress("Reading the project…")
            request = control.DraftContract(
                str(self._get_project_directory()),
                self.form.outcome_field.get_text(),
                launch.get_client_environment(),
            )
            self._broker.send_request(self, request, self._merge_draft, self._show_error)

    def _merge_draft(self, draft: control.ContractDraft) -> None:
        self._set_progress("")
        self.form.constraints_field.add_entries(draft.constraints)
        self.form.checks_field.add_entries(draft.checks)
        self.form.criteria_field.add_entries(draft.criteria)
        self._draft_label.set_text(
            f"A model wrote these, for {format_cost(draft.cost)}. Read them before you start."
        )

    def _launch_after_offer(self, ignore_denials: bool) -> None:
        self._handle_form_change()  # The offer has shown the new grants, so they need no second look.
        self._launch_goal(ignore_denials)

    def _launch_goal(self, ignore_denials: bool = False) -> None:
        self.binding.clear_errors()
        if not self._require_field("folder", "Choose the project directory."):
            return None
        try:
            config = load_config(paths.get_config_path())
        except LidloopError as error:  # `error.field` is a key of config.toml, not of this form.
            return self._show_form_error(str(error))
        try:
            contract = goalfile.build_contract(self.binding.get_table(), Path.home(), config)
        except LidloopError as error:
            return self._show_error(error)
        if not self._show_grants(contract):
            return self._show_form_error("Read what this goal would be allowed to do, then start it.")
        request = launch.build_launch_request(contract)
        request.ignore_denials = ignore_denials
        self._set_progress("Preparing the workspace…", request.id)
        # The client owns the request, because the user may close this dialog before the reply arrives.
        return self._broker.send_request(
            self._broker, request, self._handle_launch, self._handle_launch_error
        )

    def _handle_launch(self, goal: GoalDetail) -> None:
        if shiboken6.isValid(self):
            self.close()
        self._actions.preferences.set_goal_draft({})
        self._actions.show_window(goal.id)

    def _handle_launch_error(self, error: LidloopError) -> None:
        (self._show_error if shiboken6.isValid(self) else self._actions.show_error)(error)

    def _set_progress(self, text: str, goal_id: str = "") -> None:
        """Show `text` and disable the form or, if `text` is empty, enable the form."""
        self._progress_panel.show_text(text, goal_id)
        self._error_viewer.hide()
        self._offer_panel.hide()
        for widget in (self.form, self._start_button, *self._file_buttons):
            widget.setEnabled(not text)

    def _show_error(self, error: LidloopError) -> None:
        self._set_progress("")
        if error.code in (ErrorCode.API_KEY_MISSING, ErrorCode.API_KEY_INVALID):
            self._show_form_error(f"{error.message} Enter a key below, then try again.")
            if self._api_key_layout.isEmpty():
                self._api_key_layout.addWidget(key_panel := ApiKeyPanel(self._broker))
                key_panel.key_saved.connect(self._error_viewer.hide)
                key_panel.setFocus()
        elif isinstance(error, PreflightError) and error.failure.grants:
            self._offer_panel.show_failure(error.failure)
        elif field := self.binding.show_field_error(error):
            self.form.focus_field(field)
        else:
            self._show_form_error(str(error))

    def _show_form_error(self, text: str) -> None:
        self._error_viewer.set_text(text)
        self._error_viewer.show()


def _load_config_or_defaults() -> Config:
    """Load the config for placeholders and estimates. An invalid config is reported at launch."""
    with suppress(LidloopError):
        return load_config(paths.get_config_path())
    return Config()
