import pytest
import shiboken6

from lidloop_desktop.broker_client import BrokerClient
from lidloop_desktop.controller import AppController
from lidloop_desktop.tray import TrayIcon
from lidloop_desktop.ui import theme
from tests.desktop.ui_driver import UiDriver


@pytest.fixture(scope="session")
def qapp_args():
    return ["test", "-platform", "offscreen", "-style", "Fusion"]


@pytest.fixture
def ui(request):
    """A driver for an offscreen Qt application. pytest-qt fails the test if a slot raises an exception."""
    # As an argument, the session-scoped application would be created before the environment is isolated.
    qtbot, qapp = request.getfixturevalue("qtbot"), request.getfixturevalue("qapp")
    qapp.setQuitOnLastWindowClosed(False)
    theme.apply_theme("light")
    driver = UiDriver(qtbot)
    yield driver
    driver.close_windows()


@pytest.fixture
def unstarted_controller(broker, ui):
    """The app without its tray icon and notifications. It does not poll the test's broker yet."""
    controller = AppController(BrokerClient())
    controller.preferences.clear()
    yield controller
    ui.close_windows()
    shiboken6.delete(controller.broker)
    shiboken6.delete(controller)


@pytest.fixture
def controller(unstarted_controller, ui):
    unstarted_controller.broker.start()
    ui.wait_until(lambda: unstarted_controller.broker.overview.seq >= 0)
    return unstarted_controller


@pytest.fixture
def tray_menu(unstarted_controller):
    return TrayIcon(unstarted_controller, unstarted_controller).menu
