"""The queue of goals that wait for capacity, for another goal or for a start time.

Its only state is `Goal.queue_position` in the store, so it survives a restart.
"""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from lidloop.contract.amounts import format_duration
from lidloop.contract.config_file import ConfigFile
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import lifecycle
from lidloop.goal.blockers import format_day_and_time
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import GoalState, StateReason
from lidloop.protocol.events import SleepEvent, StateEvent
from lidloop.protocol.launch_requests import Requeue
from lidloop.protocol.records import ACTIVE_STATES, Goal
from lidloop.store.table import RecordTable

log = logging.getLogger(__name__)

MAX_QUEUED_GOALS = 1000
RECHECK_INTERVAL_SECONDS = 30  # for a change of config.toml or of the wall clock
MAX_KEEP_AWAKE_SECONDS = 24 * 3600  # a later start time lets the machine sleep


class WaitCondition(NamedTuple):
    """Why a goal cannot start now. With `keeps_awake`, it will start without any other change."""

    reason: StateReason
    cause: str
    remedy: str = ""
    keeps_awake: bool = False


class GoalQueue:
    """Calls `start_run` for each queued goal, in order, once nothing prevents its start."""

    def __init__(
        self,
        goals: RecordTable[Goal],
        config_file: ConfigFile,
        get_store: Callable[[str], GoalStore],
        start_run: Callable[[GoalStore], None],
        on_update: Callable[[], None],
    ) -> None:
        self.is_empty = True
        self.keeps_awake = False
        self._goals = goals
        self._config_file = config_file
        self._get_store = get_store
        self._start_run = start_run
        self._on_update = on_update
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    def list_goals(self) -> list[Goal]:
        """Return the queued goals in order."""
        return _select_queued(self._goals.find_by_state(GoalState.WAITING))

    def find_condition(self, goal: Goal) -> WaitCondition | None:
        """Return what prevents `goal`, which has no run, from starting now."""
        return self._create_view(excluded_id=goal.id).find_condition(goal)

    def start_or_enqueue(self, store: GoalStore) -> None:
        """Run a goal that has no run, or else queue it: behind those that started or were created earlier."""
        goal = store.goal
        if (condition := self.find_condition(goal)) is None:
            if goal.state != GoalState.RUNNING:
                lifecycle.set_state(store, GoalState.RUNNING)
            self._start_run(store)
        elif goal.queue_position is None:
            queued = self.list_goals()
            is_behind = (
                not other.started and (goal.started or other.created_at > goal.created_at) for other in queued
            )
            queued.insert(next((index for index, value in enumerate(is_behind) if value), len(queued)), goal)
            with store.database.transaction():
                _store_condition(store, goal, condition)
                self._store_positions(queued)
            self.request_update()

    def requeue_goal(self, store: GoalStore, request: Requeue) -> Goal:
        """Change the position or the start conditions of a queued goal."""
        if (goal := store.goal).queue_position is None:
            raise LidloopError(
                f"Goal {goal.id} is {goal.state}, and is not in the queue.",
                code=ErrorCode.INVALID_STATE,
                remedy="See `lidloop queue`.",
            )
        if request.position is not None and request.position < 1:
            raise LidloopError(
                f"The position {request.position} is below 1, which is the front of the queue.",
                code=ErrorCode.INVALID_VALUE,
            )
        queued = [other for other in self.list_goals() if other.id != goal.id]
        position = min(request.position or goal.queue_position, len(queued) + 1)
        queued.insert(position - 1, goal)
        with store.database.transaction():
            with store.edit_goal() as edited:
                edited.after = None if request.clear_after and not goal.started else goal.after
                edited.start_at = None if request.clear_start_time else goal.start_at
            self._store_positions(queued)
            store.add_event(f"Requeued at position {position}", StateEvent(goal.state, goal.reason))
        self.update()
        return store.goal

    def request_update(self, delay_seconds: float = 0) -> None:
        """Evaluate the queue after `delay_seconds`. Call this after any change to a goal's state."""
        if self._timer:
            self._timer.cancel()
        if not self._is_closed:
            self._timer = asyncio.get_running_loop().call_later(delay_seconds, self.update)

    def handle_system_wake(self, sleep_seconds: float) -> None:
        """Log the sleep for each goal that has a start time, which it may have delayed."""
        text = f"The computer slept for {format_duration(sleep_seconds)}"
        with suppress(sqlite3.OperationalError):  # the disk may be full
            for goal in self.list_goals():
                if goal.reason == StateReason.TIMER:
                    self._get_store(goal.id).add_event(text, SleepEvent(sleep_seconds))
        self.request_update()

    def close(self) -> None:
        """Start no more goals."""
        self._is_closed = True
        self.request_update()

    def update(self) -> None:
        """Start the goals that can start, and store why each other one waits."""
        try:
            waiting = self._start_ready_goals()
        except sqlite3.OperationalError as error:  # the disk may be full
            log.warning("The queue was not updated: %s", error)
            self.request_update(RECHECK_INTERVAL_SECONDS)
            return
        power_state = (not waiting, any(condition.keeps_awake for _, condition in waiting))
        if power_state != (self.is_empty, self.keeps_awake):
            self.is_empty, self.keeps_awake = power_state
            self._on_update()
        if waiting:
            now = time.time()
            delays = (goal.start_at - now for goal, _ in waiting if goal.start_at and goal.start_at > now)
            self.request_update(min([RECHECK_INTERVAL_SECONDS, *delays]))

    def _start_ready_goals(self) -> list[tuple[Goal, WaitCondition]]:
        """Start the goals that can start, and return each of the others with its stored condition."""
        if not self.list_goals():
            return []
        view, waiting = self._create_view(), []
        for goal in _select_queued(view.unfinished_goals):
            if condition := view.find_condition(goal):
                waiting.append((goal, condition))
            else:
                self._start_goal(self._get_store(goal.id))
                view.working_count += 1
        if waiting:
            with self._get_store(waiting[0][0].id).database.transaction():
                for goal, condition in waiting:
                    _store_condition(self._get_store(goal.id), goal, condition)
                self._store_positions([goal for goal, _ in waiting])
        return waiting

    def _start_goal(self, store: GoalStore) -> None:
        lifecycle.set_state(store, GoalState.RUNNING)
        try:
            self._start_run(store)
        except LidloopError as error:  # one damaged goal must not block the others
            lifecycle.set_state(store, GoalState.FAILED, StateReason.ERROR, str(error))
            self.request_update()

    def _store_positions(self, goals: list[Goal]) -> None:
        for position, goal in enumerate(goals, 1):
            if goal.queue_position != position:
                with self._get_store(goal.id).edit_goal() as edited:
                    edited.queue_position = position

    def _create_view(self, excluded_id: str = "") -> _QueueView:
        goals = self._goals.find_by_state(*ACTIVE_STATES, GoalState.PAUSED)
        limit = self._config_file.load_or_default().limits.get_parallel_goal_count()
        return _QueueView([goal for goal in goals if goal.id != excluded_id], limit, self._get_store)


class _QueueView:
    """The unfinished goals at one instant, from which the condition of each queued goal is derived."""

    def __init__(self, goals: list[Goal], limit: int, get_store: Callable[[str], GoalStore]) -> None:
        self.unfinished_goals = goals
        # A goal that waits for the user does not count, or a few questions would stop the queue all night.
        self.working_count = sum(
            goal.state in ACTIVE_STATES and not goal.queue_position and goal.reason != StateReason.CHECKPOINT
            for goal in goals
        )
        self._limit = limit
        self._get_store = get_store
        self._goals_by_id = {goal.id: goal for goal in goals}
        self._shared_pauses = [
            goal
            for goal in goals
            if goal.daily_limit or goal.reason in (StateReason.ACCOUNT, StateReason.DISK)
        ]

    def find_condition(self, goal: Goal) -> WaitCondition | None:
        if not goal.started and goal.after and (condition := self._check_predecessors(goal, goal.after)):
            return condition
        if goal.start_at and (delay_seconds := goal.start_at - time.time()) > 0:
            cause = f"It starts {format_day_and_time(goal.start_at)}."
            return WaitCondition(StateReason.TIMER, cause, keeps_awake=delay_seconds < MAX_KEEP_AWAKE_SECONDS)
        if goal.queue_position and (paused := self._find_shared_pause(goal)):
            cause = f"Goal {paused.id} is paused ({paused.reason}), and this one would be too."
            return WaitCondition(
                StateReason.QUEUE, cause, f"It starts once {paused.id} is resumed or stopped."
            )
        if self.working_count >= self._limit and not goal.demo:
            cause = f"It starts when it is next and fewer goals are working than the limit of {self._limit}."
            return WaitCondition(StateReason.QUEUE, cause, keeps_awake=True)
        return None

    def _check_predecessors(self, goal: Goal, after: str) -> WaitCondition | None:
        blocker_id, blocker = after, self._find_goal(after)
        if blocker and blocker.state == GoalState.DONE:
            return None
        while blocker and blocker.queue_position and not blocker.started and blocker.after:
            if (earlier := self._find_goal(blocker.after)) and earlier.state == GoalState.DONE:
                break
            blocker_id, blocker = blocker.after, earlier
        cause = f"It starts from the result of goal {after}"
        if blocker and blocker.state in ACTIVE_STATES:
            return WaitCondition(StateReason.QUEUE, f"{cause}, once that is done.")
        subject = "which" if blocker_id == after else f"which waits for goal {blocker_id}, which"
        return WaitCondition(
            StateReason.QUEUE,
            f"{cause}, {subject} {_describe_state(blocker)}.",
            f"Start it without that by `lidloop queue {goal.id} --clear-after`, or `lidloop stop {goal.id}`.",
        )

    def _find_shared_pause(self, goal: Goal) -> Goal | None:
        """Return a goal that has paused, since `goal` was created, for a cause that applies to `goal` too."""
        for paused in self._shared_pauses:
            if paused.changed_at > goal.created_at and (
                paused.reason != StateReason.ACCOUNT
                or self._get_store(paused.id).settings.base_url == self._get_store(goal.id).settings.base_url
            ):
                return paused
        return None

    def _find_goal(self, goal_id: str) -> Goal | None:
        return self._goals_by_id.get(goal_id) or self._get_store(goal_id).find_goal()


def _select_queued(goals: list[Goal]) -> list[Goal]:
    return sorted((goal for goal in goals if goal.queue_position), key=lambda goal: goal.queue_position or 0)


def _store_condition(store: GoalStore, goal: Goal, condition: WaitCondition) -> None:
    if (goal.state, goal.reason, goal.cause) != (GoalState.WAITING, condition.reason, condition.cause):
        lifecycle.set_state(store, GoalState.WAITING, condition.reason, condition.cause, condition.remedy)


def _describe_state(goal: Goal | None) -> str:
    if goal is None:
        return "was removed"
    verb = {GoalState.FAILED: "has", GoalState.STOPPED: "was"}.get(goal.state, "is")
    return f"{verb} {goal.state}" + (f" ({goal.reason})" if goal.reason else "")
