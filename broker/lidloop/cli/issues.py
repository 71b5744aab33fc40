"""`run --issue`: shows a GitHub issue, whose text the user then adopts as a goal's outcome."""

from lidloop.cli import grant_prompt
from lidloop.cli.arguments import call_broker
from lidloop.cli.goal_sources import GoalSource
from lidloop.cli.launch import LaunchError
from lidloop.cli.output import format_quote, print_lines
from lidloop.protocol.launch import get_client_environment
from lidloop.protocol.launch_requests import FetchIssue
from lidloop.utils.text import format_single_line


def read_issue(reference: str, project_directory: str, to_stderr: bool) -> GoalSource:
    """Fetch and print the issue. On a terminal, raise unless the user accepts its text."""
    issue = call_broker(FetchIssue(project_directory, reference, get_client_environment()))
    author = format_single_line(issue.author)
    can_prompt = grant_prompt.can_prompt()
    print_lines(
        f"The outcome is this {'issue' if issue.is_open else 'closed issue'} by {author}:",
        format_quote(issue.outcome),
        *(
            [f"Its comments ({len(issue.comments)}) go to the session as quoted data."]
            if issue.comments
            else []
        ),
        to_stderr=to_stderr or can_prompt,
    )
    if can_prompt and grant_prompt.read_answer("Start a goal with this text? Type yes or no:") not in (
        "y",
        "yes",
    ):
        raise LaunchError("No goal was started.")
    return GoalSource({"outcome": issue.outcome}, quoted_inputs=tuple(issue.comments))
