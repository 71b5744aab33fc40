"""The distinction between a session that is legitimately waiting and one that is stalled."""

from tests.mock_api.script import call_tool, emit_text
from tests.support.goals import WAIT
from tests.support.team import TEAM

START_SERVER = call_tool("Bash", command="tail -f /dev/null", run_in_background=True, description="Serve")


def test_turn_end_with_a_running_command_is_not_a_stall(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    assert not solo.respond_and_wait(START_SERVER).result.is_error
    assert "Call Wait" in solo.respond_and_wait(emit_text("I will wait for the build.")).latest_user_text
    solo.send_response(emit_text("Still waiting."))
    goal.wait_for_idle_sessions("solo")
    assert (goal.get_detail().state, goal.get_events("stall")) == ("running", [])


def test_running_server_does_not_hide_a_deadlock(launch_goal):
    coordinator = [
        call_tool("Assign", title="Fix", instructions="Fix it"),
        WAIT,
        emit_text("Said to nobody."),
    ]
    developer = [START_SERVER, call_tool("SendMessage", to="coordinator", message="Which number?"), WAIT]
    goal = launch_goal({"coordinator": coordinator, "t1": developer}, team=TEAM)
    assert "t1 waits for an answer from coordinator" in goal.wait_for_state("paused", "stalled").detail


def test_polling_with_timed_waits_pauses_as_stalled(launch_goal):
    goal = launch_goal({"solo": lambda request: call_tool("Wait", seconds=request.step / 1000)})
    goal.wait_for_state("paused", "stalled")
    assert len(goal.server.requests) == 8


def test_response_truncated_by_the_budget_is_not_requested_again(launch_goal):
    goal = launch_goal(
        {"solo": emit_text("Long").with_options(hidden_tokens=15_000)}, budget={"tokens": "18k"}
    )
    goal.wait_for_state("paused", "budget")
    assert len(goal.server.requests) == 1
