"""Goals, amounts and times as display text."""

import re
from datetime import date, datetime
from pathlib import Path
from typing import NamedTuple

from lidloop.contract.amounts import format_cost, format_duration
from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol.control import Overview
from lidloop.protocol.enums import GoalState, StateReason
from lidloop.protocol.meters import get_budget_meters
from lidloop.protocol.records import ENDED_STATES, Goal
from lidloop_desktop.ui.theme import Tone

PRODUCT_DESCRIPTION = (
    "State an outcome and how to prove it. Claude agents work toward it in a private workspace, "
    "within a budget, and Lidloop notifies you when they are done or need a decision."
)


class GoalStatus(NamedTuple):
    """A goal's state and reason, as a label and a color."""

    label: str
    tone: Tone


_STATUSES: dict[tuple[GoalState, StateReason | None], GoalStatus] = {
    (GoalState.RUNNING, None): GoalStatus("Working", "accent"),
    (GoalState.WAITING, None): GoalStatus("Waiting", "accent"),
    (GoalState.WAITING, StateReason.CHECKPOINT): GoalStatus("Needs you", "warning"),
    (GoalState.WAITING, StateReason.API): GoalStatus("Waiting for the server", "accent"),
    (GoalState.WAITING, StateReason.QUEUE): GoalStatus("Queued", "muted"),
    (GoalState.PAUSED, None): GoalStatus("Paused", "muted"),
    (GoalState.PAUSED, StateReason.BUDGET): GoalStatus("Budget hit", "warning"),
    (GoalState.PAUSED, StateReason.STALLED): GoalStatus("Stalled", "warning"),
    (GoalState.PAUSED, StateReason.ACCOUNT): GoalStatus("Cannot use the server", "warning"),
    (GoalState.PAUSED, StateReason.REJECTED): GoalStatus("Request rejected", "warning"),
    (GoalState.PAUSED, StateReason.DISK): GoalStatus("Disk full", "warning"),
    (GoalState.DONE, None): GoalStatus("Done", "success"),
    (GoalState.FAILED, None): GoalStatus("Failed", "error"),
    (GoalState.FAILED, StateReason.IMPOSSIBLE): GoalStatus("Impossible", "error"),
    (GoalState.STOPPED, None): GoalStatus("Stopped", "muted"),
}
_CONNECTION_ERROR_SUMMARIES = {
    ErrorCode.BROKER_UNAVAILABLE: "The broker is not running",
    ErrorCode.BROKER_START_FAILED: "The broker failed to start",
    ErrorCode.STORE_DAMAGED: "The store is damaged",
    ErrorCode.STORE_TOO_NEW: "The store is from a newer version",
    ErrorCode.BUILD_MISMATCH: "The broker is from another build",
}


def get_status(goal: Goal) -> GoalStatus:
    """Return the status for the goal's state and reason. A state without an entry is shown by its name."""
    if goal.state == GoalState.DONE and goal.unproven:
        return GoalStatus(f"Done, {len(goal.unproven)} not proven", "warning")
    if goal.queue_position and goal.remedy:
        return GoalStatus("Queued, blocked", "warning")
    default_status = _STATUSES.get((goal.state, None), GoalStatus(goal.state.capitalize(), "muted"))
    return _STATUSES.get((goal.state, goal.reason), default_status)


def summarize_connection_error(error: LidloopError) -> str:
    return _CONNECTION_ERROR_SUMMARIES.get(error.code, "The broker is unavailable")


def needs_user(goal: Goal) -> bool:
    """Return whether the broker has paused the goal, so that the user must act before it can continue."""
    return goal.state == GoalState.PAUSED and goal.reason != StateReason.USER


def count_pending_decisions(overview: Overview) -> int:
    """Count the open checkpoints and the goals that the broker has paused."""
    return len(overview.checkpoints) + sum(map(needs_user, overview.goals))


def get_ended_goals(overview: Overview) -> list[Goal]:
    """Return the ended goals, the most recently ended first."""
    ended_goals = (goal for goal in overview.goals if goal.state in ENDED_STATES)
    return sorted(ended_goals, key=lambda goal: -goal.changed_at)


def get_max_budget_fraction(goal: Goal) -> float:
    """Return the used fraction of the limit that is closest to being reached."""
    return max(meter.fraction for meter in get_budget_meters(goal))


def format_task_count(goal: Goal) -> str:
    return f"{goal.tasks_done}/{goal.tasks_total} tasks" if goal.tasks_total else ""


def format_progress(goal: Goal) -> str:
    if goal.queue_position:
        return join_with_dots(get_status(goal).label, f"number {goal.queue_position}")
    budget_text = f"{get_max_budget_fraction(goal):.0%} of budget"
    return join_with_dots(get_status(goal).label, format_task_count(goal), budget_text)


def format_result(goal: Goal) -> str:
    label = "Applied" if goal.applied else get_status(goal).label
    cost_text = "demo" if goal.demo else format_cost(goal.spent.cost)
    return join_with_dots(label, cost_text, format_timestamp(goal.changed_at))


def format_rounded_duration(seconds: float) -> str:
    """Format `seconds`, rounded to whole minutes from ten minutes up."""
    return format_duration(round(seconds) if seconds < 600 else round(seconds / 60) * 60)


def format_timestamp(timestamp: float, with_seconds: bool = False) -> str:
    """Format `timestamp` as local time, with the date unless it is today."""
    local_time = datetime.fromtimestamp(timestamp)
    time_text = local_time.strftime("%H:%M:%S" if with_seconds else "%H:%M")
    return time_text if local_time.date() == date.today() else f"{local_time.day} {local_time:%b} {time_text}"


def format_project_name(goal: Goal) -> str:
    return "demo" if goal.demo else Path(goal.project_directory).name


def format_path(path: str) -> str:
    """Abbreviate the home directory in `path` to `~`."""
    home = Path.home()
    return str("~" / Path(path).relative_to(home)) if Path(path).is_relative_to(home) else path


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def get_natural_sort_key(name: str) -> str:
    """Return a sort key that orders t2 before t10."""
    return re.sub(r"\d+", lambda match: match[0].zfill(9), name)


def join_with_dots(*parts: str) -> str:
    """Join the non-empty `parts` with middle dots."""
    return " · ".join(filter(None, parts))
