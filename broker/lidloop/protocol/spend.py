"""The records and control requests for the spend of all goals together, and for its daily limit."""

from msgspec import Struct

from lidloop.protocol.frames import Request

DAILY_LIMIT_REMEDY = "Raise it with `lidloop cost --daily-limit DOLLARS`."
RAISE_DAILY_LIMIT_LABEL = "Raise daily limit by half"


class DailyLimit(Struct):
    """The dollars `spent` by all goals and drafts in the last 24 hours, and their `limit`."""

    spent: float
    limit: float
    is_default: bool  # `limits.daily_cost` is not set


class PeriodCosts(Struct):
    """The dollars spent in the last 24 hours, 7 days and 30 days."""

    day: float
    week: float
    month: float


class ProjectCosts(PeriodCosts):
    """The spend of one project's goals and drafts. `project` is its directory."""

    project: str


class DayCosts(Struct):
    """The dollars spent on the local calendar day `date` (YYYY-MM-DD), in total and by project directory."""

    date: str
    cost: float
    by_project: dict[str, float]


class SpendReport(Struct):
    """The spend of all goals and drafts. It includes removed goals, and excludes the demo."""

    daily_limit: DailyLimit
    total: PeriodCosts
    by_project: list[ProjectCosts]  # highest `month` first
    by_day: list[DayCosts]  # the last 30 days with no gap, oldest first


class GetSpendReport(Request[SpendReport]):
    """Get the spend of the last 30 days."""


class GetDailyLimit(Request[DailyLimit]):
    """Get the daily limit and the spend against it, which is cheaper than the whole report."""


class SetDailyLimit(Request[DailyLimit]):
    """Save `limits.daily_cost`, or remove it if `cost` is None, and resume the goals that now fit."""

    cost: float | None


class RaiseDailyLimit(Request[DailyLimit]):
    """Raise the daily limit by half and resume the goals that it paused.

    `current_limit` is the limit that the user was shown. A limit that is already higher is not raised again.
    """

    current_limit: float
