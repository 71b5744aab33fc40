"""Estimates how long a budget lasts."""

from lidloop.contract.types import BudgetAmounts, DeveloperCount
from lidloop.protocol.records import Goal
from lidloop_desktop import formatting

# The assumed spend of one busy session. It is not measured, and applies only without enough history.
DEFAULT_SPEND_RATE = BudgetAmounts(seconds=3600, tokens=600_000, cost=6)
MIN_HISTORY_SECONDS = 600


def format_budget_estimate(
    budget: BudgetAmounts, developer_count: DeveloperCount, past_goals: list[Goal]
) -> str:
    """Describe which limit of `budget` will probably be reached first, and when."""
    history = [goal.spent for goal in past_goals if not goal.demo]
    rate = BudgetAmounts(
        sum(spent.seconds for spent in history),
        sum(spent.tokens for spent in history),
        sum(spent.cost for spent in history),
    )
    basis = "at the rate of your past goals"
    if rate.seconds < MIN_HISTORY_SECONDS or not rate.tokens:
        default = DEFAULT_SPEND_RATE
        session_count = 1 if developer_count == "auto" else max(developer_count, 1)
        rate = BudgetAmounts(default.seconds / session_count, default.tokens, default.cost)
        basis = "by a rough guess"
    seconds_by_limit = {"time": budget.seconds, "tokens": budget.tokens / rate.tokens * rate.seconds}
    if rate.cost:
        seconds_by_limit["money"] = budget.cost / rate.cost * rate.seconds
    first_limit, seconds = min(seconds_by_limit.items(), key=lambda item: item[1])
    if first_limit == "time":
        prediction = "The time will probably run out first"
    else:
        precision = 300 if seconds > 900 else 60
        duration_text = formatting.format_rounded_duration(max(round(seconds / precision), 1) * precision)
        prediction = f"The {first_limit} may last about {duration_text}"
    return f"{prediction}, {basis}. The goal pauses at the first limit."
