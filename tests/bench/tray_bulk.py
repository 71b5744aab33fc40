"""Large inputs in the tray app's real window: `python -m tests.bench.tray_bulk`

This module creates the goals on a real broker, and runs each of `tray_scenarios` in a new process.
The million events and the 1,000 past goals are copies of a real goal's records, inserted with SQL.
"""

import json
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing

from tests.bench.harness import BenchmarkHarness, TimedServer, print_notes, print_table, run_broker
from tests.desktop.virtual_desktop import VirtualDesktop
from tests.mock_api.script import call_tool, emit_text
from tests.support.goals import FINISH, SOLVE, WAIT, GoalHarness
from tests.support.projects import FILES, make_project

EVENT_COUNT = 1_000_000
PAST_GOAL_COUNT = 1000
CONCURRENCY = 64
LONG_RESPONSE_COUNT = 20
CHANGE_COMMANDS = {
    "5,000 changed files": "seq -f 'Line %.0f of a wide change' 25000 | split -l 5 -a 3 - part",
    "A million lines in one file": "seq -f 'Line %.0f' 1000000 > partaaa",
}
LARGE_LIMITS = {"budget": {"tokens": "1000M", "cost": "$10000"}, "compaction": {"window": "1M"}}

type Rows = Iterator[list[str]]


def run_scenario(desktop: VirtualDesktop, title: str, scenario: str, goal_id: str = "") -> Rows:
    command = [sys.executable, "-m", "tests.bench.tray_scenarios", scenario, goal_id]
    output = subprocess.run(command, env=desktop.environment, stdout=subprocess.PIPE, check=True).stdout
    return ([title, *json.loads(line)] for line in output.splitlines())


def measure_large_changes(harness: BenchmarkHarness, desktop: VirtualDesktop) -> Rows:
    for number, (title, command) in enumerate(CHANGE_COMMANDS.items()):
        project = make_project(harness.directory / f"changed-{number}", {"notes.txt": ""})
        with closing(
            GoalHarness(harness, project, {"solo": [call_tool("Bash", command=command), FINISH, WAIT]})
        ) as goal:
            team = {"developers": 0, "checkpoints": ["finish"]}
            goal.launch(done={"checks": ["test -f partaaa"]}, team=team, **LARGE_LIMITS).wait_for_checkpoint()
            yield from run_scenario(desktop, title, "changes", goal.id)
            assert (project / "partaaa").exists()


def measure_long_turns(harness: BenchmarkHarness, desktop: VirtualDesktop) -> Rows:
    with closing(GoalHarness(harness, harness.project, {}).launch(**LARGE_LIMITS)) as goal:
        for number in range(LONG_RESPONSE_COUNT):
            goal.get_model("solo").respond_and_wait(
                emit_text("word " * 10_000) + call_tool("Bash", command=f"seq {number} 100000")
            )
        goal.get_model("solo").call_expecting_success("Bash", command="yes | head -c 100M; echo the end")
        title = f"{LONG_RESPONSE_COUNT} responses of 10,000 words, then 100 MB of output"
        yield from run_scenario(desktop, title, "transcript", goal.id)
        harness.clear()


def measure_large_team(harness: BenchmarkHarness, desktop: VirtualDesktop) -> Rows:
    developer_script = [call_tool("SendMessage", to="coordinator", message="I have started."), WAIT]
    with closing(
        GoalHarness(harness, harness.project, {"t*": developer_script}).launch(
            team={"developers": CONCURRENCY}, **LARGE_LIMITS
        )
    ) as goal:
        for number in range(CONCURRENCY):
            goal.get_model("coordinator").call_expecting_success(
                "Assign", title=f"Part {number}", instructions="Work"
            )
        goal.wait_for_idle_sessions(*(f"t{number + 1}" for number in range(CONCURRENCY)))
        yield from run_scenario(desktop, f"A team of {CONCURRENCY}", "team", goal.id)
        harness.clear()


def measure_many_goals(harness: BenchmarkHarness, desktop: VirtualDesktop) -> Rows:
    with TimedServer(10**6, lambda request: time.sleep(1) or print_notes(request)) as timed_server:
        for _ in range(CONCURRENCY):
            harness.launch(timed_server.server)
        yield from run_scenario(desktop, f"{CONCURRENCY} working goals", "goal_list")
        assert len(timed_server.steps) == CONCURRENCY
        harness.clear()


def measure_long_history(harness: BenchmarkHarness, desktop: VirtualDesktop) -> Rows:
    with closing(
        GoalHarness(harness, make_project(harness.directory / "solved", FILES), SOLVE).launch()
    ) as goal:
        goal.wait_for_state("done")
    harness.stop()
    with closing(sqlite3.connect(harness.home / "data/store.db")) as db, db:
        db.executemany(
            "INSERT INTO records SELECT kind, :new, replace(id, :old, :new), state, replace(body, :old, :new)"
            " FROM records WHERE goal = :old",
            [{"old": goal.id, "new": f"{number:08x}"} for number in range(PAST_GOAL_COUNT)],
        )
        from_clause = "FROM events WHERE goal = ?"
        while (
            missing_count := EVENT_COUNT
            - db.execute(f"SELECT count(*) {from_clause}", [goal.id]).fetchone()[0]
        ):
            statement = (
                f"INSERT INTO events SELECT NULL, at, goal, session, kind, text, data {from_clause} LIMIT ?"
            )
            db.execute(statement, [goal.id, missing_count])
    harness.start()
    yield from run_scenario(desktop, f"{PAST_GOAL_COUNT:,} past goals", "goal_list")
    yield from run_scenario(desktop, f"{EVENT_COUNT:,} events", "event_log", goal.id)


def main() -> None:
    cases = (
        measure_large_changes,
        measure_long_turns,
        measure_large_team,
        measure_many_goals,
        measure_long_history,
    )
    with run_broker() as harness, VirtualDesktop(harness.environment) as desktop:
        desktop.start_xembed_tray()
        rows = [row for case in cases for row in case(harness, desktop)]
    print_table(["Input", "Step", "Time", "Longest freeze", "Peak RSS so far", "RSS after"], rows)


if __name__ == "__main__":
    main()
