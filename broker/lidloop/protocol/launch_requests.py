"""The control requests that prepare a launch, amend a contract and edit the queue."""

from typing import Any

from msgspec import Struct, field

from lidloop.protocol.frames import Request
from lidloop.protocol.records import Goal, GoalDetail, QuotedInput


class CheckSuggestion(Struct):
    """The checks for a goal that has none. `goal` is the goal that they are from, or None if detected."""

    checks: list[str]
    goal: str | None = None

    @property
    def origin(self) -> str:
        """A phrase that says where the checks are from."""
        return f"from this project's last goal, {self.goal}" if self.goal else "detected from the project"


class Issue(Struct):
    """A GitHub issue. A client must show `outcome` before it launches a goal with it."""

    url: str
    author: str
    is_open: bool
    outcome: str  # its title, body and URL
    comments: list[QuotedInput]  # for `Launch.quoted_inputs`


class SuggestChecks(Request[CheckSuggestion]):
    """Get the checks of the project's last goal that had any, or else those that its files suggest."""

    project_directory: str


class FetchIssue(Request[Issue]):
    """Read an issue, given by number or URL, with the `gh` of the client's `environment`."""

    project_directory: str
    reference: str
    environment: dict[str, str]


class Amend(Request[GoalDetail]):
    """Change the contract of a goal that has not ended. Reply after the preflight of the new contract.

    `additions` is a table with the keys of a goal file. Its lists are appended, and its other values replace.
    """

    idempotent = False
    goal: str
    additions: dict[str, Any] = field(default_factory=dict)
    dropped_checks: list[int] = field(default_factory=list)  # 1 is the contract's first check
    environment: dict[str, str] = field(default_factory=dict)  # supplies the variables of new secrets
    ignore_denials: bool = False  # as in `Launch`
    expected_amendment_count: int | None = None  # of the contract that `dropped_checks` numbers


class Requeue(Request[Goal]):
    """Move a queued goal to `position`, or remove a condition of its start. `Stop` cancels a queued goal."""

    goal: str
    position: int | None = None  # 1 is the front, and any position beyond the last is the end
    clear_after: bool = False  # start from the working tree, without waiting for `Goal.after`
    clear_start_time: bool = False
