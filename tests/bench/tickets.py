"""Queueing 100 tickets on one commit: `python -m tests.bench.tickets`

The time of one `lidloop run tickets/*.md --detach`, less the time of the check. The first goals start
meanwhile, and their sessions wait for the model.
"""

import time
from statistics import median

from lidloop.protocol import control
from tests.bench.harness import BenchmarkHarness, TimedServer, print_table, run_broker
from tests.support.projects import make_project, write_files

TICKET_COUNT = 100
FILE_COUNT = 2000
CHECK_SECONDS = 2
CHECK = f"sleep {CHECK_SECONDS}; false"
RUN_COUNT = 3


def measure_queueing(harness: BenchmarkHarness, run_number: int) -> tuple[float, int]:
    """Return the seconds beyond the check, and the number of times that the check ran."""
    files = {f"src/{number // 100}/{number}.txt": f"Line {number}\n" * 100 for number in range(FILE_COUNT)}
    project = make_project(harness.directory / f"project-{run_number}", files)
    tickets = {
        f"{number}.md": f"# Ticket {number}\n\n" + "A detail.\n" * 100 for number in range(TICKET_COUNT)
    }
    write_files(harness.directory / "tickets", tickets)
    paths = [harness.directory / "tickets" / name for name in tickets]
    harness.write_config("")  # the default capacity
    seq = harness.call(control.ListGoals()).seq
    with TimedServer(0) as timed_server:
        environment = {"ANTHROPIC_BASE_URL": timed_server.server.url}
        start_time = time.monotonic()
        result = harness.run_cli(
            "run", *paths, "--check", CHECK, "--detach", cwd=project, environment=environment
        )
        seconds = time.monotonic() - start_time - CHECK_SECONDS
        assert len(result.stdout.split()) == TICKET_COUNT, result.stderr
        goals = harness.call(control.ListGoals()).goals
        timed_server.wait_until_finished(sum(goal.queue_position is None for goal in goals))
        events = harness.call(control.GetEvents(after=seq, kinds=["preflight"])).events
        harness.clear()
    return seconds, sum(event.text == f"Running {CHECK}" for event in events)


def main() -> None:
    with run_broker() as harness:
        durations, check_counts = zip(
            *(measure_queueing(harness, number) for number in range(RUN_COUNT)), strict=True
        )
    figure = f"{median(durations):.2f} s ({min(durations):.2f} to {max(durations):.2f})"
    print_table(
        ["Measure", f"Median and range of {RUN_COUNT}", "Target"],
        [
            [f"Queueing {TICKET_COUNT} tickets, beyond the baseline", figure, "5 s"],
            ["Runs of the baseline", max(check_counts), 1],
        ],
    )


if __name__ == "__main__":
    main()
