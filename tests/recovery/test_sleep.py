"""The real broker, frozen and with its clocks moved as a suspend moves them."""

import signal
import time

import pytest

from lidloop.host.dbus import LOGIND
from lidloop.protocol import control
from tests.mock_api.script import MockOutage, call_tool, emit_text
from tests.recovery.simulated_host import BLOCKING_COMMAND, SECONDS_PER_HOUR, requires_suspend, signal_all
from tests.support.goals import FINISH, FIX, SOLVE
from tests.support.polling import wait_until
from tests.support.projects import CHECK

pytestmark = requires_suspend


@pytest.fixture(params=["logind", "clocks alone"])
def suspend_host(request, bus, broker):
    def suspend_with_logind(seconds):
        bus.emit_prepare_for_sleep(True)
        broker.suspend(seconds)
        bus.emit_prepare_for_sleep(False)

    if request.param == "clocks alone":
        return broker.suspend
    bus.start_mock(LOGIND, "logind")
    return suspend_with_logind


def test_sleep_counts_toward_no_timeout_and_no_time_budget(broker, launch_goal, suspend_host):
    started_at = time.monotonic()
    slow_check = f"{CHECK}; {BLOCKING_COMMAND}; true"
    goal = launch_goal(budget={"time": "10m"}, done={"checks": [slow_check], "timeout": "5m"})
    solo = goal.get_model("solo")

    solo.send_response(call_tool("Bash", command=f"{BLOCKING_COMMAND}; echo it went on", timeout=300_000))
    command = broker.wait_for_blocked_commands()
    suspend_host(8 * SECONDS_PER_HOUR)
    goal.wait_for_event("sleep")
    signal_all(command, signal.SIGTERM)
    assert "it went on" in solo.request.result.text and not solo.request.result.is_error
    assert "slept for 8h" in solo.request.latest_user_text

    stalled_request = solo.request
    solo.respond_once(FIX.with_options(stream_fault="silent"))
    wait_until(lambda: stalled_request.answered_at)
    suspend_host(7 * SECONDS_PER_HOUR)
    assert solo.request.step == stalled_request.step and solo.request is not stalled_request

    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    check = broker.wait_for_blocked_commands()
    suspend_host(6 * SECONDS_PER_HOUR)
    goal.wait_for_event("sleep", 3)
    signal_all(check, signal.SIGTERM)
    assert goal.wait_for_state("done").spent.seconds <= time.monotonic() - started_at
    assert [round(event.data["seconds"] / SECONDS_PER_HOUR) for event in goal.get_events("sleep")] == [
        8,
        7,
        6,
    ]
    assert not goal.get_events("stall")


def test_a_network_outage_after_waking_causes_no_notification_and_charges_only_unanswered_requests(
    broker, launch_goal
):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.respond_once(MockOutage("silent"))
    broker.suspend(SECONDS_PER_HOUR)
    for outage in ("cut", "portal", "empty"):
        solo.respond_once(MockOutage(outage))
    goal.wait_for_state("waiting", "api")
    goal.wait_for_event("spend", 3)
    # The portal's page shows that no model ran. The other three requests may have reached one.
    assert [event.data["estimate"] for event in goal.get_events("spend")] == [True] * 3
    assert broker.call(control.ClaimNotifications()) == []
    solo.set_default_response(SOLVE["solo"])
    goal.wait_for_state("done")


def test_ten_suspends_during_requests_do_not_exhaust_the_default_budget(broker, launch_goal, bus):
    bus.start_mock(LOGIND, "logind")
    goal = launch_goal()
    solo = goal.get_model("solo")
    for _ in range(10):
        stalled_request = solo.request
        solo.respond_once(emit_text("Let me see.").with_options(stream_fault="silent"))
        wait_until(lambda stalled_request=stalled_request: stalled_request.answered_at)
        broker.suspend(SECONDS_PER_HOUR)
        bus.emit_prepare_for_sleep(False)
    solo.set_default_response(SOLVE["solo"])
    assert goal.wait_until(lambda detail: detail.state in ("done", "paused") and detail).state == "done"


def test_a_timer_counts_time_asleep(broker, launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.send_response(call_tool("Wait", seconds=2 * SECONDS_PER_HOUR))
    goal.wait_for_state("waiting", "timer")
    broker.suspend(SECONDS_PER_HOUR)
    goal.wait_for_event("sleep")
    assert len(solo.requests) == 1
    broker.suspend(SECONDS_PER_HOUR)
    assert "wait timed out" in solo.request.result.text


def test_a_scheduled_goal_survives_a_crash_and_starts_on_waking(broker, prepare_goal):
    goal = prepare_goal(SOLVE)
    start_time = time.strftime("%H:%M", time.localtime(time.time() + 3 * SECONDS_PER_HOUR))
    arguments = ["run", "The answer is 42", "--check", CHECK, "--solo", "--detach", "--at", start_time]
    assert (
        broker.run_cli(*arguments, cwd=goal.project_directory, environment=goal.environment).returncode == 0
    )
    [scheduled_goal] = broker.call(control.ListGoals()).goals
    goal.id = scheduled_goal.id
    broker.kill()
    broker.suspend(SECONDS_PER_HOUR)
    goal.wait_for_event("sleep")
    goal.wait_for_state("waiting", "timer")
    assert goal.server.requests == []
    broker.suspend(4 * SECONDS_PER_HOUR)
    goal.wait_for_state("done")


def test_sleep_is_inhibited_only_while_a_goal_is_running(broker, launch_goal, bus):
    bus.start_mock(LOGIND, "logind")
    broker.write_config('[power]\nkeep_awake = "always"')
    goal = launch_goal()
    wait_until(lambda: bus.get_inhibitors() == {"idle"})
    goal.get_model("solo").send_response(call_tool("Wait", seconds=SECONDS_PER_HOUR))
    wait_until(lambda: not bus.get_inhibitors())
    goal.send_request(control.AddCorrection, "Go on now")
    wait_until(lambda: bus.get_inhibitors() == {"idle"})
    broker.simulate_power_loss()
    wait_until(lambda: not bus.get_inhibitors())
