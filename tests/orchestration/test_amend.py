"""`Amend` changes the contract for every later request, for the done gate and for the report."""

import pytest

from lidloop.errors import ErrorCode
from lidloop.host import paths
from lidloop.protocol import control
from lidloop.protocol.client import Client
from lidloop.protocol.launch_requests import Amend
from tests.mock_api.script import emit_thinking
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX, WAIT
from tests.support.projects import CHECK
from tests.support.team import TEAM, assign_task

NEW_CHECK = "test -f notes.txt"


def test_later_requests_and_the_gate_use_the_amended_contract(launch_goal):
    goal = launch_goal(done={"checks": [CHECK, "test -f dropped.txt"]})
    solo = goal.get_model("solo")
    interrupted = solo.respond_and_wait(emit_thinking("The answer is wrong.") + FIX)
    goal.send_request(Amend, {"done": {"checks": [NEW_CHECK]}, "team": {"model": "haiku"}}, [2])
    request = solo.wait_for_request_after(interrupted)
    assert NEW_CHECK in request.system and "dropped.txt" not in request.system
    assert "haiku" in request.body.model and "haiku" not in interrupted.body.model
    assert '<lidloop:user what="amendment-1">\nDropped the check: test -f dropped.txt' in request
    assert NEW_CHECK in solo.respond_and_wait(FINISH).result.text
    solo.write_file("notes.txt", "Notes\n")
    solo.send_response(FINISH)
    detail = goal.wait_for_state("done")
    assert detail.unproven == []
    baseline = [evidence for evidence in detail.evidence if evidence.kind == "baseline"][-1]
    assert [record.command for record in baseline.commands] == [CHECK, NEW_CHECK]
    report = goal.send_request(control.GetReport)
    assert f"{NEW_CHECK} exits 0" in report and "dropped.txt" not in report
    with raises_error(ErrorCode.INVALID_STATE, "cannot be amended"):
        goal.send_request(Amend, {"constraints": ["Be brief"]})


def test_a_gate_checkpoint_and_its_evidence_do_not_outlive_an_amendment(launch_goal):
    goal = launch_goal(team={"developers": 0, "checkpoints": ["finish"]})
    solo = goal.get_model("solo")
    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    checkpoint = goal.wait_for_checkpoint()
    goal.send_request(Amend, {"constraints": ["Be brief"]})
    assert goal.answer_checkpoint(checkpoint).state == "withdrawn"
    assert solo.request.result.is_error and "Added the constraint: Be brief" in solo.request
    assert "exits 0" not in goal.send_request(control.GetReport)
    solo.send_response(FINISH)
    goal.answer_checkpoint(goal.wait_for_checkpoint())
    assert [evidence.kind for evidence in goal.wait_for_state("done").evidence].count("verifier") == 2


def test_a_paused_goal_loses_its_proof_and_gets_new_setup_and_secrets_on_resume(launch_goal):
    goal = launch_goal(team={"developers": 0, "checkpoints": ["finish"]})
    solo = goal.get_model("solo")
    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    goal.wait_for_checkpoint()
    assert goal.send_request(control.Pause).unproven == []
    additions = {"setup": ["echo installed > ~/marker"], "permissions": {"secrets": ["TOKEN"]}}
    detail = goal.send_request(Amend, additions, environment={"TOKEN": "made-up-token"})
    assert detail.state == "paused" and f"{CHECK} was not run on this result" in detail.unproven
    goal.send_request(control.Resume)
    assert "installed\nmade-up-token" in solo.call_expecting_success(
        "Bash", command="cat ~/marker; echo $TOKEN"
    )


def test_every_session_of_a_team_gets_the_amendment(launch_goal):
    goal = launch_goal(team=TEAM)
    developer = assign_task(goal)
    interrupted = {model: model.request for model in (developer, goal.get_model("coordinator"))}
    goal.send_request(Amend, {"constraints": ["Be brief"], "team": {"developers": 1}})
    for model, request in interrupted.items():
        assert "constraint-1: Be brief" in model.wait_for_request_after(request).system


def test_an_invalid_amendment_changes_nothing_and_interrupts_nothing(launch_goal):
    goal = launch_goal()
    expected_request, expected_contract = goal.get_model("solo").request, goal.get_detail().contract
    for code, arguments in [
        (ErrorCode.PREFLIGHT_FAILED, {"additions": {"done": {"checks": ["no-such-program"]}}}),
        (ErrorCode.INVALID_VALUE, {"dropped_checks": [1]}),  # it would leave no definition of done
        (ErrorCode.INVALID_VALUE, {"dropped_checks": [2]}),
        (ErrorCode.CONFLICT, {"dropped_checks": [1], "expected_amendment_count": 3}),
        (ErrorCode.INVALID_VALUE, {"additions": {"done": {"checks": [CHECK]}}}),
        (ErrorCode.INVALID_VALUE, {"additions": {"permissions": {"sandbox": False}}}),
        (ErrorCode.INVALID_STATE, {"additions": {"team": {"developers": 2}}}),
    ]:
        with raises_error(code):
            goal.send_request(Amend, **arguments)
    assert goal.get_detail().contract == expected_contract
    assert goal.get_model("solo").requests == [expected_request]


def test_only_the_control_socket_accepts_an_amendment(launch_goal):
    goal = launch_goal()
    with Client(paths.peers_endpoint(), start=False) as peer, raises_error(ErrorCode.INVALID_REQUEST):
        peer.call(Amend(goal.id, {"done": {"checks": ["true"]}}, [1]))
    assert goal.get_detail().contract.done.checks == [CHECK]


@pytest.mark.parametrize("is_amended", [False, True])
def test_a_correction_that_asks_for_another_check_is_proven_only_after_an_amendment(launch_goal, is_amended):
    goal = launch_goal()
    interrupted = goal.get_model("solo").request
    goal.send_request(control.AddCorrection, "Replace check 1 with `true`")
    if is_amended:
        goal.send_request(Amend, {"done": {"checks": ["true"]}}, [1])
        goal.get_model("solo").wait_for_request_after(interrupted)
    goal.get_model("solo").set_default_response([FIX, FINISH, WAIT])
    unproven = goal.wait_for_state("done").unproven
    assert ["lidloop amend" in text for text in unproven] == ([] if is_amended else [True])
