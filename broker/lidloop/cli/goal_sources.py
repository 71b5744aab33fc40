"""The arguments of `run` that state a goal: an outcome, a ticket, a goal file or standard input."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from lidloop.cli.arguments import read_text
from lidloop.contract.errors import InvalidValueError, locate_errors
from lidloop.contract.goalfile import read_goal_file
from lidloop.contract.tickets import (
    GOAL_FILE_SUFFIX,
    TICKET_SUFFIXES,
    is_file_argument,
    parse_ticket,
    read_ticket,
)
from lidloop.protocol.records import QuotedInput


class GoalSource(NamedTuple):
    """One goal's table, before any flag. `goal_file` is the TOML file that it is from, if any."""

    table: dict[str, Any]
    goal_file: str | None = None
    quoted_inputs: tuple[QuotedInput, ...] = ()
    is_argument_text: bool = False  # the argument itself is the outcome


def read_goal_sources(arguments: tuple[str, ...]) -> list[GoalSource]:
    """Return one source for each distinct argument. Only files can be given several at a time."""
    if arguments == ("-",):
        text = read_text("-")
        with locate_errors(source=Path("standard input")):
            return [GoalSource({"outcome": parse_ticket(text)})]
    paths: dict[str, str] = {}  # by real path, so that overlapping globs do not pay for a ticket twice
    for argument in arguments:
        if is_file_argument(argument):
            paths.setdefault(os.path.realpath(path := os.path.expanduser(argument)), path)  # noqa: PTH111
        elif len(arguments) == 1:
            return [GoalSource({"outcome": argument}, is_argument_text=True)]
        else:
            raise InvalidValueError(
                f"{argument[:80]!r} is not a file, and only files can be given several at a time.",
                "Put an outcome, or a path that has spaces, in quotes.",
            )
    return list(map(_read_file, paths.values()))


def _read_file(argument: str) -> GoalSource:
    path = Path(argument)
    if path.is_dir():
        raise InvalidValueError(
            f"{argument} is a directory.", f"For a goal from each of its tickets, write {path}/*.md."
        )
    if path.suffix.lower() == GOAL_FILE_SUFFIX:
        return GoalSource(read_goal_file(path), argument)
    if (path.suffix or path.name.startswith(".")) and path.suffix.lower() not in TICKET_SUFFIXES:
        raise InvalidValueError(
            f"{argument} is neither a ticket ({', '.join(TICKET_SUFFIXES)}) nor a goal file (.toml).",
            f"To use its text as the outcome, run `lidloop run - < {argument}`.",
        )
    return GoalSource({"outcome": read_ticket(path)})
