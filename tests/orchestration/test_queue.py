"""The queue: capacity, order, chains, the start from a ref, and shared baselines."""

import pytest

from lidloop.errors import ErrorCode
from lidloop.protocol import control
from lidloop.protocol.launch_requests import Amend, Requeue
from lidloop.protocol.spend import GetSpendReport
from tests.mock_api.script import MockHttpError, call_tool
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX, SOLVE, WAIT
from tests.support.projects import CHECK, run_git, write_files

ADD_NOTES = {"solo": [call_tool("Bash", command="cp answer.txt notes.txt"), FINISH, WAIT]}
NOTES_CHECK = {"checks": ["test -f notes.txt"]}


@pytest.fixture
def _single_capacity(broker):
    broker.write_config("limits.parallel_goals = 1")


def get_positions(*goals):
    return [goal.get_detail().queue_position for goal in goals]


def count_baseline_runs(*goals):
    return sum(event.text == f"Running {CHECK}" for goal in goals for event in goal.get_events("preflight"))


@pytest.mark.usefixtures("_single_capacity")
def test_goals_start_in_the_users_order_on_the_files_of_that_time(launch_goal, project):
    first, second, third, cancelled = (launch_goal() for _ in range(4))
    assert get_positions(first, second, third, cancelled) == [None, 1, 2, 3]
    assert count_baseline_runs(first, second, third, cancelled) == 1
    cancelled.send_request(Requeue, position=1)
    third.send_request(Requeue, position=2)
    assert get_positions(cancelled, third, second) == [1, 2, 3]
    assert cancelled.send_request(control.Stop).state == "stopped"
    assert "Nothing" in cancelled.send_request(control.GetReport)
    with raises_error(ErrorCode.INVALID_STATE, "has not started"):
        cancelled.send_request(control.Apply)
    cancelled.send_request(control.Remove)
    third.send_request(Amend, {"constraints": ["Be brief"]})

    write_files(project, {"answer.txt": "40\n"})
    first.send_request(control.Pause)
    solo = third.get_model("solo")
    assert "the answer is 40" in solo.request and "Be brief" in solo.request.system
    assert "40" in solo.call_expecting_success("Read", file_path="answer.txt")
    assert (first.send_request(control.Resume).reason, second.server.requests) == ("queue", [])
    assert get_positions(first, second) == [1, 2]


@pytest.mark.usefixtures("_single_capacity")
def test_a_goal_that_waits_for_the_user_does_not_block_the_queue(launch_goal):
    first, second = launch_goal(), launch_goal(SOLVE)
    first.get_model("solo").call_expecting_success("Checkpoint", question="Which name?")
    first.get_model("solo").send_response(WAIT)
    second.wait_for_state("done")


@pytest.mark.usefixtures("_single_capacity")
def test_an_account_error_holds_the_queue_instead_of_pausing_every_goal(prepare_goal):
    first, second = prepare_goal().launch(), prepare_goal()
    second.launch(first.environment)
    first.get_model("solo").respond_once(MockHttpError(401))
    second.wait_until(lambda goal: f"{first.id} is paused (account)" in goal.detail, "state")
    assert not second.get_detail().started


@pytest.mark.usefixtures("_single_capacity")
def test_the_daily_limit_holds_the_queue(own_broker, launch_goal):
    first, second = launch_goal(), launch_goal()
    assert first.get_model("solo").request
    own_broker.write_config("limits = {parallel_goals = 1, daily_cost = 0.001}")
    own_broker.call(GetSpendReport())  # reads the new limit
    first.get_model("solo").send_response(FIX)
    second.wait_until(lambda goal: f"{first.id} is paused (budget)" in goal.detail, "state")
    assert not second.get_detail().started


def test_a_chained_goal_starts_from_its_predecessors_result_on_a_stacked_branch(
    prepare_goal, launch_goal, project
):
    write_files(project, {"uncommitted.txt": "Mine\n"})
    first = launch_goal()
    second = prepare_goal(ADD_NOTES).launch(request_fields={"after": first.id[:5]}, done=NOTES_CHECK)
    assert (second.get_detail().reason, second.server.requests) == ("queue", [])
    first.get_model("solo").set_default_response([FIX, FINISH, WAIT])
    detail = second.wait_for_state("done")
    assert (second.read_result_file("notes.txt"), detail.base_ref) == ("42\n", f"lidloop/{first.id}")
    assert run_git(project, "diff", "--name-only", detail.base_ref, detail.branch) == "notes.txt\n"
    assert run_git(project, "rev-list", "--count", f"{detail.branch}..{detail.base_ref}") == "0\n"
    with raises_error(ErrorCode.CONFLICT, f"lidloop apply {first.id}"):
        second.send_request(control.Apply)
    first.send_request(control.Apply)
    assert second.send_request(control.Apply) == ["notes.txt"]


def test_goals_behind_one_that_is_not_done_wait_and_say_why(prepare_goal, launch_goal):
    first = launch_goal()
    second = prepare_goal(SOLVE).launch(request_fields={"after": first.id})
    third = prepare_goal().launch(request_fields={"after": second.id}, done={"checks": ["./created-later"]})
    first.send_request(control.Stop)
    third.wait_until(lambda goal: f"waits for goal {first.id}, which was stopped" in goal.detail, "state")
    assert f"{first.id}, which was stopped" in second.get_detail().detail
    with raises_error(ErrorCode.INVALID_VALUE, "no result to wait for"):
        prepare_goal().launch(request_fields={"after": first.id})
    second.send_request(Requeue, clear_after=True)
    assert "cannot run in the sandbox" in third.wait_for_state("failed", "error").detail
    assert third.server.requests == []
    with raises_error(ErrorCode.INVALID_STATE, third.id):
        second.send_request(control.Remove)


def test_a_goal_from_a_ref_has_its_files_and_only_the_ignored_ones_of_the_working_tree(prepare_goal, project):
    run_git(project, "switch", "-qc", "release")
    write_files(project, {"answer.txt": "39\n"})
    run_git(project, "commit", "-qam", "Release")
    run_git(project, "switch", "-q", "main")
    write_files(
        project, {".git/info/exclude": "local.cfg\n", "local.cfg": "", "untracked.txt": "", "README.md": ""}
    )
    expected_status = run_git(project, "status", "--porcelain")
    with raises_error(ErrorCode.NOT_FOUND, "'--all' is not a branch"):
        prepare_goal().launch(request_fields={"base_ref": "--all"})
    check = "test -s README.md -a -f local.cfg -a ! -e untracked.txt && test -f notes.txt"
    goal = prepare_goal(ADD_NOTES).launch(request_fields={"base_ref": "release"}, done={"checks": [check]})
    detail = goal.wait_for_state("done")
    assert (goal.read_result_file("notes.txt"), detail.unproven) == ("39\n", [])
    assert run_git(project, "rev-parse", f"{detail.branch}^") == run_git(project, "rev-parse", "release")
    assert run_git(project, "status", "--porcelain") == expected_status


@pytest.mark.parametrize(
    ("files", "environment"),
    [({"local.cfg": "changed"}, {}), ({"README.md": "changed"}, {}), ({}, {"TZ": "Asia/Tokyo"})],
)
def test_a_baseline_is_not_reused_after_one_of_its_inputs_changed(prepare_goal, project, files, environment):
    write_files(project, {".git/info/exclude": "local.cfg\n", "local.cfg": ""})
    first = prepare_goal().launch()
    write_files(project, files)
    assert count_baseline_runs(first, prepare_goal().launch(environment)) == 2
