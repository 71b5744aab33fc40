"""Reopens an ended goal. Only the control socket reaches this."""

from pathlib import Path

from lidloop.contract.types import BudgetAmounts
from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import budget, corrections, documents, lifecycle, reopening
from lidloop.goal.store import GoalStore
from lidloop.orchestration import chains, followup_plans
from lidloop.orchestration.manager import GoalManager
from lidloop.orchestration.review_feedback import ReviewFeedback, fetch_feedback
from lidloop.protocol.enums import GoalState
from lidloop.protocol.events import ReviewEvent
from lidloop.protocol.records import Goal
from lidloop.protocol.review_requests import Continue
from lidloop.team.quoted_inputs import format_quoted_inputs
from lidloop.utils.text import format_list
from lidloop.workspace.checkout import ResultCheckout
from lidloop.workspace.followup import FollowupPlan, FollowupPlanner, discard_plan
from lidloop.workspace.git.publish import BranchStatus
from lidloop.workspace.git.snapshot_source import SnapshotSource
from lidloop.workspace.project import Project
from lidloop_resources import render_prompt

MAX_LISTED_PATHS = 10


async def continue_goal(manager: GoalManager, store: GoalStore, request: Continue) -> None:
    """Reopen the goal, and start or queue it. If this raises, the goal is unchanged."""
    extension = BudgetAmounts(request.seconds, request.tokens, request.cost)
    budget.validate_extension(extension)
    _validate_request(store, await manager.wait_for_stable_state(store), request)
    feedback = await fetch_feedback(store, request.environment) if request.from_pull_request else None
    if not (feedback or request.text or request.rebase):
        raise LidloopError(
            f"The pull request of goal {store.id} has no new comment and no failed CI job.",
            code=ErrorCode.NOT_FOUND,
            remedy="Wait for its review and its CI, or say what should change.",
        )
    await manager.cleanup.wait_for_cleanup(store.id)
    manager.cleanup.raise_if_unsaved(store.id)
    async with manager.results.lock_project(store):
        _validate_request(store, store.goal, request)  # another client may have continued it
        settings, project = store.settings, manager.projects.get_project(store)
        try:
            manager.credentials.store_from_environment(
                store.id, settings.base_url, settings.contract.permissions.secrets, request.environment
            )
            await manager.model_clients.connect_goal(store.id, settings.base_url)
            plan, keeps_predecessor = None, True
            if store.goal.started:
                plan, keeps_predecessor = await _create_plan(manager, store, project, request)
            with store.database.transaction():
                _store_followup(store, request, plan, feedback)
                if not keeps_predecessor:
                    with store.edit_goal() as goal:
                        goal.after = goal.base_ref = None
                if extension != BudgetAmounts():
                    budget.extend_budget(store, extension)
        except Exception:
            manager.credentials.delete_goal_secrets(store.id)
            await discard_plan(store.work_directory)
            raise
        followup_plans.activate_pending_plan(store, project)
        documents.write_contract(store)
        manager.queue.start_or_enqueue(store)
        await discard_plan(store.work_directory)


def _validate_request(store: GoalStore, goal: Goal, request: Continue) -> None:
    if not goal.is_over:
        remedy = f"Add a correction with `lidloop tell {goal.id} TEXT`"
        if goal.state in (GoalState.PAUSED, GoalState.FAILED):
            remedy += f", and run `lidloop resume {goal.id}`"
        raise LidloopError(
            f"Goal {goal.id} has not ended.", code=ErrorCode.INVALID_STATE, remedy=f"{remedy}."
        )
    if goal.demo:
        raise LidloopError(
            "The demo's model is scripted, so its goal cannot be continued.",
            code=ErrorCode.INVALID_STATE,
            remedy="Start a goal of your own with `lidloop run`.",
        )
    if request.text or not (request.rebase or request.from_pull_request):
        corrections.validate_correction(store, request.text)


async def _create_plan(
    manager: GoalManager, store: GoalStore, project: Project, request: Continue
) -> tuple[FollowupPlan, bool]:
    """Return the plan, and whether the goal still builds on its `after` or `base_ref`."""
    goal = store.goal
    if not Path(goal.project_directory).is_dir():
        raise LidloopError(
            f"The project {goal.project_directory} does not exist.",
            code=ErrorCode.NOT_FOUND,
            remedy="Restore the directory, or take the result from `lidloop diff`.",
        )
    await project.upgrade_snapshot(request.environment)
    status = await project.publisher.get_status(goal.branch)
    await _require_free_branch(project, status)
    source = None
    if request.rebase:
        await _require_no_applied_changes(store, project)
        source = await _find_rebase_source(manager, store)
    planner = FollowupPlanner(
        project, store.contract, manager.credentials.get_goal_environment(store), request.environment
    )
    plan = await planner.create_plan(
        status, is_proven=goal.state == GoalState.DONE, rebase=request.rebase, source=source
    )
    return plan, not request.rebase or source is not None


async def _require_free_branch(project: Project, status: BranchStatus) -> None:
    """Refuse a follow-up whose result could not be published, or would lack the user's edits."""
    checkout = ResultCheckout(project)
    if status.worktree and status.worktree != str(checkout.root) and status.published:
        raise LidloopError(
            f"The branch {status.name} is checked out in {status.worktree}, so Lidloop could not update it.",
            code=ErrorCode.CONFLICT,
            remedy="Commit your edits there, run `git switch -` or `git switch --detach`, and try again.",
        )
    if checkout.is_worktree and (paths := await checkout.list_edited_paths(include_untracked=False)):
        raise LidloopError(
            f"The checkout {checkout.root} has uncommitted edits to {format_list(paths, MAX_LISTED_PATHS)}.",
            code=ErrorCode.CONFLICT,
            remedy="Commit them there so that the goal gets them, or stash them.",
        )


async def _require_no_applied_changes(store: GoalStore, project: Project) -> None:
    """Refuse a rebase onto the goal's own uncommitted changes, which would remove them from its branch."""
    if not (applied_commit := project.applied_commit):
        return
    origin, git = project.snapshot.origin, project.publisher.git
    applied_paths = {
        change.path for change in await project.repository.list_changes(project.start_commit, applied_commit)
    }
    if origin.git_directory:
        rows = await git.read_list("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
        applied_paths &= {row[3:] for row in rows}
    if applied_paths:
        raise LidloopError(
            f"Goal {store.id} is applied to your working tree, and is not committed there.",
            code=ErrorCode.CONFLICT,
            remedy=f"Commit those changes, or run `lidloop apply --undo {store.id}`, and then rebase.",
        )


async def _find_rebase_source(manager: GoalManager, store: GoalStore) -> SnapshotSource | None:
    """Return the result of a predecessor that the working tree lacks, or None for the working tree."""
    try:
        await chains.require_applied_predecessor(manager, store)
    except LidloopError as error:
        if error.code != ErrorCode.CONFLICT:
            raise
        after = store.goal.after
        if not (after and manager.get_store(after).goal.state == GoalState.DONE):
            raise
        return await manager.starter.find_source(after, None)
    return None


def _store_followup(
    store: GoalStore, request: Continue, plan: FollowupPlan | None, feedback: ReviewFeedback | None
) -> None:
    quoted_sections = []
    if feedback:
        for key, quoted_input in feedback.items():
            store.quoted_inputs.put(key, quoted_input)
        quoted_sections = format_quoted_inputs(list(feedback.values()), store.contract.compaction.window // 2)
    reopening.reopen_lead(store, "\n".join(quoted_sections))
    cancelled_task_ids = reopening.cancel_open_tasks(store)
    lifecycle.reopen_goal(store)
    store.add_event(_describe_followup(request, plan, feedback), ReviewEvent())
    if request.text:
        corrections.add_correction(store, request.text)
    if plan is None:
        return
    followup_plans.store_pending_plan(store, plan)
    with store.edit_internal_state() as state:
        state.delivered_commit = state.commit_message = ""
        # What `setup` installed was deleted when the goal ended.
        state.needs_setup = bool(store.contract.setup)
        state.needs_baseline |= plan.has_new_snapshot or state.needs_setup
        if plan.has_new_snapshot:
            state.applied_commit, state.paths_in_working_tree = "", []
    sentences = [render_prompt("followup.continued")]
    sentences += [render_prompt("followup.user_commits")] if plan.user_tip else []
    sentences += [render_prompt("followup.rebased")] if request.rebase else []
    sentences += [render_prompt("followup.feedback")] if feedback else []
    if cancelled_task_ids:
        sentences.append(render_prompt("followup.tasks_cancelled", tasks=format_list(cancelled_task_ids)))
    sentences += [render_prompt("followup.conflicts")] if plan.base.conflicting_paths else []
    message = "\n".join([" ".join(sentences), *plan.base.conflicting_paths])
    store.send_broker_message(store.settings.lead_name, message)


def _describe_followup(request: Continue, plan: FollowupPlan | None, feedback: ReviewFeedback | None) -> str:
    parts = ["The goal was continued"]
    if plan and plan.user_tip:
        parts.append("with your changes to its branch")
    if feedback:
        parts.append(f"with {len(feedback)} comments and CI logs from its pull request")
    if plan and request.rebase:
        conflicts = format_list(plan.base.conflicting_paths, MAX_LISTED_PATHS)
        parts.append(f"rebased with conflicts in {conflicts}" if conflicts else "rebased without a conflict")
    return ", ".join(parts)
