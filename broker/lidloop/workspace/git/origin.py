"""Read-only queries about the user's project directory and repository."""

import asyncio
import codecs
import dataclasses
import os
import re
import stat
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from msgspec import Struct, field

from lidloop.errors import ErrorCode, LidloopError
from lidloop.sandbox import toolchains
from lidloop.sandbox.filesystem import TEMPORARY_FILE_NAME
from lidloop.sandbox.policy import is_within
from lidloop.workspace.git.repository import MAX_FILE_BYTES, Repository, split_null_terminated
from lidloop.workspace.git.user_git import FATAL_EXIT_CODE, UserGit

# Caches are cheap to rebuild, and some contain the absolute path at which they were created.
CACHE_NAMES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".DS_Store")
# These apply in addition to the project's own rules.
DEFAULT_IGNORE_RULES = (*CACHE_NAMES, "node_modules", ".venv", "/venv/", "*.egg-info/", TEMPORARY_FILE_NAME)


class Origin(Struct, frozen=True):
    """The location of the project. A workspace contains all of `repository_root`, which it may depend on."""

    repository_root: str = field(name="top")
    prefix: str = field(default="", name="prefix")  # from the root to the project directory; ends in a slash
    git_directory: str | None = field(default=None, name="git_folder")
    head: str | None = field(default=None, name="head")

    def format_paths(self, paths: Iterable[str]) -> list[str]:
        """Convert paths relative to the root to valid text relative to the project directory."""
        relative_paths = (
            path.removeprefix(self.prefix)
            if path.startswith(self.prefix)
            else os.path.relpath(f"/{path}", f"/{self.prefix}")
            for path in paths
        )
        return [os.fsencode(path).decode(errors="replace") for path in relative_paths]


@dataclasses.dataclass
class FileInventory:
    """The user's files by category, as paths relative to the repository root."""

    files: list[str] = dataclasses.field(default_factory=list)
    tracked: set[str] = dataclasses.field(default_factory=set)
    ignored: list[str] = dataclasses.field(default_factory=list)  # files and whole directories
    large: list[str] = dataclasses.field(default_factory=list)
    nested_repositories: list[str] = dataclasses.field(default_factory=list)  # each ends in a slash


async def find_origin(directory: Path, environment: Mapping[str, str]) -> Origin:
    """Find the repository, if any, that the project in `directory` belongs to."""
    home_directories = toolchains.get_home_directories(environment)
    if not directory.is_dir():
        raise _create_directory_error(f"{directory} is not a directory.")
    if directory in home_directories or directory == directory.parent:
        raise _create_directory_error(f"{directory} contains your keys and settings.")
    git = UserGit(directory, environment)
    options = ["--path-format=absolute", "--show-toplevel", "--git-common-dir", "--verify", "--quiet", "HEAD"]
    result = await git.run("rev-parse", *options, accepted_exit_codes=(0, 1, FATAL_EXIT_CODE))
    if result.exit_code == FATAL_EXIT_CODE:
        if "not a git repository" in result.stderr:
            return Origin(str(directory))
        raise LidloopError(
            f"Git cannot read {directory}: {result.stderr}", code=ErrorCode.SUBPROCESS_FAILED, field="folder"
        )
    root, git_directory, *head = os.fsdecode(result.stdout).removesuffix("\n").split("\n")
    if Path(root) == directory:
        return Origin(root, "", git_directory, *head)
    # The project does not belong to an enclosing dotfiles repository, or to one that ignores it.
    is_ignored = (await git.run("check-ignore", "--quiet", ".", accepted_exit_codes=(0, 1))).exit_code == 0
    if is_ignored or any(is_within(home, Path(root)) for home in home_directories):
        return Origin(str(directory))
    return Origin(root, f"{directory.relative_to(root)}/", git_directory, *head)


async def list_uncommitted_paths(origin: Origin, git: UserGit) -> list[str]:
    """Return a superset of the tracked files that differ from HEAD."""
    if not origin.head:
        return []
    options = ["-z", "--name-only", "--no-renames", "--ignore-submodules"]
    changed_paths, tagged_paths = await asyncio.gather(
        git.read_list("diff-index", *options, origin.head, "--"), git.read_list("ls-files", "-z", "-v")
    )
    # Git does not compare files that are marked skip-worktree (S) or assume-unchanged (lower case).
    unchecked_paths = (row[2:] for row in tagged_paths if row[0] in "Ssh")
    return changed_paths + [path for path in unchecked_paths if os.path.lexists(git.directory / path)]


async def list_modified_submodules(origin: Origin, git: UserGit, directories: list[str]) -> list[str]:
    """Return those of `directories` that are submodules with uncommitted files or another commit."""
    if not (origin.head and directories):
        return []
    options = ["-z", "--name-only", "--ignore-submodules=none"]
    paths = [f":(literal){directory.removesuffix('/')}" for directory in directories]
    # The command fails if a submodule has lost its repository.
    return await git.read_list(
        "diff-index", *options, origin.head, "--", *paths, accepted_exit_codes=(0, FATAL_EXIT_CODE)
    )


async def read_ignore_rules(origin: Origin, git: UserGit) -> bytes:
    """Return the ignore rules that are not in the project's .gitignore files, lowest precedence first."""
    files = []
    if origin.git_directory:
        default_file = f"{git.variables.get('XDG_CONFIG_HOME') or '~/.config'}/git/ignore"
        name = await git.read_text("config", "--type=path", f"--default={default_file}", "core.excludesFile")
        files = [git.directory / name, Path(origin.git_directory, "info/exclude")]
    texts = [file.read_bytes().removeprefix(codecs.BOM_UTF8) for file in files if file.is_file()]
    return b"\n".join([*texts, "\n".join(DEFAULT_IGNORE_RULES).encode(), b""])


def format_exact_rule(path: str) -> bytes:
    """Return an ignore rule that matches `path`."""
    return os.fsencode("/" + re.sub(r"([\\*?\[ ])", r"\\\1", path).replace("\n", "?") + "\n")


async def list_project_files(origin: Origin, git: UserGit, repository: Repository) -> FileInventory:
    """List the user's files, including those in nested repositories."""
    inventory, root = FileInventory(), git.directory

    async def list_files(prefix: str, has_git: bool, options: list[str]) -> list[str]:
        rules = (f"-x{rule}" for rule in DEFAULT_IGNORE_RULES)
        arguments = ["ls-files", "-z", "--exclude-standard", *rules, *options]
        if has_git:
            result = await UserGit(root / prefix, git.variables).run(*arguments)
        else:
            result = await repository.run_git(*arguments, work_tree=root / prefix)
        return [prefix + path.rstrip("/") for path in dict.fromkeys(split_null_terminated(result.stdout))]

    async def visit_repository(prefix: str, has_git: bool) -> None:
        tracked, untracked, ignored = await asyncio.gather(
            *(
                list_files(prefix, has_git, options)
                for options in (["-c"], ["-o"], ["-o", "-i", "--directory"])
            )
        )
        inventory.tracked.update(tracked)
        inventory.ignored += ignored
        paths = list(dict.fromkeys(tracked + untracked))
        for directory in await asyncio.to_thread(_classify_paths, root, paths, inventory):
            inventory.nested_repositories.append(f"{directory}/")
            # A submodule that has lost its repository still has its files.
            arguments = ["rev-parse", "--resolve-git-dir", f"{directory}/.git"]
            result = await git.run(*arguments, accepted_exit_codes=(0, FATAL_EXIT_CODE))
            await visit_repository(f"{directory}/", result.exit_code == 0)

    await visit_repository("", bool(origin.git_directory))
    return inventory


def _classify_paths(root: Path, paths: list[str], inventory: FileInventory) -> list[str]:
    """Add the readable files among `paths` to `inventory`, and return the nested repositories."""

    @cache
    def has_symlink(directory: str) -> bool:
        return bool(directory) and (
            has_symlink(directory.rpartition("/")[0]) or (root / directory).is_symlink()
        )

    repositories = []
    for path in paths:
        absolute_path = f"{root}/{path}"
        try:
            status = os.lstat(absolute_path)
        except OSError:
            continue
        if has_symlink(path.rpartition("/")[0]):
            continue
        if stat.S_ISDIR(status.st_mode):
            if Path(absolute_path, ".git").exists():
                repositories.append(path)
        elif stat.S_ISLNK(status.st_mode) or (
            stat.S_ISREG(status.st_mode) and os.access(absolute_path, os.R_OK)
        ):
            (inventory.large if status.st_size > MAX_FILE_BYTES else inventory.files).append(path)
    return repositories


def _create_directory_error(message: str) -> LidloopError:
    remedy = "Set `folder` to the project's own directory."
    return LidloopError(message, code=ErrorCode.INVALID_VALUE, remedy=remedy, field="folder")
