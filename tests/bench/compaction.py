"""The pause that a slow summary adds to a session: `python -m tests.bench.compaction`

The model takes 0.1 s for a step and 5 s for a summary. The window is the default, and a step adds 2 KB.
"""

import time
from statistics import median

from lidloop.protocol import control
from tests.bench.harness import TimedServer, format_milliseconds, print_notes, print_table, run_broker
from tests.mock_api.script import emit_text

STEP_COUNT = 420


def respond(request):
    time.sleep(0.1)
    return print_notes(request)


def respond_with_summary(_):
    time.sleep(5)
    return emit_text("The notes have been read so far. " * 50)


def main() -> None:
    with run_broker() as harness, TimedServer(STEP_COUNT, respond, respond_with_summary) as timed_server:
        goal = harness.launch(timed_server.server)
        timed_server.wait_until_finished()
        compactions = harness.call(control.GetEvents(goal, kinds=["compaction"])).events
        seconds, usage = (
            [step.seconds for step in timed_server.single_session_steps],
            timed_server.server.usage,
        )
    assert compactions, "No summary was swapped in"
    rows = [
        ["Summaries swapped in", f"{len(compactions)} in {STEP_COUNT} steps"],
        ["Usual time between a reply and the next request", format_milliseconds(median(seconds))],
        ["Longest pause added to that", format_milliseconds(max(seconds) - median(seconds))],
        ["Largest context", f"{max(step.context for step in timed_server.single_session_steps):,} tokens"],
        ["Prompt tokens read from the mock server's cache", f"{usage.cache_read / usage.prompt:.1%}"],
    ]
    print_table(["Measure", "Figure"], rows)


if __name__ == "__main__":
    main()
