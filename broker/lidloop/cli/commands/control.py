"""Commands that control a goal: tell, pause, resume, stop and extend."""

import click

from lidloop.cli import formatting
from lidloop.cli.arguments import add_budget_options, call_broker, goal_argument, read_text
from lidloop.cli.output import format_hanging_indent, json_option, print_json, print_lines
from lidloop.protocol.control import AddCorrection, Extend, GetGoal, Pause, Resume, Stop, WithdrawCorrection
from lidloop.protocol.launch import get_client_environment
from lidloop.protocol.meters import add_elapsed_time
from lidloop.protocol.records import Correction, Goal
lazy from lidloop.contract.amendments import may_request_check_change


@click.command("tell")
@goal_argument
@click.argument("text", required=False)
@click.option("--list", "list_corrections", is_flag=True, help="List the goal's corrections.")
@click.option("--withdraw", type=click.IntRange(min=1), metavar="N", help="Withdraw correction N.")
@json_option
def manage_corrections(
    goal: str, text: str | None, list_corrections: bool, withdraw: int | None, as_json: bool
) -> None:
    """Pin a correction that every session reads from then on.

    The verifier judges the result against it. It changes no check: `amend` does. TEXT `-` reads standard
    input.
    """
    if [text is not None, list_corrections, withdraw is not None].count(True) != 1:
        raise click.UsageError("Give one of TEXT, --list and --withdraw.")
    result: Correction | list[Correction]
    if text is not None:
        result = call_broker(AddCorrection(goal, read_text(text)))
        lines = [f"Pinned as correction {result.id}. Every session reads it at its next step."]
        warning = "Warning: this may ask for other checks, and is then listed as not proven. "
        hint = f"A correction changes no check or grant: `lidloop amend {goal}` does."
        if may_request_check_change(result.text, call_broker(GetGoal(goal)).contract.done.checks):
            print_lines(format_hanging_indent("", warning + hint), to_stderr=True)
        else:
            lines.append(hint)
    elif withdraw is not None:
        result = call_broker(WithdrawCorrection(goal, withdraw))
        lines = [f"Correction {result.id} is withdrawn."]
    else:
        result = call_broker(GetGoal(goal)).corrections
        lines = [
            format_hanging_indent(
                f"{correction.id}. {'(withdrawn) ' if correction.withdrawn else ''}", correction.text
            )
            for correction in result
        ]
    if as_json:
        print_json(result)
    else:
        print_lines(*lines or ["No corrections."])


@click.command("pause")
@goal_argument
@json_option
def pause_goal(goal: str, as_json: bool) -> None:
    """Pause a goal. It spends nothing until it is resumed."""
    _print_state(call_broker(Pause(goal)), as_json)


@click.command("resume")
@goal_argument
@json_option
def resume_goal(goal: str, as_json: bool) -> None:
    """Resume a paused goal, or retry one that failed with an error."""
    _print_state(call_broker(Resume(goal, get_client_environment())), as_json)


@click.command("stop")
@goal_argument
@click.option("--wait", is_flag=True, help="Return only once its work so far is on its branch.")
@json_option
def stop_goal(goal: str, wait: bool, as_json: bool) -> None:
    """Stop a goal permanently. Its work so far is kept."""
    _print_state(call_broker(Stop(goal, wait)), as_json)


@click.command("extend")
@goal_argument
@add_budget_options
@json_option
def extend_budget(goal: str, time: float, tokens: int, cost: float, as_json: bool) -> None:
    """Add to a goal's budget and resume it.

    With no amount, raise the most used limit by 50%.
    """
    extended = call_broker(Extend(goal, time, tokens, cost))
    _print_state(extended, as_json)
    if not as_json:
        print_lines(f"Spent: {formatting.format_spending(extended)}")


def _print_state(goal: Goal, as_json: bool) -> None:
    if as_json:
        print_json(add_elapsed_time(goal))
    else:
        print_lines(formatting.format_headline(goal))
