"""Cost reports."""

import pytest

from lidloop.ledger import costs
from lidloop.model.prices import ModelInfo, PriceTier
from lidloop.protocol.records import Spend

MODEL = ModelInfo("model", (PriceTier(0, 2, 2.5, 4, 0.2, 10),))


def create_charge(session="solo", state="reported", cache_read_tokens=0, cost=1.0):
    """Return the charge of a step with 5000 new prompt tokens and 100 output tokens."""
    return costs.Charge(session, "model", "step", 0, state, 5100, cache_read_tokens, 100, cost)


def test_spend_is_grouped_and_sorted_by_cost_with_estimates_totaled_separately():
    charges = [create_charge("t1"), create_charge("t2", cache_read_tokens=7), create_charge("t2", "estimate")]
    assert costs.group_spend("session", charges) == [
        Spend("t2", 2, 10_200, 7, 2, 1),
        Spend("t1", 1, 5100, 0, 1, 0),
    ]


def test_cache_hit_rate_is_the_fraction_of_prompt_tokens_read_from_the_cache():
    assert costs.calculate_cache_hit_rate([create_charge(cache_read_tokens=15_000)]) == 0.75
    assert costs.calculate_cache_hit_rate([]) == 0


def test_estimate_matches_the_actual_cost_and_changes_only_for_windows_that_compact():
    charges = [create_charge(cache_read_tokens=step * 5000) for step in range(25)]
    estimates = costs.estimate_cost_by_window(charges, 150_000, lambda _: MODEL, lambda size, _: size)
    assert estimates[150_000] == estimates[1_000_000] == pytest.approx(25)
    assert estimates[50_000] < 25


@pytest.mark.parametrize("charge_count", [1, 1000, 2501])
def test_samples_are_limited_and_end_with_the_total(charge_count):
    samples = costs.sample_cumulative_spend([create_charge()] * charge_count)
    assert len(samples) <= costs.MAX_SAMPLE_COUNT
    assert samples[-1].cost == charge_count
