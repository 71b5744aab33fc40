"""Cost calculation. Rates are made up here, so an update of the price list changes no result."""

from decimal import Decimal

import pytest
from genai_prices.types import ModelPrice, Tier, TieredPrices

from lidloop.errors import ErrorCode
from lidloop.model.prices import MODEL_ALIASES, ModelInfo, Usage, build_price_tiers, find_model
from tests.support.errors import raises_error

MILLION = 10**6


def create_model(**rates):
    return ModelInfo("model", build_price_tiers(ModelPrice(**rates)))


def create_tiered_rate(base, long_prompt_rate):
    return TieredPrices(base=Decimal(base), tiers=[Tier(start=100_000, price=Decimal(long_prompt_rate))])


def test_each_kind_of_token_has_its_own_rate():
    model = create_model(
        input_mtok=Decimal(1),
        cache_write_mtok=Decimal(10),
        cache_write_1h_mtok=Decimal(100),
        cache_read_mtok=Decimal(1000),
        output_mtok=Decimal(10_000),
    )
    usage = Usage(
        input_tokens=1 * MILLION,
        cache_write_5m_tokens=2 * MILLION,
        cache_write_1h_tokens=3 * MILLION,
        cache_read_tokens=4 * MILLION,
        output_tokens=5 * MILLION,
    )
    assert model.calculate_cost(usage) == 54_321
    assert usage.budget_tokens == 11 * MILLION


def test_long_prompt_raises_the_rates_of_the_whole_request():
    model = create_model(input_mtok=create_tiered_rate(1, 5), output_mtok=create_tiered_rate(2, 10))
    at_threshold = Usage(input_tokens=100_000, output_tokens=MILLION)
    above_threshold = Usage(input_tokens=100_000, cache_read_tokens=1, output_tokens=MILLION)
    assert model.calculate_cost(at_threshold) == pytest.approx(0.1 + 2)
    assert model.calculate_cost(above_threshold) == pytest.approx(0.500005 + 10)


@pytest.mark.parametrize("alias", MODEL_ALIASES)
def test_price_list_has_every_rate_of_each_alias(alias):
    model = find_model(alias.title())
    assert model.id == MODEL_ALIASES[alias]
    for tier in model.price_tiers:
        assert (
            0 < tier.cache_read_rate < tier.input_rate < tier.cache_write_5m_rate < tier.cache_write_1h_rate
        )
        assert tier.input_rate < tier.output_rate


def test_unknown_model_is_rejected_unless_it_has_a_custom_price():
    with raises_error(ErrorCode.UNKNOWN_MODEL, "smol"):
        find_model("smol")
    assert find_model("smol", (1, 2)).calculate_cost(Usage(input_tokens=MILLION, output_tokens=MILLION)) == 3


def test_custom_price_applies_to_a_listed_model_only_on_a_custom_server():
    usage = Usage(output_tokens=MILLION)
    assert (
        find_model("sonnet", (0, 0)).calculate_cost(usage) == find_model("sonnet").calculate_cost(usage) > 0
    )
    assert find_model("sonnet", (0, 0), is_custom_server=True).calculate_cost(usage) == 0
