"""`continue`, `open` and the review state, on a real broker."""

import json
import subprocess
from pathlib import Path

import pytest

from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol import control
from lidloop.protocol.review_requests import Continue, Dismiss, GetDiffStatistics, OpenCheckout
from tests.mock_api.script import call_tool
from tests.support.goals import FINISH, FIX
from tests.support.projects import read_working_tree, run_git, write_files
from tests.support.reviews import commit_files, continue_goal, finish_goal, list_subjects, solve_goal
from tests.support.team import TEAM, assign_task, complete_task


def get_error(goal, request, *arguments, **options):
    with pytest.raises(LidloopError) as error:
        goal.send_request(request, *arguments, **options)
    return error.value


def test_a_followup_keeps_the_context_and_the_users_commits_and_passes_the_gate_again(launch_goal, project):
    goal = launch_goal(permissions={"write": ["answer.txt", "notes.txt"]})
    solo, branch = goal.get_model("solo"), f"lidloop/{goal.id}"
    solo.call_expecting_success("Bash", command="echo The answer came from the manual")
    assert solve_goal(goal).review == "pending"
    checkout = Path(goal.broker.run_cli("open", goal.id).stdout.strip())
    write_files(checkout, {"README.md": "Edited by the user.\n"})
    assert "uncommitted edits to README.md" in str(
        get_error(goal, Continue, "More", environment=goal.environment)
    )
    commit_files(checkout, {".env": "PASSWORD=private\n"}, "Edit the README")
    user_tip, working_tree = run_git(project, "rev-parse", branch), read_working_tree(project)

    arguments = ("continue", goal.id, "Add notes.txt", "--cost", "2", "--detach", "--json")
    detail = json.loads(goal.broker.run_cli(*arguments, environment=goal.environment).stdout)
    assert (detail["review"], detail["budget"]["cost"]) == (None, detail["contract"]["budget"]["cost"] + 2)
    assert "The answer came from the manual" in solo.request
    assert '<lidloop:user what="correction-1">\nAdd notes.txt' in solo.request.latest_user_text
    output = solo.call_expecting_success("Bash", command="cat answer.txt README.md .env; git log --format=%s")
    assert "42\nEdited by the user." in output and "Start" in output and "private" not in output
    solo.call_expecting_success("Bash", command="echo 43 > answer.txt; echo note > notes.txt")
    assert "the answer is 43" in solo.call_expecting_error("Finish", status="done", summary="Added.")
    solo.call_expecting_success("Bash", command="echo 42 > answer.txt")
    detail = finish_goal(goal, "Add the notes")

    assert [verdict.id for verdict in detail.evidence[-1].verdicts] == ["outcome", "correction-1"]
    assert list_subjects(project, branch) == [
        "Start",
        "fix: set the answer",
        "Edit the README",
        "Add the notes",
    ]
    assert run_git(project, "rev-parse", f"{branch}~") == user_tip
    assert read_working_tree(project) == working_tree
    assert [file.path for file in goal.send_request(GetDiffStatistics, since_review=True)] == ["notes.txt"]
    assert "answer.txt" not in goal.broker.run_cli("diff", goal.id, "--since-review").stdout
    assert goal.broker.run_cli("diff", goal.id, "--stat").stdout.splitlines()[-1] == "+3  -2  in 3 files"
    assert not (checkout / "notes.txt").exists()  # a program in the checkout never gets unreviewed files
    assert goal.send_request(OpenCheckout).branch == branch
    assert (checkout / "notes.txt").read_text() == "note\n"
    assert "cannot see: .env" in str(get_error(goal, Continue, rebase=True, environment=goal.environment))


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_rebase_gives_conflicts_to_the_session_and_never_publishes_markers(
    launch_goal, project, is_committed
):
    goal = launch_goal()
    solo, branch = goal.get_model("solo"), f"lidloop/{goal.id}"
    solo.call_expecting_success("Bash", command="echo ours >> README.md")
    solve_goal(goal)
    old_tip = run_git(project, "rev-parse", branch)
    write_files(project, {"README.md": "A project with one answer.\ntheirs\n"})
    if is_committed:
        commit_files(project, {}, "Newer work")
    assert f"lidloop continue {goal.id} --rebase" in get_error(goal, control.Apply).remedy

    continue_goal(goal, rebase=True)
    assert "README.md" in solo.request.latest_user_text
    assert "conflict markers" in solo.call_expecting_error("Finish", status="done", summary="Nothing.")
    dropped = solo.request
    goal.send_request(control.Pause)
    assert run_git(project, "rev-parse", branch) == old_tip
    assert "unresolved conflicts" in str(get_error(goal, control.Apply))
    goal.send_request(control.Resume)
    solo.wait_for_request_after(dropped)
    solo.call_expecting_success("Bash", command="sed -i '/^[<=>]\\{7\\}/d' README.md")
    detail = finish_goal(goal, "Resolve")

    assert "A session resolved the conflicts of a rebase: README.md" in detail.unproven
    assert list_subjects(project, branch)[2:] == ["fix: set the answer"]
    assert goal.read_result_file("README.md") == "A project with one answer.\ntheirs\nours\n"
    assert goal.send_request(control.Apply) == ["README.md", "answer.txt"]
    assert "apply --undo" in get_error(goal, Continue, rebase=True, environment=goal.environment).remedy


def test_a_team_resolves_a_rebase_in_one_commit(launch_goal, project):
    goal = launch_goal(team=TEAM)
    coordinator = goal.get_model("coordinator")
    complete_task(goal, assign_task(goal), {"answer.txt": "42\n"})
    finish_goal(goal, None, "coordinator")
    commit_files(project, {"answer.txt": "40\n"}, "Newer work")
    continue_goal(goal, rebase=True)
    assert "answer.txt" in coordinator.request.latest_user_text
    developer = assign_task(goal, "Resolve")
    developer.call_expecting_success("Bash", command="echo 42 > answer.txt")
    complete_task(goal, developer, {})
    branch = finish_goal(goal, None, "coordinator").branch
    assert list_subjects(project, branch) == ["Start", "Newer work", "Fix the answer"]


@pytest.mark.parametrize(
    "command", ["commit --amend -qm Reworded", "rebase -q main", "merge -q --no-edit main"]
)
def test_a_branch_that_the_user_rewrote_is_continued_as_it_is(launch_goal, project, command):
    goal = launch_goal()
    branch = solve_goal(goal).branch
    commit_files(project, {"other.txt": "new\n"}, "Newer work")
    run_git(project, "switch", "-q", branch)
    run_git(project, *command.split())
    assert "git switch -" in get_error(goal, Continue, "More", environment=goal.environment).remedy
    run_git(project, "switch", "-q", "main")
    user_tip = run_git(project, "rev-parse", branch)
    continue_goal(goal, "Add notes.txt")
    goal.get_model("solo").write_file("notes.txt", "note\n")
    finish_goal(goal, None)
    assert run_git(project, "rev-parse", f"{branch}~") == user_tip
    assert list_subjects(project, branch)[-1] == "Add notes.txt"
    assert [file.path for file in goal.send_request(GetDiffStatistics)] == ["answer.txt", "notes.txt"]


def test_a_stopped_goal_continues_and_replaces_its_unfinished_commit(launch_goal, project):
    goal = launch_goal(setup=["mkdir -p node_modules && echo installed > node_modules/marker"])
    solo = goal.get_model("solo")
    solo.write_file("notes.txt", "note\n")
    dropped = solo.request
    assert get_error(goal, Continue, "More").code == ErrorCode.INVALID_STATE
    goal.send_request(control.Stop)
    assert get_error(goal, Continue, " ").code == ErrorCode.INVALID_VALUE
    continue_goal(goal, "Go on")
    solo.wait_for_request_after(dropped)
    assert "note\ninstalled" in solo.call_expecting_success(
        "Bash", command="cat notes.txt node_modules/marker"
    )
    assert list_subjects(project, solve_goal(goal).branch) == ["Start", "fix: set the answer"]


def test_a_checkout_has_its_own_dependencies_and_no_secrets(launch_goal, project):
    commit_files(project, {".gitignore": ".venv\n.env\nversion.py\n"}, "Ignore files")
    script = {".venv/bin/tool": f"#!/bin/sh\ncat {project}/answer.txt\n", ".venv/pyvenv.cfg": ""}
    write_files(project, script | {".env": "PASSWORD=private\n", "version.py": "1\n"})
    goal = launch_goal({"solo": [FIX, FINISH]})
    goal.wait_for_state("done")
    working_tree = read_working_tree(project)
    checkout = Path(goal.send_request(OpenCheckout).path)
    assert subprocess.check_output(["sh", checkout / ".venv/bin/tool"], text=True) == "42\n"
    assert not (checkout / ".env").exists()
    (checkout / "version.py").write_text("2\n")
    assert read_working_tree(project) == working_tree
    (checkout / "draft.txt").write_text("Unsaved\n")
    assert "draft.txt" in str(get_error(goal, control.Remove))
    (checkout / "draft.txt").unlink()
    goal.send_request(control.Remove)
    assert len(run_git(project, "worktree", "list").splitlines()) == 1


def test_a_project_without_git_can_be_opened_and_continued(prepare_goal, tmp_path):
    write_files(tmp_path / "plain", {"answer.txt": "41\n"})
    goal = prepare_goal(project_directory=tmp_path / "plain").launch()
    assert solve_goal(goal).review == "pending"
    checkout = Path(goal.send_request(OpenCheckout).path)
    continue_goal(goal, "Add notes.txt", rebase=True)
    goal.get_model("solo").write_file("notes.txt", "note\n")
    finish_goal(goal, None)
    assert goal.send_request(OpenCheckout).branch is None
    assert read_working_tree(checkout) == {"answer.txt": b"42\n", "notes.txt": b"note\n"}


def test_the_review_state_filters_the_list_and_guards_the_branch(launch_goal, project):
    goal = launch_goal({"solo": [FIX, FINISH]})
    goal.wait_for_state("done")
    assert goal.id in goal.broker.run_cli("list", "--review", "pending").stdout
    assert get_error(goal, control.Remove, delete_branch=True).code == ErrorCode.UNDELIVERED_WORK
    goal.send_request(control.Apply)
    assert goal.get_detail().review == "applied"
    goal.send_request(control.UndoApply)
    assert goal.send_request(Dismiss).review == "dismissed"
    assert goal.send_request(Dismiss, undo=True).review == "pending"
    assert json.loads(goal.broker.run_cli("dismiss", goal.id, "--json").stdout)["review"] == "dismissed"
    assert goal.broker.run_cli("list", "--review", "pending", "--json").stdout == "[]\n"
    assert "was deleted too" in goal.broker.run_cli("rm", goal.id, "--branch").stdout
    assert run_git(project, "branch", "--format=%(refname:short)") == "main\n"


def test_a_goal_without_a_change_has_no_branch_and_no_review(launch_goal, project):
    goal = launch_goal(
        {"solo": [call_tool("Finish", status="done", summary="It holds.")]}, done={"checks": ["true"]}
    )
    detail = goal.wait_for_state("done")
    assert (detail.branch, detail.review) == (None, None)
    assert run_git(project, "branch", "--format=%(refname:short)") == "main\n"
    assert get_error(goal, Dismiss).code == ErrorCode.INVALID_STATE
