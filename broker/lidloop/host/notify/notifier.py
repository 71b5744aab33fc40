"""Sends and clears notifications in order, on a worker thread."""

import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from lidloop.host.notify.base import ActionCallback, DesktopNotification, NotificationBackend
from lidloop.host.paths import is_bundled
from lidloop.utils.text import sanitize_text
lazy from lidloop.host.notify.freedesktop import FreedesktopBackend
lazy from lidloop.host.notify.macos import AppleScriptBackend, NotificationCenterBackend

MAX_TITLE_LENGTH = 120
MAX_BODY_LENGTH = 600


class Notifier:
    """Shows notifications without blocking. `icon` is an image file. Callbacks run on another thread."""

    def __init__(self, icon: Path | None = None) -> None:
        self._icon = icon
        self._executor = ThreadPoolExecutor(1)

    def check_available(self) -> Future[bool]:
        return self._executor.submit(lambda: self._backend.is_available())

    def send(
        self,
        title: str,
        body: str,
        buttons: Mapping[str, ActionCallback] | None = None,
        on_click: ActionCallback = lambda: None,
        key: str = "",
    ) -> Future[bool]:
        """Show a notification, replacing any with the same `key`. The result is False if it was not shown."""
        title = sanitize_text(title, MAX_TITLE_LENGTH, multiline=False)
        notification = DesktopNotification(
            title, sanitize_text(body, MAX_BODY_LENGTH), buttons or {}, on_click, key
        )
        if key:
            self.clear(key)
        return self._executor.submit(lambda: self._backend.show(notification))

    def clear(self, key: str) -> Future[None]:
        return self._executor.submit(lambda: self._backend.close(key))

    @cached_property
    def _backend(self) -> NotificationBackend:
        if sys.platform == "linux":
            return FreedesktopBackend(self._icon, self._executor.submit)
        # On macOS, only an app bundle may use Notification Center.
        return NotificationCenterBackend(self._icon) if is_bundled() else AppleScriptBackend()
