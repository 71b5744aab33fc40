"""Arguments that several commands take, and their shell completion."""

import sys
from collections.abc import Callable

import click
lazy from click.shell_completion import CompletionItem

from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol.client import Client
from lidloop.protocol.control import ListGoals
from lidloop.protocol.frames import MAX_FRAME_BYTES, Request
from lidloop.utils.text import format_single_line
lazy from lidloop.contract.amounts import parse_cost, parse_duration, parse_tokens


def call_broker[R](request: Request[R]) -> R:
    """Send one request, starting the broker if it is not running."""
    with Client() as client:
        return client.call(request)


def complete_id(ctx: click.Context, parameter: click.Parameter, prefix: str) -> list[CompletionItem]:
    """Return the goal or checkpoint ids that start with `prefix`, for shell completion."""
    try:
        with Client(start=False) as client:  # completion must not start the broker and resume goals
            overview = client.call(ListGoals(), timeout=2)
    except LidloopError, TimeoutError:
        return []
    if parameter.name == "checkpoint":
        descriptions = {checkpoint.id: checkpoint.question for checkpoint in overview.checkpoints}
    else:
        descriptions = {goal.id: f"{goal.state}: {goal.outcome}" for goal in overview.goals}
    return [
        CompletionItem(candidate, help=format_single_line(text, 60))
        for candidate, text in descriptions.items()
        if candidate.startswith(prefix)
    ]


def reject_empty(ctx: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    # An unset shell variable would be a prefix of every id.
    if value == "":
        raise click.BadParameter("the id is empty.")
    return value


goal_argument = click.argument("goal", shell_complete=complete_id, callback=reject_empty)
checkpoint_argument = click.argument("checkpoint", shell_complete=complete_id, callback=reject_empty)


def read_text(argument: str) -> str:
    """Return `argument`, or the text of standard input if it is `-`."""
    if argument != "-":
        return argument
    data = sys.stdin.buffer.read(MAX_FRAME_BYTES + 1)
    if len(data) > MAX_FRAME_BYTES:
        raise LidloopError(
            f"Standard input is too large: the limit is {MAX_FRAME_BYTES // 2**20} MiB.",
            code=ErrorCode.LIMIT_EXCEEDED,
            remedy="Save the text in a file and send its path.",
        )
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise LidloopError(
            f"Standard input is not UTF-8 text: byte {error.start} is invalid.",
            code=ErrorCode.INVALID_VALUE,
            remedy="Convert it to UTF-8, or save it in a file and send its path.",
        ) from error


def add_budget_options[F: Callable[..., object]](command: F) -> F:
    """Add --time, --tokens and --cost as amounts to add to a budget. Each is 0 if it is omitted."""
    for flag, metavar, parse, text in (
        ("--cost", "DOLLARS", parse_cost, "Dollars to add: 5, '$2.50'."),
        ("--tokens", "COUNT", parse_tokens, "Tokens to add: 500k, 2M."),
        ("--time", "TIME", parse_duration, "Working time to add: 30m, 1h30m."),
    ):
        command = click.option(flag, metavar=metavar, callback=_create_amount_callback(parse), help=text)(
            command
        )
    return command


def _create_amount_callback(
    parse: Callable[[str], float],
) -> Callable[[click.Context, click.Parameter, str | None], float]:
    def convert(ctx: click.Context, parameter: click.Parameter, value: str | None) -> float:
        try:
            return 0 if value is None else parse(value)
        except LidloopError as error:
            raise click.BadParameter(str(error)) from error

    return convert
