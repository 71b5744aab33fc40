"""A goal's budget: the warning, the pause, the extension and the count of working time."""

import math
import time

from msgspec.structs import asdict, replace

from lidloop.contract.types import BudgetAmounts
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import notifications
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import BudgetKind, GoalState, NotificationKind, StateReason
from lidloop.protocol.events import StateEvent
from lidloop.protocol.meters import (
    WARNING_THRESHOLD,
    BudgetMeter,
    format_amounts,
    get_used_fraction,
    measure_budget,
)
from lidloop.protocol.records import Goal
from lidloop.session.hooks import GoalHalted

DEFAULT_EXTENSION_FRACTION = 0.5
SAVE_INTERVAL_SECONDS = 2  # the maximum working time that a crash can leave uncounted

_BUDGET_NAMES = {
    BudgetKind.SECONDS: "time budget",
    BudgetKind.TOKENS: "token budget",
    BudgetKind.COST: "cost budget",
}


def warn_if_near_limit(store: GoalStore, goal: Goal) -> None:
    """Notify the user when a limit reaches `WARNING_THRESHOLD`, once for each value of the budget."""
    kind = _get_most_used_limit(goal)
    if get_used_fraction(goal, kind) < WARNING_THRESHOLD or store.internal_state.warned_budget == goal.budget:
        return
    with store.edit_internal_state() as internal_state:
        internal_state.warned_budget = goal.budget
    title = f"{WARNING_THRESHOLD:.0%} of the {_BUDGET_NAMES[kind]} is used"
    usage = _get_meter(goal, kind).text
    notifications.add_goal_notification(store.events, goal, NotificationKind.BUDGET_NEAR, title, usage)


def record_exhausted_limit(store: GoalStore, kind: BudgetKind) -> GoalHalted:
    """Store that the limit `kind` is exhausted, and return the halt that pauses the goal."""
    with store.edit_internal_state() as internal_state:
        internal_state.exhausted_limit = kind.value
    condition = "is exhausted" if kind == BudgetKind.SECONDS else "is too low for another request"
    cause = f"The {_BUDGET_NAMES[kind]} {condition} ({_get_meter(store.goal, kind).text} used)."
    return GoalHalted(GoalState.PAUSED, StateReason.BUDGET, cause)


def validate_extension(extension: BudgetAmounts) -> None:
    for name, amount in asdict(extension).items():
        if not (math.isfinite(amount) and amount >= 0):
            raise LidloopError(
                f"The budget cannot be extended by {name}={amount}.",
                code=ErrorCode.INVALID_VALUE,
                remedy="Give a finite, positive amount.",
            )


def extend_budget(store: GoalStore, extension: BudgetAmounts) -> None:
    """Add `extension` to the budget. If it is zero, extend the exhausted or most used limit by half."""
    with store.database.transaction():
        with store.edit_goal() as goal:
            if extension == BudgetAmounts():
                extension = _get_default_extension(store, goal)
            goal.budget = BudgetAmounts(
                goal.budget.seconds + extension.seconds,
                goal.budget.tokens + math.ceil(extension.tokens),
                goal.budget.cost + extension.cost,
            )
        text = f"The budget is now {', '.join(format_amounts(goal.budget).values())}"
        store.add_event(text, StateEvent(goal.state, goal.reason))


class WorkTimer:
    """Counts a run's working time on the monotonic clock, which stops while the computer sleeps."""

    def __init__(self, store: GoalStore) -> None:
        self._store = store
        self._unsaved_since: float | None = None  # None while the goal is not running

    @property
    def is_exhausted(self) -> bool:
        goal = self._store.goal
        return goal.spent.seconds >= goal.budget.seconds

    def update(self, *, is_running: bool) -> float | None:
        """Count the elapsed time. If `is_running` from now on, return the delay until the next update."""
        now, goal = time.monotonic(), self._store.goal
        unsaved_seconds = 0 if self._unsaved_since is None else now - self._unsaved_since
        remaining_seconds = goal.budget.seconds - goal.spent.seconds - unsaved_seconds
        is_stopping = not is_running or remaining_seconds <= 0
        if unsaved_seconds >= SAVE_INTERVAL_SECONDS or (unsaved_seconds and is_stopping):
            self._save(unsaved_seconds)
            unsaved_seconds = 0
        self._unsaved_since = now - unsaved_seconds if is_running else None
        return max(min(remaining_seconds, SAVE_INTERVAL_SECONDS - unsaved_seconds), 0) if is_running else None

    def _save(self, seconds: float) -> None:
        with self._store.database.transaction():
            with self._store.edit_goal() as goal:
                goal.spent = replace(
                    goal.spent, seconds=min(goal.spent.seconds + seconds, goal.budget.seconds)
                )
                goal.counted_at = time.time()
            warn_if_near_limit(self._store, goal)


def _get_default_extension(store: GoalStore, goal: Goal) -> BudgetAmounts:
    exhausted_limit = store.internal_state.exhausted_limit if goal.reason == StateReason.BUDGET else ""
    name = exhausted_limit or _get_most_used_limit(goal).value
    return BudgetAmounts(**{name: getattr(goal.budget, name) * DEFAULT_EXTENSION_FRACTION})


def _get_most_used_limit(goal: Goal) -> BudgetKind:
    return max(BudgetKind, key=lambda kind: get_used_fraction(goal, kind))


def _get_meter(goal: Goal, kind: BudgetKind) -> BudgetMeter:
    return next(meter for meter in measure_budget(goal) if meter.kind == kind)
