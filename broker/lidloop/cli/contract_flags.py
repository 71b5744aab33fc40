"""The flags that `run` and `amend` share, which set keys of the goal file."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import click

from lidloop.contract.amendments import set_dotted_key
from lidloop.errors import LidloopError

# Each flag's key in the goal file.
GOAL_FILE_KEYS = {
    "folder": "folder",
    "constraint": "constraints",
    "check": "done.checks",
    "criterion": "done.criteria",
    "time": "budget.time",
    "tokens": "budget.tokens",
    "cost": "budget.cost",
    "setup": "setup",
    "network": "permissions.network",
    "secret": "permissions.secrets",
    "read": "permissions.read",
    "protect": "done.protect",
    "model": "team.model",
    "developers": "team.developers",
}

_OPTIONS = [
    click.option("--check", multiple=True, metavar="CMD", help="A command that must exit 0."),
    click.option("--criterion", multiple=True, help="A statement for the verifier to judge."),
    click.option("--constraint", multiple=True, help="A rule that holds for the whole goal."),
    click.option("--setup", multiple=True, metavar="CMD", help="A command that prepares each workspace."),
    click.option("--network", multiple=True, metavar="HOST", help="A host that commands may reach."),
    click.option("--secret", multiple=True, metavar="NAME", help="A variable or withheld file for commands."),
    click.option(
        "--read",
        multiple=True,
        type=click.Path(readable=False),
        callback=lambda _, __, paths: tuple(_resolve_path(path) for path in paths if path.strip()),
        help="A path outside the project that commands may read.",
    ),
    click.option(
        "--protect", multiple=True, metavar="PATTERN", help="Paths whose change needs your approval."
    ),
    click.option("--model", metavar="NAME", help="The model of every role: opus, sonnet, or an id."),
    click.option("--developers", metavar="N", help="auto, or how many work at once; 0 is one session."),
    click.option(
        "--ignore-denials",
        is_flag=True,
        help="Go ahead even if the sandbox denies a failing check something.",
    ),
]


def add_contract_options[F: Callable[..., object]](command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def select_provided_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {flag: value for flag, value in flags.items() if value not in (None, ())}


def build_flag_table(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the goal file table that has only the values of `flags`."""
    table: dict[str, Any] = {}
    for flag, value in select_provided_flags(flags).items():
        set_dotted_key(table, GOAL_FILE_KEYS[flag], list(value) if isinstance(value, tuple) else value)
    return table


def find_flag(key: str) -> str | None:
    """Return the name of the flag that sets the goal file's `key`."""
    return next((flag for flag, flag_key in GOAL_FILE_KEYS.items() if flag_key == key), None)


def locate_flag_error(error: LidloopError) -> LidloopError:
    """Return `error` with the flag in place of its key, if a flag sets that."""
    flag = find_flag(error.field)
    return error.with_location(field=f"--{flag}") if flag and not error.source else error


def _resolve_path(path: str) -> str:
    """Make `path` absolute, because a flag is relative to the shell's directory and not to the project."""
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
