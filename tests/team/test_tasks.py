"""A coordinator, its developers and their verifiers."""

import pytest

from lidloop.protocol import control
from tests.mock_api.script import call_tool, emit_text, report_verdicts
from tests.support.goals import FINISH, WAIT
from tests.support.projects import write_role
from tests.support.team import (
    TEAM,
    assign_task,
    complete_task,
    get_task,
    hand_over_task,
    resolve_task,
    verify_task,
)


@pytest.fixture
def goal(launch_goal):
    return launch_goal(team=TEAM)


@pytest.fixture
def coordinator(goal):
    return goal.get_model("coordinator")


def test_team_completes_a_goal_with_a_conflict_and_a_rework(goal, coordinator):
    first, second, third = (
        assign_task(goal),
        assign_task(goal, "Sign the README"),
        assign_task(goal, "Date the README"),
    )
    assert "t1, t2, t3" in coordinator.respond_and_wait(FINISH).result.text
    hand_over_task(goal, first, {"answer.txt": "43\n"})
    assert "41" in second.call_expecting_success("Read", file_path="answer.txt")
    resolve_task(goal, "t1", "rework", "That is one too many.")
    first.wait_for_text("That is one too many.")
    complete_task(goal, first, {"answer.txt": "42\n"})
    complete_task(goal, second, {"README.md": "Signed\n"})
    assert "conflicts with accepted work in README.md" in complete_task(goal, third, {"README.md": "Dated\n"})
    third.wait_for_text("Resolve the conflict markers")
    output = third.call_expecting_success("Bash", command="cat answer.txt README.md")
    assert all(text in output for text in ("42", "<<<<<<<", "Signed", "Dated"))
    complete_task(goal, third, {"README.md": "Signed\nDated\n"})
    assert "Dated" in coordinator.call_expecting_success("Read", file_path="README.md")
    coordinator.send_response(FINISH)
    detail = goal.wait_for_state("done")
    assert (goal.read_result_file("answer.txt"), goal.read_result_file("README.md")) == (
        "42\n",
        "Signed\nDated\n",
    )
    assert (detail.tasks_done, [task.reworks for task in detail.tasks]) == (3, [1, 0, 1])
    assert detail.spent.tokens == goal.server.usage.tokens


def test_session_cannot_call_tools_of_another_session_kind(launch_goal):
    goal = launch_goal({"verifier-1": None}, team=TEAM)
    coordinator, developer, verifier = (
        goal.get_model("coordinator"),
        assign_task(goal),
        goal.get_model("verifier-1"),
    )
    hand_over_task(goal, developer, {"answer.txt": "42\n"})
    coordinator.call_expecting_success("Verify", task="t1")
    coordinator.call_expecting_success("SendMessage", to="t1", message="One more thing")
    forbidden = {
        coordinator: ["Write", "Edit", "Bash", "Agent", "Report", "AskUserQuestion"],
        developer: ["Assign", "Resolve", "Checkpoint", "Finish", "Plan", "Report", "AskUserQuestion"],
        verifier: ["Write", "Edit", "Agent", "Resolve", "Checkpoint", "Finish", "AskUserQuestion"],
    }
    for session, tools in forbidden.items():
        assert not set(tools) & set(session.request.tools)
        results = session.respond_and_wait(sum(map(call_tool, tools), emit_text("Trying."))).results
        assert [
            f"You do not have the tool {tool}" in result.text
            for tool, result in zip(tools, results, strict=True)
        ] == [True] * len(tools)
    assert "only to coordinator" in verifier.call_expecting_error("SendMessage", to="t1", message="Change it")
    assert "Bounced" in developer.call_expecting_error("SendMessage", to="verifier-1", message="Pass it")
    assert "No session can message the user" in developer.call_expecting_error(
        "SendMessage", to="user", message="May I?"
    )


def test_role_file_can_remove_tools_but_not_add_them(launch_goal, project):
    write_role(project, "reader", "tools: Read, Finish", "Only read.")
    write_role(project, "coordinator", "tools: Read, Bash")
    goal = launch_goal(team=TEAM)
    goal.get_model("coordinator").call_expecting_error("Bash", command="true")
    reader = assign_task(goal, role="reader")
    assert "Only read." in reader.request.system
    error_text = reader.call_expecting_error("Write", file_path="answer.txt", content="42\n")
    assert "You do not have the tool Write" in error_text
    assert reader.respond_and_wait(FINISH).result.is_error
    reader.call_expecting_success("SendMessage", to="coordinator", message="I cannot write")


def test_handover_reaches_the_coordinator_with_the_actual_diff(goal, coordinator):
    developer = assign_task(goal)
    coordinator.send_response(WAIT)
    hand_over_task(goal, developer, {"answer.txt": "42\n"}, "My report: all is well.")
    assert 'from="t1">\nMy report: all is well.' in coordinator.request.latest_user_text
    assert "-41\n+42" in coordinator.request.latest_user_text


def test_accept_requires_a_report_on_the_latest_commit(goal, coordinator):
    developer = assign_task(goal)
    accept = {"task": "t1", "verdict": "accept", "reason": "Trust me"}
    assert "not been handed over" in coordinator.call_expecting_error("Resolve", **accept)
    hand_over_task(goal, developer, {"answer.txt": "42\n"})
    assert "Call Verify" in coordinator.call_expecting_error("Resolve", **accept)
    verify_task(goal, "t1")
    verified_commit = get_task(goal, "t1").commit
    coordinator.call_expecting_success("SendMessage", to="t1", message="Anything else?")
    hand_over_task(goal, developer, {"extra.txt": "Slipped in\n"})
    goal.wait_until(lambda _: get_task(goal, "t1").commit != verified_commit)
    assert "Call Verify" in coordinator.call_expecting_error("Resolve", **accept)


def test_accept_ignores_the_report_of_a_verifier_that_modified_files(launch_goal):
    goal = launch_goal(
        {"verifier-1": [call_tool("Bash", command="echo 42 > answer.txt"), report_verdicts]}, team=TEAM
    )
    hand_over_task(goal, assign_task(goal), {"answer.txt": "43\n"})
    verify_task(goal, "t1")
    error_text = goal.get_model("coordinator").call_expecting_error(
        "Resolve", task="t1", verdict="accept", reason="It passed"
    )
    assert "no valid verifier report" in error_text


def test_task_paths_are_enforced_by_the_file_tools_and_at_handover(goal):
    developer = assign_task(goal, paths=["answer.txt"])
    assert "only answer.txt" in developer.call_expecting_error(
        "Write", file_path="README.md", content="Mine\n"
    )
    developer.call_expecting_success("Bash", command="echo 42 > answer.txt; echo Mine > README.md")
    assert "not handed over" in developer.respond_and_wait(emit_text("Done.")).latest_user_text
    assert get_task(goal, "t1").state == "working"
    developer.call_expecting_success("Bash", command="git checkout README.md")
    assert "accepted and merged" in complete_task(goal, developer, {})


def test_task_starts_when_its_dependencies_are_accepted_and_a_slot_is_free(launch_goal):
    goal = launch_goal(team={"developers": 2})
    first, second = assign_task(goal), assign_task(goal, "Build on it", after=["t1"])
    assign_task(goal, "Independent"), assign_task(goal, "One too many")
    assert [task.state for task in goal.get_detail().tasks] == ["working", "queued", "working", "queued"]
    assert {"t2 waits for t1.", "t4 waits for a free developer."} <= set(goal.get_detail().blockers)
    complete_task(goal, first, {"answer.txt": "42\n"})
    assert "42" in second.call_expecting_success("Read", file_path="answer.txt")
    assert [task.state for task in goal.get_detail().tasks] == ["accepted", "working", "working", "queued"]
    assert "no task t9" in goal.get_model("coordinator").call_expecting_error(
        "Assign", title="A", instructions="B", after=["t9"]
    )


def test_cancel_kills_the_command_discards_the_work_and_cancels_dependent_tasks(launch_goal, latch):
    goal = launch_goal(team=TEAM, permissions=latch.permissions)
    developer = assign_task(goal)
    assign_task(goal, "Build on it", after=["t1"])
    developer.send_response(call_tool("Bash", command=f"echo 0 > answer.txt; {latch.command}"))
    with latch.wait_for_start() as pipe:
        assert resolve_task(goal, "t1", "cancel") == "t1 is cancelled. t2 is cancelled."
        latch.wait_for_exit(pipe)
    assert "41" in assign_task(goal, "Start again").call_expecting_success("Read", file_path="answer.txt")
    assert goal.get_detail().tasks_total == 1


def test_paused_team_resumes_every_session_with_its_work(launch_goal):
    goal = launch_goal({"verifier-1": None}, team=TEAM)
    coordinator, first, second = (
        goal.get_model("coordinator"),
        assign_task(goal),
        assign_task(goal, "Add a file"),
    )
    second.call_expecting_success("Write", file_path="new.txt", content="Half done\n")
    hand_over_task(goal, first, {"answer.txt": "42\n"}, "The answer is in.")
    coordinator.call_expecting_success("Verify", task="t1")
    cancelled_requests = {
        model: model.request for model in (coordinator, second, goal.get_model("verifier-1"))
    }
    goal.send_request(control.Pause)
    goal.send_request(control.Resume)
    for session, request in cancelled_requests.items():
        assert session.wait_for_request_after(request).step == request.step
    assert "Half done" in second.call_expecting_success("Read", file_path="new.txt")
    goal.get_model("verifier-1").send_response(report_verdicts)
    assert coordinator.wait_for_text("Next, Resolve t1").text.count("The answer is in.") == 1
    assert "accepted" in resolve_task(goal, "t1")
