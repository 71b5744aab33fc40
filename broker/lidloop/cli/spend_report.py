"""The output of `lidloop cost` with no goal."""

from lidloop.cli.output import format_table
from lidloop.contract.amounts import format_cost
from lidloop.protocol.spend import DAILY_LIMIT_REMEDY, PeriodCosts, SpendReport
from lidloop.utils.text import format_single_line


def format_spend_report(report: SpendReport) -> list[str]:
    status = report.daily_limit
    lines = [
        f"All goals have spent {format_cost(status.spent)} in the last 24 hours, of a daily limit of "
        f"{format_cost(status.limit)}{' (the default)' if status.is_default else ''}."
    ]
    if status.spent >= status.limit:
        lines.append(f"The limit is reached. {DAILY_LIMIT_REMEDY}")
    if report.by_project:
        rows = [
            ("PROJECT", "24 HOURS", "7 DAYS", "30 DAYS"),
            *(_format_row(format_single_line(costs.project, 200), costs) for costs in report.by_project),
            _format_row("Total", report.total),
        ]
        lines += ["", *format_table(rows)]
    return lines


def _format_row(name: str, costs: PeriodCosts) -> tuple[str, str, str, str]:
    return name, format_cost(costs.day), format_cost(costs.week), format_cost(costs.month)
