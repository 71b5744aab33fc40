"""Opens and dismisses the result of a goal that has ended, and deletes its checkout and its branch."""

from collections.abc import Mapping
from contextlib import suppress

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import lifecycle, publication, report
from lidloop.goal.store import GoalStore
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.enums import ReviewState
from lidloop.protocol.events import ReviewEvent
from lidloop.protocol.records import ACTIVE_STATES, Goal
from lidloop.protocol.review_requests import Checkout
from lidloop.utils.text import format_list
from lidloop.workspace.checkout import ResultCheckout
from lidloop.workspace.git.publish import BranchStatus
from lidloop.workspace.project import Project

MAX_LISTED_PATHS = 10


async def dismiss_result(manager: GoalManager, store: GoalStore, *, undo: bool) -> Goal:
    if (goal := await manager.wait_for_stable_state(store)).review is None:
        cause = "changed nothing" if goal.is_over else "has not ended"
        remedy = (
            f"`lidloop rm {goal.id}` deletes it." if goal.is_over else f"`lidloop stop {goal.id}` ends it."
        )
        raise LidloopError(
            f"Goal {goal.id} {cause}, so it has no result to review.",
            code=ErrorCode.INVALID_STATE,
            remedy=remedy,
        )
    if undo == (goal.review == ReviewState.DISMISSED):
        with store.database.transaction(), store.edit_goal() as goal:
            goal.review = ReviewState.PENDING if undo else ReviewState.DISMISSED
            store.add_event(f"The result was {'restored for review' if undo else 'dismissed'}", ReviewEvent())
    return store.goal


async def open_checkout(manager: GoalManager, store: GoalStore, environment: Mapping[str, str]) -> Checkout:
    project = await get_settled_project(manager, store)
    async with manager.results.lock_project(store):
        await project.upgrade_snapshot(environment)
        status = await update_branch(store, project, environment, sign=False)
        checkout, branch = ResultCheckout(project), store.goal.branch
        is_on_branch = await checkout.update(branch, store.contract, store.settings.environment)
    warnings = []
    if not branch:
        warnings.append("The result is on no branch, so `lidloop continue` does not get edits made here.")
    elif not is_on_branch:
        warnings.append(f"The branch {branch} is checked out in {status.worktree}, so commit there instead.")
    if commands := store.contract.setup or await project.dependencies.list_reinstall_commands(
        project.result_commit
    ):
        warnings.append(f"It has a copy of your dependencies. To update them, run: {' && '.join(commands)}")
    return Checkout(str(checkout.project_directory), branch if is_on_branch else None, warnings)


async def get_settled_project(manager: GoalManager, store: GoalStore) -> Project:
    """Return the project of a goal whose result is saved and is not being changed, or raise."""
    goal = await manager.wait_for_stable_state(store)
    lifecycle.require_started(goal)
    if goal.state in ACTIVE_STATES:
        raise LidloopError(
            f"Goal {goal.id} is still active.",
            code=ErrorCode.INVALID_STATE,
            remedy=f"Wait for it, or run `lidloop pause {goal.id}` first.",
        )
    manager.cleanup.raise_if_undelivered(store)
    project = manager.projects.get_project(store)
    await require_resolved_result(store, project)
    return project


async def require_resolved_result(store: GoalStore, project: Project) -> None:
    if paths := await project.list_unresolved_paths(project.result_commit):
        command = (
            f"continue {store.id} 'Resolve the conflicts'" if store.goal.is_over else f"resume {store.id}"
        )
        raise LidloopError(
            f"Goal {store.id} has unresolved conflicts in {format_list(paths, MAX_LISTED_PATHS)}.",
            code=ErrorCode.INVALID_STATE,
            remedy=f"Run `lidloop {command}`.",
        )


async def update_branch(
    store: GoalStore, project: Project, environment: Mapping[str, str], *, sign: bool
) -> BranchStatus:
    """Publish again if the branch was deleted, lacks the result or, with `sign`, is unsigned or format 1."""
    goal, git = store.goal, project.publisher.git
    status = await project.publisher.get_status(goal.branch)
    is_missing = not (goal.branch and await git.has_commit(f"refs/heads/{goal.branch}"))
    needs_rewrite = sign and not status.is_changed and (status.signing_error or not status.published)
    if project.result_commit != project.start_commit and (is_missing or needs_rewrite):
        await publication.publish_result(store, project, environment if sign else None)
        with store.edit_goal() as goal:
            goal.unproven = report.list_unproven(store, store.internal_state.delivered_commit)
        status = await project.publisher.get_status(goal.branch)
    return status


async def remove_review_files(
    store: GoalStore, project: Project, *, force: bool, delete_branch: bool
) -> None:
    """Delete the goal's checkout, and with `delete_branch` its branch. Unless `force`, lose no work."""
    if not store.goal.started:
        return
    checkout = ResultCheckout(project)
    if not (delete_branch or checkout.root.exists()):
        return
    status = await project.publisher.get_status(store.goal.branch) if delete_branch else None
    if status and status.worktree not in ("", str(checkout.root)):
        raise LidloopError(
            f"The branch {status.name} is checked out in {status.worktree}.",
            code=ErrorCode.CONFLICT,
            remedy="Switch to another branch there, or keep this one.",
        )
    if not force and (loss := await _describe_loss(store, project, checkout, status)):
        remedy = f"To delete it regardless, add --force to `lidloop rm {store.id}`."
        raise LidloopError(loss, code=ErrorCode.UNDELIVERED_WORK, remedy=remedy)
    with suppress(LidloopError):  # the goal's directory is deleted next in any case
        await checkout.delete()
    if status and status.name and await project.publisher.git.has_commit(f"refs/heads/{status.name}"):
        await project.publisher.git.run("branch", "--quiet", "-D", "--", status.name)


async def _describe_loss(
    store: GoalStore, project: Project, checkout: ResultCheckout, status: BranchStatus | None
) -> str | None:
    if paths := await checkout.list_edited_paths(include_untracked=True):
        return f"The checkout {checkout.root} has your edits to {format_list(paths, MAX_LISTED_PATHS)}."
    if await checkout.has_detached_commits():
        return f"The checkout {checkout.root} has commits that are on no branch."
    if not (status and status.tip):
        return None
    refs = await project.publisher.git.read_text(
        "for-each-ref", "--format=%(refname)", f"--contains={status.tip}"
    )
    if set(refs.splitlines()) - {f"refs/heads/{status.name}"}:
        return None
    if status.is_changed:
        return f"The branch {status.name} has your own commits, which no other branch has."
    if store.goal.review != ReviewState.DISMISSED and await project.list_undelivered_paths(None):
        return f"The branch {status.name} is neither merged, pushed, applied nor dismissed."
    return None
