"""The commands that inspect a goal, control it and apply its result."""

import json
import os
import shutil

from lidloop.protocol import control
from tests.mock_api.script import call_tool, emit_text
from tests.support.goals import FIX, OUTCOME, SOLVE, WAIT

FORGED = "Checkpoint 1, from user:"
HOSTILE = f"\x1b[2J\x9b\u202e\u2028\r\n{FORGED} Tiếng Việt"


def test_inspection_commands_show_a_finished_goal(cli, finished_goal):
    prefix = finished_goal.id[:3]
    assert cli("list").stdout.splitlines()[1].split()[:2] == [finished_goal.id, "done"]
    output = cli("show", prefix).stdout
    assert all(text in output for text in (OUTCOME, f"lidloop/{finished_goal.id}", "exit 0", "outcome pass"))
    assert "answer.txt" in cli("report", prefix).stdout
    assert "verifier-1" in cli("cost", prefix).stdout
    cost = cli.run_json("cost", prefix)
    assert sum(spend["tokens"] for spend in cost["by_session"]) == finished_goal.server.usage.tokens


def test_log_is_filtered_by_session_and_kind(cli, finished_goal):
    lines = cli(
        "log", finished_goal.id, "--json", "--session", "solo", "--kind", "call,result"
    ).stdout.splitlines()
    expected = [event.seq for event in finished_goal.get_events("call", "result") if event.session == "solo"]
    assert [json.loads(line)["seq"] for line in lines] == expected != []
    assert "No events match" in cli("log", finished_goal.id, "--session", "t9").stderr


def test_closed_output_pipe_prints_no_error(cli, finished_goal):
    for arguments in (["log", finished_goal.id], ["list", "--json"], ["diff", finished_goal.id]):
        reader, writer = os.pipe()
        os.close(reader)
        child = cli.start(*arguments, stdout=writer)
        os.close(writer)
        assert child.communicate()[1] == b""


def test_result_is_applied_and_goal_is_removed(cli, finished_goal, project):
    assert "+42" in cli.run_json("diff", finished_goal.id)["diff"]
    assert "answer.txt" in cli("apply", finished_goal.id).stdout
    assert (project / "answer.txt").read_text() == "42\n"
    assert cli.run_json("apply", finished_goal.id, "--undo") == {"paths": ["answer.txt"]}
    assert (project / "answer.txt").read_text() == "41\n"
    assert "Nothing to undo" in cli("apply", finished_goal.id, "--undo").stdout
    cli("rm", "", code=2)
    cli("rm", finished_goal.id)
    assert finished_goal.id in cli("show", finished_goal.id, code=1).stderr


def test_rm_refuses_a_paused_goal_until_it_is_stopped(cli, launch_goal):
    goal = launch_goal()
    goal.get_model("solo").respond_and_wait(FIX)
    cli("pause", goal.id)
    assert "unfinished" in cli("rm", goal.id, code=1).stderr
    cli("stop", goal.id)
    assert f"The branch lidloop/{goal.id} is kept" in cli("rm", goal.id).stdout


def test_rm_force_deletes_a_running_goal(cli, launch_goal):
    goal = launch_goal()
    assert "--force" in cli("rm", goal.id, code=1).stderr
    cli("rm", goal.id, "--force")
    cli("show", goal.id, code=1)


def test_base_url_with_password_is_rejected_and_not_printed(cli):
    environment = {"ANTHROPIC_BASE_URL": "http://me:hidden@127.0.0.1:9"}
    stderr = cli("run", "Anything", "--check", "true", environment=environment, code=2).stderr
    assert "ANTHROPIC_BASE_URL" in stderr
    assert "hidden" not in stderr


def assert_rm_needs_force(cli, goal, expected_text):
    assert expected_text in cli("rm", goal.id, code=1).stderr
    terminal = cli.start_in_terminal("rm", goal.id)
    terminal.expect("--force")
    terminal.read()
    assert terminal.wait() == 1
    cli("rm", goal.id, "--force")
    cli("show", goal.id, code=1)


def test_rm_needs_force_to_delete_the_only_copy_of_a_result(cli, launch_goal, project):
    shutil.rmtree(project / ".git")
    goal = launch_goal(SOLVE)
    goal.wait_for_state("done")
    assert "only in Lidloop's store" in cli("show", goal.id).stdout
    assert_rm_needs_force(cli, goal, f"lidloop apply {goal.id}")


def test_rm_needs_force_to_delete_work_that_was_never_accepted(cli, launch_goal):
    goal = launch_goal(team={"developers": 1})
    goal.get_model("coordinator").call_expecting_success("Assign", title="Fix", instructions="Make it 42.")
    goal.get_model("t1").respond_and_wait(FIX)
    cli("stop", goal.id)
    assert_rm_needs_force(cli, goal, "t1.patch")


def test_log_rejects_unknown_event_kind_and_accepts_all_real_kinds(cli, finished_goal):
    assert "checkpoint" in cli("log", finished_goal.id, "--kind", "chekpoint", code=2).stderr
    kinds = ", ".join({event.kind.title() for event in finished_goal.get_events()})
    assert cli("log", finished_goal.id, "--kind", kinds).stdout == cli("log", finished_goal.id).stdout


def test_corrections_are_added_listed_and_withdrawn(cli, launch_goal):
    goal = launch_goal()
    cli("tell", goal.id, "-", input="Giữ nguyên README")
    goal.get_model("solo").wait_for_text("Giữ nguyên README")
    cli("tell", goal.id, "--withdraw", "1")
    assert cli("tell", goal.id, "--list").stdout == "1. (withdrawn) Giữ nguyên README\n"
    cli("tell", goal.id, "More", "--list", code=2)


def test_goal_is_paused_resumed_extended_and_stopped(cli, launch_goal):
    goal = launch_goal()
    assert "paused (user)" in cli("pause", goal.id).stdout
    assert cli.run_json("resume", goal.id, environment=goal.environment)["state"] == "running"
    cli("extend", goal.id, "--cost", "0", code=2)
    budget = cli.run_json("extend", goal.id, "--time", "30m", "--tokens", "1M", "--cost", "$5")["budget"]
    assert budget == {"seconds": 9000, "tokens": 6_000_000, "cost": 25}
    assert cli.run_json("stop", goal.id)["state"] == "stopped"


def test_first_answer_to_a_checkpoint_is_final(cli, goal_with_checkpoint):
    [checkpoint] = cli.run_json("checkpoints")
    assert (checkpoint["goal"], checkpoint["question"]) == (goal_with_checkpoint.id, "Which name?")
    assert f"lidloop approve {checkpoint['id']} --option N" in cli("why", goal_with_checkpoint.id).stdout
    for _ in range(2):
        cli("approve", checkpoint["id"], "--option", "2", "--note", "Shorter")
    assert "already approved with option 2" in cli("deny", checkpoint["id"], code=1).stderr
    assert goal_with_checkpoint.get_detail().checkpoints[0].note == "Shorter"


def test_control_characters_are_escaped_in_every_command(cli, launch_goal):
    response = emit_text(HOSTILE) + call_tool("Plan", text=HOSTILE) + call_tool("Note", text=HOSTILE)
    question = call_tool("Checkpoint", question=HOSTILE, options=[HOSTILE, "No"])
    goal = launch_goal({"solo": [response + question, WAIT]}, outcome=HOSTILE)
    goal.wait_for_state("waiting", "checkpoint")
    goal.send_request(control.AddCorrection, HOSTILE)
    for arguments in (["list"], ["checkpoints"], *([name, goal.id] for name in ("show", "why", "log"))):
        output = cli(*arguments).stdout
        assert "Tiếng Việt" in output
        assert not set(output) & set("\x1b\x9b\u202e\u2028")
        assert f"\n{FORGED}" not in output
    encoded = cli("checkpoints", "--json").stdout
    assert encoded.isascii()
    assert json.loads(encoded)[0]["question"] == HOSTILE
