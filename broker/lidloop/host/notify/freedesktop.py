"""The notification backend for Linux. It avoids asyncio, which would add a fifth to the tray's memory."""

import html
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, Queue
from typing import Any, NamedTuple

from jeepney import (
    DBusAddress,
    DBusErrorResponse,
    HeaderFields,
    MatchRule,
    Message,
    MessageType,
    message_bus,
    new_method_call,
)
from jeepney.io.threading import DBusConnection, open_dbus_connection
from jeepney.wrappers import unwrap_msg

from lidloop.host.notify.base import BACKEND_TIMEOUT_SECONDS, ActionCallback, DesktopNotification

INTERFACE = "org.freedesktop.Notifications"
SERVER = DBusAddress("/org/freedesktop/Notifications", INTERFACE, INTERFACE)
# KeyError: no bus address is set. RuntimeError and ValueError: the address or the handshake is invalid.
_BUS_ERRORS = (OSError, KeyError, RuntimeError, ValueError, DBusErrorResponse, Empty)


class _NotificationId(NamedTuple):
    server_name: str  # the unique bus name, because a restarted server numbers notifications from 1 again
    number: int


class _OpenNotification(NamedTuple):
    key: str
    callbacks_by_action: dict[str, ActionCallback]


class FreedesktopBackend:
    """A client of org.freedesktop.Notifications. `submit` runs a function on the thread that uses it."""

    def __init__(self, icon: Path | None, submit: Callable[[ActionCallback], object]) -> None:
        self._icon = icon.as_uri() if icon else "lidloop"
        self._submit = submit
        self._connection: DBusConnection | None = None
        self._replies: Queue[Message] = Queue()
        self._open_notifications: dict[_NotificationId, _OpenNotification] = {}

    def is_available(self) -> bool:
        with suppress(*_BUS_ERRORS):
            return bool(self._call_method("GetCapabilities"))
        return False

    def show(self, notification: DesktopNotification) -> bool:
        with suppress(*_BUS_ERRORS):
            self._send_notification(notification)
            return True
        return False

    def close(self, key: str) -> None:
        for notification_id, notification in list(self._open_notifications.items()):
            if notification.key == key:
                del self._open_notifications[notification_id]
                server = DBusAddress(SERVER.object_path, notification_id.server_name, INTERFACE)
                with suppress(*_BUS_ERRORS):
                    self._call_method("CloseNotification", "u", notification_id.number, server=server)

    def _send_notification(self, notification: DesktopNotification) -> None:
        body = notification.body
        if "body-markup" in self._call_method("GetCapabilities").body[0]:
            body = html.escape(body, quote=False)
        actions = {str(index): button for index, button in enumerate(notification.buttons.items())}
        # Xfce would draw the default action as a blank button.
        if self._call_method("GetServerInformation").body[0] != "Xfce Notify Daemon":
            actions["default"] = ("", notification.on_click)
        action_list = [*(action, label) for action, (label, _) in actions.items()]
        arguments = ("Lidloop", 0, self._icon, notification.title, body, action_list, dict[str, Any](), -1)
        reply = self._call_method("Notify", "susssasa{sv}i", *arguments)
        callbacks = {action: callback for action, (_, callback) in actions.items()}
        self._open_notifications[_get_notification_id(reply)] = _OpenNotification(notification.key, callbacks)

    def _handle_signal(self, signal: Message) -> None:
        match signal.header.fields[HeaderFields.member]:
            case "NotificationClosed":
                self._open_notifications.pop(_get_notification_id(signal), None)
            case "ActionInvoked" if notification := self._open_notifications.get(
                _get_notification_id(signal)
            ):
                notification.callbacks_by_action[signal.body[1]]()

    def _call_method(
        self, method: str, signature: str = "", *arguments: Any, server: DBusAddress = SERVER
    ) -> Message:
        connection = self._connection or self._connect()
        serial = next(connection.outgoing_serial)
        connection.send(new_method_call(server, method, signature or None, arguments), serial)
        while True:  # skip late replies to calls that timed out
            reply = self._replies.get(timeout=BACKEND_TIMEOUT_SECONDS)
            if reply.header.fields.get(HeaderFields.reply_serial) == serial:
                unwrap_msg(reply)  # raises DBusErrorResponse for an error reply
                return reply

    def _connect(self) -> DBusConnection:
        self._connection = connection = open_dbus_connection()
        threading.Thread(target=self._read_messages, args=(connection,), daemon=True).start()
        connection.send(message_bus.AddMatch(MatchRule(type="signal", interface=INTERFACE)))
        return connection

    def _read_messages(self, connection: DBusConnection) -> None:
        with connection, suppress(OSError, RuntimeError):  # the bus has closed, or this process is exiting
            while message := connection.receive():
                if message.header.message_type == MessageType.signal:
                    self._submit(partial(self._handle_signal, message))
                else:
                    self._replies.put(message)
        self._connection = None


def _get_notification_id(message: Message) -> _NotificationId:
    return _NotificationId(message.header.fields[HeaderFields.sender], message.body[0])
