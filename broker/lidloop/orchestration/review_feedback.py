"""The comments and failed CI jobs of a goal's pull request. Anyone can write them, so they are data."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.store import GoalStore
from lidloop.host.github import GitHubCli
from lidloop.host.github_pulls import CheckRun, Comment, GitHubRepository
from lidloop.protocol.records import QuotedInput
from lidloop.utils.excerpts import extract_failing_lines
from lidloop.utils.text import truncate_middle

FAILED_CONCLUSIONS = ("failure", "timed_out")
MAX_JOB_COUNT = 5
MAX_LOG_CHARACTERS = 6000
MAX_COMMENT_BYTES = 16_000
HUNK_LINE_COUNT = 6
LOG_DECORATION = re.compile(r"^\ufeff?\d{4}-\d\d-\d\dT[\d:.]+Z |\x1b\[[\d;]*m", re.MULTILINE)

type ReviewFeedback = dict[str, QuotedInput]
"""Inputs by their key in `GoalStore.quoted_inputs`."""


async def fetch_feedback(store: GoalStore, environment: Mapping[str, str]) -> ReviewFeedback:
    """Return what the goal has not received yet, or has received in another version."""
    repository, number = await _find_pull(store, GitHubCli(store.goal.project_directory, environment))
    paths = {
        "comment": f"issues/{number}/comments",
        "review": f"pulls/{number}/reviews",
        "line comment": f"pulls/{number}/comments",
    }
    pull = await repository.get_pull(number)
    pages = await asyncio.gather(*map(repository.list_comments, paths.values()))
    feedback = {
        f"{kind} {comment.id}": _quote_comment(kind, comment)
        for kind, comments in zip(paths, pages, strict=True)
        for comment in comments
        if (comment.body or "").strip() and comment.state not in ("PENDING", "DISMISSED")
    }
    runs = [
        run for run in await repository.list_check_runs(pull.head.sha) if run.conclusion in FAILED_CONCLUSIONS
    ]
    for run in runs[:MAX_JOB_COUNT]:
        feedback[f"job {run.id}"] = await _quote_job(repository, run)
    return {key: quoted for key, quoted in feedback.items() if store.quoted_inputs.get(key) != quoted}


async def _find_pull(store: GoalStore, cli: GitHubCli) -> tuple[GitHubRepository, int]:
    goal = store.goal
    if goal.pull_request_url:
        return GitHubRepository(cli, goal.pull_request_url), int(goal.pull_request_url.rpartition("/")[2])
    repository = await GitHubRepository.find(cli) if goal.branch else None
    if repository and (pull := await repository.find_open_pull(f"{repository.owner}:{goal.branch}")):
        return repository, pull.number
    raise LidloopError(
        f"Goal {goal.id} has no pull request.",
        code=ErrorCode.NOT_FOUND,
        remedy=f"Run `lidloop pr {goal.id}`.",
    )


def _quote_comment(kind: str, comment: Comment) -> QuotedInput:
    lines = [comment.body or ""]
    if comment.path:
        hunk = comment.diff_hunk.splitlines()[-HUNK_LINE_COUNT:]
        lines = [f"On {comment.path}:", *hunk, "", *lines]
    role = "outsider" if comment.author_association == "NONE" else comment.author_association.lower()
    author = f"{comment.user.login if comment.user else 'a deleted account'} - {role}"
    return QuotedInput(author, f"pull request {kind}", truncate_middle("\n".join(lines), MAX_COMMENT_BYTES))


async def _quote_job(repository: GitHubRepository, run: CheckRun) -> QuotedInput:
    text = "\n".join(filter(None, (run.output.title, run.output.summary))) if run.output else ""
    if run.app and run.app.slug == "github-actions":
        with suppress(LidloopError):  # logs expire
            text = await repository.read_job_log(run.id)
    excerpt = await asyncio.to_thread(
        lambda: extract_failing_lines(LOG_DECORATION.sub("", text), MAX_LOG_CHARACTERS)
    )
    return QuotedInput(
        "CI", "failed job", f"{run.name}: {run.conclusion}\n{excerpt or 'Its log is unavailable.'}"
    )
