"""Budget enforcement: reserve a request's worst case before it is sent, and settle it afterwards."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from msgspec.structs import replace

from lidloop.contract.types import BudgetAmounts
from lidloop.ledger.daily import DailyLedger
from lidloop.model.prices import ModelInfo, Usage
from lidloop.model.request import RequestPurpose
from lidloop.protocol.enums import BudgetKind
from lidloop.protocol.events import SpendEvent
from lidloop.protocol.records import Goal
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable

MIN_OUTPUT_TOKENS = 1024  # a request that can afford less is unlikely to get a complete response
# A request reserves only a share of a small budget for its output, so that other sessions can still run.
CONCURRENT_REQUEST_COUNT = 4
MIN_SHARE_TOKENS = 16_000
# Only the done gate may spend the last fraction of a budget, up to these amounts.
GATE_RESERVE_FRACTION = 0.05
MAX_GATE_RESERVE_TOKENS = 150_000
MAX_GATE_RESERVE_COST = 1.0


class ChargeState(StrEnum):
    """The stored state of a row in the `charges` table."""

    RESERVED = "held"
    ESTIMATED = "estimate"
    REPORTED = "reported"


class BudgetExceededError(Exception):
    """The remaining budget of `kind` cannot cover another request."""

    def __init__(self, kind: BudgetKind) -> None:
        super().__init__(f"The remaining {kind} budget cannot cover another request.")
        self.kind = kind


@dataclass(frozen=True)
class BillingContext:
    """The session that a request is charged to, and the terms that determine its price."""

    session: str
    model: ModelInfo
    uses_long_cache: bool = False
    is_gate_verifier: bool = False

    def get_worst_case_usage(self, prompt_tokens: int, output_tokens: int) -> Usage:
        """Return the usage if the whole prompt is written to the cache, at the US-only price."""
        if self.uses_long_cache:
            return Usage(cache_write_1h_tokens=prompt_tokens, output_tokens=output_tokens, is_us_only=True)
        return Usage(cache_write_5m_tokens=prompt_tokens, output_tokens=output_tokens, is_us_only=True)

    def calculate_affordable_output(self, max_cost: float, prompt_tokens: int, requested_tokens: int) -> int:
        """Return the output tokens that `max_cost` covers after the prompt. It may exceed the request."""
        prompt_cost = self.model.calculate_cost(self.get_worst_case_usage(prompt_tokens, 0))
        if prompt_cost > max_cost:
            return 0
        total_cost = self.model.calculate_cost(self.get_worst_case_usage(prompt_tokens, requested_tokens))
        token_cost = (total_cost - prompt_cost) / requested_tokens
        if not token_cost:  # the output of a local model is free
            return requested_tokens
        return int((max_cost - prompt_cost) / token_cost - 1e-6)  # a rounding error must not add a token


@dataclass(frozen=True)
class Reservation:
    """The budget set aside for one request in flight. `charge_id` is its row in the `charges` table.

    `spend_id` is its reservation in the daily ledger, or None if it is not billed.
    """

    charge_id: int
    spend_id: int | None
    billing: BillingContext
    purpose: RequestPurpose
    max_usage: Usage
    max_cost: float


class Ledger:
    """The token and cost accounts of one goal. `on_spend` receives the goal after each charge."""

    def __init__(
        self, events: EventLog, goal_id: str, daily_ledger: DailyLedger, on_spend: Callable[[Goal], None]
    ) -> None:
        self._events = events
        self._database = events.database
        self._goal_id = goal_id
        self._goals = RecordTable(events.database, "goal", Goal, goal_id)
        self._daily_ledger = daily_ledger
        self._on_spend = on_spend
        self._reservations: dict[int, Reservation] = {}
        self._settled_event = asyncio.Event()

    def charge_abandoned_reservations(self) -> None:
        """Charge in full each reservation that was open at a crash, because its usage is unknown."""
        condition, values = "goal = ? AND state = ?", (self._goal_id, ChargeState.RESERVED)
        with self._database.transaction():
            rows = self._database.execute(f"SELECT tokens, cost FROM charges WHERE {condition}", *values)
            for tokens, cost in rows.fetchall():
                self._add_spend(tokens, cost)
            self._database.execute(
                f"UPDATE charges SET state = ? WHERE {condition}", ChargeState.ESTIMATED, *values
            )

    async def reserve_budget(
        self,
        billing: BillingContext,
        purpose: RequestPurpose,
        prompt_tokens: int,
        max_output_tokens: int,
        min_output_tokens: int,
    ) -> Reservation | None:
        """Reserve `prompt_tokens` and up to `max_output_tokens`.

        If other reservations leave fewer than `min_output_tokens`, wait for one to settle and return None.
        Raise `BudgetExceededError` or `DailyLimitError` if there is no other reservation.
        """
        goal = self._goals[self._goal_id]
        remaining_tokens, remaining_cost = self._get_remaining_budget(goal, billing)
        affordable_tokens = billing.calculate_affordable_output(
            remaining_cost, prompt_tokens, max_output_tokens * CONCURRENT_REQUEST_COUNT
        )
        available_tokens = min(remaining_tokens - prompt_tokens, affordable_tokens)
        share_tokens = max(available_tokens // CONCURRENT_REQUEST_COUNT, MIN_SHARE_TOKENS, min_output_tokens)
        output_tokens = min(max_output_tokens, available_tokens, share_tokens)
        min_output_tokens = min(min_output_tokens, max_output_tokens)
        if output_tokens < min_output_tokens:
            if not self._reservations:
                is_cost_limited = output_tokens == affordable_tokens
                raise BudgetExceededError(BudgetKind.COST if is_cost_limited else BudgetKind.TOKENS)
            self._settled_event.clear()
            await self._settled_event.wait()
            return None
        max_usage = billing.get_worst_case_usage(prompt_tokens, output_tokens)
        max_cost = billing.model.calculate_cost(max_usage)
        is_billed = max_cost > 0 and not goal.demo
        if is_billed and (daily_cost := self._daily_ledger.get_remaining_cost(max_cost)) < max_cost:
            output_tokens = billing.calculate_affordable_output(daily_cost, prompt_tokens, max_output_tokens)
            if output_tokens < max(min_output_tokens, 1):
                await self._daily_ledger.wait_for_settlement()
                return None
            max_usage = billing.get_worst_case_usage(prompt_tokens, output_tokens)
            max_cost = billing.model.calculate_cost(max_usage)
        with self._database.transaction():
            spend_id = (
                self._daily_ledger.reserve_cost(goal.project_directory, max_cost) if is_billed else None
            )
            charge_id = self._database.insert(
                "INSERT INTO charges"
                " (goal, session, model, purpose, at, state, tokens, cache_read, output, cost)"
                " VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?, ?)",
                *(self._goal_id, billing.session, billing.model.id, purpose, time.time()),
                *(ChargeState.RESERVED, max_usage.budget_tokens, output_tokens, max_cost),
            )
        self._reservations[charge_id] = Reservation(
            charge_id, spend_id, billing, purpose, max_usage, max_cost
        )
        return self._reservations[charge_id]

    def settle_reservation(self, reservation: Reservation, usage: Usage, *, is_estimate: bool) -> None:
        """Replace `reservation` with a charge for `usage`. Zero usage leaves no charge."""
        del self._reservations[reservation.charge_id]
        self._settled_event.set()
        billing = reservation.billing
        cost = billing.model.calculate_cost(usage)
        with self._database.transaction():
            if reservation.spend_id is not None:
                self._daily_ledger.settle_reservation(reservation.spend_id, cost)
            if usage == Usage():
                self._database.execute("DELETE FROM charges WHERE id = ?", reservation.charge_id)
                return
            self._database.execute(
                "UPDATE charges SET (state, at, tokens, cache_read, output, cost) = (?, ?, ?, ?, ?, ?)"
                " WHERE id = ?",
                *(ChargeState.ESTIMATED if is_estimate else ChargeState.REPORTED, time.time()),
                *(usage.budget_tokens, usage.cache_read_tokens, usage.output_tokens, cost),
                reservation.charge_id,
            )
            goal = self._add_spend(usage.budget_tokens, cost)
            event = SpendEvent(
                purpose=reservation.purpose,
                model=billing.model.id,
                tokens=usage.budget_tokens,
                cost=cost,
                context_tokens=usage.prompt_tokens,
                is_estimate=is_estimate,
                spent=goal.spent,
            )
            text = f"{usage.budget_tokens:,} tokens, ${cost:.4f}{' (estimate)' if is_estimate else ''}"
            self._events.append(self._goal_id, billing.session, text, event)

    def _get_remaining_budget(self, goal: Goal, billing: BillingContext) -> tuple[int, float]:
        """Return the tokens and dollars that are not spent, reserved, or kept for the done gate."""
        tokens = goal.budget.tokens - goal.spent.tokens
        cost = goal.budget.cost - goal.spent.cost
        for reservation in self._reservations.values():
            tokens -= reservation.max_usage.budget_tokens
            cost -= reservation.max_cost
        if not billing.is_gate_verifier:
            tokens -= min(int(goal.budget.tokens * GATE_RESERVE_FRACTION), MAX_GATE_RESERVE_TOKENS)
            cost -= min(goal.budget.cost * GATE_RESERVE_FRACTION, MAX_GATE_RESERVE_COST)
        return tokens, cost

    def _add_spend(self, tokens: int, cost: float) -> Goal:
        goal = self._goals[self._goal_id]
        spent = BudgetAmounts(goal.spent.seconds, goal.spent.tokens + tokens, goal.spent.cost + cost)
        goal = self._goals.put(self._goal_id, replace(goal, spent=spent))
        self._on_spend(goal)
        return goal
