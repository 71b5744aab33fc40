"""`run`, `watch` and `demo` with no terminal."""

import json
import signal
import time
from datetime import datetime

import pytest

from lidloop.cli.run_options import parse_start_time
from lidloop.errors import ErrorCode
from lidloop.host import supervisor
from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX, OUTCOME, SOLVE, WAIT
from tests.support.projects import CHECK

RUN = ("run", OUTCOME, "--check", CHECK, "--solo")


def read_until(child, expected_text):
    assert any(expected_text.encode() in line for line in child.stdout), child.stderr.read()


def test_run_follows_a_goal_to_done_in_plain_lines(cli, prepare_goal):
    output = cli(*RUN, environment=prepare_goal(SOLVE).environment).stdout
    [goal] = cli.run_json("list")
    for expected_text in ("Preflight: ", "Edit", f"Goal {goal['id']} is done", f"lidloop apply {goal['id']}"):
        assert expected_text in output
    assert "\x1b" not in output


def test_json_is_the_only_standard_output(cli, prepare_goal):
    result = cli(*RUN, "--json", "--cost", "$3", "--time", "10m", environment=prepare_goal(SOLVE).environment)
    goal = json.loads(result.stdout)
    assert (goal["state"], goal["outcome"], goal["branch"]) == ("done", OUTCOME, f"lidloop/{goal['id']}")
    assert goal["budget"] == {"seconds": 600, "tokens": 5_000_000, "cost": 3}
    assert all(goal["spent"][name] > 0 for name in goal["budget"])
    assert "Warning: " in result.stderr


@pytest.mark.parametrize(
    ("response", "flags", "code", "expected_text"),
    [
        (call_tool("Finish", status="impossible", summary="It cannot be"), [], 1, "failed (impossible)"),
        (FIX, ["--tokens", "100"], 3, "lidloop extend"),
        (call_tool("Checkpoint", question="May I?"), [], 4, "lidloop approve"),
    ],
)
def test_exit_code_reflects_the_goal_state(cli, prepare_goal, response, flags, code, expected_text):
    environment = prepare_goal({"solo": [response, WAIT]}).environment
    assert expected_text in cli(*RUN, *flags, environment=environment, code=code).stdout


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["run"], "Missing argument"),
        (["run", OUTCOME], "--check: "),
        (["run", "missing.toml"], "missing.toml"),
        ([*RUN, "--cost", "0"], "--cost: "),
        ([*RUN, "--time", "30"], "--time: 30 has no unit"),
        ([*RUN, "--at", "noon"], "--at noon"),
        (["run", OUTCOME, "--check", "no-such-program"], "no-such-program"),
    ],
)
def test_invalid_launch_exits_2_with_the_cause(cli, prepare_goal, arguments, expected_text):
    assert expected_text in cli(*arguments, environment=prepare_goal().environment, code=2).stderr
    assert cli.broker.call(control.ListGoals()).goals == []


def test_flags_extend_a_goal_file_and_grants_are_printed(cli, prepare_goal, project):
    (project / "goals").mkdir()
    (project / "goals/my goal.toml").write_text(
        'outcome = "A"\nfolder = ".."\n[done]\nchecks = "true"\n[budget]\ncost = 9\ntime = "1h"\n'
        '[permissions]\nnetwork = ["example.invalid"]\n'
    )
    flags = ["--check", CHECK, "--cost", "4", "--solo", "--detach"]
    result = cli("run", "goals/my goal.toml", *flags, environment=prepare_goal().environment)
    contract = cli.broker.call(control.GetGoal(result.stdout.strip())).contract
    assert (contract.project_directory, contract.done.checks) == (str(project), ["true", CHECK])
    assert (contract.budget.cost, contract.budget.seconds) == (4, 3600)
    assert "example.invalid" in result.stderr


def test_outcome_ending_in_a_toml_name_is_text_and_can_start_later(cli, prepare_goal):
    server = prepare_goal()
    start_time = time.strftime("%H:%M", time.localtime(time.time() + 7200))
    arguments = ["run", "Tidy pyproject.toml", "--check", "true", "--at", start_time, "--detach"]
    goal = cli.run_json(*arguments, environment=server.environment)
    assert (goal["outcome"], goal["state"], goal["reason"]) == ("Tidy pyproject.toml", "waiting", "timer")
    assert time.strftime("%H:%M", time.localtime(goal["start_at"])) == start_time
    assert server.server.requests == []


def test_start_time_is_the_next_occurrence():
    now = datetime(2031, 12, 31, 22, 30)
    assert parse_start_time("23:00", now) == datetime(2031, 12, 31, 23)
    assert parse_start_time("7:05", now) == datetime(2032, 1, 1, 7, 5)
    with raises_error(ErrorCode.INVALID_VALUE, "2031-12-31 22:00"):
        parse_start_time("2031-12-31 22:00", now)


def test_ctrl_c_only_detaches(cli, prepare_goal):
    goal = prepare_goal()
    child = cli.start(*RUN, environment=goal.environment)
    goal.get_model("solo").call_expecting_success("Bash", command="echo under way")
    read_until(child, "under way")
    child.send_signal(signal.SIGINT)
    assert b"Detached" in child.communicate()[0]
    assert child.returncode == 130
    assert "41" in goal.get_model("solo").call_expecting_success("Read", file_path="answer.txt")


def test_watch_survives_a_broker_crash_without_repeating_events(own_broker, cli, launch_goal):
    goal = launch_goal()
    child = cli.start("watch", goal.id, "--json")
    goal.get_model("solo").respond_and_wait(FIX)
    first = child.stdout.readline()
    own_broker.kill()
    goal.get_model("solo").set_default_response([FIX, FINISH, WAIT])
    printed_seqs = [json.loads(line)["seq"] for line in [first, *child.stdout]]
    assert child.wait() == 0
    assert printed_seqs == [event.seq for event in goal.get_events() if event.seq <= printed_seqs[-1]]
    assert goal.get_events("state")[-1].seq in printed_seqs


def test_watch_does_not_restart_a_stopped_broker(own_broker, cli, launch_goal):
    goal = launch_goal()
    child = cli.start("watch", goal.id)
    child.stdout.readline()
    assert "has stopped" in cli("broker", "stop").stdout
    assert b"continues when it next starts" in child.communicate()[1]
    assert not supervisor.is_broker_running()
    assert cli.run_json("broker", "status", code=1)["pid"] is None
    assert cli.run_json("list")[0]["id"] == goal.id
    assert cli.run_json("broker", "status")["pid"] == own_broker.process.pid


def test_demo_needs_no_key_and_says_that_it_is_scripted(cli):
    output = cli("demo", environment={"ANTHROPIC_API_KEY": ""}).stdout
    for expected_text in ("the model is scripted", "There is no terminal to ask", "is done"):
        assert expected_text in output
