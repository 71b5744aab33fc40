"""Moves a goal's work from its workspaces to the result branch, or to patch files."""

from functools import partial

from lidloop.errors import LidloopError
from lidloop.goal import documents, permissions, publication, report
from lidloop.goal.commit_messages import select_commit_message
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import GoalState, TaskState
from lidloop.protocol.events import WarningEvent
from lidloop.protocol.records import Task
from lidloop.tools.guard import Guard
from lidloop.workspace.project import UNFINISHED_PREFIX, Project


async def deliver_result(
    store: GoalStore, project: Project, proven_commit: str | None = None, summary: str = ""
) -> None:
    """Publish the result. Without `proven_commit`, a solo session's unfinished work is the result."""
    commit = proven_commit
    if commit:
        if message := select_commit_message(store, project.followup_base, summary):
            await project.adopt_commit(commit, message)
    elif store.settings.is_solo and (commit := await _commit_solo_work(store, project)):
        await project.adopt_commit(commit)
    applied_commit = store.internal_state.applied_commit
    is_applied = applied_commit and not await project.list_changed_paths(
        applied_commit, project.result_commit
    )
    was_published = store.goal.branch or store.goal.off_branch_count
    if proven_commit or was_published or project.result_commit != project.start_commit:
        await publication.publish_result(store, project)
    with store.database.transaction(), store.edit_internal_state() as state, store.edit_goal() as goal:
        state.delivered_commit = commit or project.result_commit
        goal.applied = bool(is_applied)
        goal.unproven = report.list_unproven(store, state.delivered_commit)


async def save_remaining_work(store: GoalStore, project: Project) -> None:
    """For a goal that is over: deliver what its run could not, and save unaccepted tasks as patches."""
    if not store.goal.started:
        return
    errors: list[LidloopError] = []
    try:
        if not store.internal_state.delivered_commit:
            await deliver_result(store, project)
        for task in store.tasks.find_by_state(TaskState.WORKING, TaskState.HANDED_OVER):
            try:
                await _save_patch(store, project, task)
            except LidloopError as error:  # the other tasks are still saved
                errors.append(error)
    finally:
        await project.close()
    if store.goal.state == GoalState.STOPPED:  # if it was paused, no run has written this report
        documents.write_report(store, await project.get_result())
    if errors:
        raise errors[0]


async def _save_patch(store: GoalStore, project: Project, task: Task) -> None:
    if (patch_path := store.directory / f"{task.id}.patch").exists():
        return
    workspace = await project.open_workspace(task.id, partial(permissions.check_permission, store, task.id))
    commit = await workspace.commit_changes(task.title)
    await workspace.close()
    base_commit = await project.find_merge_base(commit)
    if await project.list_changed_paths(base_commit, commit):
        await project.write_patch(base_commit, commit, patch_path)
        text = f"The work on {task.id} was never accepted. It is saved as {patch_path}"
        store.add_event(text, WarningEvent())


async def _commit_solo_work(store: GoalStore, project: Project) -> str | None:
    """Commit the solo session's workspace without its disallowed changes. Return None if it never started."""
    session_id = store.settings.lead_name
    if store.delivered_corrections.get(session_id) is None:  # written with a session's first input
        return None
    check_permission = partial(permissions.check_permission, store, session_id)
    workspace = await project.open_workspace(session_id, check_permission)
    commit = await workspace.commit_changes(UNFINISHED_PREFIX + store.title)
    changed_paths = await project.list_session_paths(commit)
    guard, base = Guard(store.contract, [], None, check_permission), project.followup_base
    if disallowed_paths := permissions.find_disallowed_paths(store, guard, changed_paths):
        return await project.revert_paths(commit, disallowed_paths, base.reviewed_commit if base else None)
    return commit
