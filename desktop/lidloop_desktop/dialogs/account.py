"""The panels that the Welcome and Settings dialogs share: the API key, and starting at login."""

import shiboken6
from PySide6.QtCore import QObject, QUrl, Signal
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QCheckBox, QLineEdit, QWidget

from lidloop.contract.config import load_config
from lidloop.errors import LidloopError
from lidloop.host import api_keys, autostart, paths
from lidloop.protocol.control import Login, Logout
from lidloop.protocol.launch import get_client_environment
from lidloop_desktop.broker_client import BrokerClient
from lidloop_desktop.ui.layouts import Column, Row
from lidloop_desktop.ui.text import PlainLabel
from lidloop_desktop.ui.widgets import Button, LineEdit


class ApiKeyPanel(QWidget):
    """Validates an API key with the server and stores it in the keyring, or deletes the stored key."""

    key_saved = Signal()

    def __init__(self, broker: BrokerClient) -> None:
        super().__init__()
        self._broker = broker
        self._lookup_owner = QObject(self)
        self.key_input = LineEdit("API key", "Paste your key")
        self.key_input.setEchoMode(QLineEdit.EchoMode.Password)
        self.status_label = PlainLabel("", "small")
        self._save_button = Button("Check and save", self._save_key)
        self._delete_button = Button("Forget", self._delete_key)
        self.key_input.returnPressed.connect(self._save_button.click)
        input_row = Row((self.key_input, 1), self._save_button, self._delete_button)
        self._source_panel = QWidget()
        source_label = PlainLabel(f"{api_keys.KEY_SOURCE_HINT} {api_keys.PLAN_CREDIT_HINT}", "small")
        source_button = Button("Get a key…", lambda: QDesktopServices.openUrl(QUrl(api_keys.KEY_PAGE_URL)))
        self._source_panel.setLayout(Row((source_label, 1), source_button))
        self.setLayout(
            Column(
                PlainLabel("API key", "heading"), input_row, self.status_label, self._source_panel, spacing=4
            )
        )
        self._delete_button.hide()
        self.setFocusProxy(self.key_input)
        self.refresh()

    def refresh(self) -> None:
        """Show whether the keyring has a key for the configured server."""

        def query_keyring() -> tuple[str, bool]:
            return (url := _get_server_url()), api_keys.load_key(url) is not None

        self._set_status("Reading the keyring…")
        self._broker.run_in_thread(
            self._lookup_owner, query_keyring, lambda result: self._show_key_state(*result), self._show_error
        )

    def _show_key_state(self, url: str, is_stored: bool) -> None:
        self._delete_button.setVisible(is_stored)
        self._source_panel.setVisible(not is_stored)
        self.key_input.setPlaceholderText(
            "Paste another key to replace it" if is_stored else "Paste your key"
        )
        if is_stored:
            text = f"A key for {url} is in your keyring."
        else:
            text = f"The key is checked with {url} and stored in your keyring."
        if name := api_keys.find_key_variable():
            text += f" {name} is set, and is used instead."
        self._set_status(text, "success" if is_stored else "small")

    def _save_key(self) -> None:
        if not (key := self.key_input.text().strip()):
            self._set_status("Paste a key first.", "error")
            return

        def validate_and_store_key() -> str:
            self._broker.send_blocking_request(Login(url := _get_server_url(), key, get_client_environment()))
            try:
                api_keys.store_key(url, key)
            except LidloopError as error:
                message = f"The key works, but only until the broker stops. {error.message}"
                raise LidloopError(message, code=error.code, remedy=error.remedy) from error
            return url

        self._set_status("Checking…")
        self._save_button.setEnabled(False)
        self._broker.run_in_thread(self, validate_and_store_key, self._handle_key_saved, self._show_error)

    def _handle_key_saved(self, url: str) -> None:
        self.key_input.clear()
        self._show_key_state(url, is_stored=True)
        self.key_saved.emit()

    def _delete_key(self) -> None:
        def delete_key_and_log_out() -> str:
            api_keys.delete_key(url := _get_server_url())
            self._broker.send_blocking_request(Logout(url))
            return url

        self._broker.run_in_thread(
            self,
            delete_key_and_log_out,
            lambda url: self._show_key_state(url, is_stored=False),
            self._show_error,
        )

    def _show_error(self, error: LidloopError) -> None:
        self._set_status(str(error), "error")

    def _set_status(self, text: str, role: str = "small") -> None:
        # Discard any pending lookup. A locked keyring is slow, and its result must not replace this status.
        shiboken6.delete(self._lookup_owner)
        self._lookup_owner = QObject(self)
        self._save_button.setEnabled(True)
        self.status_label.set_text(text, role)


class AutostartPanel(QWidget):
    """A check box that enables or disables starting at login."""

    def __init__(self) -> None:
        super().__init__()
        self._check_box = QCheckBox("Start at login, so that goals resume after a reboot")
        self._error_label = PlainLabel("", "error")
        self._check_box.setChecked(autostart.is_enabled())
        self._check_box.clicked.connect(self._set_autostart)
        self.setLayout(Column(self._check_box, self._error_label, spacing=4))

    def _set_autostart(self, is_enabled: bool) -> None:
        try:
            (autostart.enable if is_enabled else autostart.disable)()
            self._error_label.set_text("")
        except (LidloopError, OSError) as error:
            self._error_label.set_text(str(error))
        self._check_box.setChecked(autostart.is_enabled())


def _get_server_url() -> str:
    return api_keys.get_server_url(load_config(paths.get_config_path()))
