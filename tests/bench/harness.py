"""Benchmark harness: a real broker on a real disk, and a mock API server that records timings."""

import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from lidloop.contract.config import MAX_PARALLEL_GOALS, load_config
from lidloop.contract.goalfile import build_contract
from lidloop.protocol import control
from lidloop.protocol.launch import generate_goal_id
from tests.mock_api.request import MockRequest
from tests.mock_api.script import MockAnswer, MockResponse, ScriptEntry, call_tool, emit_text, resolve_entry
from tests.mock_api.server import MockApiServer
from tests.support.broker import BrokerHarness
from tests.support.isolation import create_isolated_environment
from tests.support.projects import make_project

NOTES = "".join(f"{line:03} A line of notes that a command prints for us.\n" for line in range(40))  # 2 KB
GOAL = {
    "outcome": "Go through the notes",
    "done": {"checks": ["false"]},
    "team": {"developers": 0},
    "budget": {"tokens": "1000M", "cost": "$10000"},
}


class Step(NamedTuple):
    number: int
    seconds: float  # from the end of a reply to the arrival of the next request, the tool included
    context: int


def print_notes(request: MockRequest) -> MockResponse:
    """Request a shell command with 2 KB of output, and assert that the previous one's output arrived."""
    if request.step:
        assert f"step {request.step}\n{NOTES.strip()}" in request.result.text, request.result.text
    return call_tool("Bash", command=f"echo step {request.step + 1}; cat notes.txt")


class TimedServer:
    """A mock API server whose sessions each take `step_count` steps, and then block until it closes."""

    def __init__(
        self,
        step_count: int,
        respond: Callable[[MockRequest], MockAnswer] = print_notes,
        summary: ScriptEntry | None = None,
    ) -> None:
        self.steps: dict[str, list[Step]] = defaultdict(list)
        self.first_requests: dict[str, MockRequest] = {}
        self.last_requests: dict[str, MockRequest] = {}
        self.summary_count = 0
        self.server = MockApiServer(self._respond, record=False)
        self._step_count = step_count
        self._respond_to_step = respond
        self._summary = summary or emit_text("The notes have been read so far. " * 50)
        self._finished = threading.Semaphore(0)
        self._closed = threading.Event()

    def __enter__(self) -> TimedServer:
        self.server.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.server.close()

    def wait_until_finished(self, sessions: int = 1) -> None:
        while sessions:
            previous = list(self.last_requests.values())
            if self._finished.acquire(timeout=30):
                sessions -= 1
            else:
                assert list(self.last_requests.values()) != previous, f"No progress: {self.server.rejections}"
        assert not self.server.rejections, self.server.rejections

    @property
    def single_session_steps(self) -> list[Step]:
        (steps,) = self.steps.values()
        return steps

    def _respond(self, request: MockRequest) -> MockAnswer:
        if request.purpose == "summary":
            self.summary_count += 1
            return resolve_entry(self._summary, request)
        session = request.headers.get("lidloop-session") or request.headers["x-claude-code-session-id"]
        self.first_requests.setdefault(session, request)
        if previous := self.last_requests.get(session):
            self.steps[session].append(
                Step(request.step, request.received_at - previous.answered_at, request.tokens)
            )
        self.last_requests[session] = request
        answer = self._respond_to_step(request)
        if request.step < self._step_count:
            return answer
        self._finished.release()
        self._closed.wait()
        return emit_text("That is all.")


class BenchmarkHarness(BrokerHarness):
    def __init__(self, directory: Path) -> None:
        super().__init__(create_isolated_environment(directory))
        self.directory = directory
        self.project = make_project(directory / "project", {"notes.txt": NOTES})
        self.home.mkdir(mode=0o700, exist_ok=True)
        self.write_config(f"limits.parallel_goals = {MAX_PARALLEL_GOALS}")

    def launch(self, server: MockApiServer, **table) -> str:
        contract = build_contract(GOAL | table, self.project, load_config(self.home / "config.toml"))
        variables = self.environment | {"ANTHROPIC_BASE_URL": server.url}
        return self.call(control.Launch(generate_goal_id(), contract, variables)).id

    def measure_memory(self) -> float:
        """Return the PSS of the supervisor, the broker and the sandboxes together, in MiB."""
        return measure_pss([self.process.parent()])

    def clear(self) -> None:
        """Also lift the limit on parallel goals, so that no session of a benchmark waits in the queue."""
        super().clear()
        self.write_config("limits.parallel_goals = 64")

    def warm_up(self) -> None:
        with TimedServer(2) as timed_server:
            self.launch(timed_server.server)
            timed_server.wait_until_finished()
            self.clear()


@contextmanager
def run_broker(parent_directory: Path = Path("/var/tmp")) -> Iterator[BenchmarkHarness]:
    """Start a broker and warm it up with one goal. Its data is not in /tmp, where fsync may be a no-op."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        harness = BenchmarkHarness(Path(directory))
        try:
            harness.start()
            harness.warm_up()
            yield harness
        finally:
            harness.close()


def measure_pss(roots: Iterable[psutil.Process]) -> float:
    """Return the proportional set size of `roots` and their descendants, in MiB."""
    total = 0
    for root in roots:
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total / 2**20


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"


def print_table(heading: list[str], rows: Iterable[Iterable[object]]) -> None:
    for row in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(f"\n{os.cpu_count()} cores; load average {os.getloadavg()[0]:.1f} at the end.")
