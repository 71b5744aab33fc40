"""The spend of all goals and drafts, kept apart from the goals so that removing one does not reduce it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import date, timedelta

from lidloop.contract.amounts import format_cost
from lidloop.protocol.spend import DailyLimit, DayCosts, PeriodCosts, ProjectCosts, SpendReport
from lidloop.store.database import Database

DAY_SECONDS = 24 * 3600
REPORTED_DAY_COUNT = 30
RETAINED_DAY_COUNT = 400
REFRESH_INTERVAL_SECONDS = 2  # keeps the query and config.toml off the path of most requests


class DailyLimitError(Exception):
    """The daily limit cannot cover another request."""

    def __init__(self, status: DailyLimit) -> None:
        super().__init__(
            "The daily limit for all goals is too low for another request "
            f"({format_cost(status.spent)} of {format_cost(status.limit)} used in the last 24 hours)."
        )
        self.status = status


class DailyLedger:
    """Accounts for every billed request in the `spend` table, over a sliding window of 24 hours.

    A request's row holds its maximum cost until it is settled, so a crash leaves it charged in full.
    `get_limit` returns the limit and whether it is the default. `on_spend` is called after each charge.
    """

    def __init__(
        self,
        database: Database,
        get_limit: Callable[[], tuple[float, bool]],
        on_spend: Callable[[DailyLimit], None],
    ) -> None:
        self._database = database
        self._get_limit = get_limit
        self._on_spend = on_spend
        self._reserved_costs: dict[int, float] = {}
        self._settled_event = asyncio.Event()
        self._status = DailyLimit(0, 0, is_default=True)
        self._refresh_at = 0.0  # on the monotonic clock

    def refresh_status(self) -> DailyLimit:
        """Read the current limit and the settled spend."""
        now = time.time()
        if self._database.query_int("SELECT 1 FROM spend WHERE at > ?", now):  # the clock was set back
            self._database.execute("UPDATE spend SET at = ? WHERE at > ?", now, now)
        sql = f"SELECT total(cost) FROM spend WHERE at > ? AND {self._format_settled_condition()}"
        (spent,) = self._database.execute(sql, now - DAY_SECONDS).fetchone()
        self._status = DailyLimit(spent, *self._get_limit())
        self._refresh_at = time.monotonic() + REFRESH_INTERVAL_SECONDS
        return self._status

    def get_remaining_cost(self, requested_cost: float) -> float:
        """Return the dollars that are not spent or reserved. A result below `requested_cost` is current."""
        reserved_cost = sum(self._reserved_costs.values())
        status = self._status
        if (
            time.monotonic() >= self._refresh_at
            or status.limit - status.spent - reserved_cost < requested_cost
        ):
            status = self.refresh_status()
        return status.limit - status.spent - reserved_cost

    async def wait_for_settlement(self) -> None:
        """Wait until any reservation is settled. Raise `DailyLimitError` if there is none."""
        if not self._reserved_costs:
            raise DailyLimitError(self._status)
        self._settled_event.clear()
        await self._settled_event.wait()

    def reserve_cost(self, project_directory: str, max_cost: float) -> int:
        """Reserve `max_cost`, which `get_remaining_cost` must cover, and return the reservation's id."""
        sql = "INSERT INTO spend (at, project, cost) VALUES (?, ?, ?)"
        spend_id = self._database.insert(sql, time.time(), project_directory, max_cost)
        self._database.after_commit(lambda: self._reserved_costs.update({spend_id: max_cost}))
        return spend_id

    def settle_reservation(self, spend_id: int, cost: float) -> None:
        del self._reserved_costs[spend_id]
        self._settled_event.set()
        if not cost:
            self._database.execute("DELETE FROM spend WHERE id = ?", spend_id)
            return
        status = self._status
        self._status = DailyLimit(status.spent + cost, status.limit, status.is_default)
        self._database.execute(
            "UPDATE spend SET (at, cost) = (?, ?) WHERE id = ?", time.time(), cost, spend_id
        )
        self._on_spend(self._status)

    def delete_expired_spend(self) -> None:
        self._database.execute(
            "DELETE FROM spend WHERE at < ?", time.time() - RETAINED_DAY_COUNT * DAY_SECONDS
        )

    async def build_report(self) -> SpendReport:
        status, now, today = self.refresh_status(), time.time(), date.today()
        rows = await self._database.query_in_thread(
            "SELECT project, date(at, 'unixepoch', 'localtime') AS day,"
            " total(cost * (at > ?)), total(cost * (at > ?)), total(cost) FROM spend"
            f" WHERE at > ? AND {self._format_settled_condition()} GROUP BY project, day",
            *(now - day_count * DAY_SECONDS for day_count in (1, 7, REPORTED_DAY_COUNT)),
        )
        total = PeriodCosts(0, 0, 0)
        projects: dict[str, ProjectCosts] = {}
        costs_by_date: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for project, day, day_cost, week_cost, month_cost in rows:
            costs_by_date[day][project] = month_cost
            for costs in total, projects.setdefault(project, ProjectCosts(0, 0, 0, project)):
                costs.day += day_cost
                costs.week += week_cost
                costs.month += month_cost
        dates = (str(today - timedelta(age)) for age in reversed(range(REPORTED_DAY_COUNT)))
        return SpendReport(
            status,
            total,
            sorted(projects.values(), key=lambda costs: -costs.month),
            [DayCosts(day, sum(costs_by_date[day].values()), costs_by_date[day]) for day in dates],
        )

    def _format_settled_condition(self) -> str:
        return f"id NOT IN ({','.join(map(str, self._reserved_costs))})"
