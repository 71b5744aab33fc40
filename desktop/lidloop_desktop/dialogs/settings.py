"""The Settings dialog: the API key, the appearance, and the most common keys of config.toml."""

import os
import sys

from PySide6.QtCore import QTimer, QUrl
from PySide6.QtGui import QDesktopServices
from shiboken6 import isValid

from lidloop._version import __version__
from lidloop.contract.amounts import format_cost, format_duration, format_tokens
from lidloop.contract.config import Config, load_config, save_settings
from lidloop.errors import LidloopError
from lidloop.host import api_keys, paths
from lidloop.protocol.spend import DailyLimit, GetDailyLimit, SetDailyLimit
from lidloop_desktop.actions import AppActions
from lidloop_desktop.dialogs.account import ApiKeyPanel, AutostartPanel
from lidloop_desktop.dialogs.base import Dialog
from lidloop_desktop.dialogs.fields import BooleanField, ChoiceField, FormBinding, LineField, Table
from lidloop_desktop.dialogs.goal_form import create_budget_fields
from lidloop_desktop.ui import theme
from lidloop_desktop.ui.layouts import Card, EqualWidthRow, Row, ScrollArea
from lidloop_desktop.ui.text import PlainLabel
from lidloop_desktop.ui.widgets import Button

KEEP_AWAKE_CHOICES = {"On mains power": "mains", "Always": "always", "Never": "never"}
APPEARANCE_CHOICES = {"System": "system", "Light": "light", "Dark": "dark"}
DEBOUNCE_INTERVAL_MS = 700


class SettingsDialog(Dialog):
    """Edits the settings. Each change is saved shortly after it is made."""

    def __init__(self, actions: AppActions) -> None:
        super().__init__("Settings")
        self._actions, self._preferences = actions, actions.preferences
        self.api_key_panel = ApiKeyPanel(actions.broker)
        self._error_label = PlainLabel("", "error")
        server_field = LineField("model.base_url", "Server", api_keys.DEFAULT_URL)
        if url := os.environ.get("ANTHROPIC_BASE_URL"):
            server_field.hint_label.set_text(f"ANTHROPIC_BASE_URL is set, so {url} is used instead.")
        price_fields = [
            LineField(f"model.price.{token_type}", f"Price of a million {token_type} tokens", "As published")
            for token_type in ("input", "output")
        ]
        budget_fields = create_budget_fields(Config().budget)
        self._daily_limit_field = LineField(
            "limits.daily_cost", "Daily limit for all goals", "$100, or the largest active budget"
        )
        keep_awake_field = ChoiceField(
            "power.keep_awake", "Stay awake while a goal works", KEEP_AWAKE_CHOICES
        )
        lid_field = BooleanField("power.lid", "Keep working with the lid closed, on mains power")
        self.appearance_field = ChoiceField("appearance", "Appearance", APPEARANCE_CHOICES)
        self.appearance_field.load_value(self._preferences.get_appearance())
        self.appearance_field.edited.connect(self._save_appearance)
        self._debounce_timer = QTimer(self, singleShot=True, interval=DEBOUNCE_INTERVAL_MS)
        self._debounce_timer.timeout.connect(self._save_config)
        self.binding = FormBinding(
            [
                server_field,
                *price_fields,
                *budget_fields,
                self._daily_limit_field,
                keep_awake_field,
                lid_field,
            ],
            self._debounce_timer.start,
        )
        body = ScrollArea(
            Card(self.api_key_panel, server_field, EqualWidthRow(*price_fields)),
            Card(
                EqualWidthRow(*budget_fields),
                PlainLabel("The default budget of a goal.", "small"),
                self._daily_limit_field,
            ),
            Card(EqualWidthRow(keep_awake_field, self.appearance_field), lid_field, AutostartPanel()),
        )
        footer = Row(
            Button("Try the demo", actions.start_demo),
            Button("Edit config.toml", self._open_config_file),
            (PlainLabel(f"Lidloop {__version__}", "small"), 1),
            Button("Close", self._save_and_close, "primary"),
        )
        self.set_content(body, self._error_label, footer, width=640, height=720)
        lid_field.setVisible(sys.platform == "linux")
        try:
            self.binding.load_table(_convert_config_to_table(load_config(paths.get_config_path())))
        except LidloopError as error:
            self._error_label.set_text(str(error))
        self._saved_table = self.binding.get_table(include_blank=True)
        self.finished.connect(self._save_config)
        self.api_key_panel.setFocus()
        actions.broker.send_request(self, GetDailyLimit(), self._show_daily_spend, lambda _: None)

    def _show_daily_spend(self, status: DailyLimit) -> None:
        usage = f"{format_cost(status.spent)} of {format_cost(status.limit)}"
        self._daily_limit_field.hint_label.set_text(f"{usage} was spent in the last 24 hours.")

    def _save_and_close(self) -> None:
        if self._save_config():
            self.close()

    def _save_config(self) -> bool:
        """Write the changed keys to config.toml. Return False if they are rejected."""
        self._debounce_timer.stop()
        table = self.binding.get_table(include_blank=True)
        if not (changes := _diff_tables(self._saved_table, table)):
            return True
        if "price" in changes.get("model", {}):  # The two prices must be set or removed together.
            price = table["model"]["price"]
            changes["model"]["price"] = price if any(price.values()) else None
        try:
            save_settings(paths.get_config_path(), changes)
        except LidloopError as error:
            self._error_label.set_text("" if self.binding.show_field_error(error) else str(error))
            return False
        self._saved_table = table
        self._error_label.set_text("")
        self.binding.clear_errors()
        if "base_url" in changes.get("model", {}):
            self.api_key_panel.refresh()
        if "limits" in changes:
            self._apply_daily_limit()
        return True

    def _apply_daily_limit(self) -> None:
        """Have the broker resume the goals that the old limit paused, even if this dialog closes first."""
        if not self._actions.broker.connection_error:
            self._actions.send_request(
                SetDailyLimit(load_config(paths.get_config_path()).limits.daily_cost),
                lambda status: self._show_daily_spend(status) if isValid(self) else None,
            )

    def _save_appearance(self) -> None:
        self._preferences.set_appearance(appearance := str(self.appearance_field.get_editor_value()))
        theme.apply_theme(appearance)

    def _open_config_file(self) -> None:
        config_path = paths.get_config_path()
        try:
            if not config_path.exists():
                save_settings(config_path, {})
        except LidloopError as error:
            self._error_label.set_text(str(error))
            return
        if not QDesktopServices.openUrl(QUrl.fromLocalFile(config_path)):
            self._error_label.set_text(f"No application could open {config_path}. Open it in a text editor.")


def _convert_config_to_table(config: Config) -> Table:
    price, budget = config.model.price, config.budget
    return {
        "model": {
            "base_url": config.model.base_url,
            "price": price and {"input": f"${price.input:g}", "output": f"${price.output:g}"},
        },
        "budget": {
            "time": format_duration(budget.seconds),
            "tokens": format_tokens(budget.tokens),
            "cost": format_cost(budget.cost),
        },
        "limits": {"daily_cost": config.limits.daily_cost and format_cost(config.limits.daily_cost)},
        "power": {"keep_awake": config.power.keep_awake, "lid": config.power.lid},
    }


def _diff_tables(old_table: Table, new_table: Table) -> Table:
    """Return the values of `new_table` that differ, so that the other lines of the file are not rewritten."""
    return {
        key: _diff_tables(old_table[key], value) if isinstance(value, dict) else value
        for key, value in new_table.items()
        if value != old_table[key]
    }
