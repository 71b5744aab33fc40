"""Text formatting of goals, checkpoints and events."""

import time
from functools import lru_cache

from lidloop.cli.output import format_hanging_indent, format_quote
from lidloop.protocol.enums import (
    CheckpointKind,
    GoalState,
    StateReason,
)
from lidloop.protocol.events import MessageEvent
from lidloop.protocol.meters import get_budget_meters
from lidloop.protocol.preflight import CommandFailure, PreflightFailure
from lidloop.protocol.records import Checkpoint, Event, Goal
from lidloop.utils.text import format_single_line


def format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def format_state(goal: Goal) -> str:
    if goal.state == GoalState.DONE and goal.unproven:
        return f"done, {len(goal.unproven)} not proven"
    return f"{goal.state} ({goal.reason})" if goal.reason else goal.state


def format_headline(goal: Goal) -> str:
    state = goal.state if goal.state == GoalState.DONE else format_state(goal)  # `unproven` follows in full
    verb = "has" if goal.state == GoalState.FAILED else "is"
    return format_hanging_indent(f"Goal {goal.id} {verb} {state}. ", goal.detail, "  ").rstrip()


def format_numbered(texts: list[str]) -> list[str]:
    return [format_hanging_indent(f"{number}. ", text) for number, text in enumerate(texts, 1)]


def format_spending(goal: Goal) -> str:
    text = ", ".join(f"{meter.name} {meter.text}" for meter in get_budget_meters(goal))
    return f"{text} (scripted: nothing was really spent)" if goal.demo else text


def get_next_steps(goal: Goal) -> list[tuple[str, str]]:
    """Return the commands that apply in the goal's state, each with a description."""
    steps = [("why", "what blocks it")]
    if goal.state == GoalState.DONE:
        steps = [("report", "what changed and what was proven"), ("diff", "the result as a patch")]
        if not goal.applied:
            steps.append(("apply", "apply it to your working tree"))
        if goal.followup_count:
            steps.append(("diff --since-review", "only what this follow-up changed"))
        if not goal.demo:
            steps += [("open", "a checkout to run and edit"), ("continue", "followed by what should change")]
            steps += [("pr", "push it and open or update its pull request")] if goal.branch else []
    elif goal.state in (GoalState.FAILED, GoalState.STOPPED):
        steps = [("report", "how far it got"), ("diff", "the work so far")]
        if goal.reason == StateReason.ERROR:
            steps.append(("resume", "try again"))
        elif not goal.demo:
            steps.append(("continue", "followed by what should change"))
    elif goal.daily_limit:
        return [
            ("lidloop cost", "what all goals have spent"),
            ("lidloop cost --daily-limit DOLLARS", "raise the daily limit and resume"),
        ]
    elif goal.reason == StateReason.BUDGET:
        steps = [("cost", "where the budget went"), ("extend", "add to the budget and resume")]
    elif goal.reason == StateReason.STALLED:
        steps += [("tell", "add a correction"), ("resume", "continue")]
    elif goal.state == GoalState.PAUSED:
        steps.append(("resume", "continue"))
    else:
        steps += [("watch", "follow it"), ("stop", "stop it")]
    return [(f"lidloop {command} {goal.id}", description) for command, description in steps]


def format_checkpoint(checkpoint: Checkpoint) -> list[str]:
    origin = f"goal {checkpoint.goal}" if checkpoint.goal else "outside Lidloop"
    lines = [
        f"Checkpoint {checkpoint.id}, from {format_single_line(checkpoint.asker)} ({origin}):",
        format_hanging_indent("  > ", checkpoint.question, "  > "),
        *(
            format_hanging_indent(f"  {option_number}. ", option, "     > ")
            for option_number, option in enumerate(checkpoint.options, 1)
        ),
    ]
    if checkpoint.exact:
        lines += ["What an approval covers, from the broker's record:", format_quote(checkpoint.exact)]
    return lines


def format_command_failure(failure: CommandFailure) -> list[str]:
    status = "was stopped" if failure.exit_code is None else f"exits {failure.exit_code}"
    heading = format_hanging_indent("  $ ", f"{failure.command} ({status})")
    return [heading, format_quote(failure.excerpt.rstrip())] if failure.excerpt.strip() else [heading]


def format_preflight_failure(failure: PreflightFailure) -> list[str]:
    """Format `failure` with the commands' output quoted, so that it cannot imitate an offer."""
    return [
        failure.summary,
        *(line for command in failure.commands for line in format_command_failure(command)),
        *(format_hanging_indent("- ", f"{grant.flag}: {grant.reason}") for grant in failure.grants),
    ]


def format_answer_commands(checkpoint: Checkpoint) -> str:
    option = " --option N" if checkpoint.options else ""
    scope = " [--scope once|goal|always]" if checkpoint.kind == CheckpointKind.ACTION else ""
    return f"Answer with `lidloop approve {checkpoint.id}{option}{scope}` or `lidloop deny {checkpoint.id}`."


@lru_cache(maxsize=1)
def format_time_of_day(second: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(second))


def format_event_prefix(event: Event) -> str:
    return f"{format_time_of_day(int(event.timestamp))} {event.session or '-':11} {event.kind:10} "


def format_event_text(event: Event) -> str:
    if not isinstance(payload := event.payload, MessageEvent):
        return event.text
    sender, recipient = (
        address.removeprefix(f"{event.goal}/") for address in (payload.sender, payload.recipient)
    )
    return f"{sender} -> {recipient}: {event.text}"
