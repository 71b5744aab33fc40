"""Subagents: not nested, on the goal's budget, with at most their parent's permissions."""

from pathlib import Path

from lidloop.protocol import control
from tests.mock_api.script import call_tool, emit_text
from tests.support.goals import FIX, OUTCOME
from tests.support.projects import write_role
from tests.support.team import TEAM, assign_task, resolve_task


def call_agent(prompt="Look at the answer", **arguments):
    return call_tool("Agent", description="A helper", prompt=prompt, **arguments)


def test_subagents_run_concurrently_in_the_parent_workspace_on_the_goal_budget(launch_goal):
    goal = launch_goal()
    solo, first, second = map(goal.get_model, ("solo", "solo.1", "solo.2"))
    goal.send_request(control.AddCorrection, "Never guess")
    solo.send_response(call_agent("Fix it") + call_agent("Read it"))
    assert all(text in second.request for text in (OUTCOME, "Never guess", "Read it"))
    first.respond_and_wait(FIX)
    assert "42" in second.call_expecting_success("Read", file_path="answer.txt")
    second.send_response(emit_text("It is 42."))
    first.send_response(emit_text("Fixed."))
    assert [result.text for result in solo.request.results] in (
        ["Fixed.", "It is 42."],
        ["It is 42.", "Fixed."],
    )
    detail = goal.get_detail()
    assert detail.spent.tokens == goal.server.usage.tokens
    assert {spend.name for spend in goal.send_request(control.GetCost).by_session} == {
        "solo",
        "solo.1",
        "solo.2",
    }
    assert "Fixed." in (Path(detail.data_directory) / "transcripts" / "solo.1.md").read_text()


def test_subagent_inherits_parent_restrictions_and_cannot_start_a_subagent(launch_goal, project):
    write_role(project, "editor", "disallowedTools: Bash")
    goal = launch_goal(team=TEAM)
    assign_task(goal, role="editor", paths=["answer.txt"]).send_response(
        call_agent(subagent_type="developer")
    )
    child = goal.get_model("t1.1")
    child.call_expecting_error("Bash", command="true")
    assert "only answer.txt" in child.call_expecting_error("Write", file_path="README.md", content="Mine\n")
    child.call_expecting_error("SendMessage", to="coordinator", message="Hello")
    assert child.respond_and_wait(call_agent()).result.is_error
    assert not child.respond_and_wait(FIX).result.is_error
    resolve_task(goal, "t1", "cancel")
    assert {session.id for session in goal.get_detail().sessions if session.state == "ended"} == {
        "t1",
        "t1.1",
    }


def test_subagent_resumes_after_a_pause_without_starting_twice(launch_goal):
    goal = launch_goal()
    solo, child = goal.get_model("solo"), goal.get_model("solo.1")
    solo.send_response(call_agent())
    cancelled_request = child.respond_and_wait(FIX)
    goal.send_request(control.Pause)
    goal.send_request(control.Resume)
    assert child.wait_for_request_after(cancelled_request).step == 1
    child.send_response(emit_text("Fixed."))
    assert solo.request.result.text == "Fixed."
    assert [session.id for session in goal.get_detail().sessions] == ["solo", "solo.1"]


def test_unknown_subagent_role_is_a_tool_error(launch_goal):
    result = launch_goal().get_model("solo").respond_and_wait(call_agent(subagent_type="wizard")).result
    assert result.is_error
    assert "wizard" in result.text


def test_subagent_can_wait_only_with_a_timeout(launch_goal):
    goal = launch_goal()
    goal.get_model("solo").send_response(call_agent())
    child = goal.get_model("solo.1")
    child.call_expecting_success("Wait", seconds=0)
    assert "No answer can arrive" in child.call_expecting_error("Wait")


def test_subagent_ends_at_the_max_turns_of_its_role(launch_goal, project):
    write_role(project, "quick", "maxTurns: 2")
    goal = launch_goal({"solo.1": lambda request: call_tool("Note", text=f"Step {request.step}")})
    assert (
        "limit of 2 steps"
        in goal.get_model("solo").respond_and_wait(call_agent(subagent_type="quick")).result.text
    )
    assert len(goal.get_detail().notes) == 2
