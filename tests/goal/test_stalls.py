"""Waiting makes no model request, and a loop without progress pauses the goal."""

import pytest

from lidloop.protocol import control
from tests.mock_api.script import MockResponse, call_tool, emit_text, emit_thinking
from tests.support.goals import FINISH, FIX, WAIT
from tests.support.team import TEAM, assign_task, hand_over_task, resolve_task


@pytest.mark.parametrize(
    "model",
    [
        MockResponse(),
        emit_thinking("Hmm"),
        WAIT,
        FINISH,
        call_tool("Bash", command="cat answer.txt"),
        call_tool("UnknownTool"),
        lambda request: emit_text(f"I am still working on it ({request.step})."),
        lambda request: call_tool("Read", file_path=("answer.txt", "README.md")[request.step % 2]),
        lambda request: call_tool("Finish", status="done", summary=f"Really done, {request.step}"),
    ],
    ids=["empty", "thinks", "waits", "finishes", "repeats", "fails", "talks", "alternates", "insists"],
)
def test_a_goal_without_progress_pauses_within_eight_requests_with_one_notification(launch_goal, model):
    goal = launch_goal({"solo": model})
    detail = goal.wait_for_state("paused", "stalled")
    assert f"lidloop resume {goal.id}" in detail.remedy
    assert detail.cause
    assert "resume" not in detail.cause
    assert len(goal.server.requests) <= 8
    assert [notification.kind for notification in goal.broker.call(control.ClaimNotifications())] == [
        "paused"
    ]


def test_a_stalled_goal_finishes_after_a_correction(launch_goal):
    def finish_if_corrected(request):
        return FIX + FINISH if "Write 42" in request else emit_text("I do not know how.")

    goal = launch_goal({"solo": finish_if_corrected})
    goal.wait_for_state("paused", "stalled")
    goal.send_request(control.AddCorrection, "Write 42")
    goal.send_request(control.Resume)
    goal.wait_for_state("done")


def test_waiting_on_a_command_costs_no_request_and_its_end_costs_one(launch_goal, latch):
    goal = launch_goal(permissions=latch.permissions)
    solo = goal.get_model("solo")
    solo.call_expecting_success("Bash", command=latch.command, run_in_background=True)
    solo.send_response(WAIT)
    with latch.wait_for_start() as pipe:
        goal.wait_for_idle_sessions("solo")
        assert len(goal.server.requests) == 2
        pipe.write("The build is over")
    assert "The build is over" in solo.request.latest_user_text
    assert len(goal.server.requests) == 3
    assert not goal.get_events("stall")


def test_a_timed_wait_puts_the_goal_in_the_waiting_state_until_it_expires(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    assert "timed out" in solo.call_expecting_success("Wait", seconds=0.05)
    solo.send_response(call_tool("Wait", seconds=3600))
    assert goal.wait_for_state("waiting", "timer").sessions[0].wake_at
    assert len(goal.server.requests) == 2


def test_repeated_waits_that_each_receive_input_are_not_a_stall(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.call_expecting_success("Checkpoint", question="Which way?")
    for number in range(8):
        solo.send_response(WAIT)
        goal.wait_for_idle_sessions("solo")
        goal.send_request(control.AddCorrection, f"Rule {number}")
        assert f"Rule {number}" in solo.request.latest_user_text
    assert not goal.get_events("stall")


def test_a_message_loop_with_varying_text_is_refused_and_pauses_the_goal(launch_goal):
    def send_thanks(request):
        recipient = {"t1": "t2", "t2": "t1"}[request.session]
        return call_tool("SendMessage", to=recipient, message=f"Thank you, take {request.step}!") + WAIT

    tasks = call_tool("Assign", title="One", instructions="Work") + call_tool(
        "Assign", title="Two", instructions="Work"
    )
    goal = launch_goal({"coordinator": [tasks, WAIT], "t?": send_thanks}, team=TEAM)
    goal.wait_for_state("paused", "stalled")
    assert len([event for event in goal.get_events("mail") if "Thank you" in event.text]) <= 6
    assert "chatter" in [event.data["sign"] for event in goal.get_events("stall")]


def test_messages_with_work_in_between_are_never_refused(launch_goal):
    goal = launch_goal(team=TEAM)
    developer = assign_task(goal)
    for number in range(10):
        developer.call_expecting_success("Write", file_path=f"part{number}.txt", content="Done\n")
        developer.call_expecting_success("SendMessage", to="coordinator", message=f"Part {number} is done")
    assert not goal.get_events("stall")


def test_a_deadlock_warns_the_coordinator_once_and_then_pauses_the_goal(launch_goal):
    goal = launch_goal(team=TEAM)
    coordinator, first, second = (
        goal.get_model("coordinator"),
        assign_task(goal),
        assign_task(goal, "Document it"),
    )
    first.call_expecting_success("SendMessage", to="t2", message="What do you need?")
    second.wait_for_text("What do you need?")
    second.call_expecting_success("SendMessage", to="coordinator", message="Who goes first?")
    coordinator.wait_for_text("Who goes first?")
    for session in first, second, coordinator:
        session.send_response(WAIT)
    assert (
        "t1 waits for an answer from t2. t2 waits for an answer from coordinator."
        in coordinator.request.latest_user_text
    )
    coordinator.send_response(WAIT)
    assert "Everyone is waiting" in goal.wait_for_state("paused", "stalled").detail


def test_a_coordinator_that_ignores_a_handover_is_reminded_of_it(launch_goal):
    goal = launch_goal(team=TEAM)
    coordinator = goal.get_model("coordinator")
    hand_over_task(goal, assign_task(goal), {"answer.txt": "42\n"})
    coordinator.wait_for_text("t1 is handed over. Next")
    assert "waits to be verified" in coordinator.respond_and_wait(emit_text("Good.")).latest_user_text


def test_the_budget_pauses_a_loop_that_is_too_expensive_for_the_stall_detector(launch_goal):
    def assign_or_cancel(request):
        name = f"t{request.step // 2 + 1}"
        cancel = call_tool("Resolve", task=name, verdict="cancel", reason="No")
        assign = call_tool("Assign", title=name, instructions="Try")
        return (cancel if request.step % 2 else assign).with_options(hidden_tokens=8000)

    goal = launch_goal({"coordinator": assign_or_cancel, "t*": WAIT}, team=TEAM, budget={"tokens": "60k"})
    goal.wait_for_state("paused", "budget")
    assert goal.server.usage.tokens <= 60_000


@pytest.mark.parametrize("verdict", ["rework", None])
def test_repeated_rework_or_verification_of_one_commit_pauses_the_goal(launch_goal, verdict):
    def coordinate(request):
        if verdict and "t1 is handed over" in request.latest_user_text:
            return call_tool("Resolve", task="t1", verdict=verdict, reason=f"Try harder, {request.step}")
        if "t1 is handed over" in request.latest_user_text or "Next, Resolve" in request.latest_user_text:
            return call_tool("Verify", task="t1")
        return WAIT if request.step else call_tool("Assign", title="The impossible", instructions="Do it")

    goal = launch_goal(
        {"coordinator": coordinate, "t1": emit_text("It cannot be done.")}, team=TEAM, budget={"cost": "$2"}
    )
    assert "same work" in goal.wait_for_state("paused").detail
    assert len(goal.server.requests) < 30


def test_repeated_assignment_and_cancellation_pauses_the_goal(launch_goal):
    def coordinate(request):
        if request.step % 2:
            return call_tool(
                "Resolve", task=f"t{request.step // 2 + 1}", verdict="cancel", reason="Wrong way"
            )
        return call_tool("Assign", title=f"Way {request.step}", instructions="Do it")

    goal = launch_goal({"coordinator": coordinate, "t*": WAIT}, team=TEAM, budget={"cost": "$2"})
    assert "accepts none" in goal.wait_for_state("paused", "stalled").detail
    assert len(goal.get_detail().tasks) < 12


def test_cancelling_many_tasks_at_once_is_not_a_stall(launch_goal):
    goal = launch_goal({"t*": WAIT}, team={"developers": 1})
    for number in range(10):
        assign_task(goal, f"Part {number}")
    for number in range(10, 1, -1):
        resolve_task(goal, f"t{number}", "cancel")
    assign_task(goal)
    assert not goal.get_events("stall")


def test_many_reworks_are_not_a_stall_while_the_commit_changes(launch_goal):
    goal = launch_goal(team=TEAM)
    developer = assign_task(goal)
    for number in range(6):
        hand_over_task(goal, developer, {"answer.txt": f"{number}\n"})
        resolve_task(goal, "t1", "rework")
    assert not goal.get_events("stall")
