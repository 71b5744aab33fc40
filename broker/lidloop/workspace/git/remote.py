"""Reads and pushes to a remote of the user's repository, with the credentials and hooks of their shell."""

import asyncio
import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import run_program
from lidloop.workspace.git.user_git import UserGit

LIST_TIMEOUT_SECONDS = 60
PUSH_TIMEOUT_SECONDS = 900  # a pre-push hook may run the tests
DROPPED_VARIABLE_PREFIXES = ("ANTHROPIC_", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class RemoteBranches(NamedTuple):
    """The branches that a remote has now."""

    tips: dict[str, str]  # by name
    default: str | None


def filter_shell_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of a client's shell that git and its helpers may have."""
    return {
        name: value for name, value in environment.items() if not name.startswith(DROPPED_VARIABLE_PREFIXES)
    }


class Remote:
    """The remote `name`. `fetch_url` identifies the hosted repository, and `push_url` is where pushes go."""

    def __init__(self, git: UserGit, name: str, fetch_url: str, push_url: str) -> None:
        self.name = name
        self.fetch_url = fetch_url
        self.push_url = push_url
        self._git = git

    @classmethod
    async def find(cls, git: UserGit, name: str | None) -> Self:
        """Return the remote `name`, or else the one that git would push a new branch to."""
        names = (await git.read_text("remote")).splitlines()
        default = names[0] if len(names) == 1 else "origin"
        name = name or await git.read_text("config", f"--default={default}", "remote.pushDefault")
        if name not in names:
            raise LidloopError(
                f"{git.directory} has no remote {name[:100]!r}.",
                code=ErrorCode.NOT_FOUND,
                remedy=f"Choose one with --remote: {', '.join(names)}."
                if names
                else "Add one with `git remote add`.",
            )
        urls = [
            await git.read_text("remote", "get-url", *options, "--", name) for options in ([], ["--push"])
        ]
        return cls(git, name, *urls)

    @property
    def display_url(self) -> str:
        return re.sub(r"(?<=://)[^/]*@", "", self.push_url)

    @property
    def owner(self) -> str | None:
        """The account that has the pushed branches, if a URL names one."""
        matches = (re.search(r":.*?([^/:]+)/[^/]+/?$", url) for url in (self.push_url, self.fetch_url))
        return next((match[1] for match in matches if match and not match.string.startswith("file:")), None)

    async def list_branches(self) -> RemoteBranches:
        output = await self._run(
            LIST_TIMEOUT_SECONDS, "ls-remote", "--symref", "--", self.push_url, "HEAD", "refs/heads/*"
        )
        tips = {name: tip for tip, name in re.findall(r"^(\w+)\trefs/heads/(.+)$", output, re.MULTILINE)}
        default = re.search(r"^ref: refs/heads/(.+)\tHEAD$", output, re.MULTILINE)
        return RemoteBranches(tips, default[1] if default else None)

    async def push_commit(self, commit: str, branch: str, expected_tip: str | None) -> None:
        """Point the remote's `branch` at `commit`, unless it has moved from `expected_tip`."""
        ref = f"refs/heads/{branch}"
        options = ["--quiet", "--no-follow-tags", "--recurse-submodules=no"]
        options.append(f"--force-with-lease={ref}:{expected_tip or ''}")
        await self._run(PUSH_TIMEOUT_SECONDS, "push", *options, "--", self.name, f"{commit}:{ref}")

    async def _run(self, timeout: float, *arguments: str) -> str:
        remedy = "Git cannot prompt for a password here: use `ssh-add` or a credential helper."
        try:
            async with asyncio.timeout(timeout):
                result = await run_program(
                    "git",
                    *arguments,
                    working_directory=self._git.directory,
                    environment=self._git.variables | {"GIT_TERMINAL_PROMPT": "0"},
                )
        except TimeoutError:
            message = f"`git {arguments[0]}` to {self.name} did not finish in {timeout:g} seconds."
            raise LidloopError(message, code=ErrorCode.SUBPROCESS_FAILED, remedy=remedy) from None
        except LidloopError as error:
            needs_login = re.search("Permission denied|terminal prompts disabled|Host key", error.message)
            message = error.message.replace(self.push_url, self.display_url)
            raise LidloopError(message, code=error.code, remedy=remedy if needs_login else "") from None
        return result.stdout.decode(errors="replace")
