"""A form with a field for every key of a goal file."""

from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QFileDialog, QGridLayout, QWidget

from lidloop.contract.amounts import format_cost, format_duration, format_tokens
from lidloop.contract.config import Config
from lidloop.contract.types import BudgetAmounts
from lidloop_desktop import formatting
from lidloop_desktop.dialogs.fields import ChoiceField, Field, LineField, ListField, TextField
from lidloop_desktop.ui import icons
from lidloop_desktop.ui.layouts import ALIGN_TOP, Column, EqualWidthRow, Panel, Row, ScrollArea
from lidloop_desktop.ui.menus import Menu, MenuItem
from lidloop_desktop.ui.text import PlainLabel
from lidloop_desktop.ui.widgets import Button

_PERMISSION_FIELDS = {  # key: (title, example)
    "write": ("Paths it may change", "**"),
    "read": ("Paths it may read outside", "~/notes"),
    "network": ("Hosts it may reach", "localhost:5432"),
    "secrets": ("Secrets for its commands", ".env"),
    "peers": ("External peers it may message", "name"),
    "mcp": ("MCP servers", "name"),
    "allow": ("Rules that allow", "Bash(make:*)"),
    "ask": ("Rules that ask first", "Bash(git push:*)"),
    "deny": ("Rules that deny", "Read(secrets/**)"),
}
_CHECKPOINT_CHOICES = {
    "Never": [],
    "At the plan": ["plan"],
    "At the result": ["finish"],
    "At both": ["plan", "finish"],
}


def create_budget_fields(defaults: BudgetAmounts) -> list[LineField]:
    return [
        LineField("budget.time", "Time", format_duration(defaults.seconds)),
        LineField("budget.tokens", "Tokens", format_tokens(defaults.tokens)),
        LineField("budget.cost", "Cost", format_cost(defaults.cost)),
    ]


class GoalForm(QWidget):
    """The fields of the New goal dialog. `config` provides the defaults that the placeholders show."""

    def __init__(self, config: Config, recent_directories: list[str], draft_panel: QWidget) -> None:
        super().__init__()
        self._recent_menu = Menu()
        self._recent_menu.set_items(
            [
                MenuItem(path, formatting.format_path(path), partial(self._set_project, path))
                for path in recent_directories
            ]
        )
        buttons = [Button("Browse…", self._browse_for_project)]
        if recent_directories:
            buttons.insert(0, Button("Recent", lambda: None))
            buttons[0].setMenu(self._recent_menu)
        self.project_field = LineField("folder", "Project", "The project directory", *buttons)
        self.outcome_field = TextField("outcome", "Outcome", "What should be true when this is done?", 2)
        self.constraints_field = ListField(
            "constraints", "Constraints", "What must hold throughout, one on each line"
        )
        self.checks_field = ListField(
            "done.checks", "Checks", "Commands that must exit 0, one on each line", monospace=True
        )
        self.criteria_field = ListField(
            "done.criteria", "Criteria", "Statements for the verifier to judge, one on each line"
        )
        self.estimate_label = PlainLabel("", "small")
        list_fields = [self.constraints_field, self.checks_field, self.criteria_field]
        budget_fields, advanced_fields = create_budget_fields(config.budget), _create_advanced_fields(config)
        self.fields: list[Field[Any]] = [
            self.project_field,
            self.outcome_field,
            *list_fields,
            *budget_fields,
            *advanced_fields,
        ]
        self._advanced_button = Button(
            "More: team, permissions, window", self._toggle_advanced_fields, "flat"
        )
        self._advanced_panel = Panel(_create_two_column_grid(advanced_fields))
        self._scroll_area = ScrollArea(
            self.project_field,
            Column(self.outcome_field, draft_panel, spacing=4),
            *list_fields,
            Column(EqualWidthRow(*budget_fields), self.estimate_label, spacing=4),
            Row(self._advanced_button, None),
            self._advanced_panel,
        )
        self._scroll_area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setLayout(Column(self._scroll_area))
        self._set_advanced_visible(False)

    def focus_field(self, field: QWidget) -> None:
        """Focus `field` and scroll to it, expanding the advanced section if necessary."""
        if self._advanced_panel.isAncestorOf(field):
            self._set_advanced_visible(True)
        field.setFocus()
        self._scroll_to_widget(field, 20)

    def _toggle_advanced_fields(self) -> None:
        self._set_advanced_visible(self._advanced_panel.isHidden())
        self._scroll_to_widget(self._advanced_button, self.height() // 2)

    def _scroll_to_widget(self, widget: QWidget, margin: int) -> None:
        # Deferred until the widgets that were just shown have been laid out.
        QTimer.singleShot(0, self, lambda: self._scroll_area.ensureWidgetVisible(widget, 0, margin))

    def _set_advanced_visible(self, is_visible: bool) -> None:
        self._advanced_panel.setVisible(is_visible)
        self._advanced_button.setIcon(icons.load_icon("down" if is_visible else "right"))

    def _set_project(self, path: str) -> None:
        self.project_field.set_editor_value(formatting.format_path(path))

    def _browse_for_project(self) -> None:
        initial_directory = str(Path(self.project_field.editor.text() or "~").expanduser())
        if path := QFileDialog.getExistingDirectory(self, "Choose the project", initial_directory):
            self._set_project(path)


def _create_advanced_fields(config: Config) -> list[Field[Any]]:
    default_checkpoints = " and ".join(config.team.checkpoints) or "never"
    is_protect_unchanged = config.done.protect is None
    default_protect = "tests and their config" if is_protect_unchanged else "as in config"
    default_sandbox = "on" if config.permissions.sandbox else "off"
    permission_fields = [
        ListField(
            f"permissions.{key}",
            title,
            ", ".join(getattr(config.permissions, key)) or f"None. Example: {example}",
            monospace=True,
        )
        for key, (title, example) in _PERMISSION_FIELDS.items()
    ]
    return [
        LineField("team.developers", "Developers (auto; 0 is solo)", str(config.team.developers)),
        LineField("team.model", "Model for every role", config.team.model or "Each role's own"),
        ChoiceField(
            "team.checkpoints",
            "Stop for my approval",
            {f"Default: {default_checkpoints}": None, **_CHECKPOINT_CHOICES},
        ),
        LineField("compaction.window", "Context window", format_tokens(config.compaction.window)),
        ListField(
            "setup", "Setup commands", ", ".join(config.setup) or "None. Example: npm ci", monospace=True
        ),
        LineField("done.timeout", "Timeout for each check", format_duration(config.done.timeout)),
        ChoiceField(
            "done.protect",
            "Protected files",
            {f"Default: {default_protect}": None, "None: it may change the tests": []},
        ),
        *permission_fields,
        ChoiceField(
            "permissions.sandbox", "Sandbox", {f"Default: {default_sandbox}": None, "On": True, "Off": False}
        ),
    ]


def _create_two_column_grid(fields: list[Field[Any]]) -> QGridLayout:
    grid = QGridLayout()
    grid.setContentsMargins(0, 0, 0, 0)
    grid.setSpacing(12)
    for index, field in enumerate(fields):
        grid.addWidget(field, *divmod(index, 2), ALIGN_TOP)
        grid.setColumnStretch(index % 2, 1)
    return grid
