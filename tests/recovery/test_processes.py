"""Starting and stopping the broker, and the cleanup of its processes."""

import hashlib
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from lidloop.host import supervisor
from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.recovery.simulated_host import BLOCKING_COMMAND, filter_alive
from tests.support.goals import SOLVE
from tests.support.polling import TIMEOUT_SECONDS, wait_until


def launch_goal_with_processes(broker, launch_goal, **table):
    """Start a daemon, a background command and a foreground command. Returns the goal and its processes."""
    goal = launch_goal(**table)
    solo = goal.get_model("solo")
    solo.call_expecting_success("Bash", command=f"set -m; ({BLOCKING_COMMAND} >/dev/null 2>&1 &)")
    solo.call_expecting_success("Bash", command=BLOCKING_COMMAND, run_in_background=True)
    solo.send_response(call_tool("Bash", command=f"trap '' TERM HUP; {BLOCKING_COMMAND}; true"))
    broker.wait_for_blocked_commands(3)
    return goal, broker.get_command_processes()


@pytest.mark.parametrize("sandbox", [True, False])
def test_no_process_survives_a_stop_or_a_killed_broker(broker, launch_goal, sandbox):
    permissions = {"sandbox": sandbox, "allow": ["Bash"]}
    goal, processes = launch_goal_with_processes(broker, launch_goal, permissions=permissions)
    goal.send_request(control.Stop)
    assert not filter_alive(processes)

    goal, processes = launch_goal_with_processes(broker, launch_goal, permissions=permissions)
    broker.kill()
    wait_until(lambda: not filter_alive(processes))
    assert "killed these background commands" in goal.get_model("solo").request.latest_user_text


def test_no_process_survives_a_budget_pause(broker, launch_goal):
    goal = launch_goal(budget={"tokens": "30k"})
    solo = goal.get_model("solo")
    solo.call_expecting_success("Bash", command=BLOCKING_COMMAND, run_in_background=True)
    processes = broker.wait_for_blocked_commands() + broker.get_command_processes()
    solo.set_default_response(
        lambda request: call_tool("Note", text=f"Fact {request.step}").with_options(hidden_tokens=4000)
    )
    goal.wait_for_state("paused", "budget")
    assert not filter_alive(processes)


def test_a_killed_supervisor_leaves_no_process_and_the_next_command_starts_another(broker, launch_goal):
    goal, _ = launch_goal_with_processes(broker, launch_goal)
    processes = broker.get_processes()
    broker.supervisor.kill()
    wait_until(lambda: not filter_alive(processes))
    assert goal.id in broker.run_cli("list", environment=goal.environment).stdout
    assert "cut off" in goal.get_model("solo").request.result.text


def test_racing_clients_start_one_broker_that_inherits_nothing_from_them(broker, tmp_path):
    broker.stop()
    (tmp_path / "asyncio.py").write_text("raise SystemExit('a module of the project ran')")
    program = (
        "from lidloop.protocol import client, control; print(flush=True); input();"
        "print(client.Client().call(control.GetStatus()).pid)"
    )
    clients = [
        subprocess.Popen(
            [sys.executable, "-E", "-P", "-c", program],
            cwd=tmp_path,
            env=broker.environment | {"PYTHONPATH": str(tmp_path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for _ in range(4)
    ]
    for client in clients:
        client.stdout.readline()
    for client in clients:
        client.stdin.write(b"\n")
        client.stdin.flush()
    # `communicate` reads each pipe to EOF, so it would time out if the broker had inherited one.
    assert {int(client.communicate(timeout=TIMEOUT_SECONDS)[0]) for client in clients} == {broker.process.pid}
    assert [process.cwd() for process in broker.get_processes()] == ["/", "/"]


def test_broker_run_stays_in_the_foreground_and_rejects_a_second_instance(broker):
    second_run = broker.run_cli("broker", "run")
    assert second_run.returncode == 1 and "already running" in second_run.stderr
    broker.stop()
    with subprocess.Popen(
        [sys.executable, "-m", "lidloop", "broker", "run"], env=broker.environment
    ) as foreground_process:
        wait_until(supervisor.is_broker_running)
        assert broker.process.ppid() == foreground_process.pid
        assert broker.run_cli("broker", "stop").returncode == 0
        assert foreground_process.wait(TIMEOUT_SECONDS) == 0


def test_a_store_from_a_newer_version_is_rejected_and_left_unchanged(broker):
    broker.stop()
    store_path = broker.home / "data/store.db"
    with closing(sqlite3.connect(store_path)) as database:
        database.execute("PRAGMA user_version = 9999")
    original_digest = hashlib.sha256(store_path.read_bytes()).digest()
    result = broker.run_cli("list")
    assert result.returncode != 0 and "newer Lidloop" in result.stderr
    assert not supervisor.is_broker_running()
    assert hashlib.sha256(store_path.read_bytes()).digest() == original_digest


def test_ended_goals_leave_no_process_descriptor_or_workspace(broker, launch_goal):
    def count_descriptors(process: psutil.Process):
        return process.num_fds() - len(process.net_connections("tcp"))

    def run_goal():
        goal = launch_goal(SOLVE)
        directory = goal.wait_for_state("done").data_directory
        wait_until(lambda: not any("answer.txt" in files for _, _, files in os.walk(directory)))
        broker.wait_for_commands_to_exit()
        assert "+42" in str(goal.send_request(control.GetDiff))

    run_goal()
    idle_descriptor_count = count_descriptors(broker.process)
    for _ in range(3):
        run_goal()
    wait_until(lambda: count_descriptors(broker.process) <= idle_descriptor_count)
