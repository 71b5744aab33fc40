"""Notification backends for macOS."""

import subprocess
import threading
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any
lazy import asyncio

lazy from desktop_notifier import Button, DesktopNotifier, Icon

from lidloop.host.notify.base import BACKEND_TIMEOUT_SECONDS, DesktopNotification

# The title and body are passed as arguments, so they cannot alter the script.
_APPLESCRIPT = "on run texts\ndisplay notification (item 2 of texts) with title (item 1 of texts)\nend run"


class AppleScriptBackend:
    """Shows notifications without buttons, through osascript."""

    def is_available(self) -> bool:
        return True

    def show(self, notification: DesktopNotification) -> bool:
        command = ["/usr/bin/osascript", "-e", _APPLESCRIPT, "--", notification.title, notification.body]
        with suppress(subprocess.TimeoutExpired):
            return (
                subprocess.run(command, capture_output=True, timeout=BACKEND_TIMEOUT_SECONDS).returncode == 0
            )
        return False

    def close(self, key: str) -> None:
        """Do nothing, because AppleScript cannot close a notification."""


class NotificationCenterBackend:
    """Shows notifications with buttons, through Notification Center."""

    def __init__(self, icon: Path | None) -> None:
        self._notifier = DesktopNotifier("Lidloop", Icon(path=icon) if icon else None)
        self._identifiers_by_key: dict[str, str] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def is_available(self) -> bool:
        return True

    def show(self, notification: DesktopNotification) -> bool:
        dispatched = threading.Event()
        identifier = self._run_coroutine(
            self._notifier.send(
                notification.title,
                notification.body,
                buttons=[Button(label, callback) for label, callback in notification.buttons.items()],
                on_clicked=notification.on_click,
                on_dispatched=dispatched.set,
            )
        )
        if identifier and dispatched.is_set():
            self._identifiers_by_key[notification.key] = identifier
        return dispatched.is_set()

    def close(self, key: str) -> None:
        if identifier := self._identifiers_by_key.pop(key, None):
            self._run_coroutine(self._notifier.clear(identifier))

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, str | None]) -> str | None:
        with suppress(OSError):
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(BACKEND_TIMEOUT_SECONDS)
        return None
