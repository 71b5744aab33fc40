"""Helpers that end and continue a goal whose lead is a `MockModel`."""

from pathlib import Path

from lidloop.protocol.records import GoalDetail
from lidloop.protocol.review_requests import Continue
from tests.mock_api.script import call_tool
from tests.support.goals import GoalHarness
from tests.support.projects import run_git, write_files


def finish_goal(goal: GoalHarness, commit_message: str | None, lead: str = "solo") -> GoalDetail:
    arguments = {"commit_message": commit_message} if commit_message else {}
    goal.get_model(lead).send_response(call_tool("Finish", status="done", summary="It holds.", **arguments))
    return goal.wait_for_state("done")


def solve_goal(goal: GoalHarness) -> GoalDetail:
    goal.get_model("solo").call_expecting_success("Bash", command="echo 42 > answer.txt")
    return finish_goal(goal, "fix: set the answer\n\nIt was off by one.")


def continue_goal(goal: GoalHarness, text: str = "", environment=None, **options) -> GoalDetail:
    variables = goal.broker.environment | goal.environment | (environment or {})
    return goal.send_request(Continue, text, environment=variables, **options)


def commit_files(directory: Path, files: dict[str, str], message: str) -> None:
    write_files(directory, files)
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "-qm", message)


def list_subjects(directory: Path, branch: str) -> list[str]:
    return run_git(directory, "log", "--reverse", "--first-parent", "--format=%s", branch).splitlines()
