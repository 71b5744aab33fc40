"""Snapshots whose files come from a commit, and not from the user's working tree."""

import asyncio
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from lidloop.errors import ErrorCode, LidloopError
from lidloop.workspace.git.origin import FileInventory, Origin
from lidloop.workspace.git.repository import MAX_FILE_BYTES, Repository, split_null_terminated
from lidloop.workspace.git.user_git import FATAL_EXIT_CODE, UserGit


class GoalFiles(NamedTuple):
    """A commit in another goal's private `repository`, and its paths that may differ from the base commit."""

    repository: Repository
    commit: str
    uncommitted_paths: list[str]


class SnapshotSource(NamedTuple):
    """The start of a goal. Its branch is built on `ref`, and its files are `goal_files` or those of `ref`.

    `ref` is in the user's repository. It is None only with `goal_files`, if there is no commit to build on.
    `setup_hosts` is set if a session wrote some of the files: `setup` may then reach only those hosts.
    """

    ref: str | None
    goal_files: GoalFiles | None = None
    setup_hosts: list[str] | None = None


async def resolve_ref(origin: Origin, git: UserGit, ref: str) -> str:
    """Return the id of the commit that `ref` names in the user's repository."""
    if not origin.git_directory:
        raise LidloopError(
            f"{origin.repository_root} is not a git repository, so the goal cannot start from {ref[:200]}.",
            code=ErrorCode.INVALID_VALUE,
            remedy="Start it from the working tree.",
        )
    options = ["--verify", "--quiet", "--end-of-options", f"{ref.replace('\0', '')}^{{commit}}"]
    result = await git.run("rev-parse", *options, accepted_exit_codes=(0, 1, FATAL_EXIT_CODE))
    if result.exit_code:
        raise LidloopError(
            f"{ref[:200]!r} is not a branch, tag or commit of {origin.repository_root}.",
            code=ErrorCode.NOT_FOUND,
            remedy="See `git branch --all`. A remote branch must be fetched first.",
        )
    return result.stdout.decode().strip()


async def export_files(
    source: SnapshotSource, origin: Origin, git: UserGit, inventory: FileInventory, directory: Path
) -> list[str]:
    """Write the files of `source` into the new `directory`, and return their paths.

    `origin.head` is the commit of `source.ref`. Its submodules get the files that `inventory` lists for them.
    """
    directory.mkdir()
    if source.goal_files:
        repository = source.goal_files.repository
        async with repository.create_temporary_index(source.goal_files.commit) as index:
            await repository.run_git("checkout-index", "--all", work_tree=directory, index=index)
            paths = split_null_terminated((await repository.run_git("ls-files", "-z", index=index)).stdout)
    else:
        paths = await _check_out_commit(origin, git, directory)
    if not (directory / origin.prefix).is_dir():
        raise LidloopError(
            f"The project directory {origin.prefix} does not exist in {source.ref}.",
            code=ErrorCode.NOT_FOUND,
            remedy="Start from a commit that has it.",
        )
    return await asyncio.to_thread(_add_submodule_files, paths, git.directory, inventory, directory)


async def _check_out_commit(origin: Origin, git: UserGit, directory: Path) -> list[str]:
    """Check out `origin.head` with the user's filters and line endings, through a private index."""
    index = directory.with_suffix(".index")
    private_git = git.with_index(index)
    try:
        await private_git.run("read-tree", "--no-recurse-submodules", str(origin.head))
        await private_git.run("checkout-index", "--all", f"--prefix={directory}/")
        return await private_git.read_list("ls-files", "-z")
    finally:
        index.unlink(missing_ok=True)


def _add_submodule_files(
    paths: list[str], repository_root: Path, inventory: FileInventory, directory: Path
) -> list[str]:
    """Return the files among `paths` that fit in a commit, and those that are copied into its submodules."""
    submodules = {path for path in paths if (directory / path).is_dir(follow_symlinks=False)}
    prefixes = tuple(f"{path}/" for path in submodules)
    submodule_files = [path for path in inventory.files if path.startswith(prefixes)]
    for path in submodule_files:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(repository_root / path, directory / path, follow_symlinks=False)
    return submodule_files + [
        path
        for path in paths
        if path not in submodules and os.lstat(f"{directory}/{path}").st_size <= MAX_FILE_BYTES
    ]
