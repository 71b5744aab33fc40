"""A private desktop session: an X server, a window manager, a tray, a notification server and a keyring."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from PIL import ImageGrab

from lidloop.host import api_keys
from lidloop.host.dbus import Service
from tests.host.gnome_keyring import start_keyring_daemon
from tests.host.private_bus import PrivateBus
from tests.support.polling import wait_until

STATUS_NOTIFIER_WATCHER = Service(
    "org.kde.StatusNotifierWatcher", "/StatusNotifierWatcher", "org.kde.StatusNotifierWatcher"
)
NOTIFICATIONS = "org.freedesktop.Notifications"
DUNST = Service(NOTIFICATIONS, "/org/freedesktop/Notifications", "org.dunstproject.cmd0")
REQUIRED_PROGRAMS = (
    "Xvfb",
    "openbox",
    "xdotool",
    "trayer",
    "dunst",
    "gnome-keyring-daemon",
    "xfce4-panel",
    "setxkbmap",
)
XFCE_PANEL_CONFIG = """<channel name="xfce4-panel" version="1.0">
<property name="configver" type="int" value="2"/>
<property name="panels" type="array"><value type="int" value="1"/><property name="panel-1" type="empty">
  <property name="position" type="string" value="p=2;x=0;y=0"/><property name="size" type="uint" value="30"/>
  <property name="position-locked" type="bool" value="true"/>
  <property name="plugin-ids" type="array"><value type="int" value="1"/></property>
</property></property>
<property name="plugins" type="empty"><property name="plugin-1" type="string" value="systray"/></property>
</channel>"""


class VirtualDesktop:
    """A context manager that ends its processes on exit. `environment` must be an isolated one."""

    def __init__(self, environment: dict[str, str], size: tuple[int, int] = (1400, 900)) -> None:
        if missing_programs := [name for name in REQUIRED_PROGRAMS if not shutil.which(name)]:
            pytest.skip(f"needs {', '.join(missing_programs)}")
        self.size = size
        self.home = Path(environment["HOME"])
        self.bus = PrivateBus(self.home)
        self.environment = environment | self.bus.environment | {"XDG_RUNTIME_DIR": str(self.home / "run")}
        self.environment |= {"LANG": "C.UTF-8", "QT_QPA_PLATFORM": "xcb", "NO_AT_BRIDGE": "1"}
        (self.home / "run").mkdir(0o700, exist_ok=True)
        self.log_path = self.home / "tray.log"
        self._stack = ExitStack()

    def __enter__(self):
        self._stack.enter_context(self.bus)
        command = "Xvfb -displayfd 1 -nolisten tcp -noreset -screen 0 {}x{}x24".format(*self.size).split()
        server = self.start_process(command, stdout=subprocess.PIPE)
        self._stack.callback(server.wait)
        self._stack.callback(server.terminate)  # SIGKILL would leave its socket file behind.
        with server.stdout:
            self.environment["DISPLAY"] = f":{int(server.stdout.readline())}"
        self.start_process(["openbox", "--startup", f"touch {self.home}/managed"])
        wait_until((self.home / "managed").exists)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start_process(self, command, name="", **options) -> subprocess.Popen:
        return self.bus.start(command, name, self.environment, **options)

    def start_app(self, *flags) -> subprocess.Popen:
        with self.log_path.open("a") as log:
            return self.start_process([sys.executable, "-m", "lidloop", *flags], stdout=log, stderr=log)

    def skip_welcome(self) -> None:
        (Path(self.environment["LIDLOOP_HOME"]) / "data/desktop.ini").write_text("[General]\nwelcomed=true\n")

    def start_xembed_tray(self, height: int = 28, width: int = 28) -> None:
        options = "--edge top --align right --widthtype pixel --transparent true --alpha 0 --tint 0x202126"
        self.start_process(["trayer", *options.split(), "--width", str(width), "--height", str(height)])
        wait_until(lambda: self.run_xdotool("search", "--onlyvisible", "--class", "trayer"))

    def start_status_notifier_tray(self) -> None:
        config_path = self.home / ".config/xfce4/xfconf/xfce-perchannel-xml/xfce4-panel.xml"
        config_path.parent.mkdir(parents=True, exist_ok=True)
        config_path.write_text(XFCE_PANEL_CONFIG)
        self.start_process([_find_xfce_program("xfconf/xfconfd")], "org.xfce.Xfconf")
        self.start_process(
            ["xfce4-panel", "--disable-wm-check", "--sm-client-disable"], STATUS_NOTIFIER_WATCHER.name
        )

    def start_dunst(self) -> None:
        """Start dunst, which draws no buttons. `click_notification_button` uses its action menu instead."""
        (self.home / "dunstrc").write_text(
            f"[global]\ndmenu = /bin/sh {self.home}/select_action\norigin = bottom-right\nmarkup = full\n"
            "[urgency_normal]\ntimeout = 0\n"
        )
        self.start_process(["dunst", "-config", str(self.home / "dunstrc")], NOTIFICATIONS)

    def start_xfce_notifications(self) -> None:
        self.start_process([_find_xfce_program("notifyd/xfce4-notifyd")], NOTIFICATIONS)

    def start_keyring(self) -> None:
        start_keyring_daemon(self.bus, self.home, self.environment)
        del self.environment["PYTHON_KEYRING_BACKEND"]

    def set_keyboard_layout(self, layout: str) -> None:
        subprocess.run(["setxkbmap", layout], env=self.environment, check=True)

    def run_xdotool(self, *arguments) -> str:
        command = ["xdotool", *map(str, arguments)]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True).stdout.strip()

    def press_keys(self, keys: str) -> None:
        self.run_xdotool("key", *keys.split())

    def type_text(self, text: str) -> None:
        self.run_xdotool("type", "--delay", 4, "--", text)

    def click_at(self, x: int, y: int, button: int = 1) -> None:
        self.run_xdotool("mousemove", x, y, "click", button)

    def find_window_id(self, title: str) -> str:
        """Return the ID of the visible window with `title`, or an empty string."""
        return self.run_xdotool("search", "--onlyvisible", "--name", f"^{title}$")

    def wait_for_active_window(self, title: str) -> None:
        wait_until(lambda: self.run_xdotool("getactivewindow", "getwindowname") == title)

    def press_keys_in_tray_menu(self, keys: str) -> None:
        """Open the menu of the XEmbed tray's only icon, and press `keys` in it."""
        previous_ids = self._list_window_ids()
        self.click_at(self.size[0] - 14, 14, button=3)
        wait_until(lambda: self._list_window_ids() - previous_ids)
        self.press_keys(keys)

    def get_property(self, service: Service, name: str):
        properties = service._replace(interface="org.freedesktop.DBus.Properties")
        return self.bus.call_method(properties, "Get", "ss", service.interface, name)[0][1]

    def count_notifications(self) -> int:
        """Return the number of notifications that dunst is displaying."""
        return self.get_property(DUNST, "displayedLength")

    def close_and_list_notifications(self) -> list[str]:
        """Return the titles of all notifications so far. dunst lists only those that are closed."""
        self.bus.call_method(DUNST, "NotificationCloseAll")
        return [entry["summary"][1] for entry in self.bus.call_method(DUNST, "NotificationListHistory")[0]]

    def click_notification_button(self, label: str) -> None:
        """Wait for a notification that has the action `label`, and invoke it."""
        selection_path = self.home / "selected_action"
        selection_path.write_text("")
        (self.home / "select_action").write_text(f"grep -m1 -F '#{label} (' | tee -a {selection_path}")
        wait_until(lambda: selection_path.read_text() or self.bus.call_method(DUNST, "ContextMenuCall"))

    def load_api_key(self, url: str) -> str | None:
        with patch.dict(os.environ, self.environment, clear=True):
            return api_keys.load_key(url)

    def take_screenshot(self, bounding_box=None):
        return ImageGrab.grab(bounding_box, xdisplay=self.environment["DISPLAY"])

    def _list_window_ids(self) -> set[str]:
        return set(self.run_xdotool("search", "--onlyvisible", "--class", "lidloop").split())


def _find_xfce_program(program: str) -> str:
    return str(next(Path("/usr/lib").glob(f"*/xfce4/{program}")))
