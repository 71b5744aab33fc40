"""Only the user answers a checkpoint, and an answer grants exactly what was shown."""

import re
from contextlib import closing

import pytest

from lidloop.errors import ErrorCode
from lidloop.goal.checkpoints import MAX_CLOSED_PEER_CHECKPOINTS, CheckpointStore
from lidloop.protocol import control
from lidloop.protocol.client import Client
from lidloop.protocol.enums import CheckpointKind
from lidloop.store.database import Database
from lidloop.store.events import EventLog
from tests.mock_api.script import call_tool
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX, WAIT
from tests.support.team import TEAM, assign_task, complete_task

ASK_PERMISSIONS = {"ask": ["Bash(touch:*)"]}
TOUCH_COMMAND = "touch released"
ALWAYS_GRANT_CONFIG = '[permissions]\ngranted = [{kind = "write", target = "NEWS"}]\n'


def parse_request_id(error_text):
    return re.search(r"request (r\d+)", error_text)[1]


def open_action_checkpoint(goal, session, command=TOUCH_COMMAND):
    error_text = session.call_expecting_error("Bash", command=command)
    lead = goal.get_model("solo" if session.name == "solo" else "coordinator")
    lead.call_expecting_success(
        "Checkpoint", question="May I list the files?", request=parse_request_id(error_text)
    )
    return goal.wait_for_checkpoint()


def test_an_open_checkpoint_is_visible_to_new_clients_and_blocks_only_finish(launch_goal):
    goal = launch_goal(team=TEAM)
    coordinator = goal.get_model("coordinator")
    coordinator.call_expecting_success("Checkpoint", question="Which name?", options=["answer", "result"])
    complete_task(goal, assign_task(goal), {"answer.txt": "42\n"})
    assert "has not answered" in coordinator.respond_and_wait(FINISH).result.text
    coordinator.send_response(WAIT)
    goal.wait_for_state("waiting", "checkpoint")
    with Client(start=False) as client:
        [checkpoint] = client.call(control.ListGoals()).checkpoints
    with raises_error(ErrorCode.INVALID_VALUE, match="from 1 to 2"):
        goal.answer_checkpoint(checkpoint)
    goal.answer_checkpoint(checkpoint, option=2)
    assert goal.answer_checkpoint(checkpoint, approve=False).state == "approved"
    assert "approved, option 2 (result)" in coordinator.request.latest_user_text


def test_with_a_plan_checkpoint_no_work_starts_before_the_user_approves_a_plan(launch_goal):
    goal = launch_goal(team=TEAM | {"checkpoints": ["plan"]})
    coordinator = goal.get_model("coordinator")
    assign_call = call_tool("Assign", title="Start", instructions="Now")
    assert all(result.is_error for result in coordinator.respond_and_wait(assign_call + FINISH).results)
    coordinator.send_response(call_tool("Plan", text="Guess the answer") + assign_call)
    first = goal.wait_for_checkpoint()
    assert (first.kind, first.exact) == ("plan", "Guess the answer")
    goal.answer_checkpoint(first, approve=False, note="Do not guess")
    assert coordinator.request.result.is_error
    assert "Do not guess" in coordinator.request.latest_user_text
    assert goal.get_detail().tasks == []
    coordinator.send_response(call_tool("Plan", text="Work it out") + assign_call)
    goal.answer_checkpoint(goal.wait_for_checkpoint())
    assert not coordinator.request.result.is_error


def test_a_solo_session_cannot_write_or_run_before_its_plan_is_approved(launch_goal):
    goal = launch_goal(team={"developers": 0, "checkpoints": ["plan"]})
    solo = goal.get_model("solo")
    work = (
        FIX
        + call_tool("Bash", command="true")
        + call_tool("Agent", description="Do it", prompt="Do it for me")
    )
    assert [result.is_error for result in solo.respond_and_wait(work).results] == [True] * 3
    solo.send_response(call_tool("Plan", text="Write 42"))
    checkpoint = goal.wait_for_checkpoint()
    goal.send_request(control.Pause)
    goal.answer_checkpoint(checkpoint)
    goal.send_request(control.Resume)
    assert not solo.respond_and_wait(FIX).result.is_error


def test_approval_grants_only_the_exact_action_and_only_once(launch_goal):
    goal = launch_goal(team=TEAM, permissions=ASK_PERMISSIONS)
    developer = assign_task(goal)
    checkpoint = open_action_checkpoint(goal, developer)
    assert (checkpoint.kind, checkpoint.exact) == ("action", TOUCH_COMMAND)
    developer.call_expecting_error("Bash", command=TOUCH_COMMAND)
    goal.answer_checkpoint(checkpoint)
    developer.wait_for_text("Allowed once")
    developer.call_expecting_error("Bash", command=f"{TOUCH_COMMAND} more")
    developer.call_expecting_success("Bash", command=TOUCH_COMMAND)
    developer.call_expecting_error("Bash", command=TOUCH_COMMAND)


def test_a_denied_action_stays_denied_and_an_unknown_request_id_opens_no_checkpoint(launch_goal):
    goal = launch_goal(permissions=ASK_PERMISSIONS | {"deny": ["Bash(rm:*)"]})
    solo = goal.get_model("solo")
    assert "nobody can grant it" in solo.call_expecting_error("Bash", command="rm answer.txt")
    solo.call_expecting_error("Checkpoint", question="May I?", request="r1")
    goal.answer_checkpoint(open_action_checkpoint(goal, solo), approve=False)
    solo.call_expecting_error("Bash", command=TOUCH_COMMAND)


@pytest.mark.parametrize(("scope", "applies_to_next_goal"), [("goal", False), ("always", True)])
def test_a_grant_lasts_for_its_scope(launch_goal, scope, applies_to_next_goal):
    goal = launch_goal(permissions=ASK_PERMISSIONS)
    solo = goal.get_model("solo")
    goal.answer_checkpoint(open_action_checkpoint(goal, solo), scope=scope)
    solo.call_expecting_success("Bash", command=TOUCH_COMMAND)
    solo.call_expecting_success("Bash", command=TOUCH_COMMAND)
    solo.call_expecting_error("Bash", command="touch other")
    next_solo = launch_goal(permissions=ASK_PERMISSIONS).get_model("solo")
    assert next_solo.call_tool("Bash", command=TOUCH_COMMAND).is_error is not applies_to_next_goal


def test_a_file_that_the_user_allowed_once_is_delivered(launch_goal):
    goal = launch_goal(permissions={"write": ["answer.txt"]})
    solo, write = goal.get_model("solo"), call_tool("Write", file_path="README.md", content="It is 42.\n")
    solo.call_expecting_success("Read", file_path="README.md")
    solo.call_expecting_success(
        "Checkpoint",
        question="May I explain it?",
        request=parse_request_id(solo.respond_and_wait(write).result.text),
    )
    goal.answer_checkpoint(goal.wait_for_checkpoint())
    solo.respond_and_wait(write + FIX)
    solo.send_response(FINISH)
    goal.wait_for_state("done")
    assert goal.read_result_file("README.md") == "It is 42.\n"


@pytest.mark.parametrize("halt_request", [control.Pause, control.Stop])
@pytest.mark.parametrize(
    "write",
    [call_tool("Write", file_path="NEWS", content="New\n"), call_tool("Bash", command="echo New > NEWS")],
    ids=["Write", "Bash"],
)
def test_unfinished_work_on_a_path_granted_always_is_delivered(broker, launch_goal, write, halt_request):
    broker.write_config(ALWAYS_GRANT_CONFIG)
    goal = launch_goal(permissions={"write": ["answer.txt"]})
    solo = goal.get_model("solo")
    assert not solo.respond_and_wait(write).result.is_error
    solo.call_expecting_success("Bash", command="echo Disallowed > other.txt")
    goal.send_request(halt_request)
    assert goal.read_result_file("NEWS") == "New\n"
    assert "other.txt" not in goal.send_request(control.GetDiff)


def test_revoking_a_grant_denies_further_writes_but_keeps_the_written_file(broker, launch_goal):
    broker.write_config(ALWAYS_GRANT_CONFIG)
    goal = launch_goal(permissions={"write": ["answer.txt"]})
    solo = goal.get_model("solo")
    solo.write_file("NEWS", "New\n")
    broker.write_config("")
    assert parse_request_id(solo.call_expecting_error("Write", file_path="NEWS", content="Newer\n"))
    goal.send_request(control.Stop)
    assert goal.read_result_file("NEWS") == "New\n"


def test_only_the_most_recently_closed_checkpoints_of_external_peers_are_retained(tmp_path):
    with closing(Database(tmp_path / "store.db")) as database, database.transaction():
        checkpoints = CheckpointStore(EventLog(database), "")
        still_open, closed_last, *others = (
            checkpoints.open(kind=CheckpointKind.EXTERNAL, asker="editor", question="May I?")
            for _ in range(MAX_CLOSED_PEER_CHECKPOINTS + 10)
        )
        closed = [checkpoints.withdraw(checkpoint) for checkpoint in [*others, closed_last]]
        assert checkpoints.table.get_all() == [still_open, *closed[-MAX_CLOSED_PEER_CHECKPOINTS:]]
