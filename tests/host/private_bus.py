"""A private D-Bus daemon that serves as both the session bus and the system bus. It activates no services."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
lazy from jeepney import DBusAddress, new_method_call
lazy from jeepney.io.blocking import open_dbus_connection
lazy from jeepney.wrappers import unwrap_msg

from lidloop.host.dbus import DAEMON, LOGIND, Service
from tests.support.polling import TIMEOUT_SECONDS, wait_until

CONFIG = """<busconfig><type>session</type><listen>unix:path={socket}</listen><auth>EXTERNAL</auth>
<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>"""
NOTIFICATIONS = Service(
    "org.freedesktop.Notifications", "/org/freedesktop/Notifications", "org.freedesktop.Notifications"
)
DBUSMOCK = ["/usr/bin/python3", "-m", "dbusmock"]  # the distribution's Python has the compiled bindings


class PrivateBus:
    """A process uses this bus if it has `environment`. Processes from `start` are killed on exit."""

    def __init__(self, directory: Path) -> None:
        if sys.platform != "linux" or not shutil.which("dbus-daemon"):
            pytest.skip("needs dbus-daemon")
        self._config_path = directory / "bus.conf"
        self._socket_directory = tempfile.TemporaryDirectory(dir="/tmp")  # a socket path must be short
        socket_path = f"{self._socket_directory.name}/bus"
        self._config_path.write_text(CONFIG.format(socket=socket_path))
        self._processes: list[subprocess.Popen] = []
        self.address = f"unix:path={socket_path}"
        self.environment = dict.fromkeys(
            ["DBUS_SESSION_BUS_ADDRESS", "DBUS_SYSTEM_BUS_ADDRESS"], self.address
        )

    def __enter__(self):
        command = ["dbus-daemon", "--nofork", "--print-address", f"--config-file={self._config_path}"]
        daemon = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self._processes.append(daemon)
        with daemon.stdout:
            assert daemon.stdout.readline()
        return self

    def __exit__(self, *_):
        self.kill_processes()
        self._socket_directory.cleanup()

    def kill_processes(self) -> None:
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    def start(self, command: list[str], name: str = "", env=None, **options) -> subprocess.Popen:
        """Run `command` on this bus, and wait until the bus name `name` has an owner."""
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
        process = subprocess.Popen(command, env=(env or os.environ) | self.environment, **options)
        self._processes.append(process)
        if name:
            wait_until(lambda: self.call_method(DAEMON, "NameHasOwner", "s", name)[0])
        return process

    def start_mock(self, service: Service, template: str = "") -> None:
        """Start a dbusmock service from `template`, or an empty one that `AddMethod` can extend."""
        self.start([*DBUSMOCK, *(["--template", template] if template else service)], service.name)

    def call_method(self, service: Service, method: str, signature: str = "", *arguments) -> tuple:
        address = DBusAddress(service.path, service.name, service.interface)
        with open_dbus_connection(self.address, auth_timeout=TIMEOUT_SECONDS) as connection:
            message = new_method_call(address, method, signature or None, arguments)
            return unwrap_msg(connection.send_and_get_reply(message, timeout=TIMEOUT_SECONDS))

    def call_mock_method(self, service: Service, method: str, signature: str = "", *arguments) -> tuple:
        mock_service = service._replace(interface="org.freedesktop.DBus.Mock")
        return self.call_method(mock_service, method, signature, *arguments)

    def get_calls(self, service: Service, method: str) -> list[list]:
        """The arguments of each call of `method` that the mock received."""
        [calls] = self.call_mock_method(service, "GetMethodCalls", "s", method)
        return [[value for _, value in arguments] for _, arguments in calls]

    def emit_signal(self, service: Service, signal: str, signature: str, *values) -> None:
        """Make the mock emit `signal`. `signature` has one type code for each of `values`."""
        variants = list(zip(signature, values, strict=True))
        self.call_mock_method(service, "EmitSignal", "sssav", service.interface, signal, signature, variants)

    def emit_prepare_for_sleep(self, is_suspending: bool) -> None:
        """Requires `start_mock(LOGIND, "logind")`."""
        self.emit_signal(LOGIND, "PrepareForSleep", "b", is_suspending)

    def get_inhibitors(self) -> set[str]:
        return {kind for kind, *_ in self.call_method(LOGIND, "ListInhibitors")[0]}
