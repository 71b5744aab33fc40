"""The cost of the same work under each program's defaults: `python -m tests.bench.cost RELEASED`.

RELEASED is a checkout of 67efc68 with its own .venv. The mock API counts the tokens and expires its
prompt cache on a simulated clock, so the figures do not depend on this machine's speed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lidloop.contract.goalfile import format_goal_file
from lidloop.model.prices import find_model
from tests.bench.cost_workloads import TEST_COMMAND, WORKLOADS, Workload, WorkloadScript, create_project_files
from tests.bench.harness import print_table
from tests.mock_api.request import MockRequest
from tests.mock_api.server import MockApiServer
from tests.optional.programs import (
    OFFLINE_ENVIRONMENT,
    SCRATCH_DIRECTORY,
    get_program_path,
    is_inside_namespaces,
    run_in_namespaces,
)
from tests.recovery.simulated_host import SimulatedHost
from tests.recovery.simulated_time import SimulatedClock
from tests.support.isolation import API_KEY, create_isolated_environment
from tests.support.projects import make_project

OUTCOME = "Raise the limits from 10 to 20"
RUN_TIMEOUT_SECONDS = 600


class Program(NamedTuple):
    """`command` runs in the project, with goal.toml in the parent directory."""

    name: str
    command: list[str]
    environment: dict[str, str]
    advance_clock: Callable[[MockApiServer, int], None] = MockApiServer.advance_clock


class Cost(NamedTuple):
    """Dollars by kind of token. `written` includes input that is not cached."""

    written: float
    read: float
    output: float

    @property
    def input(self) -> float:
        return self.written + self.read

    @property
    def total(self) -> float:
        return self.input + self.output


def run_workload(program: Program, workload: Workload) -> list[MockRequest]:
    """Run `workload` to its end in a new project, with an empty prompt cache, and return the requests."""
    directory = Path(tempfile.mkdtemp(dir=SCRATCH_DIRECTORY))
    fifo = directory / "latch/fifo"
    fifo.parent.mkdir()
    os.mkfifo(fifo)
    files = create_project_files(f"cat {fifo}" if workload.test_seconds else ":")
    project = make_project(directory / "project", files)
    goal = {"outcome": OUTCOME, "folder": str(project), "done": {"checks": [TEST_COMMAND]}}
    (directory / "goal.toml").write_text(
        format_goal_file(goal | {"permissions": {"read": [str(fifo.parent)]}})
    )
    script, log_path = WorkloadScript(workload), directory / "output.log"
    with MockApiServer(script) as server, log_path.open("w") as log:
        environment = program.environment | {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": API_KEY}
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(program.command, cwd=project, env=environment, **streams)
        deadline = time.monotonic() + RUN_TIMEOUT_SECONDS
        while process.poll() is None and not server.rejections and time.monotonic() < deadline:
            if (descriptor := _open_if_read(fifo)) is not None:
                program.advance_clock(server, workload.test_seconds)
                os.close(descriptor)
                time.sleep(1)  # the reader must exit before the FIFO is opened again
            time.sleep(0.05)
        is_complete = process.poll() == 0 and not server.rejections and not script.remaining_steps
        assert is_complete, (program.name, server.rejections, log_path.read_text()[-2000:])
        return server.requests


def _open_if_read(fifo: Path) -> int | None:
    """Return a descriptor for writing if the tests have started, and so have `fifo` open."""
    with suppress(OSError):
        return os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
    return None


def calculate_cost(requests: list[MockRequest]) -> Cost:
    written = read = output = 0.0
    for request in requests:
        usage, tiers = request.usage, find_model(request.body.model).price_tiers
        tier = next(tier for tier in reversed(tiers) if usage.prompt >= tier.min_prompt_tokens)
        written += usage.input * tier.input_rate + usage.cache_write * tier.cache_write_5m_rate
        written += usage.cache_write_1h * tier.cache_write_1h_rate
        read += usage.cache_read * tier.cache_read_rate
        output += usage.output * tier.output_rate
    return Cost(written / 1e6, read / 1e6, output / 1e6)


def list_breakdown_rows(requests: list[MockRequest]) -> list[list[object]]:
    groups = defaultdict(list)
    for request in requests:
        groups[f"{request.session or 'session'} {request.purpose}, {request.body.model}"].append(request)
    return [
        [name, len(group), *(f"${amount:.4f}" for amount in calculate_cost(group))]
        for name, group in groups.items()
    ]


def list_programs(host: SimulatedHost, released_directory: Path) -> list[Program]:
    def create_environment(name: str) -> dict[str, str]:
        return create_isolated_environment(SCRATCH_DIRECTORY / name)

    run_arguments = ["run", "../goal.toml"]
    claude = [get_program_path("claude"), "-p", OUTCOME, "--permission-mode", "dontAsk"]
    claude += ["--allowedTools", "Bash,Read,Write,Edit"]
    return [
        Program(
            "Lidloop",
            [str(Path(sys.executable).with_name("lidloop")), *run_arguments],
            create_environment("current"),  # the host's home, on the real clock
            SimulatedClock(host).advance,
        ),
        Program(
            "67efc68",
            [str(released_directory / ".venv/bin/lidloop"), *run_arguments],
            create_environment("released"),
        ),
        Program("Claude Code", claude, create_environment("claude") | OFFLINE_ENVIRONMENT),
        Program(
            "Claude Code on Sonnet",
            [*claude, "--model", "claude-sonnet-5-6"],
            create_environment("claude") | OFFLINE_ENVIRONMENT,
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released", type=Path)
    released_directory = parser.parse_args().released.resolve()
    if not is_inside_namespaces():
        arguments = ["-m", "tests.bench.cost", str(released_directory)]
        return run_in_namespaces(["claude"], arguments, [released_directory])
    (SCRATCH_DIRECTORY / "current").mkdir()
    host = SimulatedHost(SCRATCH_DIRECTORY / "current").start()
    programs, rows = list_programs(host, released_directory), []
    for workload in WORKLOADS:
        costs = []
        for program in programs:
            requests = run_workload(program, workload)
            costs.append(cost := calculate_cost(requests))
            heading = [f"{workload.title}: {program.name}", "Requests", "Written", "Read", "Output"]
            print_table(heading, list_breakdown_rows(requests))
            sys.stdout.flush()
            amounts = f"${cost.input:.3f}", f"${cost.total:.3f}"
            ratios = f"{costs[0].input / cost.input:.2f}", f"{costs[0].total / cost.total:.2f}"
            rows.append([workload.title, program.name, len(requests), *amounts, *ratios])
    print_table(["Workload", "Program", "Requests", "Input", "Total", "Input ratio", "Total ratio"], rows)
    return 0  # the namespace ends both brokers


if __name__ == "__main__":
    sys.exit(main())
