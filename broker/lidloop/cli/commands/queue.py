"""`queue`: list and reorder the goals that wait to start."""

from pathlib import Path

import click

from lidloop.cli.arguments import call_broker, complete_id, reject_empty
from lidloop.cli.output import format_hanging_indent, format_table, json_option, print_json, print_lines
from lidloop.protocol.control import ListGoals
from lidloop.protocol.launch_requests import Requeue
from lidloop.utils.text import format_single_line

LAST_POSITION = 2**31


@click.command("queue")
@click.argument("goal", required=False, shell_complete=complete_id, callback=reject_empty)
@click.option(
    "--position", type=click.IntRange(1, LAST_POSITION), metavar="N", help="Move GOAL to position N."
)
@click.option("--first", "end", flag_value=1, type=int, help="Move GOAL to the front.")
@click.option("--last", "end", flag_value=LAST_POSITION, type=int, help="Move GOAL to the end.")
@click.option("--clear-after", is_flag=True, help="Start GOAL without the result that it waits for.")
@click.option("--clear-at", is_flag=True, help="Start GOAL without waiting for its start time.")
@json_option
def manage_queue(
    goal: str | None, position: int | None, end: int | None, clear_after: bool, clear_at: bool, as_json: bool
) -> None:
    """List the queue, or move a goal in it.

    `lidloop stop GOAL` cancels a queued goal.
    """
    if bool(goal) != bool(position or end or clear_after or clear_at) or (position and end):
        raise click.UsageError("Give no argument, or GOAL with one position, --clear-after or --clear-at.")
    if goal:
        changed = call_broker(Requeue(goal, position or end, clear_after, clear_at))
        if changed.queue_position is None:
            print_lines(f"Goal {changed.id} has started.", to_stderr=as_json)
    goals = [queued for queued in call_broker(ListGoals(ended=0)).goals if queued.queue_position]
    goals.sort(key=lambda queued: queued.queue_position or 0)
    if as_json:
        print_json(goals)
        return
    rows = [
        (
            str(queued.queue_position),
            queued.id,
            format_single_line(Path(queued.project_directory).name, 24),
            queued.title,
        )
        for queued in goals
    ]
    header, *lines = format_table([("#", "GOAL", "PROJECT", "OUTCOME"), *rows])
    print_lines(header if goals else "The queue is empty.")
    for line, queued in zip(lines, goals, strict=True):
        print_lines(line, format_hanging_indent("     ", queued.detail))
