"""Turns a contract into a running or queued goal."""

import asyncio
import re
import time
from typing import NamedTuple

from msgspec.structs import replace

from lidloop.contract.types import deny_all
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import documents
from lidloop.goal.store import GoalStore
from lidloop.host import api_keys, autostart
from lidloop.orchestration.baselines import encode_command_inputs
from lidloop.orchestration.branch_names import validate_branch_name
from lidloop.orchestration.demo import create_project
from lidloop.orchestration.manager import GoalManager
from lidloop.orchestration.preflight import PreflightResult, resolve_settings, store_baseline
from lidloop.orchestration.queue import MAX_QUEUED_GOALS
from lidloop.orchestration.starter import save_trial_hosts
from lidloop.protocol.control import Launch
from lidloop.protocol.enums import GoalState
from lidloop.protocol.events import PreflightEvent
from lidloop.protocol.launch import GOAL_ID_LENGTH
from lidloop.protocol.records import Goal
from lidloop.sandbox.probe import check_sandbox
from lidloop.utils.tasks import BackgroundTasks
from lidloop.workspace.git.user_git import GitSettings
from lidloop.workspace.project import Project

MAX_CONCURRENT_LAUNCHES = 100
MAX_START_DELAY_DAYS = 31


class _Trial(NamedTuple):
    """What a launch learns from its snapshot. The other launches of its batch reuse it."""

    result: PreflightResult
    git_settings: GitSettings | None


class GoalLauncher:
    """Validates launch requests, runs their preflight, and starts or queues their goals."""

    def __init__(self, manager: GoalManager) -> None:
        self._manager = manager
        self._launching_ids: set[str] = set()
        self._prefetch_tasks = BackgroundTasks()
        self._batch_trials: dict[tuple[str, bytes, str | None, str | None], _Trial] = {}

    async def launch_demo(self, goal_id: str, environment: dict[str, str]) -> GoalStore:
        store = self._open_store(goal_id)
        if store.find_goal():
            return store
        await self._manager.cleanup.remove_goal(store)
        contract = await asyncio.to_thread(create_project, store.demo_directory)
        return await self.launch_goal(Launch(goal_id, contract, environment), is_demo=True)

    async def launch_goal(self, request: Launch, *, is_demo: bool = False) -> GoalStore:
        """Launch a goal. A repeated request returns the same goal, and a failed one leaves nothing stored."""
        store = self._open_store(request.id)
        if store.find_goal():
            return store
        self._check_limits(request)
        self._launching_ids.add(store.id)
        try:
            project = await self._prepare_goal(store, request, is_demo=is_demo)
        except Exception:
            await self._manager.cleanup.remove_goal(store)
            raise
        finally:
            self._launching_ids.discard(store.id)
        if project:
            self._manager.start_run(store, project)
        elif store.goal.queue_position is None and store.id not in self._manager.runs:
            self._manager.resume_run(store)
        return store

    def _open_store(self, goal_id: str) -> GoalStore:
        if not re.fullmatch(f"[0-9a-f]{{{GOAL_ID_LENGTH}}}", goal_id):
            raise LidloopError(
                f"The goal id {goal_id[:80]!r} is not {GOAL_ID_LENGTH} lowercase hexadecimal digits.",
                code=ErrorCode.INVALID_VALUE,
            )
        if goal_id in self._launching_ids:
            raise LidloopError(f"Goal {goal_id} is already being launched.", code=ErrorCode.INVALID_STATE)
        return self._manager.get_store(goal_id)

    def _check_limits(self, request: Launch) -> None:
        if len(self._launching_ids) >= MAX_CONCURRENT_LAUNCHES:
            raise LidloopError(
                f"The limit of {MAX_CONCURRENT_LAUNCHES} goals in preflight has been reached.",
                code=ErrorCode.LIMIT_EXCEEDED,
                remedy="Try again when one of them has been launched.",
            )
        if len(self._manager.queue.list_goals()) >= MAX_QUEUED_GOALS:
            raise LidloopError(
                f"The limit of {MAX_QUEUED_GOALS:,} queued goals has been reached.",
                code=ErrorCode.LIMIT_EXCEEDED,
                remedy="Wait until some have started, or stop some.",
            )
        delay_days = ((request.start_at or 0) - time.time()) / (24 * 3600)
        if not delay_days < MAX_START_DELAY_DAYS:  # also refuses NaN
            raise LidloopError(
                f"The start time is {delay_days:.1f} days from now, and the limit is "
                f"{MAX_START_DELAY_DAYS} days.",
                code=ErrorCode.LIMIT_EXCEEDED,
                remedy="Choose an earlier time.",
            )

    async def _prepare_goal(self, store: GoalStore, request: Launch, *, is_demo: bool) -> Project | None:
        """Store the goal. Return its project if it can start on the snapshot that preflight has used."""
        manager, config = self._manager, self._manager.config_file.load()
        base_url = api_keys.DEFAULT_URL if is_demo else api_keys.get_server_url(config, request.environment)
        await manager.cleanup.wait_for_cleanup(store.id)
        await asyncio.shield(manager.model_clients.sdk_loaded)
        settings = resolve_settings(request.contract, config, base_url, request.environment)
        goal = self._create_goal(request, is_demo=is_demo)
        if request.branch is not None:
            await validate_branch_name(manager, request, request.branch)
            settings = replace(settings, branch_name=request.branch)
        store.begin_launch(settings)
        reboot_warnings = [] if is_demo else await self._connect_model_server(store, request.environment)
        documents.create_directory(store)
        project = manager.projects.get_project(store)
        batch_key = (request.batch_id, encode_command_inputs(settings.contract), goal.after, goal.base_ref)
        if not (trial := self._batch_trials.get(batch_key)):
            trial = await self._run_preflight(store, project, goal, request)
            if request.batch_id:  # only the latest batch is kept
                self._batch_trials = {
                    key: value for key, value in self._batch_trials.items() if key[0] == request.batch_id
                } | {batch_key: trial}
        goal.created_at = goal.changed_at = goal.counted_at = time.time()
        if condition := manager.queue.find_condition(goal):
            goal.state, goal.reason, goal.remedy = GoalState.WAITING, condition.reason, condition.remedy
            goal.detail = f"{condition.cause} {condition.remedy}".rstrip()
            goal.started = False
        with store.database.transaction():
            for number, quoted_input in enumerate(request.quoted_inputs, 1):
                store.quoted_inputs.put(number, quoted_input)
            settings = replace(
                store_baseline(store, trial.result),
                warnings=[*settings.warnings, *reboot_warnings],
                git_settings=trial.git_settings,
            )
            store.complete_launch(goal, settings)
            if condition:
                manager.queue.start_or_enqueue(store)
        return project if goal.started else None

    def _create_goal(self, request: Launch, *, is_demo: bool) -> Goal:
        contract, predecessor = request.contract, None
        if request.after is not None:
            predecessor = self._manager.find_store(request.after).goal
            _validate_predecessor(predecessor, request)
        now = time.time()
        return Goal(
            id=request.id,
            state=GoalState.RUNNING,
            outcome=contract.outcome,
            project_directory=contract.project_directory,
            budget=contract.budget,
            created_at=now,
            changed_at=now,
            start_at=request.start_at,
            after=predecessor.id if predecessor else None,
            base_ref=request.base_ref,
            started=False,
            demo=is_demo,
        )

    async def _run_preflight(self, store: GoalStore, project: Project, goal: Goal, request: Launch) -> _Trial:
        """Test the contract on a snapshot. Keep that, and set `goal.started`, if the goal can start now."""
        manager, contract = self._manager, store.contract
        is_trial = manager.queue.find_condition(goal) is not None
        if contract.permissions.sandbox:
            await check_sandbox()
        store.add_event("Taking a snapshot of the project", PreflightEvent())
        await project.take_snapshot(
            request.environment, await manager.starter.find_source(goal.after, goal.base_ref)
        )
        predecessor = manager.get_store(goal.after).find_goal() if goal.after else None
        workspace_task = None
        if not (is_trial or contract.setup):  # the lead's workspace does not depend on the checks
            workspace_task = asyncio.create_task(project.open_workspace(store.settings.lead_name, deny_all))
        try:
            try:
                result = await manager.starter.preflight.run(
                    store,
                    project,
                    shell_environment=request.environment,
                    ignore_denials=request.ignore_denials,
                    is_trial=is_trial,
                    has_pending_predecessor=predecessor is not None and predecessor.state != GoalState.DONE,
                )
            finally:
                if workspace_task:
                    await workspace_task
        except BaseException:
            await project.close()
            raise
        trial = _Trial(result, project.git_settings)
        goal.started = not is_trial and manager.queue.find_condition(goal) is None
        if not goal.started:
            save_trial_hosts(store, project)
            await project.delete_all_data()
        elif predecessor:
            goal.base_ref = predecessor.branch or predecessor.base_ref
        return trial

    async def _connect_model_server(self, store: GoalStore, environment: dict[str, str]) -> list[str]:
        """Resolve the goal's credentials, and return warnings if it would not resume after a reboot."""
        settings = store.settings
        is_shell_key = self._manager.credentials.store_from_environment(
            store.id, settings.base_url, settings.contract.permissions.secrets, environment
        )
        client = await self._manager.model_clients.connect_goal(store.id, settings.base_url)
        # This overlaps with preflight, and opens the connection for the first request.
        lead_model = settings.get_model_info(settings.resolve_model_name(settings.lead_name))
        self._prefetch_tasks.start(client.get_limits(lead_model))
        return await self._get_reboot_warnings(settings.base_url, is_shell_key=is_shell_key)

    async def _get_reboot_warnings(self, base_url: str, *, is_shell_key: bool) -> list[str]:
        if not autostart.is_enabled():
            login = ", and `lidloop login` if the key is only in this shell" if is_shell_key else ""
            return [
                f"After a reboot this goal waits until Lidloop is started. Run `lidloop autostart on`{login}."
            ]
        try:
            if not is_shell_key or await self._manager.credentials.get_keyring_key(base_url):
                return []
        except LidloopError:  # the keyring is unavailable, so it cannot supply the key either
            pass
        return [
            "The key is only in this shell, so after a reboot this goal would pause. Run `lidloop login`."
        ]


def _validate_predecessor(predecessor: Goal, request: Launch) -> None:
    if request.base_ref is not None:
        message = "A goal cannot start both from a git ref and from another goal's result."
        remedy = "Give only one of --from and --after."
    elif predecessor.project_directory != request.contract.project_directory:
        message = f"Goal {predecessor.id} is in another project, {predecessor.project_directory}."
        remedy = "A goal can start only from the result of a goal in its own project."
    elif predecessor.is_over and predecessor.state != GoalState.DONE:
        message = f"Goal {predecessor.id} has ended ({predecessor.state}), so it has no result to wait for."
        remedy = f"To build on its work, use --from {predecessor.branch}." if predecessor.branch else ""
    else:
        return
    raise LidloopError(message, code=ErrorCode.INVALID_VALUE, remedy=remedy)
