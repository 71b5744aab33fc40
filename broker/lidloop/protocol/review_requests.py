"""The control requests that review a goal's result, publish it, or continue the goal."""

from msgspec import Struct, field

from lidloop.protocol.frames import Request
from lidloop.protocol.records import Goal, GoalDetail


class FileStatistic(Struct):
    """The line counts of one changed file. They are None for a binary file."""

    path: str
    added_lines: int | None
    deleted_lines: int | None
    old_path: str | None = None  # of a renamed file


class Checkout(Struct):
    """A checkout of a result. `branch` is checked out in it, unless the result is on no branch."""

    path: str  # of the project directory in the checkout
    branch: str | None
    warnings: list[str]


class PullRequestPreview(Struct):
    """What `PublishPullRequest` would send. A client must show all of it before it publishes."""

    remote: str
    remote_url: str  # without credentials
    branch: str
    base: str
    tip: str
    commits: list[str]  # those that the remote lacks, oldest first, each as a short id and a subject
    paths: list[str]  # that those commits change
    title: str
    body: str
    url: str | None  # of the open pull request that would be updated
    repository_url: str | None  # None without `gh` or a GitHub remote: then only the branch is pushed
    warnings: list[str]
    digest: str


class PullRequest(Struct):
    """The outcome of publishing. Without `gh`, `url` is None and the user opens the pull request."""

    url: str | None
    is_new: bool
    remote: str
    branch: str
    title: str
    body: str


class Continue(Request[GoalDetail]):
    """Reopen a goal for which `Goal.is_over` holds. At least one of `text` and the two flags is required.

    The amounts are added to its budget.
    """

    idempotent = False
    goal: str
    text: str = ""  # becomes a correction
    rebase: bool = False  # move the result onto the project's current HEAD
    from_pull_request: bool = False  # quote its new review comments and failed CI logs to the lead
    seconds: float = 0
    tokens: int = 0
    cost: float = 0
    environment: dict[str, str] = field(default_factory=dict)  # as in `Launch`


class OpenCheckout(Request[Checkout]):
    """Create or update a checkout of the result, outside the user's working tree."""

    goal: str
    environment: dict[str, str] = field(default_factory=dict)


class GetDiffStatistics(Request[list[FileStatistic]]):
    """Get the line counts of the diff. `since_review` is as in `GetPatch`."""

    goal: str
    since_review: bool = False


class Dismiss(Request[Goal]):
    """Set `Goal.review` to dismissed, or with `undo` to what it was before."""

    goal: str
    undo: bool = False


class PreviewPullRequest(Request[PullRequestPreview]):
    """Get what `PublishPullRequest` would send, using the git and `gh` of the client's `environment`."""

    goal: str
    environment: dict[str, str]
    base: str | None = None  # by default the branch that the goal started from
    remote: str | None = None  # by default the one that git would push to


class PublishPullRequest(Request[PullRequest]):
    """Push the branch and open or update its pull request. Refused unless the preview has `digest`."""

    idempotent = False
    goal: str
    environment: dict[str, str]
    digest: str
    base: str | None = None
    remote: str | None = None
    draft: bool = False
