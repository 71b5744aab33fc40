"""Step time and memory of a long session: `python -m tests.bench.loop [--steps N]`

One session with the default window, so it compacts as it goes. A step's time depends on its context, so each
row compares like with like: of the latest 200 steps, those with a small context, and those with a large one.
"""

import argparse
from statistics import median

from tests.bench.harness import Step, TimedServer, format_milliseconds, print_notes, print_table, run_broker

SMALL_CONTEXT, LARGE_CONTEXT = range(25_000), range(70_000, 90_000)


def format_recent_median(steps: list[Step], sizes: range) -> str:
    durations = [step.seconds for step in steps[-200:] if step.context in sizes]
    return format_milliseconds(median(durations)) if durations else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    step_count = parser.parse_args().steps
    sample_steps = [*(step for step in (10, 200, 2000) if step < step_count), step_count]
    memory = {}

    def respond(request):
        if request.step in sample_steps:
            memory[request.step] = harness.measure_memory()
        return print_notes(request)

    with run_broker() as harness, TimedServer(step_count, respond) as timed_server:
        harness.launch(timed_server.server)
        timed_server.wait_until_finished()
        steps, usage = timed_server.single_session_steps, timed_server.server.usage
    rows = [
        [
            n,
            format_recent_median(steps[:n], SMALL_CONTEXT),
            format_recent_median(steps[:n], LARGE_CONTEXT),
            f"{memory[n]:.1f} MiB",
        ]
        for n in sample_steps
    ]
    print_table(["By step", "Step, under 25k tokens", "Step, 70k to 90k tokens", "PSS"], rows)
    slowest = format_milliseconds(max(step.seconds for step in steps))
    print(f"{timed_server.summary_count} summaries. The slowest step took {slowest}.")
    print(
        f"{usage.cache_read / usage.prompt:.1%} of all prompt tokens were read from the mock server's cache."
    )


if __name__ == "__main__":
    main()
