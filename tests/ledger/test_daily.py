"""The daily ledger and its limit, on a real database."""

import asyncio
import time
from contextlib import closing

import pytest

from lidloop.contract.config_file import ConfigFile
from lidloop.contract.types import BudgetAmounts
from lidloop.goal import notifications
from lidloop.goal.daily_limit import DailyLimitPolicy
from lidloop.ledger.daily import DAY_SECONDS, DailyLimitError
from lidloop.protocol.records import Goal
from lidloop.protocol.spend import DailyLimit, PeriodCosts, ProjectCosts
from lidloop.store import schema
from lidloop.store.database import Database
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable


@pytest.fixture
def events(tmp_path):
    with closing(Database(tmp_path / "store.db")) as database:
        yield EventLog(database)


@pytest.fixture
def config_file(tmp_path):
    return ConfigFile(tmp_path / "config.toml")


@pytest.fixture
def policy(events, config_file):
    return DailyLimitPolicy(events, config_file)


def add_spend(policy, cost, project="/a"):
    policy.ledger.refresh_status()
    policy.ledger.settle_reservation(policy.ledger.reserve_cost(project, cost), cost)


def store_goal(database, goal_id, state, cost, **fields):
    goal = Goal(
        id=goal_id,
        state=state,
        outcome="",
        project_directory="/a",
        budget=BudgetAmounts(1, 1, cost),
        created_at=0,
        changed_at=0,
        **fields,
    )
    RecordTable(database, "goal", Goal, goal_id).put(goal_id, goal)


def test_default_is_100_dollars_or_the_largest_active_budget(policy, events):
    store_goal(events.database, "a", "done", 900)
    store_goal(events.database, "b", "running", 20)
    assert policy.ledger.refresh_status() == DailyLimit(0, 100, is_default=True)
    store_goal(events.database, "c", "waiting", 250)
    assert policy.ledger.refresh_status().limit == 250
    assert policy.set_limit(5) == DailyLimit(0, 5, is_default=False)
    assert policy.set_limit(None).limit == 250


def test_invalid_config_keeps_the_last_valid_limit_across_a_restart(policy, events, config_file):
    policy.set_limit(5)
    config_file.path.write_text("[limits")
    assert DailyLimitPolicy(events, config_file).ledger.refresh_status().limit == 5


def test_repeated_request_raises_the_limit_once(policy):
    policy.set_limit(10)
    assert [policy.raise_limit(10).limit, policy.raise_limit(10).limit] == [15, 15]


def test_warning_is_given_once_for_each_limit(policy, events):
    for cost in 79, 1, 1:
        add_spend(policy, cost)
    [warning] = notifications.claim_pending(events)
    assert (warning.kind, warning.daily_limit) == ("budget_near", 100)
    assert "$80 of $100" in warning.body
    policy.raise_limit(100)
    add_spend(policy, 40)
    assert [warning.daily_limit for warning in notifications.claim_pending(events)] == [150]


async def test_reservation_counts_until_it_is_settled_and_in_full_after_a_crash(policy, events, config_file):
    ledger = policy.ledger
    settled_id, _ = ledger.reserve_cost("/a", 60), ledger.reserve_cost("/a", 30)
    assert (ledger.get_remaining_cost(50), ledger.refresh_status().spent) == (10, 0)
    waiting_task = asyncio.create_task(ledger.wait_for_settlement())
    await asyncio.sleep(0)
    ledger.settle_reservation(settled_id, 1)
    await waiting_task
    restarted_ledger = DailyLimitPolicy(events, config_file).ledger
    assert restarted_ledger.get_remaining_cost(100) == 69
    with pytest.raises(DailyLimitError):
        await restarted_ledger.wait_for_settlement()


async def test_report_groups_spend_by_period_project_and_day(policy, monkeypatch):
    now = time.time()
    for age_days, cost, project in (40, 16, "/a"), (10, 8, "/b"), (1.01, 2, "/a"), (0, 1, "/a"):
        monkeypatch.setattr(time, "time", lambda age_days=age_days: now - age_days * DAY_SECONDS)
        add_spend(policy, cost, project)
    report = await policy.ledger.build_report()
    assert (report.daily_limit.spent, report.total) == (1, PeriodCosts(1, 3, 11))
    assert report.by_project == [ProjectCosts(0, 0, 8, "/b"), ProjectCosts(1, 3, 3, "/a")]
    assert [day.by_project for day in report.by_day if day.cost] == [{"/b": 8}, {"/a": 2}, {"/a": 1}]
    assert len(report.by_day) == 30


def test_spend_expires_a_day_after_the_clock_is_set_back(policy, monkeypatch):
    add_spend(policy, 7)
    earlier_time = time.time() - 365 * DAY_SECONDS
    monkeypatch.setattr(time, "time", lambda: earlier_time)
    assert policy.ledger.refresh_status().spent == 7
    earlier_time += DAY_SECONDS + 1
    assert policy.ledger.refresh_status().spent == 0


def test_migration_counts_the_earlier_charges_except_the_demos(tmp_path, monkeypatch, config_file):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        with closing(Database(tmp_path / "old.db")) as database:
            for goal_id, is_demo in ("a", False), ("b", True):
                store_goal(database, goal_id, "done", 20, demo=is_demo)
                database.execute(
                    "INSERT INTO charges (goal, at, cost) VALUES (?, ?, 3)", goal_id, time.time()
                )
    with closing(Database(tmp_path / "old.db")) as database:
        assert DailyLimitPolicy(EventLog(database), config_file).ledger.refresh_status().spent == 3
