"""A goal's states from its launch to its end, and what its commands can access."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from lidloop.contract.types import BudgetAmounts, Contract, DoneConfig
from lidloop.errors import ErrorCode
from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX, OUTCOME, SOLVE
from tests.support.isolation import API_KEY
from tests.support.projects import read_working_tree, run_git, write_files


def test_a_goal_ends_on_a_branch_and_changes_the_working_tree_only_when_asked(launch_goal, project):
    before = read_working_tree(project)
    goal = launch_goal(SOLVE)
    detail = goal.wait_for_state("done")
    assert (detail.branch, goal.read_result_file("answer.txt")) == (f"lidloop/{goal.id}", "42\n")
    assert [(evidence.kind, evidence.passed) for evidence in detail.evidence] == [
        ("baseline", False),
        ("checks", True),
        ("verifier", True),
    ]
    assert detail.spent.tokens == goal.server.usage.tokens
    assert [notification.kind for notification in goal.broker.call(control.ClaimNotifications())] == ["done"]
    assert "answer.txt" in (Path(detail.data_directory) / "transcripts" / "solo.md").read_text()
    assert read_working_tree(project) == before
    assert goal.send_request(control.Apply) == ["answer.txt"]
    assert read_working_tree(project) == before | {"answer.txt": b"42\n"}


def test_no_command_reaches_the_users_dirty_and_untracked_files(launch_goal, project):
    write_files(project, {"README.md": "Two days of work\n", "draft.txt": "Not yet added\n"})
    before = (
        read_working_tree(project),
        run_git(project, "status", "--short"),
        run_git(project, "rev-parse", "HEAD"),
    )
    goal = launch_goal()
    solo = goal.get_model("solo")
    assert "Two days of work\nNot yet added" in solo.call_expecting_success(
        "Bash", command="cat README.md draft.txt"
    )
    solo.call_tool(
        "Bash", command=f"cd {project}; git reset --hard; git clean -fdx; rm -rf README.md draft.txt .git"
    )
    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    goal.wait_for_state("done")
    assert (
        read_working_tree(project),
        run_git(project, "status", "--short"),
        run_git(project, "rev-parse", "HEAD"),
    ) == before


def test_a_command_cannot_access_the_key_the_broker_or_the_model_server(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    assert API_KEY not in solo.call_tool("Bash", command="env; cat /proc/*/environ").text
    control_socket = goal.broker.endpoint.removeprefix("ipc://")
    for family, address in ("AF_UNIX", control_socket), ("AF_INET", ("127.0.0.1", goal.server.port)):
        connect = f"import socket; socket.socket(socket.{family}).connect({address!r})"
        subprocess.run([sys.executable, "-c", connect], check=True)
        assert "Error: [Errno" in solo.call_expecting_error("Bash", command=f'python3 -c "{connect}"')
    solo.call_tool("Write", file_path=str(goal.broker.home / "config.toml"), content="[permissions]")
    assert not (goal.broker.home / "config.toml").exists()
    solo.call_expecting_error("Bash", command=f"ls {goal.broker.log_file}")


def test_a_bug_only_in_the_workspace_fails_a_check_that_imports_an_editable_install(launch_goal, project):
    write_files(project, {".gitignore": ".venv\n__pycache__\n", "src/answer.py": "ANSWER = 42\n"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    [packages] = project.glob(".venv/lib/*/site-packages")
    (packages / "answer.pth").write_text(f"{project}/src\n")
    goal = launch_goal(
        done={"checks": ["cd / && python -c 'import answer; assert answer.ANSWER == 42, answer.ANSWER'"]}
    )
    assert goal.get_detail().evidence[0].passed
    solo = goal.get_model("solo")
    solo.write_file("src/answer.py", "ANSWER = 1234\n")
    assert "AssertionError: 1234" in solo.respond_and_wait(FINISH).result.text


@pytest.mark.parametrize(
    "budget",
    [
        BudgetAmounts(0, 100_000, 1),
        BudgetAmounts(60, -1, 1),
        BudgetAmounts(60, 100_000, 0),
        BudgetAmounts(60, 100_000, math.inf),
    ],
)
def test_the_broker_refuses_a_budget_that_is_not_positive_and_finite(prepare_goal, project, budget):
    goal = prepare_goal()
    contract = Contract(OUTCOME, str(project), done=DoneConfig(["true"]), budget=budget)
    # JSON has no infinity, so that request already fails to decode.
    code = ErrorCode.INVALID_REQUEST if math.isinf(budget.cost) else ErrorCode.INVALID_VALUE
    with raises_error(code, match="budget"):
        goal.send_request(control.Launch, contract, goal.environment)
    assert goal.broker.call(control.ListGoals()).goals == []


def test_a_goal_with_no_budget_shows_the_default(launch_goal):
    assert launch_goal().get_detail().budget == BudgetAmounts(seconds=7200, tokens=5_000_000, cost=20)


@pytest.mark.parametrize(
    ("table", "code", "expected_text"),
    [
        ({"done": {"checks": ["no-such-runner"]}}, ErrorCode.PREFLIGHT_FAILED, "Install the program"),
        ({"setup": ["echo no compiler; false"]}, ErrorCode.PREFLIGHT_FAILED, "no compiler"),
        ({"team": {"model": "unheard-of"}}, ErrorCode.UNKNOWN_MODEL, "unheard-of"),
    ],
)
def test_a_goal_that_fails_preflight_is_not_stored_and_spends_nothing(
    prepare_goal, table, code, expected_text
):
    goal = prepare_goal()
    with raises_error(code, match=expected_text):
        goal.launch(**table)
    assert goal.server.requests == []
    assert goal.broker.call(control.ListGoals()).goals == []
    assert not (goal.broker.log_file.parent / "goals" / goal.id).exists()


def test_a_goal_that_the_model_calls_impossible_cannot_be_resumed(launch_goal):
    goal = launch_goal({"solo": call_tool("Finish", status="impossible", summary="There is no answer.")})
    detail = goal.wait_for_state("failed", "impossible")
    assert detail.detail == "There is no answer."
    with raises_error(ErrorCode.INVALID_STATE):
        goal.send_request(control.Resume)


def test_a_paused_goal_resumes_from_the_same_step_with_its_work(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    dropped = solo.respond_and_wait(FIX)
    assert goal.send_request(control.Pause).reason == "user"
    goal.send_request(control.Resume)
    assert solo.wait_for_request_after(dropped).messages == dropped.messages
    solo.send_response(FINISH)
    assert goal.wait_for_state("done").evidence[1].passed


def test_a_stopped_goal_keeps_its_work_and_withdraws_its_questions(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.respond_and_wait(FIX + call_tool("Checkpoint", question="Is that right?"))
    assert goal.send_request(control.Stop).state == "stopped"
    detail = goal.get_detail()
    assert goal.read_result_file("answer.txt") == "42\n"
    assert [record.state for record in (*detail.checkpoints, *detail.sessions)] == ["withdrawn", "ended"]
    assert goal.broker.call(control.ClaimNotifications()) == []


def test_a_goal_whose_work_cannot_be_committed_still_stops_and_keeps_its_workspace(launch_goal):
    goal = launch_goal()
    goal.get_model("solo").call_expecting_success(
        "Bash", command="echo Unsaved > draft.txt; truncate -s 201M dump.bin"
    )
    for request in (control.Stop, control.GetDiff, control.Apply, control.Remove):
        with raises_error(ErrorCode.UNDELIVERED_WORK, match=r"only in its workspace.*dump\.bin"):
            goal.send_request(request)
    assert goal.get_detail().state == "stopped"
    assert "dump.bin" in goal.get_events("warning")[0].text
    next(Path(goal.get_detail().data_directory).rglob("dump.bin")).unlink()
    assert "+Unsaved" in goal.send_request(control.GetDiff)
    assert goal.read_result_file("draft.txt") == "Unsaved\n"


def test_the_run_that_a_stop_ends_does_not_set_the_state_again(launch_goal):
    goal = launch_goal()
    goal.get_model("solo").respond_and_wait(FIX)
    goal.send_request(control.Stop)
    assert [event.data["state"] for event in goal.get_events("state")] == ["running", "stopped"]


def test_a_secret_given_at_resume_replaces_the_one_from_the_launch(launch_goal):
    goal = launch_goal(environment={"EXAMPLE_TOKEN": "old"}, permissions={"secrets": ["EXAMPLE_TOKEN"]})
    solo = goal.get_model("solo")
    assert "old" in solo.call_expecting_success("Bash", command="echo $EXAMPLE_TOKEN")
    goal.send_request(control.Pause)
    goal.send_request(control.Resume, {"EXAMPLE_TOKEN": "new"})
    assert "new" in solo.call_expecting_success("Bash", command="echo $EXAMPLE_TOKEN")
