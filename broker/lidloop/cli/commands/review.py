"""Commands that act on an ended goal: continue, open, pr and dismiss."""

import os
import shlex
import subprocess
import sys

import click

from lidloop.cli import formatting
from lidloop.cli.arguments import add_budget_options, call_broker, goal_argument, read_text
from lidloop.cli.launch import LaunchError
from lidloop.cli.output import (
    CommandError,
    format_hanging_indent,
    format_quote,
    format_section,
    json_option,
    print_json,
    print_lines,
)
from lidloop.errors import LidloopError
from lidloop.protocol.client import Client
from lidloop.protocol.control import ListGoals
from lidloop.protocol.launch import get_client_environment
from lidloop.protocol.meters import add_elapsed_time
from lidloop.protocol.review_requests import (
    Continue,
    Dismiss,
    OpenCheckout,
    PreviewPullRequest,
    PublishPullRequest,
    PullRequestPreview,
)
from lidloop.utils.text import format_list, format_single_line
lazy from lidloop.cli.follow.follower import GoalFollower, create_display
lazy from lidloop.cli.grant_prompt import can_prompt, read_answer

MAX_LINE_LENGTH = 200
MAX_LISTED_PATHS = 200


@click.command("continue")
@goal_argument
@click.argument("text", required=False)
@click.option("--rebase", is_flag=True, help="Move the result onto your current work, and resolve conflicts.")
@click.option("--from-pr", is_flag=True, help="Quote the pull request's new comments and failed CI logs.")
@add_budget_options
@click.option("--detach", is_flag=True, help="Print the goal's id once it is reopened, and return.")
@json_option
def continue_goal(
    goal: str,
    text: str | None,
    rebase: bool,
    from_pr: bool,
    time: float,
    tokens: int,
    cost: float,
    detach: bool,
    as_json: bool,
) -> None:
    """Reopen a goal that has ended, and follow it.

    It keeps its contract, context and branch, with your commits on that. TEXT becomes a correction, and `-`
    reads standard input. The exit codes are those of `run`.
    """
    if text is None and not (rebase or from_pr):
        raise click.UsageError("Give TEXT, --rebase or --from-pr.")
    try:
        request = Continue(
            goal, read_text(text or ""), rebase, from_pr, time, tokens, cost, get_client_environment()
        )
        with Client() as client:
            seq = 0 if detach else client.call(ListGoals(ended=0)).seq
            detail = client.call(request)
    except (LidloopError, OSError) as error:
        raise LaunchError(str(error)) from error
    headline = formatting.format_headline(detail) if detail.queue_position else f"Goal {detail.id} continues."
    print_lines(headline, f"Spent: {formatting.format_spending(detail)}", to_stderr=as_json or detach)
    if not detach:
        GoalFollower(detail, create_display(to_stderr=as_json), seq).follow(print_goal=as_json)
    elif as_json:
        print_json(add_elapsed_time(detail))
    else:
        print_lines(detail.id)


@click.command("open")
@goal_argument
@click.option("--editor", is_flag=True, help="Also open it with $VISUAL or $EDITOR.")
@json_option
def open_checkout(goal: str, editor: bool, as_json: bool) -> None:
    """Print the path of a checkout of the result, to run and edit.

    It has a copy of your dependencies, and your commits in it are on the goal's branch. Open it again after
    a follow-up, to update it.
    """
    editor_command = shlex.split(os.getenv("VISUAL") or os.getenv("EDITOR") or "") if editor else []
    if editor and not editor_command:
        raise click.UsageError("--editor needs the variable VISUAL or EDITOR, such as VISUAL=code.")
    checkout = call_broker(OpenCheckout(goal, get_client_environment()))
    print_lines(*(format_hanging_indent("Note: ", text) for text in checkout.warnings), to_stderr=True)
    if as_json:
        print_json(checkout)
    else:
        print_lines(checkout.path)
    if editor:
        sys.exit(subprocess.run([*editor_command, checkout.path], cwd=checkout.path, check=False).returncode)


@click.command("pr")
@goal_argument
@click.option("--draft", is_flag=True, help="Open it as a draft.")
@click.option("--base", metavar="BRANCH", help="The branch to merge into. [default: the one it started from]")
@click.option("--remote", metavar="NAME", help="The remote to push to. [default: git's]")
@click.option("--dry-run", is_flag=True, help="Only show what would be published.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@json_option
def publish_pull_request(
    goal: str, draft: bool, base: str | None, remote: str | None, dry_run: bool, yes: bool, as_json: bool
) -> None:
    """Push the result's branch, and open or update its pull request.

    It first shows what it will publish, and asks. Without gh, it pushes and prints the text.
    """
    environment = get_client_environment()
    preview = call_broker(PreviewPullRequest(goal, environment, base, remote))
    if dry_run and as_json:
        print_json(preview)
        return
    print_lines(*_format_preview(preview), to_stderr=not dry_run)
    if dry_run:
        return
    if not (yes or can_prompt()):
        raise CommandError("Nothing was published, because there is no terminal to confirm on. Add --yes.")
    if not yes and read_answer("Publish this? Type yes or no:") not in ("yes", "y"):
        raise CommandError("Nothing was published.")
    result = call_broker(PublishPullRequest(goal, environment, preview.digest, base, remote, draft))
    if as_json:
        print_json(result)
    elif result.url:
        print_lines(f"{'Opened' if result.is_new else 'Updated'} the pull request:", to_stderr=True)
        print_lines(result.url)
    else:
        print_lines(f"Pushed {result.branch} to {result.remote}. Open the pull request with:", to_stderr=True)
        print_lines(result.title, "", result.body)


def _format_preview(preview: PullRequestPreview) -> list[str]:
    if preview.url:
        action = f"Update the pull request {preview.url}"
    elif preview.repository_url:
        action = f"Open a pull request in {preview.repository_url}"
    else:
        action = "gh is not installed or no remote is on GitHub, so you open the pull request"
    commits = [format_single_line(commit, MAX_LINE_LENGTH) for commit in preview.commits]
    paths = [format_single_line(path, MAX_LINE_LENGTH) for path in preview.paths]
    return [
        f"Push {preview.branch} to {preview.remote} ({preview.remote_url}). That may start CI.",
        *format_section("New commits", commits or ["None."]),
        *format_section("Their files", [format_list(paths, MAX_LISTED_PATHS)] if paths else []),
        "",
        f"{action}, to merge into {preview.base}:",
        format_quote(f"{preview.title}\n\n{preview.body}"),
        "",
        *(format_hanging_indent("Warning: ", warning) for warning in preview.warnings),
    ]


@click.command("dismiss")
@goal_argument
@click.option("--undo", is_flag=True, help="Put it back on the review list.")
@json_option
def dismiss_result(goal: str, undo: bool, as_json: bool) -> None:
    """Take a result off the review list. Nothing is deleted."""
    result = call_broker(Dismiss(goal, undo))
    if as_json:
        print_json(result)
    else:
        print_lines(f"The result of goal {result.id} is {result.review}.")
