"""Goals that use an MCP server or the `[notify]` command."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.recovery.simulated_host import filter_alive
from tests.support.goals import FINISH, FIX
from tests.support.projects import write_files

SERVER_SCRIPT = str(Path(__file__).parents[1] / "tools/sample_mcp_server.py")


@pytest.fixture
def unlisted_server_marker(project, tmp_path):
    """Write .mcp.json, and return the file that its server `unnamed` would create if it were started."""
    server_configs = {
        "sample": {"command": sys.executable, "args": [SERVER_SCRIPT]},
        "unnamed": {"command": "touch", "args": [str(tmp_path / "started")]},
    }
    write_files(project, {".mcp.json": json.dumps({"mcpServers": server_configs})})
    return tmp_path / "started"


def spawn_server_children(model):
    return [
        psutil.Process(int(pid)) for pid in model.call_expecting_success("mcp__sample__spawn_child").split()
    ]


def test_a_goal_uses_only_its_listed_server_subject_to_its_rules(unlisted_server_marker, launch_goal):
    goal = launch_goal(
        permissions={"mcp": ["sample"], "deny": ["mcp__sample__hang"], "ask": ["mcp__sample__add"]}
    )
    solo = goal.get_model("solo")
    assert "mcp__sample__hang" not in solo.request.tools
    assert solo.call_expecting_success("mcp__sample__get_variable", name="ANTHROPIC_API_KEY") == "unset"
    solo.call_expecting_error("mcp__sample__add", a=40, b=2)
    request = goal.wait_for_event("refusal").data["request"]
    solo.send_response(call_tool("Checkpoint", question="May I add?", request=request))
    goal.answer_checkpoint(goal.wait_for_checkpoint())
    assert solo.call_expecting_success("mcp__sample__add", a=40, b=2) == "42"
    assert "fatal error 17" in solo.call_expecting_error("mcp__sample__crash")
    processes = spawn_server_children(solo)
    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    goal.wait_for_state("done")
    assert not filter_alive(processes)
    assert not unlisted_server_marker.exists()


def test_developers_get_mcp_tools_and_the_coordinator_does_not(unlisted_server_marker, launch_goal):
    goal = launch_goal(permissions={"mcp": ["sample"]}, team={"developers": 1})
    coordinator = goal.get_model("coordinator")
    coordinator.call_expecting_success("Assign", title="Add", instructions="Add the numbers.")
    assert "mcp__sample__add" in goal.get_model("t1").request.tools
    assert "mcp__sample__add" not in coordinator.request.tools


def test_a_broker_crash_kills_the_server_and_the_goal_starts_a_new_one(
    own_broker, broker, unlisted_server_marker, launch_goal
):
    solo = launch_goal(permissions={"mcp": ["sample"]}).get_model("solo")
    processes = spawn_server_children(solo)
    broker.kill()
    assert not filter_alive(processes)
    assert solo.call_expecting_success("mcp__sample__add", a=1, b=2) == "3"


def test_the_notify_command_receives_checkpoint_done_and_budget_events(broker, launch_goal, tmp_path):
    os.mkfifo(fifo_path := tmp_path / "events")
    broker.write_config(f'[notify]\ncommand = "cat > {fifo_path}"\n')
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.send_response(call_tool("Checkpoint", question="Is $(touch pwned) fine?"))
    event = json.loads(fifo_path.read_text())
    assert (event["kind"], event["goal"]) == ("checkpoint", goal.id)
    assert "$(touch pwned)" in event["body"]
    goal.answer_checkpoint(goal.wait_for_checkpoint())
    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    assert json.loads(fifo_path.read_text())["kind"] == "done"
    small_budget_goal = launch_goal(budget={"tokens": "100"})
    assert json.loads(fifo_path.read_text())["kind"] == "budget"
    small_budget_goal.send_request(control.Stop)
