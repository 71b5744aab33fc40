import os

import pytest
from PySide6.QtCore import QEvent, QPoint, QPointF, Qt
from PySide6.QtGui import QMouseEvent, QWheelEvent
from PySide6.QtWidgets import QApplication, QComboBox, QLineEdit

from lidloop.contract.config import load_config
from lidloop.host import paths
from lidloop.protocol import control
from lidloop.protocol.client import Client
from lidloop.protocol.peers import Propose
from lidloop.protocol.quick_answers import get_quick_answers
from lidloop.protocol.records import Checkpoint
from lidloop_desktop.dialogs.checkpoint import SCOPES_BY_LABEL, CheckpointDialog
from lidloop_desktop.ui.text import TextViewer
from lidloop_desktop.ui.widgets import Button, ComboBox
from tests.desktop.ui_driver import (
    ESCAPED_TEXT,
    UNSAFE_TEXT,
    find_button,
    find_menu_item,
    find_window,
    get_visible_text,
)
from tests.mock_api.script import call_tool
from tests.support.goals import FINISH, FIX, SOLVE, WAIT
from tests.support.projects import CHECK


def launch_with_question(launch_goal, **arguments):
    goal = launch_goal({"solo": [call_tool("Checkpoint", **arguments), WAIT]})
    return goal, goal.wait_for_checkpoint()


def wait_for_answer(ui, goal):
    """Wait until the goal's only checkpoint is closed, and return it."""
    ui.wait_until(lambda: goal.get_detail().checkpoints[0].state != "open")
    return goal.get_detail().checkpoints[0]


def create_checkpoint(**fields):
    defaults = {"id": "c", "goal": "g", "kind": "question", "asker": "solo", "question": "?", "created_at": 0}
    return Checkpoint(**defaults | fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"exact": "rm -rf build"},
        {"kind": "finish"},
        {"question": "Fine? " * 100},
        {"options": ["Keep it " * 20, "Drop it"]},
        {"options": ["a", "b", "c", "d"]},
    ],
)
def test_a_checkpoint_that_a_menu_cannot_show_in_full_can_only_be_denied_there(fields):
    answers = get_quick_answers(create_checkpoint(**fields), max_options=3)
    assert [answer.approve for _, answer in answers] == [False]


def test_an_option_can_be_selected_from_the_menu(ui, controller, tray_menu, launch_goal):
    goal, _ = launch_with_question(launch_goal, question="Which format?", options=["CSV", "JSON"])
    ui.trigger_menu_item(tray_menu, "Which format?", "2. JSON")
    assert wait_for_answer(ui, goal).option == 2
    ui.wait_until(lambda: not find_menu_item(tray_menu, "Which format?"))


def test_the_dialog_sends_an_option_and_a_note(ui, controller, launch_goal):
    goal, checkpoint = launch_with_question(launch_goal, question=UNSAFE_TEXT, options=["CSV", "JSON"])
    dialog = ui.open_checkpoint(controller, checkpoint)
    assert ESCAPED_TEXT in get_visible_text(dialog)
    assert not find_button(dialog, "Answer")
    dialog.findChild(QLineEdit).setText("With a header")
    ui.click_button(dialog, "CSV")
    ui.click_button(dialog, "Answer")
    checkpoint = wait_for_answer(ui, goal)
    assert (checkpoint.option, checkpoint.note) == (1, "With a header")


def test_a_command_can_be_approved_only_in_the_dialog_that_shows_it_verbatim(
    ui, controller, tray_menu, launch_goal, broker
):
    command = f"echo '{UNSAFE_TEXT}'"
    goal = launch_goal(permissions={"ask": ["Bash(echo:*)"]})
    solo = goal.get_model("solo")
    solo.call_expecting_error("Bash", command=command)
    request_id = goal.get_events("refusal")[0].data["request"]
    solo.call_expecting_success("Checkpoint", question="May I?", request=request_id)
    ui.trigger_menu_item(tray_menu, "May I?", "Review")
    assert not find_menu_item(tray_menu, "May I?", "Approve")
    dialog = find_window("Checkpoint")
    assert f"echo '{ESCAPED_TEXT}'" in get_visible_text(dialog)
    ui.qtbot.keyClick(dialog.focusWidget(), Qt.Key.Key_Return)  # intended for the previously focused window
    dialog.findChild(QComboBox).setCurrentText("Always allow")
    ui.click_button(dialog, "Approve")
    assert wait_for_answer(ui, goal).state == "approved"
    assert [action.target for action in load_config(broker.home / "config.toml").granted] == [command]


def test_a_wrapped_command_is_fully_visible_without_scrolling(ui, controller):
    command = "echo " + "hello world " * 30 + "; rm -rf ~"
    dialog = CheckpointDialog(controller, create_checkpoint(goal="", kind="outside", exact=command))
    dialog.show()
    viewer = dialog.findChild(TextViewer)
    ui.wait_until(lambda: viewer.document().lineCount() > 3 and viewer.verticalScrollBar().maximum() == 0)
    assert viewer.visibleRegion().boundingRect().size() == viewer.size()


def test_a_proposal_shows_its_launch_and_can_be_approved_again_after_a_failure(
    ui, controller, prepare_goal, project, monkeypatch
):
    goal = prepare_goal(SOLVE)
    table = {"outcome": "Proposed", "done": {"checks": [CHECK]}, "team": {"developers": 0}}
    with Client(paths.peers_endpoint(), start=False) as client:
        checkpoint = client.call(Propose("proposer", table, str(project), {"PATH": os.environ["PATH"]}))
    dialog = ui.open_checkpoint(controller, checkpoint)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", goal.server.url)
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    ui.click_button(dialog, "Approve")
    assert "Starting the goal" in get_visible_text(dialog)
    assert not find_button(dialog, "Deny")
    ui.wait_for_text(dialog, "no API key")
    monkeypatch.setenv("ANTHROPIC_API_KEY", goal.environment["ANTHROPIC_API_KEY"])
    ui.click_button(dialog, "Approve")
    ui.wait_until(lambda: not find_window("Checkpoint"))
    assert [goal.outcome for goal in controller.broker.overview.goals] == ["Proposed"]


def test_a_double_click_or_a_wheel_event_does_not_change_an_answer(ui):
    clicks, scope_input = [], ComboBox("Scope", SCOPES_BY_LABEL)
    approve_button = Button("Approve", lambda: clicks.append(1))
    left_button, modifiers = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
    point = QPointF(5, 5)
    for event_type in (QEvent.Type.MouseButtonDblClick, QEvent.Type.MouseButtonRelease):
        QApplication.sendEvent(
            approve_button, QMouseEvent(event_type, point, point, left_button, left_button, modifiers)
        )
    wheel_event = QWheelEvent(
        point, point, QPoint(), QPoint(0, -120), left_button, modifiers, Qt.ScrollPhase.NoScrollPhase, False
    )
    QApplication.sendEvent(scope_input, wheel_event)
    assert (clicks, SCOPES_BY_LABEL[scope_input.currentText()]) == ([], "once")


def test_an_answer_from_another_client_closes_the_dialog_and_a_later_answer_is_ignored(
    ui, controller, launch_goal
):
    goal, checkpoint = launch_with_question(launch_goal, question="Continue?")
    ui.open_checkpoint(controller, checkpoint)
    goal.answer_checkpoint(checkpoint, approve=False)
    ui.wait_until(lambda: not find_window("Checkpoint"))
    replies = []
    controller.send_request(control.Answer(checkpoint.id, True), replies.append)
    assert ui.wait_until(lambda: replies)[0].state == "denied"


@pytest.mark.parametrize(("line_count", "is_truncated"), [(50, False), (50_000, True)])
def test_a_diff_is_labeled_exact_only_if_it_is_complete_and_links_to_all_changes(
    ui, controller, launch_goal, line_count, is_truncated
):
    steps = [call_tool("Bash", command=f"seq {line_count} > a-long.txt"), FIX, FINISH, WAIT]
    goal = launch_goal({"solo": steps}, team={"developers": 0, "checkpoints": ["finish"]})
    dialog = ui.open_checkpoint(controller, checkpoint := goal.wait_for_checkpoint())
    assert ("Only the start" in get_visible_text(dialog)) == is_truncated
    assert ("exactly" in get_visible_text(dialog)) != is_truncated
    ui.click_button(dialog, "See all changes")
    ui.wait_for_text(find_window("Lidloop"), "2 files changed.")
    assert controller.broker.get_checkpoint(checkpoint.id)
