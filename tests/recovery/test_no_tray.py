"""The broker shows notifications when no tray app is running."""

from lidloop.protocol import control
from tests.host.private_bus import NOTIFICATIONS
from tests.mock_api.script import call_tool
from tests.support.goals import FINISH, FIX, WAIT
from tests.support.polling import wait_until


def test_the_broker_notifies_once_and_the_approve_button_answers_the_checkpoint(bus, broker, launch_goal):
    bus.start_mock(NOTIFICATIONS, "notification_daemon")
    goal = launch_goal({"solo": [call_tool("Checkpoint", question="Go on?"), WAIT, FIX, FINISH]})
    [[_, _, _, _, body, actions, *_]] = wait_until(lambda: bus.get_calls(NOTIFICATIONS, "Notify"))
    assert body == "Go on?"
    bus.emit_signal(NOTIFICATIONS, "ActionInvoked", "us", 1, actions[actions.index("Approve") - 1])
    assert goal.wait_for_state("done").checkpoints[0].state == "approved"
    wait_until(lambda: len(bus.get_calls(NOTIFICATIONS, "Notify")) == 2)
    assert bus.get_calls(NOTIFICATIONS, "Notify")[1][3] == "Goal done"
    assert "checkpoint" not in [
        notification.kind for notification in broker.call(control.ClaimNotifications())
    ]
