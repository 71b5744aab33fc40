"""Recovery time after a suspend and after a crash, and CPU use while idle.

Run it as `python -m tests.bench.recovery`. It needs Linux.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from lidloop.host.dbus import LOGIND
from lidloop.host.supervisor_process import STABLE_UPTIME_SECONDS
from lidloop.protocol import control
from tests.bench.harness import format_milliseconds, measure_pss, print_table
from tests.host.private_bus import PrivateBus
from tests.mock_api.script import call_tool, emit_text
from tests.recovery.simulated_host import SECONDS_PER_HOUR, SimulatedHost
from tests.support.goals import GoalHarness
from tests.support.projects import make_project

RUN_COUNT = 7
IDLE_SECONDS = 30


def measure_wake_latency(
    goal: GoalHarness, host: SimulatedHost, bus: PrivateBus | None, pause: float
) -> float:
    solo = goal.get_model("solo")
    solo.respond_once(emit_text("Let me see.").with_options(stream_fault="silent"))
    time.sleep(pause)
    if bus:
        bus.emit_prepare_for_sleep(True)
    wake_time = host.suspend(8 * SECONDS_PER_HOUR)
    if bus:
        bus.emit_prepare_for_sleep(False)
    return solo.request.received_at - wake_time


def measure_restart_latency(goal: GoalHarness, host: SimulatedHost) -> float:
    solo = goal.get_model("solo")
    time.sleep(STABLE_UPTIME_SECONDS)  # or the supervisor would detect a crash loop
    dropped, kill_time = solo.request, time.monotonic()
    host.kill()
    return solo.wait_for_request_after(dropped).received_at - kill_time


def measure_idle_cpu(host: SimulatedHost) -> str:
    def get_cpu_seconds() -> float:
        # cpu_times counts whole ticks of 10 ms, which is most of what there is to measure.
        files = [
            file for process in processes for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        ]
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    time.sleep(3)
    processes = host.get_processes()
    before = get_cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return f"{(get_cpu_seconds() - before) / IDLE_SECONDS:.3%} of a core"


def format_durations(times: list[float]) -> str:
    return f"median {format_milliseconds(statistics.median(times))}, worst {format_milliseconds(max(times))}"


def measure_recovery(goal: GoalHarness, host: SimulatedHost, bus: PrivateBus):
    # The pauses spread the wakes over the period at which the clocks are compared.
    pauses = [0.5 + 0.5 * n / RUN_COUNT for n in range(RUN_COUNT)]
    for name, signals in (("logind", bus), ("the clocks alone", None)):
        times = [measure_wake_latency(goal, host, signals, pause) for pause in pauses]
        yield f"Wake to the resent request, by {name}", format_durations(times)
    yield (
        "kill -9 to the next request",
        format_durations([measure_restart_latency(goal, host) for _ in range(RUN_COUNT)]),
    )
    goal.get_model("solo").send_response(call_tool("Wait", seconds=SECONDS_PER_HOUR))
    goal.wait_for_state("waiting")
    yield "A goal that waits on a timer", measure_idle_cpu(host)
    goal.send_request(control.Stop)
    yield "No active goal", measure_idle_cpu(host)
    yield (
        "The supervisor's memory",
        f"{measure_pss([host.supervisor]) - measure_pss([host.process]):.1f} MiB",
    )


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, PrivateBus(Path(name)) as bus:
        bus.start_mock(LOGIND, "logind")
        host = SimulatedHost(Path(name), **bus.environment)
        goal = GoalHarness(host, make_project(Path(name, "project")), {})
        try:
            host.start()
            print_table(["Measure", "Result"], list(measure_recovery(goal.launch(), host, bus)))
        finally:
            host.close()
            goal.close()


if __name__ == "__main__":
    main()
