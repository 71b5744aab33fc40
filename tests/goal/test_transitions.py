"""A goal's state changes only as the transition table allows."""

from contextlib import closing

import pytest

from lidloop.contract.config import Config
from lidloop.contract.config_file import ConfigFile
from lidloop.contract.goalfile import build_contract
from lidloop.errors import ErrorCode
from lidloop.goal.lifecycle import TRANSITIONS, set_state
from lidloop.goal.store import GoalStore
from lidloop.host.api_keys import DEFAULT_URL
from lidloop.messaging.service import MessageService
from lidloop.orchestration.preflight import resolve_settings
from lidloop.protocol.enums import GoalState, StateReason
from lidloop.protocol.records import Goal
from lidloop.store.database import Database
from lidloop.store.events import EventLog
from tests.support.errors import raises_error


@pytest.fixture
def store(tmp_path):
    """The store of a running goal."""
    contract = build_contract({"outcome": "It works", "done": {"checks": ["true"]}}, tmp_path, Config())
    with closing(Database(tmp_path / "store.db")) as database:
        events = EventLog(database)
        store = GoalStore(events, MessageService(events), ConfigFile(tmp_path / "config.toml"), "0123abcd")
        goal = Goal(
            id=store.id,
            state=GoalState.RUNNING,
            outcome=contract.outcome,
            project_directory=contract.project_directory,
            budget=contract.budget,
            created_at=0,
            changed_at=0,
        )
        store.complete_launch(goal, resolve_settings(contract, Config(), DEFAULT_URL, {}))
        yield store


def test_the_table_has_every_state_and_assigns_each_reason_to_one():
    assert TRANSITIONS.keys() == set(GoalState)
    assert sorted(reason for rule in TRANSITIONS.values() for reason in rule.reasons) == sorted(StateReason)


@pytest.mark.parametrize(
    ("state", "reason", "next_state"),
    [
        (GoalState.DONE, None, GoalState.STOPPED),
        (GoalState.STOPPED, None, GoalState.RUNNING),
        (GoalState.FAILED, StateReason.IMPOSSIBLE, GoalState.RUNNING),
        (GoalState.PAUSED, StateReason.USER, GoalState.DONE),
    ],
)
def test_a_transition_outside_the_table_is_refused_and_changes_nothing(store, state, reason, next_state):
    set_state(store, state, reason)
    expected = store.goal, store.events.last_seq
    with raises_error(ErrorCode.INVALID_STATE):
        set_state(store, next_state)
    assert (store.goal, store.events.last_seq) == expected


@pytest.mark.parametrize("reason", [None, StateReason.TIMER])
def test_a_state_requires_one_of_its_own_reasons(store, reason):
    with pytest.raises(ValueError, match="not a reason"):
        set_state(store, GoalState.PAUSED, reason)


def test_resuming_a_failed_goal_clears_its_cause_and_remedy(store):
    set_state(store, GoalState.FAILED, StateReason.ERROR, "The server refused.")
    assert store.goal.cause == "The server refused."
    assert store.goal.detail == "The server refused. Fix the cause, then run `lidloop resume 0123abcd`."
    set_state(store, GoalState.RUNNING)
    assert (store.goal.detail, store.goal.remedy) == ("", "")
