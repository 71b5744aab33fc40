"""How much of each budget limit a goal has used, for the broker's messages and for every client."""

import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from lidloop.contract.amounts import format_cost, format_duration, format_tokens
from lidloop.contract.types import BudgetAmounts
from lidloop.protocol.enums import BudgetKind, GoalState
from lidloop.protocol.records import Goal

WARNING_THRESHOLD = 0.8  # the used fraction of a limit at which the user is warned

LIMIT_NAMES = {BudgetKind.SECONDS: "time", BudgetKind.TOKENS: "tokens", BudgetKind.COST: "cost"}
"""The name of each limit in the goal file, in CLI options and in messages."""


class BudgetMeter(NamedTuple):
    """The usage of one budget limit. `fraction` is 1 when the limit is reached."""

    kind: BudgetKind
    fraction: float
    spent_text: str
    limit_text: str

    @property
    def name(self) -> str:
        return LIMIT_NAMES[self.kind]

    @property
    def text(self) -> str:
        return f"{self.spent_text} of {self.limit_text}"


def add_elapsed_time[G: Goal](goal: G) -> G:
    """Return `goal` with the working time since `counted_at` added to `spent`, if it is running."""
    if goal.state != GoalState.RUNNING or not goal.counted_at:
        return goal
    now = time.time()
    seconds = min(goal.spent.seconds + max(now - goal.counted_at, 0), goal.budget.seconds)
    return replace(goal, spent=replace(goal.spent, seconds=seconds), counted_at=now)


def format_amounts(
    amounts: BudgetAmounts, format_time: Callable[[float], str] = format_duration
) -> dict[BudgetKind, str]:
    return {
        BudgetKind.SECONDS: format_time(amounts.seconds),
        BudgetKind.TOKENS: format_tokens(amounts.tokens),
        BudgetKind.COST: format_cost(amounts.cost),
    }


def get_used_fraction(goal: Goal, kind: BudgetKind) -> float:
    return float(getattr(goal.spent, kind) / getattr(goal.budget, kind))


def measure_budget(goal: Goal, format_time: Callable[[float], str] = format_duration) -> list[BudgetMeter]:
    """Return the time, token and cost meters for the stored `goal.spent`."""
    spent, limits = format_amounts(goal.spent, format_time), format_amounts(goal.budget, format_time)
    return [
        BudgetMeter(kind, get_used_fraction(goal, kind), spent[kind], limits[kind]) for kind in BudgetKind
    ]


def get_budget_meters(goal: Goal, format_time: Callable[[float], str] = format_duration) -> list[BudgetMeter]:
    """Return the time, token and cost meters as of now, for a client to display."""
    return measure_budget(add_elapsed_time(goal), format_time)
