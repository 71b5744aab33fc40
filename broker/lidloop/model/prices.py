"""Model names, token usage and prices."""

from functools import cache
from typing import Any

from msgspec import Struct
lazy import genai_prices

from lidloop.errors import ErrorCode, LidloopError

MODEL_ALIASES = {
    "fable": "claude-fable-5-2",
    "opus": "claude-opus-5-6",
    "sonnet": "claude-sonnet-5-6",
    "haiku": "claude-haiku-5-5",
}
US_ONLY_PRICE_MULTIPLIER = 1.1
# The attributes of a genai-prices price, in the order of the rates in `PriceTier`.
_PRICE_KEYS = ("input_mtok", "cache_write_mtok", "cache_write_1h_mtok", "cache_read_mtok", "output_mtok")


class Usage(Struct, frozen=True):
    """The token counts of one request. `input_tokens` excludes cache reads and writes."""

    input_tokens: int = 0
    cache_write_5m_tokens: int = 0
    cache_write_1h_tokens: int = 0
    cache_read_tokens: int = 0
    output_tokens: int = 0
    is_us_only: bool = False  # inference was restricted to the US, which has a surcharge

    @property
    def prompt_tokens(self) -> int:
        cache_write_tokens = self.cache_write_5m_tokens + self.cache_write_1h_tokens
        return self.input_tokens + cache_write_tokens + self.cache_read_tokens

    @property
    def budget_tokens(self) -> int:
        """The tokens that count toward a token budget: all except cache reads."""
        return self.prompt_tokens - self.cache_read_tokens + self.output_tokens


class PriceTier(Struct, frozen=True):
    """Dollars per million tokens, for a request whose prompt has at least `min_prompt_tokens`."""

    min_prompt_tokens: int
    input_rate: float
    cache_write_5m_rate: float
    cache_write_1h_rate: float
    cache_read_rate: float
    output_rate: float


class ModelInfo(Struct, frozen=True):
    """A model's id, its price tiers in ascending order, and its context window if that is listed."""

    id: str
    price_tiers: tuple[PriceTier, ...]
    context_tokens: int | None = None

    def calculate_cost(self, usage: Usage) -> float:
        """Return the cost of `usage` in dollars."""
        tier = next(
            tier for tier in reversed(self.price_tiers) if usage.prompt_tokens >= tier.min_prompt_tokens
        )
        microdollars = (
            usage.input_tokens * tier.input_rate
            + usage.cache_write_5m_tokens * tier.cache_write_5m_rate
            + usage.cache_write_1h_tokens * tier.cache_write_1h_rate
            + usage.cache_read_tokens * tier.cache_read_rate
            + usage.output_tokens * tier.output_rate
        )
        return microdollars * (US_ONLY_PRICE_MULTIPLIER if usage.is_us_only else 1) / 1e6


def resolve_model_id(name: str) -> str:
    return MODEL_ALIASES.get(name.lower(), name)


def find_model(
    name: str, custom_price: tuple[float, float] | None = None, *, is_custom_server: bool = False
) -> ModelInfo:
    """Return the model with the id or alias `name`.

    `custom_price` is the input and output rate. It applies to unlisted models, and to every model of a
    custom server.
    """
    model_id = resolve_model_id(name)
    listed_model = _find_listed_model(model_id)
    if custom_price and (is_custom_server or not listed_model):
        input_rate, output_rate = custom_price
        # The cache rates are unknown, so assume the usual write surcharges and no read discount.
        tier = PriceTier(0, input_rate, input_rate * 1.25, input_rate * 2, input_rate, output_rate)
        return ModelInfo(model_id, (tier,))
    if not listed_model:
        raise LidloopError(
            f"The model {name!r} has no known price, so a cost budget cannot be enforced.",
            code=ErrorCode.UNKNOWN_MODEL,
            remedy="Check the name, or add `price = {input = 3, output = 15}` (dollars per million tokens) "
            "under [model] in config.toml.",
            field="team.model",
        )
    return listed_model


def build_price_tiers(price: genai_prices.types.ModelPrice) -> tuple[PriceTier, ...]:
    """Convert a genai-prices entry, in which each rate has its own tiers. A missing rate is the input's."""
    rates = [vars(price).get(key) or vars(price)["input_mtok"] for key in _PRICE_KEYS]
    # A genai-prices tier applies to prompts that are longer than its `start`.
    thresholds = sorted({0, *(tier.start + 1 for rate in rates for tier in getattr(rate, "tiers", ()))})
    return tuple(
        PriceTier(threshold, *(_get_rate(rate, threshold) for rate in rates)) for threshold in thresholds
    )


@cache
def _find_listed_model(model_id: str) -> ModelInfo | None:
    try:
        entry = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model_id, provider_id="anthropic")
    except LookupError:
        return None
    return ModelInfo(model_id, build_price_tiers(entry.model_price), entry.model.context_window)


def _get_rate(rate: Any, prompt_tokens: int) -> float:
    tier_rates = [tier.price for tier in getattr(rate, "tiers", ()) if prompt_tokens > tier.start]
    return float(tier_rates[-1] if tier_rates else getattr(rate, "base", rate))
