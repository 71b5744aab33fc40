"""Helpers that take a task through its life cycle, with a `MockModel` for each session."""

from tests.mock_api.script import emit_text
from tests.support.goals import GoalHarness
from tests.support.mock_models import MockModel

TEAM = {"developers": 3}


def assign_task(goal: GoalHarness, title: str = "Fix the answer", **arguments) -> MockModel:
    goal.get_model("coordinator").call_expecting_success(
        "Assign", title=title, instructions=f"Please: {title}", **arguments
    )
    return goal.get_model(goal.get_detail().tasks[-1].id)


def get_task(goal: GoalHarness, name: str):
    return next(task for task in goal.get_detail().tasks if task.id == name)


def hand_over_task(
    goal: GoalHarness, developer: MockModel, files: dict[str, str], summary: str = "It is written."
) -> None:
    for path, content in files.items():
        developer.write_file(path, content)
    developer.send_response(emit_text(summary))
    goal.wait_until(lambda _: get_task(goal, developer.name).state == "handed_over")


def verify_task(goal: GoalHarness, name: str) -> None:
    evidence_count = len(goal.get_detail().evidence)
    goal.get_model("coordinator").call_expecting_success("Verify", task=name)
    goal.wait_until(lambda detail: len(detail.evidence) > evidence_count)


def resolve_task(
    goal: GoalHarness, name: str, verdict: str = "accept", reason: str = "I have read it."
) -> str:
    return goal.get_model("coordinator").call_expecting_success(
        "Resolve", task=name, verdict=verdict, reason=reason
    )


def complete_task(goal: GoalHarness, developer: MockModel, files: dict[str, str]) -> str:
    """Hand over, verify and accept a task. Return the output of Resolve."""
    hand_over_task(goal, developer, files)
    verify_task(goal, developer.name)
    return resolve_task(goal, developer.name)
