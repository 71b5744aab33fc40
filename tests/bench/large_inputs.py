"""Large replies, files, trees and outputs: `python -m tests.bench.large_inputs`

Each row is one step of one session, repeated three times, with the broker's CPU time and growth in memory.
"""

import re
import time
from pathlib import Path
from statistics import median

import psutil

from tests.bench.harness import NOTES, format_milliseconds, print_table, run_broker
from tests.mock_api.script import MockResponse, call_tool, emit_text
from tests.mock_api.server import MockApiServer
from tests.support.mock_models import MockModel, MockModelRegistry
from tests.support.projects import write_files

RUN_COUNT = 3
FILES = {f"tree/{n // 200}/{n}.txt": NOTES for n in range(20_000)}
FILES |= {"tree/99/last.txt": "a needle\n", "big.txt": NOTES * 25_000 + "the last line\n"}
LONG_RESPONSE = (emit_text("word " * 7000) + call_tool("Bash", command="echo heard")).with_options(
    seconds_per_token=0.0002
)

# The response, and text that its tool result must contain.
CASES = {
    "A reply of 10,000 tokens, one by one": (LONG_RESPONSE, "heard"),
    "Read the start of 50 MB": (call_tool("Read", file_path="big.txt"), "A line of notes"),
    "Read the end of 50 MB": (call_tool("Read", file_path="big.txt", offset=999_990), "the last line"),
    "Grep 20,000 files for one match": (call_tool("Grep", pattern="needle", path="tree"), "last.txt"),
    "Grep 20,000 files that all match": (call_tool("Grep", pattern="notes", path="tree"), "tree/"),
    "A command that prints 100 MB": (
        call_tool("Bash", command="yes | head -c 100M; echo the end"),
        "the end",
    ),
}


def get_peak_rss(broker: psutil.Process) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{broker.pid}/status").read_text())[1]) / 1024


def measure_step(
    model: MockModel, broker: psutil.Process, response: MockResponse, expected_text: str
) -> list[str]:
    Path(f"/proc/{broker.pid}/clear_refs").write_text("5")  # resets the peak RSS
    cpu, memory, seconds = sum(broker.cpu_times()[:2]), get_peak_rss(broker), []
    for _ in range(RUN_COUNT):
        before = model.request
        after = model.respond_and_wait(response)
        assert expected_text in after.result.text, after.result.text[:500]
        seconds.append(after.received_at - before.answered_at)
    cpu = sum(broker.cpu_times()[:2]) - cpu
    return [
        format_milliseconds(median(seconds)),
        f"{cpu / RUN_COUNT * 1000:.0f} ms",
        f"{get_peak_rss(broker) - memory:.1f} MiB",
    ]


def main() -> None:
    models = MockModelRegistry()
    model = models["solo"]
    with run_broker() as harness, MockApiServer(models) as server:
        write_files(harness.project, FILES)
        start_time = time.monotonic()
        harness.launch(server, compaction={"window": "1M"})
        rows = [
            ["Start on these files, all untracked", f"{model.request.received_at - start_time:.1f} s", "", ""]
        ]
        rows += [[title, *measure_step(model, harness.process, *case)] for title, case in CASES.items()]
        models.release()
    print_table(["Step", "Time to the next request", "Broker's CPU", "Broker's peak grew by"], rows)


if __name__ == "__main__":
    main()
