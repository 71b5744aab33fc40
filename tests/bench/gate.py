"""The time from Finish to `done`, against one run of the checks: `python -m tests.bench.gate`

The check sleeps, so that the figure does not depend on the number of cores.
"""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.bench.harness import print_table, run_broker
from tests.support.goals import FINISH, GoalHarness
from tests.support.projects import make_project

CHECK_SECONDS = 5
REPETITION_COUNT = 2
FILES = {
    "answer.txt": "41\n",
    "tests/expected.txt": "41\n",
    "run_tests.sh": f"sleep {CHECK_SECONDS}; cmp answer.txt tests/expected.txt\n",
}
CHANGE_TEST = "echo 42 | tee answer.txt > tests/expected.txt; echo 'def test_new(): pass' > tests/test_new.py"
COMMANDS = {
    "Code only": "echo notes > README.md",
    "Code and tests": CHANGE_TEST,
    "Code, tests and configuration": f"{CHANGE_TEST}; echo '[pytest]' > pytest.ini",
}


def measure_gate(broker, command: str) -> tuple[float, int]:
    """Return the seconds from Finish to `done`, and the number of runs of the checks."""
    with TemporaryDirectory() as directory:
        goal = GoalHarness(broker, make_project(Path(directory), FILES), {})
        solo = goal.launch(done={"checks": ["sh run_tests.sh"]}).get_model("solo")
        solo.call_expecting_success("Bash", command=command)
        started_at = time.monotonic()
        solo.send_response(FINISH)
        evidence = goal.wait_for_state("done").evidence
        seconds = time.monotonic() - started_at
        goal.close()
        return seconds, sum(entry.kind not in ("baseline", "verifier") for entry in evidence)


def main() -> None:
    rows = []
    with run_broker() as broker:
        for name, command in COMMANDS.items():
            samples = [measure_gate(broker, command) for _ in range(REPETITION_COUNT)]
            seconds = median(seconds for seconds, _ in samples)
            rows.append([name, str(samples[0][1]), f"{seconds:.1f} s", f"{seconds / CHECK_SECONDS:.2f}"])
    print_table(["Change", "Runs", "Finish to done", "Ratio to one run"], rows)


if __name__ == "__main__":
    main()
