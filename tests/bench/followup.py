"""The time from a `Continue` request to the first model request of the follow-up."""

import statistics
import time

from tests.bench.harness import format_milliseconds, print_table, run_broker
from tests.support.goals import GoalHarness
from tests.support.projects import make_project
from tests.support.reviews import continue_goal, finish_goal, solve_goal

REPETITION_COUNT = 7


def main() -> None:
    with run_broker() as broker:
        goal = GoalHarness(broker, make_project(broker.directory / "followup"), {}).launch()
        solve_goal(goal)
        durations = []
        for index in range(REPETITION_COUNT):
            time.sleep(1)  # lets the cleanup of the ended goal finish, as it has when a person continues
            started_at = time.monotonic()
            continue_goal(goal, f"Add the file {index}.txt")
            durations.append(goal.get_model("solo").request.received_at - started_at)
            goal.get_model("solo").write_file(f"{index}.txt", "text\n")
            finish_goal(goal, None)
        goal.close()
    figures = map(format_milliseconds, (statistics.median(durations), max(durations)))
    print_table(["", "Median", "Maximum"], [["`continue` to the first request", *figures]])


if __name__ == "__main__":
    main()
