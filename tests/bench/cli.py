"""Commands as whole processes, with a long history: `python -m tests.bench.cli`

One real goal makes a large change. Its records are then copied for 1,000 past goals, and its events repeated
to a million, directly in the store. Last come the largest message, backlog and list of peers.
"""

import compileall
import os
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from subprocess import PIPE
from unittest.mock import patch

from lidloop.messaging.external_peers import MAX_PEER_COUNT
from lidloop.messaging.limits import MAX_UNREAD_COUNT
from lidloop.protocol import control
from tests.bench.harness import format_milliseconds, print_table, run_broker
from tests.bench.messaging import LARGEST_TEXT, TEXT, fill_mailbox, register_peers
from tests.mock_api.script import call_tool, report_verdicts, route_by_session
from tests.mock_api.server import MockApiServer
from tests.support.goals import FINISH, WAIT
from tests.support.polling import wait_until

GOAL_COUNT = 1000
EVENT_COUNT = 1_000_000
LINE_COUNT = 1_000_000  # added by the large change, in 1,000 files
QUICK_RUN_COUNT, SLOW_RUN_COUNT = 21, 3
LARGE_CHANGE = call_tool(
    "Bash", command=f"seq -f 'Line %.0f of a large change' {LINE_COUNT} | split -l 1000 -a 3 - part"
)
# A child's peak memory counts that of its parent, so a small process starts each command.
TIMER = """
import os, sys, time
began = time.perf_counter()
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, file=sys.stderr)
sys.exit(bool(status))
"""


def create_history(harness) -> str:
    with MockApiServer(
        route_by_session({"solo": [LARGE_CHANGE, FINISH, WAIT], "verifier-*": report_verdicts})
    ) as server:
        goal = harness.launch(server, done={"checks": ["test -f partaaa"]})
        wait_until(lambda: harness.call(control.GetGoal(goal)).state == "done")
    harness.stop()
    with closing(sqlite3.connect(harness.home / "data/store.db")) as db, db:
        db.executemany(
            "INSERT INTO records SELECT kind, :new, replace(id, :old, :new), state, replace(body, :old, :new)"
            " FROM records WHERE goal = :old",
            [{"old": goal, "new": f"{number:08x}"} for number in range(GOAL_COUNT)],
        )
        while (
            missing := EVENT_COUNT
            - db.execute("SELECT count(*) FROM events WHERE goal = ?", [goal]).fetchone()[0]
        ):
            db.execute(
                "INSERT INTO events SELECT NULL, at, goal, session, kind, text, data FROM events"
                " WHERE goal = ? LIMIT ?",
                [goal, missing],
            )
    harness.start()
    assert len(harness.call(control.ListGoals()).goals) > GOAL_COUNT
    return goal


def time_command(harness, line: str, text: str = "") -> list[float]:
    """Return seconds, CPU seconds, peak MiB and lines of output. `text` is the standard input."""
    command = [sys.executable, "-Sc", TIMER, Path(sys.executable).with_name("lidloop"), *line.split()]
    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
    with subprocess.Popen(command, env=harness.environment, cwd=harness.project, **pipes) as child:
        with child.stdin:
            child.stdin.write(text.encode())
        lines = sum(chunk.count(b"\n") for chunk in iter(lambda: child.stdout.read(2**16), b""))
        stderr = child.stderr.read()
    assert child.returncode == 0, stderr
    return [*map(float, stderr.split()[-3:]), lines]


def format_row(title: str, samples: list[list[float]]) -> list[object]:
    seconds, cpu, peaks, lines = zip(*samples, strict=True)
    return [
        title,
        format_milliseconds(median(seconds)),
        format_milliseconds(median(cpu)),
        f"{max(peaks):.0f} MiB",
        lines[0],
    ]


def measure_with_history(harness) -> Iterator[list[object]]:
    goal = create_history(harness)
    time_command(harness, "inbox --as reader")
    quick = ["--version", "list", "list --json", "show G", "show G --json", "send reader Hi --as writer"]
    slow = ["log G", "log G --json", "log G --session nobody --json", "diff G"]
    for line in quick + slow:
        samples = range(QUICK_RUN_COUNT if line in quick else SLOW_RUN_COUNT)
        yield format_row(f"`{line}`", [time_command(harness, line.replace("G", goal)) for _ in samples])


def measure_large_messages(harness) -> Iterator[list[object]]:
    time_command(harness, "inbox --as reader")
    sends, reads = [], []
    for _ in range(QUICK_RUN_COUNT):
        sends.append(time_command(harness, "send reader - --as writer", LARGEST_TEXT))
        reads.append(time_command(harness, "inbox --as reader"))
    yield format_row("`send`, 1 MiB", sends)
    yield format_row("`inbox`, 1 MiB", reads)
    for count, size, text in (MAX_UNREAD_COUNT, "100 bytes", TEXT), (100, "1 MiB", LARGEST_TEXT):
        for line in ("inbox", "inbox --json"):
            fill_mailbox("reader", count, text)
            yield format_row(f"`{line}`, {count:,} of {size}", [time_command(harness, f"{line} --as reader")])
    register_peers(MAX_PEER_COUNT)
    yield format_row(
        f"`peers`, {MAX_PEER_COUNT:,} names", [time_command(harness, "peers") for _ in range(SLOW_RUN_COUNT)]
    )


def main() -> None:
    compileall.compile_dir(Path(control.__file__).parents[1], quiet=1)  # as an installation would
    with run_broker() as harness, patch.dict(os.environ, harness.environment, clear=True):
        rows = [*measure_with_history(harness), *measure_large_messages(harness)]
    print_table(["Command", "Median time", "Its own CPU", "Peak memory", "Lines printed"], rows)


if __name__ == "__main__":
    main()
