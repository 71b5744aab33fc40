"""Derives whether an active goal is running or waiting, counts its working time, and detects deadlock."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, NoReturn

from lidloop.goal import blockers, budget, lifecycle, notifications
from lidloop.goal.blockers import AgentStatus, format_day_and_time
from lidloop.goal.stall_detector import StallDetector
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import BudgetKind, GoalState, NotificationKind, SessionState, StateReason
from lidloop.protocol.events import ActivityEvent

OUTAGE_NOTIFICATION_DELAY_SECONDS = 600


class _Activity(NamedTuple):
    state: GoalState
    reason: StateReason | None = None
    cause: str = ""


_RUNNING = _Activity(GoalState.RUNNING)


class StateMonitor:
    """Keeps a goal's state in step with its agents. It wakes only on request, or to count working time."""

    def __init__(
        self,
        store: GoalStore,
        stall_detector: StallDetector,
        get_statuses: Callable[[], Mapping[str, AgentStatus]],
        on_state_change: Callable[[], None],
    ) -> None:
        self._store = store
        self._stall_detector = stall_detector
        self._get_statuses = get_statuses
        self._on_state_change = on_state_change
        self._timer = budget.WorkTimer(store)
        self._update_requested = asyncio.Event()
        self._waiting_names: set[str] = set()
        self._outage_deadline: float | None = None

    def request_update(self) -> None:
        self._update_requested.set()

    def stop_timer(self) -> None:
        self._timer.update(is_running=False)

    async def run(self) -> NoReturn:
        """Update the state until cancelled. Raise `GoalHalted` when the time budget is exhausted."""
        while not self._timer.is_exhausted:
            self._update_requested.clear()
            timeout = self._update_state()
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._update_requested.wait()
        raise budget.record_exhausted_limit(self._store, BudgetKind.SECONDS)

    def _update_state(self) -> float | None:
        """Store the current state, and return the seconds until the next update is due."""
        statuses = self._get_statuses()
        activity = self._derive_activity(statuses)
        if activity is None:
            sessions = blockers.list_sessions(self._store, statuses)
            self._stall_detector.report_inactivity(blockers.list_work_blockers(self._store, sessions))
            activity, statuses = _RUNNING, self._get_statuses()  # the warning wakes the lead
        self._log_waiting_changes(statuses)
        timeout, goal = self._timer.update(is_running=activity == _RUNNING), self._store.goal
        if (goal.state, goal.reason) != (activity.state, activity.reason):
            lifecycle.set_state(self._store, *activity)
            is_outage = activity.reason == StateReason.API
            self._outage_deadline = (
                time.monotonic() + OUTAGE_NOTIFICATION_DELAY_SECONDS if is_outage else None
            )
            self._on_state_change()
        if self._outage_deadline and (timeout := self._outage_deadline - time.monotonic()) <= 0:
            # A wrong URL or certificate looks like an outage too, and would be retried indefinitely.
            title = "The model server is still unreachable"
            notifications.add_goal_notification(
                self._store.events, goal, NotificationKind.OUTAGE, title, activity.cause
            )
            self._outage_deadline = timeout = None
        return timeout

    def _derive_activity(self, statuses: Mapping[str, AgentStatus]) -> _Activity | None:
        """Return None if every agent is waiting and nothing can wake one."""
        parent_names = {status.parent_name for status in statuses.values()}
        leaves = [status for name, status in statuses.items() if name not in parent_names]
        if any(not status.is_waiting and not status.model_error for status in leaves):
            return _RUNNING
        if error := next((status.model_error for status in leaves if status.model_error), None):
            cause = f"Waiting for the model server: {error}. The request is retried automatically."
            return _Activity(GoalState.WAITING, StateReason.API, cause)
        if self._store.checkpoints.list_open():
            return _Activity(GoalState.WAITING, StateReason.CHECKPOINT, "It needs your answer.")
        if any(status.awaits_command for status in leaves):
            return _RUNNING
        if deadlines := [status.wake_at for status in leaves if status.wake_at]:
            cause = f"Waiting until {format_day_and_time(min(deadlines))}."
            return _Activity(GoalState.WAITING, StateReason.TIMER, cause)
        return None

    def _log_waiting_changes(self, statuses: Mapping[str, AgentStatus]) -> None:
        waiting_names = {name for name, status in statuses.items() if status.is_waiting}
        with self._store.database.unsynced_transaction():
            for name in sorted((waiting_names ^ self._waiting_names) & statuses.keys()):
                state = SessionState.WAITING if name in waiting_names else SessionState.WORKING
                self._store.add_event(f"{name} is {state}", ActivityEvent(state), name)
        self._waiting_names = waiting_names
