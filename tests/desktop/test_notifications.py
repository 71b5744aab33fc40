import pytest
from PySide6.QtCore import Qt

from lidloop.protocol.spend import RAISE_DAILY_LIMIT_LABEL, GetDailyLimit
from lidloop_desktop.notifications.presenter import NotificationPresenter
from tests.desktop.ui_driver import find_window, get_visible_text
from tests.host.private_bus import NOTIFICATIONS, PrivateBus
from tests.mock_api.script import MockHttpError, call_tool, vary_by_attempt
from tests.support.goals import FINISH, FIX, OUTCOME, SOLVE, WAIT


@pytest.fixture
def bus(tmp_path, monkeypatch):
    with PrivateBus(tmp_path) as bus:
        bus.start_mock(NOTIFICATIONS, "notification_daemon")
        monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", bus.address)
        yield bus


def get_notifications(bus):
    """Return the title, the body and the button labels of each notification that was sent."""
    return [
        (title, body, [label for label in actions[1::2] if label])
        for _, _, _, title, body, actions, *_ in bus.get_calls(NOTIFICATIONS, "Notify")
    ]


def test_a_question_has_answer_buttons_and_closes_when_it_is_answered(
    ui, broker, bus, controller, launch_goal
):
    bus.call_mock_method(
        NOTIFICATIONS, "AddMethod", "sssss", "", "GetCapabilities", "", "as", "ret = ['body-markup']"
    )
    NotificationPresenter(controller, controller)
    goal = launch_goal({"solo": [call_tool("Checkpoint", question="<b>Continue?\x1b"), WAIT]})
    [(_, body, buttons)] = ui.wait_until(lambda: get_notifications(bus))
    assert (body, buttons) == ("&lt;b&gt;Continue?\\x1b", ["Approve", "Deny"])
    goal.answer_checkpoint(goal.wait_for_checkpoint())
    ui.wait_until(lambda: bus.get_calls(NOTIFICATIONS, "CloseNotification"))


def test_resuming_a_paused_goal_from_its_page_closes_its_notification(
    ui, broker, bus, controller, launch_goal
):
    NotificationPresenter(controller, controller)
    goal = launch_goal({"solo": [FIX, vary_by_attempt(MockHttpError(400, "Something is malformed"), FINISH)]})
    [(_, body, _)] = ui.wait_until(lambda: get_notifications(bus))
    assert "Something is malformed" in body
    assert "lidloop resume" not in body
    ui.click_button(controller.show_window(goal.id), "Resume")
    ui.wait_until(lambda: bus.get_calls(NOTIFICATIONS, "CloseNotification"))
    goal.wait_for_state("done")


def test_daily_limit_is_raised_from_its_notification(ui, broker, bus, controller, launch_goal):
    NotificationPresenter(controller, controller)
    broker.write_config("[limits]\ndaily_cost = 0.01\n")
    launch_goal(SOLVE)
    [(title, body, buttons)] = ui.wait_until(lambda: get_notifications(bus))
    assert (title, buttons) == ("Daily limit reached", [RAISE_DAILY_LIMIT_LABEL, "Open"])
    assert "lidloop" not in body
    limit = broker.call(GetDailyLimit())
    actions = bus.get_calls(NOTIFICATIONS, "Notify")[0][5]
    action_key = actions[actions.index(RAISE_DAILY_LIMIT_LABEL) - 1]
    bus.emit_signal(NOTIFICATIONS, "ActionInvoked", "us", 1, action_key)
    ui.wait_until(lambda: broker.call(GetDailyLimit()).limit > limit.limit)


def test_notifications_from_before_the_start_are_shown_once_as_a_group(
    ui, broker, launch_goal, bus, unstarted_controller
):
    questions = [call_tool("Checkpoint", question=f"Question {number}?") for number in range(3)]
    launch_goal({"solo": [*questions, WAIT]}).wait_for_state("waiting")
    launch_goal(SOLVE).wait_for_state("done")
    NotificationPresenter(unstarted_controller, unstarted_controller)
    unstarted_controller.broker.start()
    expected = ("4 updates from your goals", "3 waiting for your answer, 1 done", ["Open"])
    assert ui.wait_until(lambda: get_notifications(bus)) == [expected]
    launch_goal(SOLVE).wait_for_state("done")
    ui.wait_until(lambda: len(get_notifications(bus)) > 1)
    assert len(get_notifications(bus)) == 2


def test_without_a_notification_server_a_toast_is_shown_and_opens_its_goal(ui, controller, launch_goal):
    NotificationPresenter(controller, controller)
    goal = launch_goal(SOLVE)
    toast = ui.wait_for_window("Lidloop notification")
    assert OUTCOME in get_visible_text(toast)
    ui.qtbot.mouseClick(toast, Qt.MouseButton.LeftButton)
    assert find_window("Lidloop").sidebar.current_key == goal.id
    assert not find_window("Lidloop notification")
