"""Finds the branches on which a format 1 version committed all of the user's uncommitted work."""

import os
from collections.abc import Iterable
from pathlib import Path

from lidloop.workspace.git.user_git import FATAL_EXIT_CODE, UserGit

SNAPSHOT_COMMIT_FILTERS = ("--committer=<lidloop@localhost>", "--grep=^Uncommitted work at the start$")


async def find_snapshot_branches(directories: Iterable[Path | str]) -> list[tuple[str, str]]:
    """Return (repository root, branch) for each such lidloop/* branch in the repositories of `directories`.

    A directory that does not exist or is in no repository is skipped.
    """
    roots: dict[str, str] = {}  # by git directory, which linked worktrees share
    for directory in filter(Path.is_dir, dict.fromkeys(map(Path, directories))):
        options = ["--path-format=absolute", "--git-common-dir", "--show-toplevel"]
        git = UserGit(directory, os.environ)
        result = await git.run("rev-parse", *options, accepted_exit_codes=(0, FATAL_EXIT_CODE))
        if result.exit_code == 0:
            git_directory, _, root = os.fsdecode(result.stdout).removesuffix("\n").partition("\n")
            roots.setdefault(git_directory, root)
    return [(root, branch) for root in sorted(roots.values()) for branch in await _list_branches(root)]


async def _list_branches(root: str) -> list[str]:
    git = UserGit(root, os.environ)
    # The pathspec excludes the empty commit that a repository without files got.
    commits = await git.read_text("rev-list", "--branches=lidloop/*", *SNAPSHOT_COMMIT_FILTERS, "--", ".")
    if not commits:
        return []
    options = [f"--contains={commit}" for commit in commits.split()]
    names = await git.read_text(
        "for-each-ref", "--format=%(refname:lstrip=2)", *options, "refs/heads/lidloop/"
    )
    return names.splitlines()
