"""The operations that the user can perform on a goal."""

from collections.abc import Mapping

from lidloop.contract.types import Action, BudgetAmounts
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import budget, corrections, documents, lifecycle, permissions
from lidloop.goal.checkpoints import format_answer
from lidloop.goal.store import GoalStore
from lidloop.messaging.service import USER_ADDRESS
from lidloop.orchestration import chains, reviews
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.control import Answer
from lidloop.protocol.enums import GoalState, SessionState, StateReason
from lidloop.protocol.events import RemovedEvent
from lidloop.protocol.records import ACTIVE_STATES, Checkpoint, Correction, Goal
from lidloop.protocol.spend import DailyLimit
from lidloop.session.hooks import GoalHalted
from lidloop_resources import render_prompt


class GoalController:
    """Validates and performs the user's control requests."""

    def __init__(self, manager: GoalManager) -> None:
        self._manager = manager

    async def pause_goal(self, store: GoalStore) -> Goal:
        await self._manager.require_unfinished(store, "paused")
        halt = GoalHalted(GoalState.PAUSED, StateReason.USER, "")
        if run := self._manager.runs.get(store.id):
            run.halt(halt)
        else:
            lifecycle.store_halt(store, halt)
            self._manager.queue.request_update()
        return await self._manager.wait_for_stable_state(store)

    def stop_goal(self, store: GoalStore) -> Goal:
        if not store.goal.is_over:
            self._manager.stop_goal(store)
        return store.goal

    async def wait_until_saved(self, store: GoalStore) -> Goal:
        """Return the goal once its work is saved. Raise if that failed."""
        goal = await self._manager.wait_for_stable_state(store)
        self._manager.cleanup.raise_if_unsaved(store.id)
        return goal

    async def resume_goal(self, store: GoalStore, environment: Mapping[str, str]) -> Goal:
        """Resume the goal, with any API key and secrets in the client's `environment`."""
        if store.goal.started:
            await self._manager.projects.get_project(store).upgrade_snapshot(environment)
        goal = await self._manager.require_unfinished(store, "resumed")
        if goal.reason == StateReason.BUDGET and not goal.daily_limit:
            raise LidloopError(goal.cause, code=ErrorCode.INVALID_STATE, remedy=goal.remedy)
        self._manager.credentials.store_from_environment(
            goal.id, store.settings.base_url, store.contract.permissions.secrets, environment
        )
        return self._resume_run(store)

    async def extend_budget(self, store: GoalStore, extension: BudgetAmounts) -> Goal:
        budget.validate_extension(extension)
        goal = await self._manager.require_unfinished(store, "extended")
        if goal.daily_limit and extension == BudgetAmounts():
            raise LidloopError(goal.cause, code=ErrorCode.INVALID_STATE, remedy=goal.remedy)
        budget.extend_budget(store, extension)
        return self._resume_run(store)

    def handle_daily_limit_change(self, status: DailyLimit) -> DailyLimit:
        """Resume the goals that the daily limit paused, unless the spend still exceeds it."""
        if status.spent < status.limit:
            for goal in self._manager.daily_limit.list_paused_goals():
                self._resume_run(self._manager.get_store(goal.id))
        return status

    def handle_key_change(self, base_url: str) -> None:
        """Make the paused and queued goals of `base_url` use the new key, and resume those it blocked."""
        for goal in self._manager.goals.find_by_state(GoalState.PAUSED) + self._manager.queue.list_goals():
            store = self._manager.get_store(goal.id)
            if store.settings.base_url == base_url:
                self._manager.credentials.delete_goal_key(goal.id)
                if goal.reason == StateReason.ACCOUNT:
                    self._resume_run(store)

    async def add_correction(self, store: GoalStore, text: str) -> Correction:
        await self._manager.require_unfinished(store, "corrected")
        return self._announce_correction(store, corrections.add_correction(store, text))

    async def withdraw_correction(self, store: GoalStore, correction_id: int) -> Correction:
        await self._manager.require_unfinished(store, "corrected")
        if (correction := store.corrections.get(correction_id)) is None:
            raise LidloopError(
                f"There is no correction {correction_id}.",
                code=ErrorCode.NOT_FOUND,
                remedy=f"See `lidloop tell {store.id} --list`.",
            )
        if correction.withdrawn:
            return correction
        correction.withdrawn = True
        return self._announce_correction(store, corrections.save_correction(store, correction))

    def answer_checkpoint(self, checkpoint: Checkpoint, answer: Answer) -> Checkpoint:
        """Store the answer and any grant, and send them to the lead and to the session that was denied."""
        store = self._manager.get_store(checkpoint.goal)
        lead_name = store.settings.lead_name
        with store.database.transaction():
            checkpoint = store.checkpoints.answer(checkpoint, answer)
            text = render_prompt(
                "team.checkpoint_answered", id=checkpoint.id, outcome=format_answer(checkpoint)
            )
            if checkpoint.action:
                if answer.approve:
                    permissions.add_grant(store, checkpoint.action, answer.scope)
                    if checkpoint.action.kind == "secret":
                        project = self._manager.projects.get_project(store)
                        project.grant_withheld_file(checkpoint.action.target)
                text += f" {_describe_decision(checkpoint.action, answer)}"
                requester = store.sessions.get(checkpoint.subject)
                if requester and requester.state != SessionState.ENDED and requester.id != lead_name:
                    store.send_broker_message(requester.id, text)
            store.send_broker_message(lead_name, text)
            if checkpoint.note:
                store.messages.enqueue_message(USER_ADDRESS, store.get_address(lead_name), checkpoint.note)
        if run := self._manager.runs.get(store.id):
            run.stall_detector.reset_warnings()
        return checkpoint

    async def apply_result(self, store: GoalStore) -> list[str]:
        if (await self._manager.wait_for_stable_state(store)).state in ACTIVE_STATES:
            raise LidloopError(
                f"Goal {store.id} is still active.",
                code=ErrorCode.INVALID_STATE,
                remedy=f"Wait for it, or run `lidloop pause {store.id}` first.",
            )
        lifecycle.require_started(store.goal)
        self._manager.cleanup.raise_if_undelivered(store)
        await chains.require_applied_predecessor(self._manager, store)
        await reviews.require_resolved_result(store, self._manager.projects.get_project(store))
        try:
            return await self._manager.results.apply_result(store)
        except LidloopError as error:
            if error.code == ErrorCode.CONFLICT and store.goal.is_over and not store.goal.demo:
                error.remedy += f" Or have the goal resolve it: `lidloop continue {store.id} --rebase`."
            raise

    async def undo_apply(self, store: GoalStore) -> list[str]:
        lifecycle.require_started(store.goal)
        return await self._manager.results.undo_apply(store)

    async def remove_goal(self, store: GoalStore, *, force: bool, delete_branch: bool = False) -> None:
        if force:
            self.stop_goal(store)
        else:
            chains.require_no_waiting_successor(self._manager, store)
        await self._manager.wait_for_stable_state(store)
        if not force:
            self._manager.cleanup.raise_if_unsaved(store.id)
        async with self._manager.results.guard_removal(store, force=force):
            project = self._manager.projects.get_project(store)
            await reviews.remove_review_files(store, project, force=force, delete_branch=delete_branch)
            await self._manager.cleanup.remove_goal(store)
        store.add_event("The goal was removed", RemovedEvent())
        self._manager.queue.request_update()

    def _resume_run(self, store: GoalStore) -> Goal:
        if store.id not in self._manager.runs:
            # Another instance, because an amendment may have replaced the settings that `store` has cached.
            self._manager.queue.start_or_enqueue(self._manager.get_store(store.id))
        return store.goal

    def _announce_correction(self, store: GoalStore, correction: Correction) -> Correction:
        if run := self._manager.runs.get(store.id):
            run.handle_correction()
        documents.write_contract(store)
        return correction


def _describe_decision(action: Action, answer: Answer) -> str:
    if not answer.approve:
        return render_prompt("team.not_granted", kind=action.kind, target=action.target)
    if answer.scope == "once":
        return render_prompt("team.granted_once", kind=action.kind, target=action.target)
    return render_prompt("team.granted_goal", kind=action.kind, target=action.target)
