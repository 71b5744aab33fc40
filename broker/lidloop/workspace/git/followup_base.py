"""Where the latest follow-up of a goal started, in the private repository and on the branch."""

from pathlib import Path

from msgspec import Struct, field

from lidloop.workspace.state_files import load_state, save_state

FILE_NAME = "review"


class PublishedBase(Struct, frozen=True):
    """A commit of the private repository, and the commit of the branch that has the same changes."""

    commit: str = field(name="commit")
    tip: str = field(name="tip")
    # Those of `BranchContent` up to `tip`, each terminated by a null byte.
    off_branch_paths: bytes = field(default=b"", name="off_branch")
    base_paths: bytes = field(default=b"", name="base")


class FollowupBase(Struct, frozen=True):
    """The start of a follow-up. Paths are relative to the project directory."""

    reviewed_commit: str = field(name="commit")  # has the files that the sessions start from
    parent_commit: str = field(name="parent")  # of the commit that the follow-up's work becomes
    published: PublishedBase | None = field(default=None, name="published")  # None rebuilds the branch
    conflicting_paths: list[str] = field(default_factory=list, name="conflicts")
    conflict_message: str = field(default="", name="conflict_message")  # of the commits that conflict
    # Secret files, large files and submodules that the user's commits change, and only the branch has.
    omitted_paths: list[str] = field(default_factory=list, name="omitted")


def load_followup_base(goal_directory: Path) -> FollowupBase | None:
    """Return None for a goal that has not been continued."""
    return load_state(goal_directory / FILE_NAME, FollowupBase)


def save_followup_base(goal_directory: Path, base: FollowupBase) -> None:
    save_state(goal_directory / FILE_NAME, base)
