"""Changes the contract of a goal that has not ended. Only the control socket reaches this."""

import asyncio
import time
from weakref import WeakValueDictionary

from msgspec.structs import replace

from lidloop.contract.amendments import add_to_contract, describe_changes, drop_checks
from lidloop.contract.goalfile import validate_contract
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import documents, lifecycle, report
from lidloop.goal.records import GoalSettings
from lidloop.goal.store import GoalStore
from lidloop.orchestration.baselines import encode_command_inputs
from lidloop.orchestration.manager import GoalManager
from lidloop.orchestration.preflight import PreflightResult, validate_models
from lidloop.protocol.enums import SessionState
from lidloop.protocol.events import AmendmentEvent, PreflightEvent
from lidloop.protocol.launch_requests import Amend
from lidloop.protocol.records import (
    ACTIVE_STATES,
    DONE_GATE_CHECKPOINT_KINDS,
    RESULT_SUBJECT,
    Amendment,
)
from lidloop.session.transcript import reset_prefix
from lidloop.team.session import select_session_model
from lidloop.team.verifier import VERIFIER_NAME_PREFIX
from lidloop.workspace.project import Project

MAX_AMENDMENTS = 1000


class GoalAmender:
    """Tests an amended contract while the goal works on, and then replaces the goal's run."""

    def __init__(self, manager: GoalManager) -> None:
        self._manager = manager
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    async def amend_goal(self, goal_id: str, request: Amend) -> GoalStore:
        """Amend the goal. If this raises, the goal is unchanged."""
        manager = self._manager
        async with self._locks.setdefault(goal_id, asyncio.Lock()):
            await manager.require_unfinished(manager.get_store(goal_id), "amended")
            store = manager.get_store(goal_id)
            settings, result = _amend_settings(store, request), None
            if encode_command_inputs(settings.contract) != encode_command_inputs(store.contract):
                result = await self._run_preflight(store.with_settings(settings), request)
            try:
                while True:  # another client may resume the goal while its run ends
                    if run := manager.runs.get(goal_id):
                        run.shut_down()
                    await manager.require_unfinished(store, "amended")
                    if goal_id not in manager.runs:
                        break
                store = manager.get_store(goal_id)  # the run may have changed the settings
                self._store_amendment(store, request, result)
            finally:
                goal = (store := manager.get_store(goal_id)).find_goal()
                if (
                    goal
                    and goal.state in ACTIVE_STATES
                    and not goal.queue_position
                    and goal_id not in manager.runs
                ):
                    manager.resume_run(store)
            documents.write_contract(store)
            return store

    async def _run_preflight(self, store: GoalStore, request: Amend) -> PreflightResult:
        """Run the commands of `store.contract` on a temporary copy of the goal's start."""
        manager, goal = self._manager, store.goal
        secrets = {
            name: value
            for name, value in request.environment.items()
            if name in store.contract.permissions.secrets
        }
        environment = manager.credentials.get_project_environment(store) | secrets
        project = Project(store.directory / "amendment", store.contract, environment)
        source = (
            manager.projects.get_project(manager.get_store(store.id)).get_start_source()
            if goal.started
            else await manager.starter.find_source(goal.after, goal.base_ref)
        )
        try:
            await project.delete_all_data()
            store.add_event("Testing the amended contract", PreflightEvent())
            await project.take_snapshot(None, source, store.settings.git_settings)
            return await manager.starter.preflight.run(
                store,
                project,
                shell_environment=request.environment,
                ignore_denials=request.ignore_denials,
                is_trial=True,
                has_pending_predecessor=not goal.started and goal.after is not None,
            )
        finally:
            await project.delete_all_data()

    def _store_amendment(self, store: GoalStore, request: Amend, result: PreflightResult | None) -> None:
        old, settings = store.contract, _amend_settings(store, request)
        new = settings.contract
        if result:
            settings = result.add_findings(settings)
        amendment = Amendment(store.amendments.count() + 1, describe_changes(old, new), time.time())
        amendment.changes_checks = new.done.checks != old.done.checks
        self._manager.credentials.add_goal_secrets(store.id, new.permissions.secrets, request.environment)
        with store.database.transaction():
            store.save_settings(settings)
            store.amendments.put(amendment.id, amendment)
            store.add_event("\n".join(amendment.changes), AmendmentEvent(amendment.id))
            _cancel_done_gate(store)
            _reset_sessions(store, has_new_model=new.team.model != old.team.model)
            with store.edit_internal_state() as state, store.edit_goal() as goal:
                state.needs_baseline |= result is not None
                state.needs_setup |= new.setup != old.setup
                if state.delivered_commit:
                    goal.unproven = report.list_unproven(store, state.delivered_commit)


def _amend_settings(store: GoalStore, request: Amend) -> GoalSettings:
    """Return the goal's settings with the amended contract, or raise if it is invalid."""
    if request.dropped_checks and request.expected_amendment_count not in (None, store.amendments.count()):
        raise LidloopError(
            f"Goal {store.id} has been amended meanwhile, so its checks may have other numbers.",
            code=ErrorCode.CONFLICT,
            remedy="Look at its checks again, and repeat the amendment.",
        )
    contract = add_to_contract(drop_checks(store.contract, request.dropped_checks), request.additions)
    if contract == store.contract:
        raise LidloopError(
            f"The amendment changes nothing in the contract of goal {store.id}.",
            code=ErrorCode.INVALID_VALUE,
            remedy=f"See its contract with `lidloop show {store.id}`.",
        )
    if store.amendments.count() >= MAX_AMENDMENTS:
        raise LidloopError(
            f"Goal {store.id} has reached the limit of {MAX_AMENDMENTS:,} amendments.",
            code=ErrorCode.LIMIT_EXCEEDED,
            remedy="Start a new goal.",
        )
    validate_contract(contract)
    settings = replace(store.settings, contract=contract)
    validate_models(settings)
    if settings.lead_name != store.settings.lead_name and store.sessions.count():
        raise LidloopError(
            "A goal that has started cannot change between one session and a team.",
            field="team.developers",
            code=ErrorCode.INVALID_STATE,
            remedy="A team's size can change, and `auto` lets one session delegate. Or start a new goal.",
        )
    return settings


def _cancel_done_gate(store: GoalStore) -> None:
    """Withdraw the checkpoints and end the verifiers that judge the result by the earlier contract."""
    for checkpoint in store.checkpoints.list_open():
        if checkpoint.kind in DONE_GATE_CHECKPOINT_KINDS:
            store.checkpoints.withdraw(checkpoint)
    for assignment in store.verifier_assignments.find_by_prefix(VERIFIER_NAME_PREFIX):
        if assignment.subject == RESULT_SUBJECT:
            lifecycle.end_session(store, assignment.session)


def _reset_sessions(store: GoalStore, *, has_new_model: bool) -> None:
    """Make every session that has not ended rebuild its system prompt, which has the contract."""
    for session in store.sessions.find_by_state(SessionState.WORKING, SessionState.WAITING):
        reset_prefix(store.open_archive(session.id))
        if has_new_model:
            session.model, session.context_window = select_session_model(store, session.role)
            store.sessions.put(session.id, session)
