"""Commands for a goal's result: diff, apply and rm."""

import shutil
import sys
from pathlib import Path

import click

from lidloop.cli.arguments import call_broker, goal_argument
from lidloop.cli.output import format_section, format_table, json_option, print_json, print_lines
from lidloop.protocol.control import Apply, GetGoal, GetPatch, Remove, Stop, UndoApply
from lidloop.protocol.enums import GoalState
from lidloop.protocol.review_requests import FileStatistic, GetDiffStatistics
from lidloop.utils.text import format_single_line

READ_CHUNK_BYTES = 1 << 20
MAX_PATH_LENGTH = 1000


@click.command("diff")
@goal_argument
@click.option("--stat", is_flag=True, help="Only count the changed lines of each file.")
@click.option("--since-review", is_flag=True, help="Only what changed since you last continued the goal.")
@json_option
def print_diff(goal: str, stat: bool, since_review: bool, as_json: bool) -> None:
    """Print the result as a patch against the starting snapshot."""
    if stat:
        statistics = call_broker(GetDiffStatistics(goal, since_review))
        print_json({"files": statistics}) if as_json else print_lines(*_format_statistics(statistics))
        return
    is_exact = not (as_json or sys.stdout.isatty())
    with Path(call_broker(GetPatch(goal, binary=is_exact, since_review=since_review))).open("rb") as file:
        if is_exact:
            shutil.copyfileobj(file, sys.stdout.buffer)
            sys.stdout.flush()  # here, because click handles a closed pipe only while the command runs
        elif as_json:
            print_json({"diff": file.read().decode(errors="replace")})
        else:
            while lines := file.readlines(READ_CHUNK_BYTES):
                print_lines(b"".join(lines).decode(errors="replace").removesuffix("\n"))
            if not file.tell():
                print_lines("The result has no changes.")


def _format_statistics(statistics: list[FileStatistic]) -> list[str]:
    rows = [
        (
            *(
                ("binary", "")
                if file.added_lines is None
                else (f"+{file.added_lines}", f"-{file.deleted_lines}")
            ),
            f"{file.old_path} -> {file.path}" if file.old_path else file.path,
        )
        for file in statistics
    ]
    added_count = sum(file.added_lines or 0 for file in statistics)
    deleted_count = sum(file.deleted_lines or 0 for file in statistics)
    total = (
        f"+{added_count}",
        f"-{deleted_count}",
        f"in {len(rows)} {'file' if len(rows) == 1 else 'files'}",
    )
    return format_table([*rows, total]) if rows else ["The result has no changes."]


@click.command("apply")
@goal_argument
@click.option("--undo", is_flag=True, help="Remove the applied result again, keeping your later edits.")
@json_option
def apply_result(goal: str, undo: bool, as_json: bool) -> None:
    """Apply the result to your working tree.

    If it conflicts with your own changes, or is interrupted, nothing is changed.
    """
    paths = call_broker(UndoApply(goal) if undo else Apply(goal))
    detail = call_broker(GetGoal(goal))
    if as_json:
        reinstall = {"reinstall_commands": detail.reinstall_commands} if detail.reinstall_commands else {}
        print_json({"paths": paths} | reinstall)
    elif paths:
        title = "Restored in your working tree:" if undo else "Changed in your working tree:"
        print_lines(*format_section(title, [format_single_line(path, MAX_PATH_LENGTH) for path in paths])[1:])
        if detail.reinstall_notice:
            print_lines("", format_single_line(detail.reinstall_notice, MAX_PATH_LENGTH))
    elif undo:
        print_lines("Nothing to undo: your working tree has no changes from an apply of this goal.")
    else:
        print_lines("Nothing to change: your working tree already has the result, or the result is empty.")


@click.command("rm")
@goal_argument
@click.option("--force", is_flag=True, help="Stop the goal if necessary, and delete it even if work is lost.")
@click.option("--branch", "delete_branch", is_flag=True, help="Also delete its local git branch.")
@json_option
def remove_goal(goal: str, force: bool, delete_branch: bool, as_json: bool) -> None:
    """Delete the data and the checkout of a goal that has ended.

    Without --force, it refuses if the goal has work that is neither on a branch nor in your working tree.
    """
    detail = call_broker(GetGoal(goal))
    branch = detail.branch
    if detail.state == GoalState.STOPPED and not force:
        branch = call_broker(Stop(detail.id)).branch  # waits until the branch has been published
    call_broker(Remove(detail.id, force, delete_branch))
    note = f" The branch {branch} {'was deleted too' if delete_branch else 'is kept'}." if branch else ""
    if as_json:
        print_json({"id": detail.id, "branch": None if delete_branch else branch})
    else:
        print_lines(f"Goal {detail.id} was deleted.{note}")
