"""The Spend tab: charts of cost and context size, and cost tables."""

from collections import defaultdict

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QGridLayout, QWidget

from lidloop.contract.amounts import format_cost, format_tokens
from lidloop.protocol.control import EventPage, GetCost, GetEvents, GetSpendSamples
from lidloop.protocol.enums import EventKind
from lidloop.protocol.events import SleepEvent
from lidloop.protocol.records import CostReport, GoalDetail, Spend, SpendSample
from lidloop_desktop import formatting
from lidloop_desktop.actions import AppActions
from lidloop_desktop.broker_client import LiveQuery
from lidloop_desktop.ui.layouts import Card, Column, Row, ScrollArea, WidgetList
from lidloop_desktop.ui.text import ElidedLabel, PlainLabel
from lidloop_desktop.window.tabs.base import Tab
from lidloop_desktop.window.widgets.chart import Series, SleepInterval, TimeSeriesChart

MAX_TABLE_ROWS = 30


class SpendTab(Tab):
    """Shows the cost and context size over time, and the cost by session, model and purpose."""

    def __init__(self, actions: AppActions, goal: GoalDetail) -> None:
        super().__init__(actions, goal)
        self._samples: list[SpendSample] = []
        self._sleep_intervals: list[SleepInterval] = []
        self._last_event_seq = 0
        self._cost_chart = TimeSeriesChart("Cost over time", "budget", format_cost)
        self._context_chart = TimeSeriesChart(
            "Context size over time", "window", lambda tokens: format_tokens(round(tokens))
        )
        self._tables, self._summary_label = (
            WidgetList(_create_spend_table, spacing=12),
            PlainLabel("", "muted"),
        )
        self._queries = (
            LiveQuery(self._broker, self, lambda: GetSpendSamples(goal.id), self._set_samples),
            LiveQuery(self._broker, self, self._build_sleep_request, self._add_sleep_intervals),
            LiveQuery(self._broker, self, lambda: GetCost(goal.id), self._show_cost_report),
        )
        cost_card, context_card = (
            Card(self._cost_chart, title="Cost"),
            Card(self._context_chart, title="Context size"),
        )
        chart_row = Row((cost_card, 1), (context_card, 1), spacing=12)
        self.setLayout(Column(ScrollArea(chart_row, self._summary_label, self._tables)))

    def refresh(self) -> None:
        for query in self._queries:
            query.refresh()

    def _set_samples(self, samples: list[SpendSample]) -> None:
        self._samples = samples
        self._update_charts()

    def _build_sleep_request(self) -> GetEvents:
        return GetEvents(self.goal.id, self._last_event_seq, kinds=[EventKind.SLEEP])

    def _add_sleep_intervals(self, page: EventPage) -> None:
        self._last_event_seq = page.seq
        for event in page.events:
            if isinstance(payload := event.payload, SleepEvent):
                self._sleep_intervals.append(SleepInterval(event.timestamp, payload.seconds))
        self._update_charts()

    def _update_charts(self) -> None:
        cost_series: dict[str, Series] = defaultdict(list)
        context_series: dict[str, Series] = defaultdict(list)
        for sample in self._samples:
            cost_series[""].append((sample.timestamp, sample.cost))
            context_series[sample.session].append((sample.timestamp, sample.context_tokens))
        self._cost_chart.set_data(cost_series, self.goal.budget.cost, self._sleep_intervals)
        self._context_chart.set_data(
            context_series, self.goal.contract.compaction.window, self._sleep_intervals
        )

    def _show_cost_report(self, report: CostReport) -> None:
        tables = {"Session": report.by_session, "Model": report.by_model, "Purpose": report.by_kind}
        self._tables.set_items([(title, groups) for title, groups in tables.items() if groups])
        sentences = []
        if report.by_session:
            sentences.append(f"{report.cache_hit_rate:.0%} of input was read from the cache.")
        if estimated_cost := sum(spend.estimated_cost for spend in report.by_session):
            sentences.append(f"{format_cost(estimated_cost)} is an estimate, for interrupted responses.")
        if len(set(map(format_cost, report.by_window.values()))) > 1:
            costs = ", ".join(
                f"{format_cost(cost)} at {format_tokens(size)}" for size, cost in report.by_window.items()
            )
            sentences.append(f"Estimated cost with other windows: {costs}.")
        self._summary_label.set_text("\n".join([" ".join(sentences), *report.escalations]))


def _create_spend_table(table: tuple[str, list[Spend]]) -> QWidget:
    title, groups = table
    rows = [(title, "Requests", "Tokens", "Cache reads", "Cost")]
    for spend in sorted(groups, key=lambda spend: -spend.cost)[:MAX_TABLE_ROWS]:
        token_texts = format_tokens(spend.tokens), format_tokens(spend.cache_read)
        rows.append((spend.name, f"{spend.requests:,}", *token_texts, format_cost(spend.cost)))
    grid = QGridLayout()
    grid.setVerticalSpacing(6)
    for row_index, cells in enumerate(rows):
        for column_index, text in enumerate(cells):
            label = ElidedLabel(text, "" if row_index else "small")
            label.setAlignment(Qt.AlignmentFlag.AlignRight if column_index else Qt.AlignmentFlag.AlignLeft)
            grid.addWidget(label, row_index, column_index)
            grid.setColumnStretch(column_index, 1 if column_index else 2)
    omitted_count = len(groups) - MAX_TABLE_ROWS
    footer_text = f"and {formatting.format_count(omitted_count, 'cheaper row')}" if omitted_count > 0 else ""
    return Card(grid, PlainLabel(footer_text, "small"))
