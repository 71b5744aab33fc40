"""The tray menu and the main window when the broker cannot be used."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import lidloop
from lidloop.errors import ErrorCode
from lidloop.host import paths, supervisor
from lidloop.protocol.control import GetStatus
from tests.desktop.ui_driver import find_button, find_menu_item, find_window, get_visible_text
from tests.support.goals import OUTCOME

pytestmark = pytest.mark.usefixtures("own_broker")


def replace_with_other_build(broker, directory):
    """Stop `broker`, and start a modified copy of the package from a virtual environment in `directory`."""
    venv.create(directory, symlinks=True)
    [site_packages] = directory.glob("lib/python*.*[0-9]/site-packages")
    package = shutil.copytree(Path(lidloop.__file__).parent, site_packages / "lidloop")
    (package / "added_module.py").write_text("")
    (site_packages / "dependencies.pth").write_text("\n".join(sys.path))
    broker.stop()
    subprocess.run([directory / "bin/python", "-m", "lidloop", "list"], env=broker.environment, check=True)


def assert_error_is_shown(ui, controller, tray_menu, code, summary, cause):
    """Assert that the menu and the window show the error, and return the window."""
    ui.wait_until(lambda: find_menu_item(tray_menu, summary))
    error = controller.broker.connection_error
    assert error.code == code
    assert cause in " ".join(action.text() for action in tray_menu.actions())
    ui.trigger_menu_item(tray_menu, "Details")
    window = find_window("Lidloop")
    visible_text = get_visible_text(window).replace("\u200b", "")
    assert error.remedy
    assert all(text in visible_text for text in (summary, cause, error.remedy))
    return window


def test_a_supervisor_that_fails_at_start_is_reported(
    ui, own_broker, unstarted_controller, tray_menu, monkeypatch
):
    own_broker.stop()
    with monkeypatch.context() as patch:
        patch.setattr(paths, "get_module_command", lambda _: [sys.executable, "-m", "lidloop.missing"])
        unstarted_controller.broker.start()
        code, summary = ErrorCode.BROKER_START_FAILED, "The broker failed to start"
        assert_error_is_shown(
            ui, unstarted_controller, tray_menu, code, summary, "No module named lidloop.missing"
        )
    ui.trigger_menu_item(tray_menu, "Restart the broker")
    ui.wait_until(lambda: find_menu_item(tray_menu, "No goal is running"))


def test_a_broker_that_crashes_when_the_user_starts_it_is_reported(ui, own_broker, controller, tray_menu):
    own_broker.stop()
    lock_path = paths.get_runtime_directory() / "broker.lock"
    lock_path.unlink()
    lock_path.mkdir()
    ui.trigger_menu_item(tray_menu, "Start the broker")
    code, summary = ErrorCode.BROKER_START_FAILED, "The broker failed to start"
    window = assert_error_is_shown(ui, controller, tray_menu, code, summary, "IsADirectoryError")
    ui.wait_until(lambda: not supervisor.is_broker_running())
    assert "IsADirectoryError" in own_broker.read_new_log()
    lock_path.rmdir()
    ui.click_button(window, "Restart the broker")
    ui.wait_until(lambda: not find_button(window, "Restart the broker"))
    assert controller.broker.connection_error is None


def test_a_store_that_is_damaged_when_another_client_starts_the_broker_is_reported(
    ui, own_broker, controller, tray_menu
):
    own_broker.stop()
    ui.wait_until(lambda: find_menu_item(tray_menu, "The broker is not running"))
    paths.get_store_path().write_bytes(content := b"not a database\n" * 1000)
    assert own_broker.run_cli("list").returncode != 0
    assert_error_is_shown(
        ui, controller, tray_menu, ErrorCode.STORE_DAMAGED, "The store is damaged", "not a database"
    )
    assert paths.get_store_path().read_bytes() == content


def test_a_broker_from_another_build_is_reported_and_a_restart_keeps_its_goals(
    ui, own_broker, unstarted_controller, tray_menu, launch_goal, tmp_path
):
    launch_goal()
    replace_with_other_build(own_broker, tmp_path / "other_build")
    unstarted_controller.broker.start()
    code, summary = ErrorCode.BUILD_MISMATCH, "The broker is from another build"
    assert_error_is_shown(
        ui, unstarted_controller, tray_menu, code, summary, own_broker.call(GetStatus()).build
    )
    ui.trigger_menu_item(tray_menu, "Restart the broker")
    ui.wait_until(lambda: find_menu_item(tray_menu, OUTCOME))
    assert own_broker.call(GetStatus()).is_same_build


def test_the_menu_reconnects_after_a_crash_and_does_not_start_a_stopped_broker(
    ui, own_broker, controller, tray_menu, launch_goal
):
    own_broker.kill()
    launch_goal()
    ui.wait_until(lambda: find_menu_item(tray_menu, OUTCOME))
    own_broker.stop()
    ui.wait_until(lambda: find_menu_item(tray_menu, "Start the broker"))
    assert not supervisor.is_broker_running()
    own_broker.start()
    ui.wait_until(lambda: find_menu_item(tray_menu, OUTCOME))


def test_an_open_window_does_not_start_a_stopped_broker(ui, own_broker, controller, launch_goal):
    window = ui.open_tab(controller, launch_goal().id, "Overview").window()
    own_broker.stop()
    window.page.show_tab("Activity")
    ui.wait_for_text(window, "The broker is not running")
    assert not supervisor.is_broker_running()
    ui.click_button(window, "Start the broker")
    ui.wait_until(lambda: window.page.current_tab.model.events)


def test_the_build_error_is_cleared_when_the_other_broker_stops(
    ui, own_broker, controller, tray_menu, tmp_path
):
    replace_with_other_build(own_broker, tmp_path / "other_build")
    ui.wait_until(lambda: find_menu_item(tray_menu, "The broker is from another build"))
    own_broker.stop()
    ui.wait_until(lambda: find_menu_item(tray_menu, "Start the broker"))
