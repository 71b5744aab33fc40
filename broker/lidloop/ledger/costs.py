"""Cost reports: a goal's spend by category and over time, and its estimated cost under other windows."""

from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

from lidloop.ledger.ledger import ChargeState
from lidloop.model.prices import ModelInfo, Usage
from lidloop.model.request import RequestPurpose
from lidloop.protocol.records import Spend, SpendSample
from lidloop.store.database import Database

COMPARED_WINDOW_SIZES = (50_000, 100_000, 150_000, 200_000, 400_000, 1_000_000)
DEFAULT_SUMMARY_TOKENS = 1500
MAX_SAMPLE_COUNT = 1000

type ChargeAttribute = Literal["session", "model", "purpose"]


class Charge(NamedTuple):
    """One settled request."""

    session: str
    model: str
    purpose: str
    timestamp: float
    state: str
    budget_tokens: int
    cache_read_tokens: int
    output_tokens: int
    cost: float

    @property
    def prompt_tokens(self) -> int:
        return self.budget_tokens - self.output_tokens + self.cache_read_tokens


async def load_charges(database: Database, goal_id: str) -> list[Charge]:
    """Return the goal's settled charges, oldest first."""
    sql = (
        "SELECT session, model, purpose, at, state, tokens, cache_read, output, cost FROM charges"
        " WHERE goal = ? AND state != ? ORDER BY at"
    )
    return [Charge._make(row) for row in await database.query_in_thread(sql, goal_id, ChargeState.RESERVED)]


def group_spend(attribute: ChargeAttribute, charges: list[Charge]) -> list[Spend]:
    """Return the totals for each value of `attribute`, highest cost first."""
    totals = [
        Spend(
            key,
            len(group),
            sum(charge.budget_tokens for charge in group),
            sum(charge.cache_read_tokens for charge in group),
            sum(charge.cost for charge in group),
            sum(charge.cost for charge in group if charge.state == ChargeState.ESTIMATED),
        )
        for key, group in _group_charges(attribute, charges).items()
    ]
    return sorted(totals, key=lambda spend: -spend.cost)


def calculate_cache_hit_rate(charges: list[Charge]) -> float:
    prompt_tokens = sum(charge.prompt_tokens for charge in charges)
    return sum(charge.cache_read_tokens for charge in charges) / max(prompt_tokens, 1)


def estimate_cost_by_window(
    charges: list[Charge],
    actual_window_size: int,
    get_model: Callable[[str], ModelInfo],
    get_threshold: Callable[[int, int], int],
) -> dict[int, float]:
    """Replay each session's growth under other window sizes, scaled so the actual size gives the actual cost.

    `get_threshold` maps a window size and a session's first prompt size to its compaction threshold. The
    estimate assumes that the model takes the same steps under every window.
    """
    summary_sizes = [charge.output_tokens for charge in charges if charge.purpose == RequestPurpose.SUMMARY]
    summary_tokens = sum(summary_sizes) // len(summary_sizes) if summary_sizes else DEFAULT_SUMMARY_TOKENS
    reported_steps = [
        charge
        for charge in charges
        if charge.purpose == RequestPurpose.STEP and charge.state == ChargeState.REPORTED
    ]
    steps_by_session = _group_charges("session", reported_steps)
    costs = {
        size: sum(
            _replay_session(
                steps, get_model(steps[0].model), get_threshold(size, steps[0].prompt_tokens), summary_tokens
            )
            for steps in steps_by_session.values()
        )
        for size in sorted({actual_window_size, *COMPARED_WINDOW_SIZES})
    }
    replayed_cost = costs[actual_window_size]
    scale = sum(charge.cost for charge in charges) / replayed_cost if replayed_cost else 0
    return {size: cost * scale for size, cost in costs.items()}


def sample_cumulative_spend(charges: list[Charge]) -> list[SpendSample]:
    """Return at most `MAX_SAMPLE_COUNT` evenly spaced running totals, including the last."""
    samples = []
    total_cost, total_tokens = 0.0, 0
    for charge in charges:
        total_cost += charge.cost
        total_tokens += charge.budget_tokens
        samples.append(
            SpendSample(charge.timestamp, charge.session, total_cost, total_tokens, charge.prompt_tokens)
        )
    stride = len(samples) // MAX_SAMPLE_COUNT + 1
    return samples[(len(samples) - 1) % stride :: stride]


def _replay_session(steps: list[Charge], model: ModelInfo, threshold: int, summary_tokens: int) -> float:
    cost, cached_tokens, previous_prompt_tokens = 0.0, 0, 0
    for step in steps:
        new_tokens = max(step.prompt_tokens - previous_prompt_tokens, 0)
        previous_prompt_tokens = step.prompt_tokens
        if cached_tokens > threshold:
            cost += model.calculate_cost(Usage(cache_read_tokens=cached_tokens, output_tokens=summary_tokens))
            cached_tokens = 0
            new_tokens += steps[0].prompt_tokens + summary_tokens
        cost += model.calculate_cost(
            Usage(
                cache_write_5m_tokens=new_tokens,
                cache_read_tokens=cached_tokens,
                output_tokens=step.output_tokens,
            )
        )
        cached_tokens += new_tokens
    return cost


def _group_charges(attribute: ChargeAttribute, charges: list[Charge]) -> dict[str, list[Charge]]:
    groups = defaultdict(list)
    for charge in charges:
        groups[getattr(charge, attribute)].append(charge)
    return groups
