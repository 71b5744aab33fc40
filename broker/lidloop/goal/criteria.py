"""The items of a contract that a verifier judges, by item id."""

from lidloop.contract.types import Contract
from lidloop.goal.store import GoalStore


def get_contract_items(contract: Contract) -> dict[str, str]:
    """Return the outcome, the constraints and the criteria."""
    return {
        "outcome": contract.outcome,
        **{f"constraint-{number}": text for number, text in enumerate(contract.constraints, 1)},
        **{f"criterion-{number}": text for number, text in enumerate(contract.done.criteria, 1)},
    }


def get_judged_items(store: GoalStore) -> dict[str, str]:
    """Return the contract's items and the active corrections, which the done gate's verifier judges."""
    corrections = store.get_active_corrections()
    return get_contract_items(store.contract) | {
        f"correction-{correction.id}": correction.text for correction in corrections
    }
