"""Commands that inspect goals: list, show, why, cost and report."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from lidloop.cli import formatting
from lidloop.cli.arguments import call_broker, complete_id, goal_argument
from lidloop.cli.output import (
    format_hanging_indent,
    format_section,
    format_table,
    json_option,
    print_json,
    print_lines,
)
from lidloop.cli.report_text import format_report
from lidloop.cli.spend_report import format_spend_report
from lidloop.contract.amounts import format_cost, format_duration, format_tokens, parse_cost
from lidloop.errors import LidloopError
from lidloop.protocol.control import GetCost, GetGoal, GetReport, ListGoals
from lidloop.protocol.enums import (
    CheckpointState,
    GoalState,
    ReviewState,
    SessionState,
    TaskState,
)
from lidloop.protocol.meters import add_elapsed_time
from lidloop.protocol.records import ENDED_STATES, RESULT_SUBJECT, Goal, GoalDetail, Spend
from lidloop.protocol.spend import GetSpendReport, SetDailyLimit
from lidloop.utils.text import format_single_line

WHY_FIELDS = (
    "id",
    "state",
    "reason",
    "detail",
    "holdups",
    "plan",
    "tasks",
    "sessions",
    "notes",
    "checkpoints",
)


@click.command("list")
@click.option("--project", type=click.Path(readable=False), help="Only the project with this path or name.")
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice([state.value for state in GoalState], case_sensitive=False),
    help="Only goals in this state.",
)
@click.option("--queued", is_flag=True, help="Only goals in the queue.")
@click.option(
    "--review",
    "review_states",
    multiple=True,
    type=click.Choice([state.value for state in ReviewState], case_sensitive=False),
    help="Only results in this review state.",
)
@json_option
def list_goals(
    project: str | None, states: tuple[str, ...], queued: bool, review_states: tuple[str, ...], as_json: bool
) -> None:
    """List all goals, or those that match every filter.

    Ended goals are listed first, and the queue last.
    """
    overview = call_broker(ListGoals())
    goals = [
        add_elapsed_time(goal)
        for goal in (_select_project(overview.goals, project) if project else overview.goals)
        if (not states or goal.state in states) and (not queued or goal.queue_position)
        if not review_states or goal.review in review_states
    ]
    if as_json:
        print_json(goals)
    elif overview.goals and not goals:
        print_lines("No goal matches.")
    elif not goals:
        print_lines("No goals yet. Start one with `lidloop run`, or try `lidloop demo`.")
    else:
        goals.sort(
            key=lambda goal: (goal.state not in ENDED_STATES, goal.queue_position or 0, goal.created_at)
        )
        print_lines(
            *format_table(
                [
                    ("GOAL", "STATE", "REVIEW", "QUEUE", "PROJECT", "TASKS", "TIME", "COST", "OUTCOME"),
                    *map(_format_row, goals),
                ]
            )
        )
        if overview.checkpoints:
            print_lines("", f"Open checkpoints: {len(overview.checkpoints)}. See `lidloop checkpoints`.")


def _select_project(goals: list[Goal], project: str) -> list[Goal]:
    """Return the goals whose project is named `project`, is below that path, or contains it."""
    path = Path(project).resolve()
    directories = {Path(goal.project_directory) for goal in goals}
    matches = {directory for directory in directories if directory.name == project}
    if not matches and (path.exists() or path in directories):
        matches = {
            directory
            for directory in directories
            if directory.is_relative_to(path) or path.is_relative_to(directory)
        }
    return [goal for goal in goals if Path(goal.project_directory) in matches]


def _format_row(goal: Goal) -> tuple[str, ...]:
    tasks = f"{goal.tasks_done}/{goal.tasks_total}" if goal.tasks_total else "-"
    cost = "demo" if goal.demo else format_cost(goal.spent.cost)
    return (
        goal.id,
        formatting.format_state(goal),
        goal.review or "-",
        str(goal.queue_position or "-"),
        "demo" if goal.demo else format_single_line(Path(goal.project_directory).name, 24),
        tasks,
        format_duration(goal.spent.seconds),
        cost,
        goal.title,
    )


@click.command("show")
@goal_argument
@json_option
def show_goal(goal: str, as_json: bool) -> None:
    """Show a goal's state, contract, spending and evidence."""
    detail = add_elapsed_time(call_broker(GetGoal(goal)))
    if as_json:
        print_json(detail)
        return
    fields = {
        "Outcome": detail.outcome,
        "Project": detail.project_directory,
        "Branch": detail.branch,
        "Result": detail.off_branch_count and detail.result_location,
        "Created": formatting.format_timestamp(detail.created_at),
        "Starts": detail.start_at and formatting.format_timestamp(detail.start_at),
        "After": detail.after,
        "From": detail.base_ref,
        "Queue": detail.queue_position and f"number {detail.queue_position}",
        "Spent": formatting.format_spending(detail),
        "Applied": detail.applied and "yes",
        "Review": " ".join(filter(None, (detail.review, detail.pull_request_url))),
        "Files": detail.data_directory,
    }
    contract = detail.contract
    print_lines(
        formatting.format_headline(detail),
        "",
        *(format_hanging_indent(f"{name:9}", value) for name, value in fields.items() if value),
        *format_section("Not proven", _format_bullets(detail.unproven)),
        *format_section("Constraints", _format_bullets(contract.constraints)),
        *format_section("Checks", formatting.format_numbered(contract.done.checks)),
        *format_section("Criteria", _format_bullets(contract.done.criteria)),
        *format_section(
            "Amendments",
            _format_bullets([text for amendment in detail.amendments for text in amendment.changes]),
        ),
        *_format_corrections(detail),
        *_format_tasks(detail),
        *format_section("Latest evidence", list(_format_evidence(detail))),
        *format_section(
            "Warnings at launch", [] if detail.state in ENDED_STATES else _format_bullets(detail.warnings)
        ),
        *_format_open_checkpoints(detail),
    )


@click.command("why")
@goal_argument
@json_option
def explain_goal(goal: str, as_json: bool) -> None:
    """Show what blocks a goal, and the coordinator's view."""
    detail = call_broker(GetGoal(goal))
    if as_json:
        print_json({name: value for name, value in msgspec.to_builtins(detail).items() if name in WHY_FIELDS})
        return
    sessions = [
        (
            session.id,
            f"waits on {session.waiting_for}" if session.waiting_for else session.state,
            session.description,
        )
        for session in detail.sessions
        if session.state != SessionState.ENDED and detail.state not in ENDED_STATES
    ]
    notes = [
        format_hanging_indent(f"- {note.kind}, by {note.author}: ", note.text, "  ") for note in detail.notes
    ]
    print_lines(
        formatting.format_headline(detail),
        *format_section(
            "Blockers", _format_bullets([text for text in detail.blockers if text != detail.detail])
        ),
        *format_section("Plan", [detail.plan] if detail.plan else []),
        *_format_tasks(detail),
        *format_section("Sessions", format_table(sessions)),
        *format_section("Notes", notes),
        *_format_corrections(detail),
        *_format_open_checkpoints(detail),
    )


def _format_bullets(texts: list[str]) -> list[str]:
    return [format_hanging_indent("- ", text) for text in texts]


def _format_corrections(goal: GoalDetail) -> list[str]:
    active = [
        format_hanging_indent(f"{correction.id}. ", correction.text)
        for correction in goal.corrections
        if not correction.withdrawn
    ]
    return format_section("Your corrections", active)


def _format_tasks(goal: GoalDetail) -> list[str]:
    rows = []
    for task in goal.tasks:
        progress = task.state.replace("_", " ")
        if task.state == TaskState.QUEUED and task.dependencies:
            progress += f" after {', '.join(task.dependencies)}"
        if task.reworks:
            progress += f", sent back {task.reworks}x"
        rows.append((task.id, progress, task.title))
    return format_section("Tasks", format_table(rows))


def _format_evidence(goal: GoalDetail) -> Iterator[str]:
    latest = {(evidence.kind, evidence.subject): evidence for evidence in goal.evidence}
    for evidence in latest.values():
        result = "passed" if evidence.passed else "did not pass"
        subject = "" if evidence.subject == RESULT_SUBJECT else f" of {evidence.subject}"
        yield f"{evidence.kind}{subject} at {evidence.commit[:8]}: {result}"
        for command in evidence.commands:
            status = "stopped" if command.exit_code is None else f"exit {command.exit_code}"
            yield f"  {status}: {format_single_line(command.command)}"
        for verdict in evidence.verdicts:
            item_id = format_single_line(verdict.id)
            yield f"  {item_id} {verdict.verdict}: {format_single_line(verdict.evidence)}"


def _format_open_checkpoints(goal: GoalDetail) -> Iterator[str]:
    for checkpoint in goal.checkpoints:
        if checkpoint.state == CheckpointState.OPEN:
            yield from (
                "",
                *formatting.format_checkpoint(checkpoint),
                formatting.format_answer_commands(checkpoint),
            )


@click.command("cost")
@click.argument("goal", required=False, shell_complete=complete_id)
@click.option(
    "--daily-limit",
    metavar="DOLLARS",
    help="Set the limit for all goals in 24 hours, or `default`, and resume the goals that it paused.",
)
@json_option
def show_cost(goal: str | None, daily_limit: str | None, as_json: bool) -> None:
    """Show where the money went, for one goal or for all.

    With GOAL, also estimate what other compaction windows would cost.
    """
    if goal is None:
        _show_total_cost(daily_limit, as_json)
        return
    if daily_limit is not None:
        raise click.UsageError("--daily-limit applies to all goals, so give it without GOAL.")
    report = call_broker(GetCost(goal))
    if as_json:
        print_json(report)
        return
    windows = [
        (
            format_tokens(window),
            format_cost(dollars),
            "this goal's" if window == report.context_window else "",
        )
        for window, dollars in sorted(report.by_window.items())
    ]
    print_lines(
        f"Spent {format_cost(report.spent.cost)} of {format_cost(report.budget.cost)}, and"
        f" {format_tokens(report.spent.tokens)} of {format_tokens(report.budget.tokens)} tokens.",
        f"{report.cache_hit_rate:.0%} of the input came from the cache.",
        *_format_spend_table("SESSION", report.by_session),
        *_format_spend_table("MODEL", report.by_model),
        *_format_spend_table("KIND", report.by_kind),
        *format_section("Escalations", report.escalations),
        *format_section("Estimated cost by compaction window", format_table(windows)),
    )


def _show_total_cost(daily_limit: str | None, as_json: bool) -> None:
    if daily_limit is not None:
        try:
            cost = None if daily_limit.strip().lower() == "default" else parse_cost(daily_limit)
        except LidloopError as error:
            raise click.BadParameter(str(error), param_hint="'--daily-limit'") from error
        call_broker(SetDailyLimit(cost))
    report = call_broker(GetSpendReport())
    if as_json:
        print_json(report)
    else:
        print_lines(*format_spend_report(report))


def _format_spend_table(title: str, spends: list[Spend]) -> list[str]:
    rows = [(title, "REQUESTS", "TOKENS", "CACHE READS", "COST")]
    for spend in spends:
        dollars = format_cost(spend.cost)
        if spend.estimated_cost:
            dollars += f" ({format_cost(spend.estimated_cost)} estimated)"
        tokens = format_tokens(spend.tokens), format_tokens(spend.cache_read)
        rows.append((format_single_line(spend.name), str(spend.requests), *tokens, dollars))
    return ["", *format_table(rows)] if spends else []


@click.command("report")
@goal_argument
@json_option
def print_report(goal: str, as_json: bool) -> None:
    """Print what changed, what was proven and what was not."""
    markdown = call_broker(GetReport(goal))
    if as_json:
        print_json({"report": markdown})
    elif sys.stdout.isatty():
        print_lines(*format_report(markdown))
    else:
        print_lines(markdown.rstrip())
