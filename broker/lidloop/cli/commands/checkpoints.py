"""Commands for checkpoints: checkpoints, approve and deny."""

from typing import get_args

import click

from lidloop.cli import formatting
from lidloop.cli.arguments import call_broker, checkpoint_argument
from lidloop.cli.output import format_quote, json_option, print_json, print_lines
from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol.control import Answer, ListGoals
from lidloop.protocol.enums import (
    CheckpointState,
)
from lidloop.protocol.launch import get_client_environment
from lidloop.protocol.records import GrantScope

note_option = click.option("--note", default="", help="Text to send with the answer.")


@click.command("checkpoints")
@json_option
def list_checkpoints(as_json: bool) -> None:
    """List the open checkpoints."""
    open_checkpoints = call_broker(ListGoals(ended=0)).checkpoints
    if as_json:
        print_json(open_checkpoints)
    else:
        blocks = [
            "\n".join(
                [*formatting.format_checkpoint(checkpoint), formatting.format_answer_commands(checkpoint)]
            )
            for checkpoint in open_checkpoints
        ]
        print_lines("\n\n".join(blocks) or "No checkpoint is open.")


@click.command("approve")
@checkpoint_argument
@click.option("--option", type=click.IntRange(min=1), metavar="N", help="The option to choose, from 1.")
@click.option(
    "--scope",
    type=click.Choice(get_args(GrantScope)),
    default="once",
    show_default=True,
    help="For how long an action is allowed. `always` writes it to config.toml.",
)
@note_option
@json_option
def approve_checkpoint(
    checkpoint: str, option: int | None, scope: GrantScope, note: str, as_json: bool
) -> None:
    """Approve a checkpoint."""
    _send_answer(Answer(checkpoint, True, option, note, scope, get_client_environment()), as_json)


@click.command("deny")
@checkpoint_argument
@note_option
@json_option
def deny_checkpoint(checkpoint: str, note: str, as_json: bool) -> None:
    """Deny a checkpoint."""
    _send_answer(Answer(checkpoint, False, note=note), as_json)


def _send_answer(answer: Answer, as_json: bool) -> None:
    checkpoint = call_broker(answer)
    if as_json:
        print_json(checkpoint)
    outcome = checkpoint.state + (f" with option {checkpoint.option}" if checkpoint.option else "")
    requested_state = CheckpointState.APPROVED if answer.approve else CheckpointState.DENIED
    if checkpoint.state != requested_state or (
        checkpoint.options and answer.option not in (None, checkpoint.option)
    ):
        raise LidloopError(
            f"Checkpoint {checkpoint.id} was already {outcome}. This answer changed nothing.",
            code=ErrorCode.INVALID_STATE,
        )
    if not as_json:
        print_lines(
            f"Checkpoint {checkpoint.id} is {outcome}.",
            *([format_quote(checkpoint.exact)] if checkpoint.action else []),
        )
