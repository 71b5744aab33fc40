"""The daily limit on all goals together: its value, its warning and its changes."""

import math

from msgspec import Struct, field

from lidloop.contract.amounts import format_cost
from lidloop.contract.config import save_settings
from lidloop.contract.config_file import ConfigFile
from lidloop.errors import LidloopError
from lidloop.goal import notifications
from lidloop.goal.budget import DEFAULT_EXTENSION_FRACTION
from lidloop.ledger.daily import DailyLedger
from lidloop.protocol.enums import GoalState, NotificationKind
from lidloop.protocol.meters import WARNING_THRESHOLD
from lidloop.protocol.records import ACTIVE_STATES, Goal
from lidloop.protocol.spend import DAILY_LIMIT_REMEDY, DailyLimit
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable

MIN_DEFAULT_DAILY_COST = 100.0
# The fraction of the limit below which the spend must fall before the warning is repeated.
WARNING_RESET_THRESHOLD = 0.7
_RECORD_KEY = "state"


class _StoredState(Struct):
    # `limits.daily_cost` when config.toml was last valid, so that a typing error there cannot lift it.
    configured_limit: float | None = field(default=None, name="configured_limit")
    warned_limit: float | None = field(default=None, name="warned_limit")


class DailyLimitPolicy:
    """Determines the limit that `ledger` enforces."""

    def __init__(self, events: EventLog, config_file: ConfigFile) -> None:
        self.ledger = DailyLedger(events.database, self._get_limit, self._warn_if_near_limit)
        self._events = events
        self._config_file = config_file
        self._goals = RecordTable(events.database, "goal", Goal)
        self._states = RecordTable(events.database, "daily_limit", _StoredState, "")
        self._state = self._states.get(_RECORD_KEY) or _StoredState()

    def list_paused_goals(self) -> list[Goal]:
        """Return the goals that the limit has paused."""
        return [goal for goal in self._goals.find_by_state(GoalState.PAUSED) if goal.daily_limit]

    def set_limit(self, cost: float | None) -> DailyLimit:
        """Save `cost` in config.toml. None restores the default."""
        if cost != self._config_file.load().limits.daily_cost:
            save_settings(self._config_file.path, {"limits": {"daily_cost": cost}})
        for notification in notifications.list_pending(self._events, ""):
            if notification.daily_limit:
                notifications.delete_notification(self._events, notification)
        return self.ledger.refresh_status()

    def raise_limit(self, current_limit: float) -> DailyLimit:
        """Raise the limit by half, unless it is already above `current_limit`."""
        status = self.ledger.refresh_status()
        if status.limit > current_limit:
            return status
        new_limit = max(status.limit, status.spent) * (1 + DEFAULT_EXTENSION_FRACTION)
        return self.set_limit(math.ceil(round(new_limit * 100, 6)) / 100)

    def _get_limit(self) -> tuple[float, bool]:
        try:
            configured_limit = self._config_file.load().limits.daily_cost
        except LidloopError:
            configured_limit = self._state.configured_limit
        if configured_limit != self._state.configured_limit:
            self._state.configured_limit = configured_limit
            self._states.put(_RECORD_KEY, self._state)
        if configured_limit:
            return configured_limit, False
        goals = self._goals.find_by_state(*ACTIVE_STATES) + self.list_paused_goals()
        return max([MIN_DEFAULT_DAILY_COST, *(goal.budget.cost for goal in goals if not goal.demo)]), True

    def _warn_if_near_limit(self, status: DailyLimit) -> None:
        fraction, state = status.spent / status.limit, self._state
        if fraction >= WARNING_THRESHOLD and state.warned_limit != status.limit:
            state.warned_limit = status.limit
            usage = f"{format_cost(status.spent)} of {format_cost(status.limit)}"
            notifications.add_notification(
                self._events,
                "",
                NotificationKind.BUDGET_NEAR,
                f"{WARNING_THRESHOLD:.0%} of the daily limit is used",
                f"All goals have spent {usage} in the last 24 hours. {DAILY_LIMIT_REMEDY}",
                remedy=DAILY_LIMIT_REMEDY,
                daily_limit=status.limit,
            )
        elif fraction < WARNING_RESET_THRESHOLD and state.warned_limit:
            state.warned_limit = None
        else:
            return
        self._states.put(_RECORD_KEY, state)
