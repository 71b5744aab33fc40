"""One execution of a goal, from its launch or resume until it halts."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lidloop.contract.amounts import format_duration
from lidloop.errors import LidloopError
from lidloop.goal import budget, documents, lifecycle, results
from lidloop.goal.blockers import AgentStatus
from lidloop.goal.credentials import CredentialStore
from lidloop.goal.stall_detector import StallDetector
from lidloop.goal.store import GoalStore
from lidloop.ledger.daily import DailyLedger
from lidloop.ledger.ledger import Ledger
from lidloop.model.client import ModelClient
from lidloop.orchestration import project_changes
from lidloop.orchestration.failures import convert_error_to_halt
from lidloop.orchestration.model_clients import ModelClientPool
from lidloop.orchestration.state_monitor import StateMonitor
from lidloop.protocol.enums import GoalState, StateReason
from lidloop.protocol.events import SleepEvent, WarningEvent
from lidloop.session.hooks import GoalHalted
from lidloop.team.context import RunningAgent
from lidloop.team.lead import start_team
from lidloop.tools.base import Tool
from lidloop.tools.guard import Guard
from lidloop.tools.mcp.servers import McpServerPool
from lidloop.utils.tasks import CancelSignal
from lidloop.workspace.project import Project, Result
from lidloop_resources import render_prompt

MIN_REPORTED_SLEEP_SECONDS = 60  # agents are not told of a shorter system sleep


@dataclass(frozen=True)
class RunServices:
    """What all runs of a broker share."""

    credentials: CredentialStore
    model_clients: ModelClientPool
    daily_ledger: DailyLedger
    step_lock: asyncio.Lock
    prepare_run: Callable[[GoalStore, Project], Awaitable[None]]
    on_state_change: Callable[[], None]
    on_disk_full: Callable[[], None]


class GoalRun:
    """Executes a goal's agents, and implements their `RunContext`.

    All durable state is in the store, so a pause discards the run and a resume creates a new one.
    """

    def __init__(self, store: GoalStore, project: Project, services: RunServices) -> None:
        self.store = store
        self.project = project
        self.ledger = Ledger(
            store.events, store.id, services.daily_ledger, partial(budget.warn_if_near_limit, store)
        )
        self.stall_detector = StallDetector(store, self.halt)
        self.correction_signal = CancelSignal()
        self.gate_commit: str | None = None
        self.ended = asyncio.Event()
        self._services = services
        self._monitor = StateMonitor(
            store, self.stall_detector, self.get_agent_statuses, services.on_state_change
        )
        self._agents: dict[str, RunningAgent] = {}
        self._task_owners: dict[asyncio.Task[None], str] = {}  # the agent's name, or ""
        self._halted = asyncio.Event()
        self._halt: GoalHalted | None = None  # stays None in a shutdown, which leaves the state unchanged
        self._model_client: ModelClient | None = None
        self._mcp_servers: McpServerPool | None = None

    async def execute(self) -> None:
        """Run until halted. The state changes last, after the branch is written and all processes ended."""
        self._spawn_task(self._start())
        await self._halted.wait()
        await asyncio.gather(*self._task_owners, return_exceptions=True)
        result = None
        try:
            result = await self._save_work()
        except Exception as error:
            self._halt = self._convert_error(error)
        finally:
            closing = [self._mcp_servers.close()] if self._mcp_servers else []
            await asyncio.gather(self.project.close(), *closing, return_exceptions=True)
        if self._halt:
            lifecycle.store_halt(self.store, self._halt)
        if result:
            documents.write_report(self.store, result)

    def shut_down(self) -> None:
        """End the run without changing the goal's state, so that the next broker process resumes it."""
        if not self.is_halted:
            self._halted.set()
            for task in self._task_owners:
                task.cancel()

    def get_agent_statuses(self) -> dict[str, AgentStatus]:
        return {name: agent.get_status() for name, agent in self._agents.items()}

    def handle_correction(self) -> None:
        """Restart the done gate if it is running, and wake every agent."""
        self.correction_signal.cancel()
        self.stall_detector.reset_warnings()
        for agent in self._agents.values():
            agent.notify()

    def handle_system_wake(self, sleep_seconds: float) -> None:
        """Log the sleep, and make every agent check its wall-clock deadline."""
        duration = format_duration(sleep_seconds)
        with suppress(sqlite3.OperationalError):  # the disk may be full
            self.store.add_event(f"The computer slept for {duration}", SleepEvent(sleep_seconds))
        for agent in self._agents.values():
            if sleep_seconds >= MIN_REPORTED_SLEEP_SECONDS:
                agent.add_deferred_input(render_prompt("team.system_slept", time=duration))
            agent.notify()

    # The methods of `RunContext`, which documents them.

    @property
    def is_halted(self) -> bool:
        return self._halted.is_set()

    async def get_model_client(self) -> ModelClient:
        if self._model_client is None:
            self._model_client = await self._services.model_clients.get_goal_client(self.store)
        return self._model_client

    async def get_mcp_tools(self, guard: Guard) -> list[Tool]:
        return await self._mcp_servers.get_tools(guard) if self._mcp_servers else []

    def halt(self, halt: GoalHalted) -> None:
        if not self.is_halted:
            self._halt = halt
            self.shut_down()

    def request_state_update(self) -> None:
        self._monitor.request_update()

    async def yield_to_event_loop(self) -> None:
        # Steps of all goals start one at a time, so a client's request never queues behind all of them.
        async with self._services.step_lock:
            await asyncio.sleep(0)

    def start_agent(self, agent: RunningAgent) -> None:
        async def run_to_end() -> None:
            try:
                await self.run_agent(agent)
            except Exception as error:  # halt now, or the remaining agents could be reported as deadlocked
                self.halt(self._convert_error(error))
            else:
                await self.project.discard_workspace(agent.name)

        self._agents[agent.name] = agent  # before its task starts, so that it is not started twice
        self._spawn_task(run_to_end(), agent.name)

    async def run_agent(self, agent: RunningAgent) -> None:
        self._agents[agent.name] = agent
        try:
            await agent.run()
        finally:
            del self._agents[agent.name]
            self.request_state_update()

    def end_agent(self, name: str) -> None:
        async def clean_up(tasks: list[asyncio.Task[None]]) -> None:
            await asyncio.gather(*tasks, return_exceptions=True)
            self._agents.pop(name, None)  # still registered if its task was cancelled before it started
            await self.project.discard_workspace(name)

        def cancel_tasks() -> None:
            tasks = [task for task, owner in self._task_owners.items() if owner == name]
            for task in tasks:
                task.cancel()
            self._spawn_task(clean_up(tasks))

        lifecycle.end_session(self.store, name)
        self.store.database.after_commit(cancel_tasks)

    def is_agent_running(self, name: str) -> bool:
        return name in self._agents

    def _spawn_task(self, coroutine: Coroutine[Any, Any, None], owner: str = "") -> None:
        if self.is_halted:
            coroutine.close()
            return
        task = asyncio.create_task(coroutine)
        self._task_owners[task] = owner
        task.add_done_callback(self._handle_task_exit)

    def _handle_task_exit(self, task: asyncio.Task[None]) -> None:
        del self._task_owners[task]
        error: BaseException | None
        if task.cancelled():  # a CancelledError that nobody requested would end a session silently
            error = None if task.cancelling() else asyncio.CancelledError()
        else:
            error = task.exception()
        if error and not self.is_halted:
            self.halt(self._convert_error(error))

    async def _start(self) -> None:
        store = self.store
        self.ledger.charge_abandoned_reservations()
        self._services.daily_ledger.refresh_status()
        if store.internal_state.delivered_commit:
            with store.edit_internal_state() as internal_state:
                internal_state.delivered_commit = ""
        await self.get_model_client()  # so that a missing key pauses the goal before any agent starts
        await self._services.prepare_run(store, self.project)
        work_paths = await project_changes.find_work_in_working_tree(store, self.project)
        project_changes.check_symbolic_links(store, work_paths)
        if servers := await project_changes.select_trusted_servers(store, self.project, work_paths):
            self._mcp_servers = McpServerPool(
                servers,
                Path(store.contract.project_directory),
                self._services.credentials.get_goal_environment(store),
                lambda text: store.add_event(text, WarningEvent()),
            )
        start_team(self)
        await self._monitor.run()

    async def _save_work(self) -> Result | None:
        """Store the working time and deliver the result. Return the result, if it needs a report."""
        if self._halt and self._halt.reason == StateReason.DISK:
            return None
        self._monitor.stop_timer()
        if self._halt is None or not self.store.goal.started:
            return None
        await self.project.close()
        proven_commit = self.gate_commit if self._halt.state == GoalState.DONE else None
        try:
            await results.deliver_result(self.store, self.project, proven_commit, self._halt.detail)
        except LidloopError as error:
            if proven_commit:
                raise
            # A pause or a stop must succeed whatever the session left in its workspace.
            text = f"The work so far is only in its workspace, under {self.store.directory}. {error}"
            self.store.add_event(text, WarningEvent())
        return await self.project.get_result()

    def _convert_error(self, error: BaseException) -> GoalHalted:
        halt = convert_error_to_halt(error, self.store)
        if halt.reason == StateReason.DISK:
            self._services.on_disk_full()
        return halt
