"""Connects and disconnects the phone, and runs its relay while it is connected."""

import asyncio

import msgspec

from lidloop.protocol.frames import Route
from lidloop.protocol.phone import ConnectPhone, DisconnectPhone, GetPhoneStatus, PhoneStatus
from lidloop.server.phone.buttons import ButtonStore
from lidloop.server.phone.ntfy_client import NtfyClient, NtfyMessage
from lidloop.server.phone.relay import CURSOR_KEY, PhoneRelay, RequestRunner, open_cursor_table
from lidloop.server.phone.settings import NtfySettings, build_settings, get_settings_path
from lidloop.store.events import EventLog
from lidloop.utils.tasks import BackgroundTasks
from lidloop.workspace.state_files import load_state, save_state

TEST_MESSAGE = NtfyMessage("Lidloop is connected", "Notifications about your goals will appear here.", "test")


class PhoneService:
    """Owns the ntfy settings and the relay. `run_request` performs the control request of a button."""

    def __init__(self, events: EventLog, run_request: RequestRunner) -> None:
        self._events = events
        self._run_request = run_request
        self._cursor = open_cursor_table(events.database)
        self._relay: PhoneRelay | None = None
        self._tasks = BackgroundTasks()
        self._connect_lock = asyncio.Lock()
        self._settings: NtfySettings | None = None
        self._load_error = ""
        try:
            self._settings = load_state(get_settings_path(), NtfySettings)
        except msgspec.DecodeError:  # the goals must still run
            self._load_error = f"{get_settings_path()} is damaged. Connect the phone again."

    def get_routes(self) -> list[Route[object]]:
        return [
            GetPhoneStatus.handled_by(lambda *_: self._get_status()),
            ConnectPhone.handled_by(self._connect_phone),
            DisconnectPhone.handled_by(self._disconnect_phone),
        ]

    def restart_relay(self) -> None:
        """Start the relay if a phone is connected. After a suspend, this replaces its dead connections."""
        self._tasks.cancel()
        self._relay = None
        if self._settings:
            if self._cursor.get(CURSOR_KEY) is None:
                self._cursor.put(CURSOR_KEY, self._events.last_seq)
            self._relay = PhoneRelay(self._settings, self._events, self._run_request)
            self._tasks.start(self._relay.publish_events())
            self._tasks.start(self._relay.receive_replies())

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()

    def _get_status(self) -> PhoneStatus:
        if self._settings and self._relay:
            return PhoneStatus(self._settings.subscribe_url, self._relay.error)
        return PhoneStatus(error=self._load_error)

    async def _connect_phone(self, request: ConnectPhone, _: object) -> PhoneStatus:
        async with self._connect_lock:
            settings = build_settings(request.url, request.environment, self._settings)
            client = NtfyClient(settings)
            await client.publish_message(TEST_MESSAGE)
            await client.check_reply_topic()
            if self._settings is None or self._settings.topic != settings.topic:
                self._discard_connection()
            save_state(get_settings_path(), settings)
            self._settings = settings
            self.restart_relay()
            return self._get_status()

    async def _disconnect_phone(self, *_: object) -> PhoneStatus:
        async with self._connect_lock:
            self._discard_connection()
            return self._get_status()

    def _discard_connection(self) -> None:
        self._settings, self._load_error = None, ""
        self.restart_relay()
        buttons = ButtonStore(self._events.database)
        buttons.revoke_buttons(buttons.list_buttons())
        self._cursor.delete(CURSOR_KEY)
        get_settings_path().unlink(missing_ok=True)
