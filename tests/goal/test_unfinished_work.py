"""Unaccepted work is never discarded silently, and the changes that `setup` makes do not count as work."""

import shutil
from pathlib import Path

import pytest

from lidloop.errors import ErrorCode
from lidloop.protocol import control
from tests.mock_api.script import call_tool, report_verdicts
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX
from tests.support.projects import run_git
from tests.support.team import TEAM, assign_task, complete_task, hand_over_task, resolve_task, verify_task


def test_accept_is_refused_when_the_developer_has_changed_files_since(launch_goal):
    goal = launch_goal(team=TEAM)
    developer = assign_task(goal)
    hand_over_task(goal, developer, {"answer.txt": "42\n"})
    verify_task(goal, "t1")
    goal.send_request(control.AddCorrection, "Add a NEWS file")
    developer.call_expecting_success("Write", file_path="NEWS", content="New\n")
    error_text = goal.get_model("coordinator").call_expecting_error(
        "Resolve", task="t1", verdict="accept", reason="Fine"
    )
    assert "changed files since" in error_text


def test_finish_as_impossible_is_refused_while_a_task_or_question_is_open(launch_goal):
    goal = launch_goal(team=TEAM)
    coordinator = goal.get_model("coordinator")
    assign_task(goal)
    coordinator.call_expecting_success("Checkpoint", question="May I have the network?")
    assert "t1" in coordinator.call_expecting_error("Finish", status="impossible", summary="Blocked")
    resolve_task(goal, "t1", "cancel")
    assert "not answered" in coordinator.call_expecting_error(
        "Finish", status="impossible", summary="Blocked"
    )


def test_a_stopped_teams_unaccepted_work_is_kept_as_a_patch(launch_goal):
    goal = launch_goal(team=TEAM)
    assign_task(goal).call_expecting_success("Write", file_path="draft.txt", content="Unsaved\n")
    goal.send_request(control.Stop)
    assert "+Unsaved" in Path(goal.get_detail().data_directory, "t1.patch").read_text()


def test_files_that_setup_rewrites_fail_neither_a_handover_nor_a_verification(launch_goal):
    verifier = [call_tool("Bash", command="cat answer.txt"), report_verdicts]
    goal = launch_goal({"verifier-*": verifier}, team=TEAM, setup=["echo $RANDOM$RANDOM > README.md"])
    assert "accepted" in complete_task(goal, assign_task(goal, paths=["answer.txt"]), {"answer.txt": "42\n"})
    goal.get_model("coordinator").send_response(FINISH)
    goal.wait_for_state("done")
    assert "README.md" not in goal.send_request(control.GetDiff)


def test_an_unread_message_bounces_when_its_recipient_ends(launch_goal):
    goal = launch_goal(team=TEAM)
    first, second = assign_task(goal), assign_task(goal, "Sign the README")
    assert second.request
    first.call_expecting_success("SendMessage", to="t2", message="Which file?")
    resolve_task(goal, "t2", "cancel")
    assert "t2 ended before it read" in first.wait_for_text("Bounced")


def test_the_readable_transcripts_may_be_deleted(launch_goal):
    goal = launch_goal()
    goal.get_model("solo").respond_and_wait(FIX)
    shutil.rmtree(Path(goal.get_detail().data_directory, "transcripts"))
    goal.get_model("solo").send_response(FINISH)
    assert goal.wait_for_state("done").branch


@pytest.mark.parametrize("crash", [False, True])
def test_a_stop_that_does_not_wait_still_delivers_the_work_once(launch_goal, crash):
    goal = launch_goal()
    goal.get_model("solo").respond_and_wait(FIX)
    assert goal.send_request(control.Stop, wait=False).state == "stopped"
    if crash:
        goal.broker.kill()
    assert "+42" in goal.send_request(control.GetDiff)
    assert goal.read_result_file("answer.txt") == "42\n"
    assert crash or len(goal.get_events("branch")) == 1


def test_a_paused_goal_that_is_stopped_is_not_delivered_again_and_its_report_says_stopped(launch_goal):
    goal = launch_goal()
    goal.get_model("solo").respond_and_wait(FIX)
    goal.send_request(control.Pause)
    goal.send_request(control.Stop)
    assert len(goal.get_events("branch")) == 1
    assert "State: stopped" in Path(goal.get_detail().data_directory, "report.md").read_text()


def test_work_done_after_a_resume_is_delivered_too(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.respond_and_wait(FIX)
    goal.send_request(control.Pause)
    goal.send_request(control.Resume)
    solo.call_expecting_success("Write", file_path="NEWS", content="New\n")
    goal.send_request(control.Stop, wait=False)
    goal.broker.kill()
    assert "+New" in goal.send_request(control.GetDiff)


def test_other_tasks_are_saved_as_patches_when_one_workspace_cannot_be_committed(launch_goal):
    goal = launch_goal(team=TEAM)
    assign_task(goal).call_expecting_success("Bash", command="truncate -s 201M dump.bin")
    assign_task(goal, "Draft it").call_expecting_success("Write", file_path="draft.txt", content="Unsaved\n")
    with raises_error(ErrorCode.UNDELIVERED_WORK, match=r"dump\.bin"):
        goal.send_request(control.Stop)
    goal_directory = Path(goal.get_detail().data_directory)
    assert "+Unsaved" in (goal_directory / "t2.patch").read_text()
    goal.send_request(control.Remove, force=True)
    assert not goal_directory.exists()


def test_a_newer_result_is_neither_applied_nor_on_a_branch_that_is_checked_out(launch_goal, project):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.call_expecting_success("Write", file_path="first.txt", content="1\n")
    goal.send_request(control.Pause)
    goal.send_request(control.Apply)
    run_git(project, "checkout", "--quiet", "--force", f"lidloop/{goal.id}")
    goal.send_request(control.Resume)
    unchanged = goal.send_request(control.Pause)
    assert (unchanged.applied, unchanged.branch) == (True, f"lidloop/{goal.id}")
    goal.send_request(control.Resume)
    solo.set_default_response(FIX + FINISH)
    done = goal.wait_for_state("done")
    assert (done.applied, done.branch) == (False, None)
