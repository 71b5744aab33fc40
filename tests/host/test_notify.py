import os
import signal
from functools import partial
from queue import Queue

import pytest

from lidloop.host.dbus import DAEMON
from lidloop.host.notify import freedesktop
from lidloop.host.notify.macos import NotificationCenterBackend
from lidloop.host.notify.notifier import Notifier
from tests.host.private_bus import NOTIFICATIONS
from tests.support.polling import TIMEOUT_SECONDS


@pytest.fixture
def notification_bus(bus):
    bus.start_mock(NOTIFICATIONS, "notification_daemon")
    return bus


@pytest.fixture(params=["linux", "bundle"])
def notifier(request, bus):
    """The macOS bundle's library also supports D-Bus, so that backend can be tested on Linux."""
    notifier = Notifier()
    if request.param == "bundle":
        notifier._backend = NotificationCenterBackend(None)
    return notifier


def test_send_returns_false_without_a_bus():
    assert not Notifier().send("Done", "It works").result()


def test_a_server_that_starts_later_is_used(bus):
    notifier = Notifier()
    assert not notifier.send("Done", "It works").result()
    bus.start_mock(NOTIFICATIONS, "notification_daemon")
    assert notifier.send("Done", "It works").result()


def test_an_unresponsive_server_times_out(notification_bus, monkeypatch):
    monkeypatch.setattr(freedesktop, "BACKEND_TIMEOUT_SECONDS", 0.2)
    os.kill(
        notification_bus.call_method(DAEMON, "GetConnectionUnixProcessID", "s", NOTIFICATIONS.name)[0],
        signal.SIGSTOP,
    )
    assert not Notifier().send("Done", "It works").result()


@pytest.mark.parametrize(
    ("capabilities", "expected_body"), [(["body-markup"], "&lt;b&gt;a &amp; b\\x00"), ([], "<b>a & b\\x00")]
)
def test_markup_and_control_characters_are_escaped(notification_bus, capabilities, expected_body):
    mock_code = f"ret = {['body', *capabilities]}"
    notification_bus.call_mock_method(
        NOTIFICATIONS, "AddMethod", "sssss", "", "GetCapabilities", "", "as", mock_code
    )
    assert Notifier().send("Two\nlines", "<b>a & b\0").result()
    [[_, _, _, title, body, *_]] = notification_bus.get_calls(NOTIFICATIONS, "Notify")
    assert (title, body) == ("Two lines", expected_body)


def test_a_button_invokes_its_own_callback(bus, notifier, tmp_path):
    # dbusmock's template declares no signals, and the client listens only to declared ones.
    template_path = tmp_path / "with_buttons.py"
    template_path.write_text(
        "import dbus.service\n"
        "from dbusmock.templates.notification_daemon import *\n"
        "@dbus.service.signal(MAIN_IFACE, 'us')\n"
        "def ActionInvoked(self, number, action): pass\n"
        "import dbusmock\n"
        "dbusmock.DBusMockObject._dbus_class_table['dbusmock.mockobject.DBusMockObject']"
        "[MAIN_IFACE] = {'ActionInvoked': ActionInvoked}\n"
    )
    bus.start_mock(NOTIFICATIONS, str(template_path))
    pressed_labels = Queue()
    buttons = {label: partial(pressed_labels.put, label) for label in ("Approve", "Deny")}
    assert notifier.send("Checkpoint", "Go on?", buttons).result()
    actions = bus.get_calls(NOTIFICATIONS, "Notify")[0][5]
    bus.emit_signal(NOTIFICATIONS, "ActionInvoked", "us", 1, actions[actions.index("Deny") - 1])
    assert pressed_labels.get(timeout=TIMEOUT_SECONDS) == "Deny"


def test_a_key_replaces_and_clears_its_notification(notification_bus, notifier):
    for title, key in [("First", "c1"), ("Other", "c2"), ("Again", "c1")]:
        notifier.send(title, "", key=key)
    notifier.clear("c1")
    notifier.clear("never sent").result()
    assert notification_bus.get_calls(NOTIFICATIONS, "CloseNotification") == [[1], [3]]
