"""Lidloop and the real Claude Code on the same work: `python -m tests.bench.comparison`.

A session runs 205 shell commands of 2 KB output for a mock server that answers at once, and neither program
compacts. Lidloop has its sandbox and durable writes on; Claude Code has its defaults, which are no sandbox.
Both are started by their command line, Lidloop with its broker up. The runs alternate, after one to warm up.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from lidloop.contract.goalfile import format_goal_file
from tests.bench.harness import GOAL, NOTES, TimedServer, measure_pss, print_table, run_broker
from tests.mock_api.request import MockRequest
from tests.mock_api.script import MockResponse, call_tool
from tests.optional.programs import (
    MODEL,
    OFFLINE_ENVIRONMENT,
    SCRATCH_DIRECTORY,
    get_program_path,
    is_inside_namespaces,
    run_in_namespaces,
)
from tests.support.isolation import create_isolated_environment
from tests.support.projects import make_project

STEP_COUNT = 205
SESSION_COUNT = 8
TOOLS = "Bash,Read,Write,Edit"
FILE_ROUNDS = 20


class StartedProgram(NamedTuple):
    received_at: float
    memory: Callable[[], float]


Program = Callable[[TimedServer, int], AbstractContextManager[StartedProgram]]


@contextmanager
def start_lidloop(timed_server: TimedServer, sessions: int) -> Iterator[StartedProgram]:
    with run_broker(SCRATCH_DIRECTORY) as harness:
        file = harness.directory / "goal.toml"
        file.write_text(
            format_goal_file(GOAL | {"folder": str(harness.project), "compaction": {"window": "1M"}})
        )
        command = [Path(sys.executable).with_name("lidloop"), "run", file, "--detach"]
        environment = harness.environment | {"ANTHROPIC_BASE_URL": timed_server.server.url}
        at = time.monotonic()
        with _start_processes([command] * sessions, harness.project, environment):
            yield StartedProgram(at, harness.measure_memory)


@contextmanager
def start_claude_code(timed_server: TimedServer, sessions: int) -> Iterator[StartedProgram]:
    options = ["--model", MODEL, "--permission-mode", "dontAsk", "--allowedTools", TOOLS]
    options += ["--output-format", "stream-json", "--verbose"]
    # The tasks differ so that the mock server can tell the sessions apart, and reads each message only once.
    commands = [
        [get_program_path("claude"), "-p", f"{GOAL['outcome']}, {n}", *options] for n in range(sessions)
    ]
    with tempfile.TemporaryDirectory(dir=SCRATCH_DIRECTORY) as directory:
        project = make_project(Path(directory, "project"), {"notes.txt": NOTES})
        # One home for all runs, so that its first-run work falls in the warm-up.
        environment = (
            create_isolated_environment(SCRATCH_DIRECTORY / "claude")
            | OFFLINE_ENVIRONMENT
            | {"ANTHROPIC_BASE_URL": timed_server.server.url}
        )
        at = time.monotonic()
        with _start_processes(commands, project, environment) as processes:
            yield StartedProgram(at, lambda: measure_pss(processes))


@contextmanager
def _start_processes(
    commands: list[list], directory: Path, environment: dict[str, str]
) -> Iterator[list[psutil.Popen]]:
    with tempfile.TemporaryFile("w+") as stderr_file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": stderr_file}
        processes = [psutil.Popen(command, cwd=directory, env=environment, **streams) for command in commands]
        try:
            yield processes
        except AssertionError as error:
            stderr_file.seek(0)
            error.add_note(stderr_file.read())
            raise
        finally:
            for process in processes:
                process.kill()
                process.wait()


def measure_single_session(run: Program) -> dict[str, float]:
    with TimedServer(STEP_COUNT) as timed_server, run(timed_server, 1) as started:
        timed_server.wait_until_finished()
        _assert_all_steps_ran(timed_server)
        (first,) = timed_server.first_requests.values()
        return {
            "start": (first.received_at - started.received_at) * 1000,
            "step 10": median(step.seconds for step in timed_server.single_session_steps[7:12]) * 1000,
            "step 200": median(step.seconds for step in timed_server.single_session_steps[197:202]) * 1000,
            "prompt": _get_prompt_size(first),
        }


def measure_file_tools(run: Program) -> dict[str, float]:
    """Each round writes a new file of 2 KB, reads it, and edits it."""

    def respond(request: MockRequest) -> MockResponse:
        assert not (request.step and request.result.is_error), request.result.text
        path = f"file{request.step // 3}.txt"
        return [
            call_tool("Write", file_path=path, content=NOTES),
            call_tool("Read", file_path=path, offset=2),
            call_tool("Edit", file_path=path, old_string="007 A line", new_string="007 The line"),
        ][request.step % 3]

    with TimedServer(3 * FILE_ROUNDS, respond) as timed_server, run(timed_server, 1):
        timed_server.wait_until_finished()
        return {
            tool: median(step.seconds for step in timed_server.single_session_steps[index::3]) * 1000
            for index, tool in enumerate(("Write", "Read", "Edit"))
        }


def measure_concurrent_sessions(run: Program) -> dict[str, float]:
    with TimedServer(STEP_COUNT) as timed_server, run(timed_server, SESSION_COUNT) as started:
        before = time.process_time()
        timed_server.wait_until_finished(SESSION_COUNT)
        _assert_all_steps_ran(timed_server)
        return {
            "wall": max(request.received_at for request in timed_server.last_requests.values())
            - started.received_at,
            "server": time.process_time() - before,
            "memory": started.memory(),
        }


def measure_developer_prompt() -> float:
    def assign(request: MockRequest) -> MockResponse:
        first = (request.session, request.step) == ("coordinator", 0)
        return (
            call_tool("Assign", title="Read", instructions="Read the notes.")
            if first
            else call_tool("ListAgents")
        )

    with run_broker(SCRATCH_DIRECTORY) as harness, TimedServer(1, assign) as timed_server:
        goal = harness.launch(timed_server.server, team={"developers": 1})
        timed_server.wait_until_finished(2)
        return _get_prompt_size(timed_server.first_requests[f"{goal}/t1"])


def _get_prompt_size(request: MockRequest) -> float:
    return (len(request.body.system) + len(request.body.tools)) / 1000


def _assert_all_steps_ran(timed_server: TimedServer) -> None:
    assert not timed_server.summary_count
    assert all(
        len(request.get_tool_calls("Bash")) == STEP_COUNT for request in timed_server.last_requests.values()
    )


ROWS = {
    "start": ("Start to first request", "ms", "1"),
    "step 10": ("Step 10 (median of 8 to 12)", "ms", "0.33"),
    "step 200": ("Step 200 (median of 198 to 202)", "ms", "0.33"),
    "Read": ("A step that reads a file", "ms", "0.33"),
    "Write": ("A step that writes one", "ms", "0.33"),
    "Edit": ("A step that edits one", "ms", "0.33"),
    "wall": (f"{SESSION_COUNT} sessions, wall time", "s", "0.33"),
    "memory": (f"{SESSION_COUNT} sessions, PSS at their last step", "MiB", "0.5"),
    "prompt": ("System prompt and tools of a developer", "KB", "0.33"),
    "server": (f"The mock server's own CPU time in the {SESSION_COUNT} sessions", "s", ""),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    if not is_inside_namespaces():
        return run_in_namespaces(["claude"], ["-m", "tests.bench.comparison", *sys.argv[1:]])
    results: dict[Program, list[dict[str, float]]] = {start_lidloop: [], start_claude_code: []}
    for run in results:
        with TimedServer(2) as timed_server, run(timed_server, 1):
            timed_server.wait_until_finished()
    for _ in range(runs):
        for run, figures in results.items():
            figures.append(
                measure_single_session(run) | measure_file_tools(run) | measure_concurrent_sessions(run)
            )
        results[start_lidloop][-1]["prompt"] = measure_developer_prompt()
    rows = []
    for key, (title, unit, target) in ROWS.items():
        lidloop_values, claude_values = ([sample[key] for sample in figures] for figures in results.values())
        cells = (
            f"{median(values):.1f} {unit} ({min(values):.1f} to {max(values):.1f})"
            for values in (lidloop_values, claude_values)
        )
        rows.append(
            [title, *cells, f"{median(lidloop_values) / median(claude_values):.2f}" if target else "", target]
        )
    version = subprocess.check_output([get_program_path("claude"), "--version"], text=True).split()[0]
    print_table([f"Median and range of {runs}", "Lidloop", f"Claude Code {version}", "Ratio", "Target"], rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
