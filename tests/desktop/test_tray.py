import pytest
from PySide6.QtCore import QSize

from lidloop_desktop.ui.icons import create_tray_icon
from tests.desktop.ui_driver import find_menu_item, find_window
from tests.mock_api.script import call_tool
from tests.support.goals import OUTCOME, SOLVE, WAIT


@pytest.mark.parametrize("is_template", [False, True])
def test_the_icon_differs_for_each_state_and_badge_count(ui, is_template):
    states = [(False, 0), (True, 0), (True, 1), (True, 2), (True, 12)]
    icons = [create_tray_icon(*state, is_template) for state in states]
    images = [icon.pixmap(QSize(22, 22)).toImage() for icon in icons]
    assert len({bytes(image.constBits()) for image in images}) == len(icons)
    assert icons[0].isMask() == is_template


def test_the_menu_lists_checkpoints_then_goals_then_results(ui, controller, tray_menu, launch_goal):
    launch_goal(SOLVE, outcome="Finished").wait_for_state("done")
    launch_goal(
        {"solo": [call_tool("Checkpoint", question="Continue?"), WAIT]}, outcome="Asking"
    ).wait_for_state("waiting")
    ui.wait_until(lambda: (action := find_menu_item(tray_menu, "Asking")) and "Needs you" in action.text())
    labels = [action.text().split(" —")[0] for action in tray_menu.actions() if action.text()]
    assert labels[:7] == [
        "1 waiting for you · 1 goal running",
        "Needs you",
        "Continue?",
        "Goals",
        "Asking",
        "Recent",
        "Finished",
    ]
    assert "% of budget" in find_menu_item(tray_menu, "Asking").text()


def test_goals_can_be_paused_resumed_and_stopped_from_the_menu(ui, controller, tray_menu, launch_goal):
    first_goal, second_goal = launch_goal(), launch_goal(outcome="Another")
    ui.wait_until(lambda: find_menu_item(tray_menu, "2 goals running"))
    ui.trigger_menu_item(tray_menu, "Pause all")
    ui.wait_until(lambda: first_goal.get_detail().state == second_goal.get_detail().state == "paused")
    ui.trigger_menu_item(tray_menu, OUTCOME, "Resume")
    ui.wait_until(lambda: first_goal.get_detail().state == "running")
    ui.trigger_menu_item(tray_menu, "Another", "Stop")
    assert second_goal.get_detail().state == "paused"
    ui.click_button(find_window("Stop goal"), "Stop")
    ui.wait_until(lambda: second_goal.get_detail().state == "stopped")
