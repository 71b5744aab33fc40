"""Guards for goals that start from another goal's result."""

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.store import GoalStore
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.enums import GoalState
from lidloop.protocol.records import ACTIVE_STATES
from lidloop.utils.text import format_list

MAX_LISTED_ITEMS = 5


def require_no_waiting_successor(manager: GoalManager, store: GoalStore) -> None:
    """Refuse the removal of a done goal whose result another goal has yet to start from."""
    if store.goal.state != GoalState.DONE:
        return
    goals = manager.goals.find_by_state(*ACTIVE_STATES, GoalState.PAUSED, GoalState.FAILED)
    if successor_ids := [goal.id for goal in goals if goal.after == store.id and not goal.started]:
        raise LidloopError(
            f"These goals will start from the result of goal {store.id}: "
            f"{format_list(successor_ids, MAX_LISTED_ITEMS)}.",
            code=ErrorCode.INVALID_STATE,
            remedy="Remove it once they have started, or stop them first.",
        )


async def require_applied_predecessor(manager: GoalManager, store: GoalStore) -> None:
    """Refuse to apply a result, which has only its own changes, without the ones that it was proven with."""
    after = store.goal.after
    while after and (predecessor := (previous_store := manager.get_store(after)).find_goal()):
        project = manager.projects.get_project(previous_store)
        missing_paths = [] if predecessor.applied else await project.list_undelivered_paths(None)
        # A file that has changed since may have the predecessor's work, and the merge then decides.
        if unchanged_paths := sorted(
            set(missing_paths) - set(await project.find_modified_paths(missing_paths))
        ):
            raise LidloopError(
                f"Goal {store.id} builds on goal {after}, whose changes to "
                f"{format_list(unchanged_paths, MAX_LISTED_ITEMS)} are not in your working tree.",
                code=ErrorCode.CONFLICT,
                remedy=f"Run `lidloop apply {after}` first, or merge its branch.",
            )
        after = predecessor.after
