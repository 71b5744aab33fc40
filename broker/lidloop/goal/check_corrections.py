"""Corrections that ask for other checks. Only an amendment changes those, so no verdict proves them."""

from lidloop.contract.amendments import may_request_check_change
from lidloop.goal.store import GoalStore


def describe_unapplied_corrections(store: GoalStore) -> dict[str, str]:
    """Return why each such correction is unproven, by item id, unless the checks were amended after it."""
    amendments = store.amendments.get_all()
    amended_at = max(
        (amendment.created_at for amendment in amendments if amendment.changes_checks), default=0
    )
    return {
        f"correction-{correction.id}": "it may ask for other checks, but the checks ran unchanged, because "
        "only `lidloop amend` changes them"
        for correction in store.get_active_corrections()
        if correction.created_at > amended_at
        and may_request_check_change(correction.text, store.contract.done.checks)
    }
