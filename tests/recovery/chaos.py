"""Team goals under random faults: `python -m tests.recovery.chaos [FAULT_COUNT [SEED]]`.

The seed determines the faults and their order. Their timing also depends on the machine.
"""

import random
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from pathlib import Path

from lidloop.protocol import control
from lidloop_resources import render_prompt
from tests.mock_api.script import (
    MockHttpError,
    MockOutage,
    MockResponse,
    call_tool,
    emit_text,
    report_verdicts,
    resolve_entry,
)
from tests.recovery.simulated_host import SECONDS_PER_HOUR, SimulatedHost, filter_alive
from tests.support.goals import FINISH, WAIT, GoalHarness
from tests.support.polling import wait_until
from tests.support.projects import make_project

TASKS = ("t1", "t2", "t3")
ROUND_COUNT = 9
TOKEN_BUDGET = 150_000  # small enough that a goal reaches it; each extension adds the same amount
SHORT_IDLE_TIMEOUT = {"LIDLOOP_STREAM_IDLE_TIMEOUT": "0.5"}

API_FAULTS = {
    "429": lambda response: MockHttpError(429, retry_after=0.2),
    "529": lambda response: MockHttpError(529),
    "refused connection": lambda response: MockOutage("cut"),
    "cut stream": lambda response: response.with_options(stream_fault="cut", events_before_fault=-1),
    "529 in a stream": lambda response: response.with_options(stream_fault="error", events_before_fault=2),
    "silent stream": lambda response: response.with_options(stream_fault="silent", events_before_fault=-1),
}
FAULT_WEIGHTS = {
    "kill -9": 4,
    "power loss": 1,
    "suspend": 4,
    **dict.fromkeys(API_FAULTS, 2),
    "silent stream": 1,
}


def respond_as_coordinator(request) -> MockResponse:
    """Choose the next call from the request's context alone, as a model does."""

    def get_successful_calls(tool):
        return [
            tool_use.input.get("task")
            for tool_use, result in request.get_tool_calls(tool)
            if not result.is_error
        ]

    if (assigned_count := len(get_successful_calls("Assign"))) < len(TASKS):
        return call_tool(
            "Assign",
            title=f"Part {assigned_count}",
            instructions="Do your part",
            paths=[f"{TASKS[assigned_count]}.*"],
        )
    for task in TASKS:
        if f"{task} is handed over" in request and task not in get_successful_calls("Verify"):
            return call_tool("Verify", task=task)
        if render_prompt("gate.resolve_now", task=task) in request and task not in get_successful_calls(
            "Resolve"
        ):
            return call_tool("Resolve", task=task, verdict="accept", reason="It passes")
    return FINISH if len(get_successful_calls("Resolve")) == len(TASKS) else WAIT


def call_marker_command(task: str, label: object) -> MockResponse:
    """A command that records each of its runs, and prints enough output to trigger compaction."""
    return call_tool("Bash", command=f"echo {label} >> {task}.ran; sleep 0.03; echo marked {label}; seq 1900")


def build_developer_script(task: str) -> list[MockResponse]:
    rounds = [
        call_marker_command(task, index)
        + call_tool("SendMessage", to="coordinator", message=f"[{task} note {index}]")
        for index in range(ROUND_COUNT)
    ]
    return [*rounds, call_tool("Agent", description="Help", prompt="Make your mark")]


class Trial:
    """One team goal, and the commands and messages that its sessions saw succeed."""

    def __init__(self, host: SimulatedHost, project: Path, faults: deque) -> None:
        self.host = host
        self._faults = faults
        self._lock = threading.Lock()
        self._acknowledged_markers: set[tuple[str, str]] = set()
        self._acknowledged_messages: set[str] = set()
        self.goal = GoalHarness(host, project, {"*": self._respond, "verifier-*": self._respond})
        host.environment |= self.goal.environment  # after a power loss, the key comes from here
        checks = [f"grep -x done {task}.txt" for task in TASKS]
        self.goal.launch(
            team={"developers": 3},
            done={"checks": checks},
            budget={"tokens": TOKEN_BUDGET, "cost": "$1000"},
            compaction={"window": "24k"},
        )
        self.extension_count = 0

    def poll_done(self) -> bool:
        goal = self.goal.get_detail()
        if (goal.state, goal.reason) == ("paused", "budget"):
            self._assert_within_budget()
            self.goal.send_request(control.Extend, tokens=TOKEN_BUDGET)
            self.extension_count += 1
        else:
            assert goal.state in ("running", "waiting", "done"), f"{goal.state}: {goal.detail}"
        return goal.state == "done"

    def assert_result(self) -> None:
        self._assert_within_budget()
        assert self.goal.server.rejections == []
        for task in TASKS:
            assert self.goal.read_result_file(f"{task}.txt") == "done\n"
            run_counts = Counter(self.goal.read_result_file(f"{task}.ran").split())
            assert max(run_counts.values()) == 1, f"A command of {task} ran twice: {run_counts}"
            assert {
                label for marker_task, label in self._acknowledged_markers if marker_task == task
            } <= run_counts.keys(), "Work was lost"
        coordinator_text = [
            request for request in self.goal.server.requests if request.session == "coordinator"
        ][-1].text
        for note in (f"[{task} note {index}]" for task in TASKS for index in range(ROUND_COUNT)):
            assert coordinator_text.count(note) == (note in self._acknowledged_messages), (
                f"{note} was delivered {coordinator_text.count(note)} times"
            )
        self.host.wait_for_commands_to_exit()

    def _assert_within_budget(self) -> None:
        """Check both the broker's accounting and the mock server's."""
        billed_usage, goal = self.goal.server.usage, self.goal.get_detail()
        assert max(billed_usage.tokens, goal.spent.tokens) <= goal.budget.tokens

    def _respond(self, request):
        response = resolve_entry(self._get_script_entry(request), request)
        with self._lock:
            return API_FAULTS[self._faults.popleft()](response) if self._faults else response

    def _get_script_entry(self, request):
        if request.purpose == "summary":
            return emit_text("The work goes on.")
        if request.session == "coordinator":
            return respond_as_coordinator
        if request.session.startswith("verifier"):
            return report_verdicts
        task = request.session.partition(".")[0]
        for tool_use, result in request.get_tool_calls("Bash"):
            if not result.is_error:
                self._acknowledged_markers.add((task, tool_use.input["command"].split()[1]))
        self._acknowledged_messages |= {
            tool_use.input["message"]
            for tool_use, result in request.get_tool_calls("SendMessage")
            if not result.is_error
        }
        if task != request.session:
            return [call_marker_command(task, "helper"), emit_text("I made my mark.")]
        if request.step < len(steps := build_developer_script(task)):
            return steps
        if any(not result.is_error for _, result in request.get_tool_calls("Write")):
            return emit_text("My part is done.")
        return call_tool("Write", file_path=f"{task}.txt", content="done\n")


class ChaosRunner:
    """Runs trials until it has injected the requested number of faults."""

    def __init__(self, host: SimulatedHost, project: Path, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._host = host
        self._project = project
        self._random = random.Random(seed)
        self._api_faults: deque[str] = deque()
        self._consecutive_kill_count = 0

    def run(self, fault_count: int) -> None:
        planned_faults = deque(
            self._random.choices([*FAULT_WEIGHTS], [*FAULT_WEIGHTS.values()], k=fault_count)
        )
        while planned_faults or self._api_faults:
            trial = Trial(self._host, self._project, self._api_faults)
            try:
                while planned_faults and self._wait_for_random_progress(trial):
                    self._inject_fault(planned_faults.popleft())
                wait_until(trial.poll_done)
                trial.assert_result()
            except BaseException:
                print(trial.goal.format_recent_events(), self._host.read_new_log(), sep="\n")
                raise
            finally:
                trial.goal.close()
            self.counts["goals done"] += 1
            self.counts["summaries"] += len(trial.goal.get_events("compaction"))
            self.counts["budget pauses"] += trial.extension_count
        assert "Traceback" not in (log := self._host.read_new_log()), log

    def _wait_for_random_progress(self, trial: Trial) -> bool:
        """Wait for 0 to 4 requests plus a random delay. Returns False if the goal is done."""
        requests = trial.goal.server.requests
        target_request_count = len(requests) + self._random.randint(0, 4)
        wait_until(
            lambda: trial.poll_done() or (len(requests) >= target_request_count and not self._api_faults)
        )
        time.sleep(self._random.expovariate(1 / 0.05))
        return not trial.poll_done()

    def _inject_fault(self, fault: str) -> None:
        host = self._host
        if fault == "kill -9" and self._consecutive_kill_count == 3:
            fault = "power loss"  # a fourth consecutive crash would only wait for the supervisor's back-off
        self.counts[fault] += 1
        if fault == "suspend":
            host.suspend(self._random.choice([5, 90, 8 * SECONDS_PER_HOUR]))
        elif fault == "kill -9":
            self._consecutive_kill_count += 1
            processes = host.get_processes()[1:]
            host.kill()
            assert not filter_alive(processes)
        elif fault == "power loss":
            self._consecutive_kill_count = 0
            host.simulate_power_loss()
            host.start()
        else:
            self._api_faults.append(fault)


def main(fault_count: int = 1000, seed: int = 1) -> None:
    with tempfile.TemporaryDirectory() as directory:
        host = SimulatedHost(Path(directory), **SHORT_IDLE_TIMEOUT)
        runner, started_at = (
            ChaosRunner(host, make_project(Path(directory, "project")), seed),
            time.monotonic(),
        )
        try:
            host.start()
            runner.run(fault_count)
        finally:
            host.close()
            print(f"Seed {seed}, {time.monotonic() - started_at:.0f} s:", dict(runner.counts.most_common()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
