"""A real, unlocked gnome-keyring on a private bus."""

import os
import shutil

import pytest

from lidloop.host.dbus import Service

SECRETS = Service("org.freedesktop.secrets", "/org/freedesktop/secrets", "org.freedesktop.Secret.Service")


def start_keyring_daemon(bus, directory, environment):
    if not shutil.which("gnome-keyring-daemon"):
        pytest.skip("needs gnome-keyring")
    (directory / "password").write_text("made-up")
    command = ["gnome-keyring-daemon", "--foreground", "--unlock", "--components=secrets"]
    with (directory / "password").open() as password_file:
        return bus.start(command, SECRETS.name, environment, stdin=password_file)


def start_keyring(bus, directory, monkeypatch):
    """Start the daemon, make the test process use it, and return the daemon's process."""
    monkeypatch.delenv("PYTHON_KEYRING_BACKEND")
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", bus.address)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(directory))
    return start_keyring_daemon(bus, directory, dict(os.environ))
