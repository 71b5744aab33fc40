"""The interface that each platform's notification backend implements."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

BACKEND_TIMEOUT_SECONDS = 5  # for the notification service to reply

type ActionCallback = Callable[[], object]


class DesktopNotification(NamedTuple):
    """A notification to show. `buttons` maps labels to callbacks, and `key` identifies it for `close`."""

    title: str
    body: str
    buttons: Mapping[str, ActionCallback]
    on_click: ActionCallback
    key: str


class NotificationBackend(Protocol):
    """Shows and closes notifications. Its methods block, and are all called from one thread."""

    def is_available(self) -> bool: ...

    def show(self, notification: DesktopNotification) -> bool:
        """Return whether the notification was shown."""

    def close(self, key: str) -> None: ...
