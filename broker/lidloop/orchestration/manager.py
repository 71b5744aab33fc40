"""All goals of a broker: starts and ends their runs, and recovers them after a restart."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress

from lidloop.contract.config_file import ConfigFile
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import lifecycle
from lidloop.goal.blockers import AgentStatus
from lidloop.goal.credentials import CredentialStore
from lidloop.goal.daily_limit import DailyLimitPolicy
from lidloop.goal.store import CLEANUP_RECORD_KIND, GoalStore
from lidloop.messaging.service import MessageService
from lidloop.orchestration.cleanup import CleanupManager
from lidloop.orchestration.disk_space import DiskSpaceReclaimer
from lidloop.orchestration.failures import create_disk_full_halt
from lidloop.orchestration.followup_plans import activate_pending_plan
from lidloop.orchestration.model_clients import ModelClientPool
from lidloop.orchestration.projects import ProjectRegistry
from lidloop.orchestration.queue import GoalQueue
from lidloop.orchestration.results import ResultManager
from lidloop.orchestration.run import GoalRun, RunServices
from lidloop.orchestration.starter import GoalStarter
from lidloop.protocol.enums import GoalState, StateReason
from lidloop.protocol.records import ACTIVE_STATES, Goal
from lidloop.session.hooks import GoalHalted
from lidloop.store.errors import is_disk_full
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable
from lidloop.utils.tasks import BackgroundTasks
from lidloop.workspace.project import Project

log = logging.getLogger(__name__)

DISK_FULL_RETRY_SECONDS = 10


class GoalManager:
    """Owns the runs and the services that they share. It calls `on_change` when a state changes."""

    def __init__(self, events: EventLog, config_file: ConfigFile, on_change: Callable[[], None]) -> None:
        self.events = events
        self.database = events.database
        self.config_file = config_file
        self.messages = MessageService(events)
        self.credentials = CredentialStore(config_file)
        self.model_clients = ModelClientPool(self.credentials)
        self.daily_limit = DailyLimitPolicy(events, config_file)
        self.projects = ProjectRegistry(self.credentials)
        self._reclaimer = DiskSpaceReclaimer(self.database)
        self.cleanup = CleanupManager(self.credentials, self.projects, self._reclaimer)
        self.results = ResultManager(self.database, self.projects.get_project)
        self.goals = RecordTable(events.database, "goal", Goal)
        self.runs: dict[str, GoalRun] = {}
        self.starter = GoalStarter(self.get_store, self.projects)
        self.queue = GoalQueue(self.goals, config_file, self.get_store, self.resume_run, on_change)
        self._notify_listener = on_change
        self._run_tasks = BackgroundTasks()
        self._run_services = RunServices(
            self.credentials,
            self.model_clients,
            self.daily_limit.ledger,
            asyncio.Lock(),
            self.starter.prepare_run,
            self._on_change,
            self._handle_disk_full,
        )

    def get_store(self, goal_id: str) -> GoalStore:
        if run := self.runs.get(goal_id):
            return run.store
        return GoalStore(self.events, self.messages, self.config_file, goal_id)

    def find_store(self, prefix: str) -> GoalStore:
        """Return the store of the one goal whose id starts with `prefix`."""
        if (store := self.get_store(prefix)).find_goal():
            return store
        matches = self.goals.find_by_prefix(prefix.lower()) if prefix else []
        if len(matches) > 1:
            raise LidloopError(
                f"More than one goal starts with {prefix!r}.",
                code=ErrorCode.AMBIGUOUS_ID,
                remedy="Give more of its id; see `lidloop list`.",
            )
        if not matches:
            raise LidloopError(
                f"There is no goal {prefix[:80]!r}.", code=ErrorCode.NOT_FOUND, remedy="See `lidloop list`."
            )
        return self.get_store(matches[0].id)

    def get_agent_statuses(self, goal_id: str) -> dict[str, AgentStatus]:
        return self.runs[goal_id].get_agent_statuses() if goal_id in self.runs else {}

    def recover_goals(self) -> None:
        """Resume the active goals, cleanups and applies that the previous broker process left."""
        for goal in self.goals.find_by_state(*ACTIVE_STATES):
            store = self.get_store(goal.id)
            try:
                if goal.started and (goal.start_at or 0) <= time.time() and not goal.queue_position:
                    self.resume_run(store)
                elif not goal.queue_position:
                    self.queue.start_or_enqueue(store)
            except Exception as error:  # one damaged goal must not prevent the others from resuming
                log.exception("Goal %s could not be recovered", goal.id)
                cause = f"The goal could not be recovered: {error!r}."
                lifecycle.set_state(store, GoalState.FAILED, StateReason.ERROR, cause)
        for goal_id in RecordTable(self.database, CLEANUP_RECORD_KIND, str).get_all():
            self.cleanup.start_cleanup(self.get_store(goal_id))
        self.results.start_recovery(self.get_store)
        self.results.start_format_1_scan(self.get_store)
        self._reclaimer.start_initial_scan(self.get_store)
        self.queue.update()

    def start_run(self, store: GoalStore, project: Project) -> None:
        """Start a run that uses `project` as it is, with any workspace that preflight has opened."""
        self.database.reserve_disk_space()
        run = self.runs[store.id] = GoalRun(store, project, self._run_services)
        self._run_tasks.start(self._execute_run(run))
        self._on_change()

    def resume_run(self, store: GoalStore) -> None:
        """Start a run now, with the goal's current contract and secrets. This bypasses the queue."""
        project = self.projects.get_project(store)
        activate_pending_plan(store, project)
        project.set_contract(store.contract)
        project.reset_environment(self.credentials.get_project_environment(store))
        self.start_run(store, project)

    def stop_goal(self, store: GoalStore) -> None:
        """Set the state now. The goal's processes are ended and its work is saved in the background."""

        def end_run() -> None:
            if run := self.runs.get(store.id):
                run.halt(GoalHalted(GoalState.STOPPED, None, ""))
            else:
                self.cleanup.start_cleanup(store)
            self.queue.request_update()

        lifecycle.set_state(store, GoalState.STOPPED)
        self.database.after_commit(end_run)

    async def wait_for_stable_state(self, store: GoalStore) -> Goal:
        """Wait until no halted run or cleanup is saving the goal's work, and return the goal."""
        while (run := self.runs.get(store.id)) and run.is_halted:
            await run.ended.wait()
        await self.cleanup.wait_until_saved(store)
        if (goal := store.find_goal()) is None:
            raise LidloopError(f"Goal {store.id} has been removed.", code=ErrorCode.NOT_FOUND)
        return goal

    async def require_unfinished(self, store: GoalStore, participle: str) -> Goal:
        """Return the goal in a stable state, or raise that it has ended and cannot be `participle`."""
        goal = await self.wait_for_stable_state(store)
        if goal.is_over:
            raise LidloopError(
                f"Goal {goal.id} has ended ({goal.state}), so it cannot be {participle}.",
                code=ErrorCode.INVALID_STATE,
                remedy=f"Reopen it with `lidloop continue {goal.id} TEXT`.",
            )
        return goal

    def handle_system_wake(self, sleep_seconds: float) -> None:
        self.queue.handle_system_wake(sleep_seconds)
        self.model_clients.handle_system_wake()
        for run in self.runs.values():
            run.handle_system_wake(sleep_seconds)

    async def close(self) -> None:
        self.queue.close()
        await self.results.close()
        for run in self.runs.values():
            run.shut_down()
        await self._run_tasks.wait()
        await self.cleanup.close()
        await self._reclaimer.close()

    def _on_change(self) -> None:
        self.queue.request_update()
        self._notify_listener()

    def _handle_disk_full(self) -> None:
        """Pause every goal synchronously, before another writer can use the released space."""
        self.database.release_disk_space()
        halt = create_disk_full_halt()
        for run in self.runs.values():
            run.halt(halt)
            with suppress(sqlite3.OperationalError):
                lifecycle.store_halt(run.store, halt)

    async def _execute_run(self, run: GoalRun) -> None:
        store = run.store
        try:
            await run.execute()
        except Exception as error:
            if is_disk_full(error):  # the pause could not be stored, so the goal is still active
                asyncio.get_running_loop().call_later(DISK_FULL_RETRY_SECONDS, self._retry_run, store)
            else:
                log.exception("The run of goal %s could not be finalized", store.id)
        finally:
            del self.runs[store.id]
            run.ended.set()
            self._on_change()
        self.cleanup.start_cleanup(store)
        if not self.runs:
            self.model_clients.close_idle_connections()

    def _retry_run(self, store: GoalStore) -> None:
        if store.id not in self.runs and (goal := store.find_goal()) and goal.state in ACTIVE_STATES:
            self.resume_run(store)
