"""Maps an error in a run to the state in which it leaves the goal."""

import logging

from lidloop.errors import LidloopError
from lidloop.goal import budget
from lidloop.goal.store import GoalStore
from lidloop.host import paths
from lidloop.ledger.daily import DailyLimitError
from lidloop.ledger.ledger import BudgetExceededError
from lidloop.model.errors import AccountError, ModelError
from lidloop.protocol.enums import GoalState, StateReason
from lidloop.protocol.spend import DAILY_LIMIT_REMEDY
from lidloop.session.hooks import GoalHalted
from lidloop.store.errors import is_disk_full, translate_storage_error

log = logging.getLogger(__name__)

_REJECTED_REQUEST_REMEDY = (
    "Fix the cause or choose another model with `lidloop amend {id} --model NAME`, then run "
    "`lidloop resume {id}`."
)


def create_disk_full_halt() -> GoalHalted:
    return GoalHalted(GoalState.PAUSED, StateReason.DISK, "The disk is full. Nothing is lost.")


def convert_error_to_halt(error: BaseException, store: GoalStore) -> GoalHalted:
    """Return the halt for `error`. An unexpected error is also logged with its traceback."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if is_disk_full(error):
        return create_disk_full_halt()
    match translate_storage_error(error) or error:
        case GoalHalted() as halt:
            return halt
        case BudgetExceededError(kind=kind):
            return budget.record_exhausted_limit(store, kind)
        case DailyLimitError(status=status):
            return GoalHalted(
                GoalState.PAUSED, StateReason.BUDGET, str(error), DAILY_LIMIT_REMEDY, status.limit
            )
        case AccountError(remedy=remedy):
            if remedy:
                remedy += " Then run `lidloop resume {id}`."
            return GoalHalted(GoalState.PAUSED, StateReason.ACCOUNT, f"{str(error).rstrip('.')}.", remedy)
        case ModelError():
            cause = f"The model server refused a request ({error})."
            return GoalHalted(GoalState.PAUSED, StateReason.REJECTED, cause, _REJECTED_REQUEST_REMEDY)
        case LidloopError() as user_error:
            cause = f"{user_error} The work is kept."
        case _:
            log.error("Goal %s failed", store.id, exc_info=error)
            cause = (
                f"Internal error: {error!r}. The work is kept. The traceback is in {paths.get_log_path()}."
            )
    return GoalHalted(GoalState.FAILED, StateReason.ERROR, cause)
