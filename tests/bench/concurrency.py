"""64 sessions at once: `python -m tests.bench.concurrency`

Each is a solo goal with a sandbox of its own. Memory is read once each has taken 50 steps. Then
`lidloop list` and `lidloop stop` run as whole processes: while the model takes a second for each reply, and
while it takes none.
"""

import random
import threading
import time
from statistics import median

from tests.bench.harness import TimedServer, format_milliseconds, print_notes, print_table, run_broker

SESSION_COUNT = 64
STEP_COUNT = 50
RUN_COUNT = 5


def time_calls(function, arguments) -> str:
    seconds = []
    for argument in arguments:
        start_time = time.monotonic()
        function(argument)
        seconds.append(time.monotonic() - start_time)
    return f"{format_milliseconds(median(seconds))} (at most {format_milliseconds(max(seconds))})"


def main() -> None:
    arrived, resume_event, no_delay_event = threading.Semaphore(0), threading.Event(), threading.Event()

    def respond(request):
        if request.step == STEP_COUNT:
            arrived.release()
            resume_event.wait()
        if request.step >= STEP_COUNT and not no_delay_event.is_set():
            no_delay_event.wait(random.uniform(0.5, 1.5))
        return print_notes(request)

    def launch_goals(count: int) -> list[str]:
        goals = [harness.launch(timed_server.server) for _ in range(count)]
        assert all(arrived.acquire(timeout=300) for _ in goals), timed_server.server.rejections
        return goals

    def run_cli(*arguments: str) -> None:
        harness.run_cli(*arguments).check_returncode()

    with run_broker() as harness, TimedServer(10**6, respond) as timed_server:
        goals = launch_goals(1)
        single_session_pss = harness.measure_memory()
        goals += launch_goals(SESSION_COUNT - 1)
        total_pss = harness.measure_memory()
        resume_event.set()
        rows = [
            ["PSS with one session", f"{single_session_pss:.1f} MiB"],
            [f"PSS with {SESSION_COUNT}", f"{total_pss:.1f} MiB"],
            ["Each beyond the first", f"{(total_pss - single_session_pss) / (SESSION_COUNT - 1):.2f} MiB"],
        ]
        for model_delay in ("a second a reply", "no delay"):
            rows += [
                [f"`lidloop list`, {model_delay}", time_calls(lambda _: run_cli("list"), range(RUN_COUNT))],
                [
                    f"`lidloop stop`, {model_delay}",
                    time_calls(lambda _: run_cli("stop", goals.pop()), range(RUN_COUNT)),
                ],
            ]
            no_delay_event.set()
    print_table(["Measure", "Figure"], rows)


if __name__ == "__main__":
    main()
