"""The inputs of a new goal that the broker looks up for every client."""

import re
from pathlib import Path

from msgspec import Struct

from lidloop.contract.errors import InvalidValueError
from lidloop.contract.suggest import suggest_checks
from lidloop.contract.tickets import ISSUE_URL_PATTERN
from lidloop.host.github import GitHubCli
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.launch_requests import CheckSuggestion, FetchIssue, Issue
from lidloop.protocol.records import QuotedInput
from lidloop.utils.text import sanitize_text, truncate_middle

MAX_COMMENTS = 100  # the newest
MAX_COMMENT_BYTES = 8000


class _GitHubUser(Struct):
    login: str = ""


class _GitHubComment(Struct, rename="camel"):
    body: str
    author: _GitHubUser | None = None
    is_minimized: bool = False  # hidden by a maintainer, for example as spam


class _GitHubIssue(Struct):
    """The fields of `gh issue view --json`."""

    title: str
    body: str
    url: str
    state: str
    author: _GitHubUser | None
    comments: list[_GitHubComment]


def find_checks(manager: GoalManager, project_directory: str) -> CheckSuggestion:
    """Return the checks of the project's last goal that has any, or else the detected ones."""
    goals = [goal for goal in manager.goals.get_all() if goal.project_directory == project_directory]
    for goal in sorted(goals, key=lambda goal: -goal.created_at):
        if checks := manager.get_store(goal.id).contract.done.checks:
            return CheckSuggestion(checks, goal.id)
    return CheckSuggestion(suggest_checks(Path(project_directory)))


async def fetch_issue(request: FetchIssue) -> Issue:
    """Read the issue with `gh`. Its outcome is sanitized, so that the user is shown all that a model gets."""
    if not Path(request.project_directory).is_dir():
        raise InvalidValueError(
            f"{request.project_directory} is not a directory.", "Choose the project first."
        )
    github = GitHubCli(request.project_directory, request.environment)
    fields = ",".join(_GitHubIssue.__struct_encode_fields__)
    issue = await github.read_json(
        _GitHubIssue, "issue", "view", *_parse_reference(request.reference), "--json", fields
    )
    if re.search(r"/pull/\d+$", issue.url):
        raise InvalidValueError(f"{issue.url} is a pull request.", "Give the number of an issue.")
    comments = [
        QuotedInput(
            _get_login(comment.author), "issue comment", truncate_middle(comment.body, MAX_COMMENT_BYTES)
        )
        for comment in issue.comments
        if not comment.is_minimized
    ]
    outcome = "\n\n".join(filter(None, (issue.title.strip(), issue.body.strip(), f"Issue: {issue.url}")))
    return Issue(
        url=issue.url,
        author=_get_login(issue.author),
        is_open=issue.state == "OPEN",
        outcome=sanitize_text(outcome),
        comments=comments[-MAX_COMMENTS:],
    )


def _parse_reference(reference: str) -> list[str]:
    """Return the arguments of `gh issue view` for `12`, `#12`, `owner/name#12` or an issue's URL."""
    reference = reference.strip()
    if match := re.fullmatch(r"(?:(\w[\w.-]*/[\w.-]+)#|#)?([0-9]{1,10})", reference):
        return [match[2], *(["--repo", match[1]] if match[1] else [])]
    if match := ISSUE_URL_PATTERN.fullmatch(reference):
        return [match[1]]
    raise InvalidValueError(
        f"{reference[:200]!r} does not identify an issue.", "Write its number, owner/name#number, or its URL."
    )


def _get_login(author: _GitHubUser | None) -> str:
    return (author and author.login) or "a deleted account"
