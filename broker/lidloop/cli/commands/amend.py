"""`amend`: change the contract of a goal that has not ended."""

import sys
from typing import Any

import click

from lidloop.cli import formatting
from lidloop.cli.arguments import call_broker, goal_argument
from lidloop.cli.contract_flags import add_contract_options, build_flag_table, locate_flag_error
from lidloop.cli.launch import LaunchError, format_baseline_failures, send_with_preflight
from lidloop.cli.output import (
    EXIT_DETACHED,
    format_hanging_indent,
    format_section,
    json_option,
    print_json,
    print_lines,
)
from lidloop.contract.amendments import add_to_contract
from lidloop.errors import LidloopError
from lidloop.protocol.control import GetGoal, ListGoals
from lidloop.protocol.launch import get_client_environment
from lidloop.protocol.launch_requests import Amend
from lidloop.protocol.meters import add_elapsed_time
from lidloop.protocol.records import ACTIVE_STATES


@click.command("amend")
@goal_argument
@add_contract_options
@click.option(
    "--drop-check",
    multiple=True,
    type=click.IntRange(min=1),
    metavar="N",
    help="Remove check N, as `lidloop show` numbers it.",
)
@json_option
def amend_goal(
    goal: str, ignore_denials: bool, drop_check: tuple[int, ...], as_json: bool, **flags: Any
) -> None:
    """Change a goal's checks, grants, model or team while it has not ended.

    \b
      lidloop amend 3f9a --drop-check 2 --check "pytest -q tests/export"

    The flags that repeat add to the contract. New commands and grants are tested first, as at a launch.
    Exits 2, with the goal unchanged, if they cannot work.
    """
    additions = build_flag_table(flags)
    if not (additions or drop_check):
        raise click.UsageError("Give at least one change, such as --check or --drop-check.")
    current = call_broker(GetGoal(goal))
    try:
        add_to_contract(current.contract, additions)
    except LidloopError as error:
        raise LaunchError(str(locate_flag_error(error))) from error
    request = Amend(
        current.id,
        additions,
        list(drop_check),
        get_client_environment(),
        ignore_denials,
        len(current.amendments),
    )
    try:
        amended = send_with_preflight(request, current.id, as_json, call_broker(ListGoals(ended=0)).seq)
    except KeyboardInterrupt:
        text = f"Detached. The goal is amended if the preflight passes: see `lidloop show {current.id}`."
        print_lines("", text, to_stderr=True)
        sys.exit(EXIT_DETACHED)
    if as_json:
        print_json(add_elapsed_time(amended))
        return
    changes = [format_hanging_indent("- ", change) for change in amended.amendments[-1].changes]
    has_new_baseline = amended.baseline_failures != current.baseline_failures
    print_lines(
        *(format_baseline_failures(amended) if has_new_baseline else []),
        *(
            format_hanging_indent("Warning: ", text)
            for text in amended.warnings
            if text not in current.warnings
        ),
        *format_section(f"Goal {amended.id} is amended:", changes)[1:],
        *format_section("Checks", formatting.format_numbered(amended.contract.done.checks)),
        *(
            []
            if amended.state in ACTIVE_STATES
            else ["", f"It is {amended.state}: run `lidloop resume {amended.id}` to continue."]
        ),
    )
