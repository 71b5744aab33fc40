"""Reservations and charges, on a real database."""

import asyncio
from contextlib import closing

import pytest

from lidloop.contract.types import BudgetAmounts
from lidloop.ledger.costs import load_charges
from lidloop.ledger.daily import DailyLedger
from lidloop.ledger.ledger import BillingContext, BudgetExceededError, Ledger
from lidloop.model.prices import ModelInfo, PriceTier, Usage
from lidloop.model.request import RequestPurpose
from lidloop.protocol.enums import BudgetKind, GoalState
from lidloop.protocol.records import Goal
from lidloop.store.database import Database
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable

GOAL_ID = "0123abcd"
# Per thousand tokens: $0.10 for input, $0.20 and $0.40 for cache writes, $0.01 for reads and $1 for output.
MODEL = ModelInfo("model", (PriceTier(0, 100, 200, 400, 10, 1000),))
FREE_MODEL = ModelInfo("free", (PriceTier(0, 0, 0, 0, 0, 0),))
DEVELOPER = BillingContext("t1", MODEL)
GATE_VERIFIER = BillingContext("verifier-1", MODEL, is_gate_verifier=True)


class LedgerHarness:
    """A stored goal with a budget, and its ledger."""

    def __init__(self, database, tokens, cost):
        self.database = database
        self.spend_updates = []
        self._goals = RecordTable(database, "goal", Goal, GOAL_ID)
        goal = Goal(
            id=GOAL_ID,
            state=GoalState.RUNNING,
            outcome="Outcome",
            project_directory="/project",
            budget=BudgetAmounts(3600, tokens, cost),
            created_at=0,
            changed_at=0,
            counted_at=0,
        )
        self._goals.put(GOAL_ID, goal)
        self.restart()

    @property
    def spent(self):
        return self._goals[GOAL_ID].spent

    def restart(self):
        daily_ledger = DailyLedger(self.database, lambda: (10**9, False), lambda _: None)
        self.ledger = Ledger(EventLog(self.database), GOAL_ID, daily_ledger, self.spend_updates.append)
        self.ledger.charge_abandoned_reservations()

    def reserve(self, billing, prompt_tokens, max_output_tokens, min_output_tokens=1024):
        return self.ledger.reserve_budget(
            billing, RequestPurpose.STEP, prompt_tokens, max_output_tokens, min_output_tokens
        )

    async def get_charge_states(self):
        return [charge.state for charge in await load_charges(self.database, GOAL_ID)]


@pytest.fixture
def create_harness(tmp_path):
    with closing(Database(tmp_path / "store.db")) as database:
        yield lambda tokens=10**9, cost=10**6: LedgerHarness(database, tokens, cost)


@pytest.mark.parametrize(("uses_long_cache", "expected_cost"), [(False, 2.42), (True, 2.64)])
async def test_reservation_prices_the_whole_prompt_as_a_us_only_cache_write(
    create_harness, uses_long_cache, expected_cost
):
    harness = create_harness()
    reservation = await harness.reserve(BillingContext("t1", MODEL, uses_long_cache), 1000, 2000)
    assert (reservation.max_usage.budget_tokens, reservation.max_cost) == (3000, pytest.approx(expected_cost))
    assert harness.spent.tokens == 0


@pytest.mark.parametrize(("is_estimate", "expected_state"), [(False, "reported"), (True, "estimate")])
async def test_settlement_charges_the_usage_and_excludes_cache_reads_from_tokens(
    create_harness, is_estimate, expected_state
):
    harness = create_harness()
    usage = Usage(input_tokens=1000, cache_read_tokens=4000, output_tokens=500)
    harness.ledger.settle_reservation(
        await harness.reserve(DEVELOPER, 6000, 2000), usage, is_estimate=is_estimate
    )
    assert (harness.spent.tokens, harness.spent.cost) == (1500, pytest.approx(0.1 + 0.04 + 0.5))
    assert [goal.spent for goal in harness.spend_updates] == [harness.spent]
    assert await harness.get_charge_states() == [expected_state]


async def test_settlement_with_zero_usage_leaves_no_charge(create_harness):
    harness = create_harness()
    harness.ledger.settle_reservation(await harness.reserve(DEVELOPER, 1000, 2000), Usage(), is_estimate=True)
    harness.restart()
    assert (harness.spent.tokens, await harness.get_charge_states()) == (0, [])


@pytest.mark.parametrize(
    ("budget", "billing", "expected_output_tokens"),
    [
        ({"tokens": 10_000}, DEVELOPER, 8500),
        ({"tokens": 10_000}, GATE_VERIFIER, 9000),
        ({"tokens": 10_000, "cost": 0.01}, BillingContext("t1", FREE_MODEL), 8500),
        ({"cost": 10}, DEVELOPER, 8436),
        ({"cost": 10}, GATE_VERIFIER, 8890),
        ({"cost": 50}, DEVELOPER, 16_000),  # the minimum share
        ({"cost": 200}, DEVELOPER, 45_177),  # a quarter, after a gate reserve of at most $1
    ],
)
async def test_output_is_reduced_to_the_budget_less_the_gates_reserve(
    create_harness, budget, billing, expected_output_tokens
):
    reservation = await create_harness(**budget).reserve(billing, 1000, 64_000)
    assert reservation.max_usage.output_tokens == expected_output_tokens


@pytest.mark.parametrize(
    ("budget", "expected_kind"),
    [({"tokens": 2000}, BudgetKind.TOKENS), ({"cost": 1}, BudgetKind.COST), ({"cost": 0.1}, BudgetKind.COST)],
)
async def test_insufficient_budget_raises_an_error_with_its_kind(create_harness, budget, expected_kind):
    with pytest.raises(BudgetExceededError) as raised:
        await create_harness(**budget).reserve(DEVELOPER, 1000, 4000)
    assert raised.value.kind is expected_kind


async def test_request_waits_for_another_reservation_instead_of_failing(create_harness):
    harness = create_harness(tokens=10_000)
    first_reservation = await harness.reserve(DEVELOPER, 1000, 8000)
    second_request = asyncio.create_task(harness.reserve(DEVELOPER, 1000, 4000))
    await asyncio.sleep(0)
    assert not second_request.done()
    harness.ledger.settle_reservation(first_reservation, Usage(input_tokens=1000), is_estimate=False)
    assert await second_request is None
    assert (await harness.reserve(DEVELOPER, 1000, 4000)).max_usage.output_tokens == 4000


async def test_reservation_that_was_open_at_a_crash_is_charged_in_full_exactly_once(create_harness):
    harness = create_harness()
    await harness.reserve(DEVELOPER, 1000, 2000)
    assert await harness.get_charge_states() == []
    harness.restart()
    harness.restart()
    assert (harness.spent.tokens, harness.spent.cost) == (3000, pytest.approx(2.42))
    assert await harness.get_charge_states() == ["estimate"]
