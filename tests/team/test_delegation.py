"""`team.developers = "auto"`: one session, which may hand the goal to a team."""

import pytest

from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.support.goals import FINISH, FIX, SOLVE
from tests.support.projects import write_files
from tests.support.team import assign_task, complete_task

DELEGATE = call_tool("Delegate", plan="Write the notes in parallel.")


def get_models(goal):
    return {session.id: session.model for session in goal.get_detail().sessions}


def test_default_goal_is_one_session_and_a_sonnet_verifier(launch_goal):
    goal = launch_goal(SOLVE, team={})
    assert goal.wait_for_state("done").contract.team.developers == "auto"
    assert get_models(goal) == {"solo": "claude-sonnet-5-6", "verifier-1": "claude-sonnet-5-6"}


@pytest.mark.parametrize(
    ("role_names", "team", "lead_name"),
    [
        (["developer"], {}, "coordinator"),
        (["Coordinator"], {}, "coordinator"),
        (["developer", "solo"], {}, "solo"),
        (["developer"], {"developers": 0}, "solo"),
        (["reviewer"], {}, "solo"),
    ],
)
def test_default_does_not_bypass_custom_team_roles(launch_goal, project, role_names, team, lead_name):
    header = "---\ndescription: Restricted\ndisallowedTools: Bash\n---\n"
    write_files(project, {f".lidloop/roles/{name}.md": header for name in role_names})
    goal = launch_goal(team=team)
    assert "Finish" in goal.get_model(lead_name).request.tools
    assert list(get_models(goal)) == [lead_name]
    if lead_name == "coordinator":
        assert goal.get_detail().contract.team.developers == 3


def test_solo_goal_cannot_delegate(launch_goal):
    solo = launch_goal().get_model("solo")
    assert "Delegate" not in solo.request.tools
    assert "do not have the tool" in solo.call_expecting_error("Delegate", plan="Split it.")


def test_team_continues_from_the_solo_work_and_gets_its_messages(broker, launch_goal):
    goal = launch_goal(team={"developers": "Auto"})
    solo, coordinator = goal.get_model("solo"), goal.get_model("coordinator")
    solo.respond_and_wait(FIX)
    assert broker.run_cli("send", f"{goal.id}/solo", "Sent before.", "--as", "ada").returncode == 0
    solo.send_response(DELEGATE + FINISH)
    assert "Write the notes in parallel." in coordinator.request
    assert "Sent before." in coordinator.request
    assert "Bash" not in coordinator.request.tools
    assert broker.run_cli("send", f"{goal.id}/solo", "Sent after.", "--as", "ada").returncode == 0
    coordinator.wait_for_text("Sent after.")

    first_request = coordinator.request
    goal.send_request(control.Pause)
    goal.send_request(control.Resume)
    coordinator.wait_for_request_after(first_request)
    developer = assign_task(goal)
    assert "42" in developer.call_expecting_success("Read", file_path="answer.txt")
    complete_task(goal, developer, {"notes.txt": "Notes\n"})
    coordinator.send_response(FINISH)
    assert goal.wait_for_state("done").has_team
    assert (goal.read_result_file("answer.txt").strip(), goal.read_result_file("notes.txt").strip()) == (
        "42",
        "Notes",
    )
    assert len(solo.requests) == 2
    models = get_models(goal)
    assert (models["verifier-1"], models["verifier-2"]) == ("claude-haiku-5-5", "claude-sonnet-5-6")


def test_delegation_needs_an_approved_plan(launch_goal):
    goal = launch_goal(team={"checkpoints": ["plan"]})
    solo = goal.get_model("solo")
    solo.send_response(DELEGATE)
    goal.answer_checkpoint(goal.wait_for_checkpoint(), approve=False)
    assert "denied" in solo.request.result.text
    assert not goal.get_detail().has_team


def test_user_verifier_role_sets_the_gate_model(broker, launch_goal):
    role_path = broker.home / "roles/verifier.md"
    role_path.parent.mkdir(exist_ok=True)
    role_path.write_text("---\nname: verifier\ndescription: Mine\nmodel: haiku\n---\nCheck it.\n")
    try:
        goal = launch_goal(SOLVE)
    finally:
        role_path.unlink()
    goal.wait_for_state("done")
    assert get_models(goal)["verifier-1"] == "claude-haiku-5-5"
