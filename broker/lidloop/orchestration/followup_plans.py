"""A follow-up's plan is stored with the change of state, and only then changes the goal's files."""

from lidloop.goal.store import GoalStore
from lidloop.store.table import RecordTable
from lidloop.workspace.followup import FollowupPlan, activate_plan
from lidloop.workspace.project import Project


def store_pending_plan(store: GoalStore, plan: FollowupPlan) -> None:
    _get_table(store).put(store.id, plan)


def activate_pending_plan(store: GoalStore, project: Project) -> None:
    """Activate the stored plan, if any. Each run calls this, in case a crash interrupted it."""
    if plan := _get_table(store).get(store.id):
        activate_plan(store.work_directory, plan)
        project.reload_snapshot()
        _get_table(store).delete(store.id)


def _get_table(store: GoalStore) -> RecordTable[FollowupPlan]:
    return RecordTable(store.database, "pending_followup", FollowupPlan, store.id)
