"""Entry point: starts the tray app, or activates the instance that is already running.

Qt is imported lazily, so that a second instance exits without loading it.
"""

import contextlib
import signal
import socket
import sys
from pathlib import Path

lazy from PySide6.QtCore import QSocketNotifier
lazy from PySide6.QtWidgets import QApplication, QSystemTrayIcon

from lidloop.host import paths
from lidloop.host.locks import acquire_tray_lock
lazy from lidloop_desktop.broker_client import BrokerClient
lazy from lidloop_desktop.controller import AppController
lazy from lidloop_desktop.notifications.presenter import NotificationPresenter
lazy from lidloop_desktop.tray import TrayIcon
lazy from lidloop_desktop.ui.icons import create_app_icon
lazy from lidloop_desktop.ui.theme import apply_theme


def main(at_login: bool = False) -> int:
    """Run the app and return its exit code.

    With `at_login`, the main window stays closed even without a system tray, which may start later.
    """
    if not acquire_tray_lock():
        if not at_login:
            _activate_running_instance()
        return 0
    return _run_application(_bind_activation_socket(), at_login)


def create_application() -> tuple[QApplication, AppController]:
    app = QApplication(["lidloop"])
    app.setApplicationName("Lidloop")
    app.setDesktopFileName("lidloop")
    app.setWindowIcon(create_app_icon())
    app.setQuitOnLastWindowClosed(False)
    app.setStyle("Fusion")
    controller = AppController(BrokerClient())

    def update_theme() -> None:
        apply_theme(controller.preferences.get_appearance())

    update_theme()
    app.styleHints().colorSchemeChanged.connect(update_theme)
    return app, controller


def _run_application(activation_socket: socket.socket, at_login: bool) -> int:
    def handle_activation() -> None:
        activation_socket.recv(1)
        controller.show_window()

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler does not run inside Qt's event loop.
    app, controller = create_application()
    TrayIcon(controller, controller)
    app.aboutToQuit.connect(NotificationPresenter(controller, controller).close_notifications)
    controller.broker.start()
    notifier = QSocketNotifier(activation_socket.fileno(), QSocketNotifier.Type.Read, app)
    notifier.activated.connect(handle_activation)
    # Without a system tray the app would be invisible, so it quits and the broker sends the notifications.
    app.lastWindowClosed.connect(lambda: QSystemTrayIcon.isSystemTrayAvailable() or app.quit())
    if not (at_login or QSystemTrayIcon.isSystemTrayAvailable()):
        controller.show_window()
    if not controller.preferences.was_welcome_shown():
        controller.open_welcome()
    return app.exec()


def _get_activation_socket_path() -> Path:
    return paths.get_runtime_directory() / "tray"


def _bind_activation_socket() -> socket.socket:
    path = _get_activation_socket_path()
    path.unlink(missing_ok=True)
    activation_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    activation_socket.bind(str(path))
    return activation_socket


def _activate_running_instance() -> None:
    # The send fails if the other instance is still starting and has not bound its socket.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client_socket, contextlib.suppress(OSError):
        client_socket.sendto(b"!", socket.MSG_DONTWAIT, str(_get_activation_socket_path()))
    print("Lidloop is already running; its window has been raised.", file=sys.stderr)
