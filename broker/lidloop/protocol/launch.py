"""Construction of the request that starts a goal."""

import os

from lidloop.contract.types import Contract
from lidloop.protocol.control import Launch

GOAL_ID_LENGTH = 8  # hexadecimal digits


def generate_goal_id() -> str:
    return os.urandom(GOAL_ID_LENGTH // 2).hex()


def get_client_environment() -> dict[str, str]:
    """Return this process's variables, of which the broker keeps only those that a goal needs."""
    return {
        name.decode(errors="replace"): value.decode(errors="replace") for name, value in os.environb.items()
    }


def build_launch_request(contract: Contract) -> Launch:
    """Return a request for an immediate start. The caller sets any other field."""
    return Launch(generate_goal_id(), contract, get_client_environment())
