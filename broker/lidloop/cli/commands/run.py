"""`run`: start goals from flags, tickets or goal files."""

import sys
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import click
import msgspec
from msgspec.structs import replace

from lidloop.cli.arguments import call_broker, complete_id, reject_empty
from lidloop.cli.contract_flags import add_contract_options
from lidloop.cli.goal_sources import GoalSource, read_goal_sources
from lidloop.cli.launch import LaunchError, launch_goal
from lidloop.cli.output import (
    EXIT_DETACHED,
    format_hanging_indent,
    format_section,
    json_option,
    print_json,
    print_lines,
)
from lidloop.cli.run_options import build_run_contract, parse_start_time
from lidloop.contract.config import load_config
from lidloop.contract.goalfile import describe_grants
from lidloop.contract.tickets import ISSUE_URL_PATTERN
from lidloop.contract.types import Contract, Permissions
from lidloop.errors import LidloopError
from lidloop.host import paths
from lidloop.protocol.control import Launch
from lidloop.protocol.launch import build_launch_request, generate_goal_id
from lidloop.protocol.launch_requests import SuggestChecks
from lidloop.protocol.meters import add_elapsed_time
from lidloop.protocol.records import GoalDetail

# Lazy, so that the launch does not wait for these imports.
lazy from lidloop.cli.follow.follower import GoalFollower, create_display
lazy from lidloop.cli.issues import read_issue


@click.command("run")
@click.argument(
    "goals", nargs=-1, metavar="OUTCOME|TICKET.md...|FILE.toml|-", type=click.Path(readable=False)
)
@click.option("--issue", "issues", multiple=True, metavar="N", help="A GitHub issue, read with your gh.")
@add_contract_options
@click.option("--no-check", is_flag=True, help="Do not take checks from the last goal or the project.")
@click.option("--time", metavar="TIME", help="Limit on working time: 90m, 2h.")
@click.option("--tokens", metavar="COUNT", help="Limit on tokens: 500k, 5M.")
@click.option("--cost", metavar="DOLLARS", help="Limit on cost: 20, '$2.50'.")
@click.option("--solo", is_flag=True, help="Use one session instead of a team.")
@click.option(
    "--folder",
    type=click.Path(file_okay=False, resolve_path=True),
    help="The project. [default: the current directory]",
)
@click.option("--at", metavar="HH:MM", help="Start later. A date may come first.")
@click.option(
    "--after",
    metavar="GOAL",
    shell_complete=complete_id,
    callback=reject_empty,
    help="Start from that goal's result, once it is done.",
)
@click.option(
    "--from", "base_ref", metavar="REF", callback=reject_empty, help="Start from a branch, tag or commit."
)
@click.option("--branch", metavar="NAME", help="Name the result branch. [default: lidloop/ID]")
@click.option("--detach", is_flag=True, help="Print each goal's id once it is started or queued, and return.")
@json_option
def run_goals(
    goals: tuple[str, ...],
    issues: tuple[str, ...],
    ignore_denials: bool,
    no_check: bool,
    solo: bool,
    at: str | None,
    after: str | None,
    base_ref: str | None,
    branch: str | None,
    detach: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Start a goal, or one for each ticket, and follow it. Ctrl-C only detaches.

    \b
      lidloop run "Exports stream their rows" --check "pytest -q" --cost 5
      lidloop run tickets/*.md --at 23:00 --detach
      lidloop run --issue 412 --after 3f9a
      lidloop run goal.toml

    With no --check, the checks are those of the project's last goal, or are detected. With a goal file, the
    flags that repeat add to it, and the others replace its values.

    Exits 0 if the goal is done, 1 if it failed or was stopped, 2 if it could not start, 3 if it paused,
    and 4 if it waits on a checkpoint that cannot be asked here.
    """
    if not (goals or issues):
        raise click.UsageError("Missing argument: give an outcome, tickets, a goal file, - or --issue.")
    if solo and flags["developers"] not in (None, "0"):
        raise click.UsageError("Give only one of --solo and --developers.")
    flags["developers"] = "0" if solo else flags["developers"]
    to_stderr = as_json or detach  # standard output is then reserved for the result
    try:
        start_at = None if at is None else parse_start_time(at, datetime.now()).timestamp()
        sources = _read_sources(goals, issues, flags["folder"] or str(Path.cwd()), to_stderr)
        config = load_config(paths.get_config_path())
        find_checks = None if no_check else cache(partial(_find_checks, to_stderr=to_stderr))
        contracts = [build_run_contract(source, flags, config, find_checks) for source in sources]
    except (LidloopError, OSError) as error:
        raise LaunchError(str(error)) from error
    if branch is not None and len(sources) > 1:
        raise click.UsageError("--branch names one goal's branch. Run each ticket separately, or omit it.")
    grants = dict.fromkeys(line for contract in contracts for line in describe_grants(contract))
    grant_lines = [format_hanging_indent("- ", line) for line in grants]
    print_lines(
        *format_section("Beyond the defaults, this contract grants:", grant_lines)[1:], to_stderr=to_stderr
    )
    template = build_launch_request(contracts[0])
    template.start_at, template.after, template.base_ref = start_at, after, base_ref
    template.branch = branch
    template.ignore_denials, template.batch_id = ignore_denials, template.id if len(sources) > 1 else ""
    launched = _launch_goals(template, list(zip(sources, contracts, strict=True)), to_stderr)
    if not detach:
        _follow_goals(launched, as_json)
    if as_json:
        _print_goals(launched)
    else:
        next_command = f"watch {launched[0].id}" if len(launched) == 1 else "list"
        print_lines(
            f"Follow {'it' if len(launched) == 1 else 'them'} with `lidloop {next_command}`.", to_stderr=True
        )
        print_lines(*(goal.id for goal in launched))


def _read_sources(
    arguments: tuple[str, ...], issues: tuple[str, ...], project_directory: str, to_stderr: bool
) -> list[GoalSource]:
    urls = list(filter(ISSUE_URL_PATTERN.fullmatch, arguments))
    sources = read_goal_sources(tuple(argument for argument in arguments if argument not in urls))
    if (issues or urls) and sources and sources[0].is_argument_text:
        raise click.UsageError("An outcome cannot be given with an issue. Add to one with --constraint.")
    references = dict.fromkeys([*issues, *urls])
    return sources + [read_issue(reference, project_directory, to_stderr) for reference in references]


def _find_checks(project_directory: str, to_stderr: bool) -> list[str]:
    suggestion = call_broker(SuggestChecks(project_directory))
    lines = [format_hanging_indent("- ", check) for check in suggestion.checks]
    title = f"The checks are {suggestion.origin} (--check replaces them):"
    print_lines(*format_section(title, lines)[1:], to_stderr=to_stderr)
    return suggestion.checks


def _launch_goals(
    template: Launch, goals: list[tuple[GoalSource, Contract]], to_stderr: bool
) -> list[GoalDetail]:
    """Launch `goals` in order. An answer to a preflight's offer also holds for the same permissions later."""
    launched: list[GoalDetail] = []
    granted_permissions: dict[bytes, Permissions] = {}
    for source, contract in goals:
        key = msgspec.json.encode((contract.project_directory, contract.done.checks, contract.permissions))
        request = replace(template, id=generate_goal_id(), quoted_inputs=[*source.quoted_inputs])
        request.contract = replace(contract, permissions=granted_permissions.get(key, contract.permissions))
        try:
            launched.append(launch_goal(request, to_stderr, launched[-1] if launched else None))
        except LaunchError as error:
            if not launched:
                raise
            note = f"Only the first {len(launched)} of the {len(goals)} goals were launched."
            raise LaunchError(f"{error.message}\n{note}") from error
        granted_permissions[key], template.ignore_denials = (
            request.contract.permissions,
            request.ignore_denials,
        )
    return launched


def _follow_goals(goals: list[GoalDetail], as_json: bool) -> NoReturn:
    """Follow each goal in turn, and exit with the code of the first that is not done."""
    exit_codes = []
    for index, goal in enumerate(goals):
        follower = GoalFollower(goal, create_display(to_stderr=as_json))
        exit_codes.append(follower.follow_until_exit())
        goals[index] = follower.goal
        if exit_codes[-1] == EXIT_DETACHED:
            exit_codes = [EXIT_DETACHED]
            break
    if as_json:
        _print_goals(goals)
    sys.exit(next(filter(None, exit_codes), 0))


def _print_goals(goals: list[GoalDetail]) -> None:
    goals = [add_elapsed_time(goal) for goal in goals]
    print_json(goals[0] if len(goals) == 1 else goals)
