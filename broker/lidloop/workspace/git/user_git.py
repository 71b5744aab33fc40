"""Runs git in the user's repository, with the configuration that their own shell gives it."""

import asyncio
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec import Struct, field

from lidloop.host.subprocesses import ProcessResult, run_program
from lidloop.workspace.git.fast_import import LIDLOOP_IDENTITY, Identity
from lidloop.workspace.git.repository import MALLOC_VARIABLES, split_null_terminated

FATAL_EXIT_CODE = 128
# These variables select configuration files and signing agents. They have no secret, so can be stored.
CONFIG_FILE_VARIABLES = (
    "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_ATTR_NOSYSTEM",
    "GNUPGHOME", "SSH_AUTH_SOCK",
)  # fmt: skip
# These contain configuration values, which may include credentials.
CONFIG_VALUE_VARIABLE = re.compile(
    r"GIT_CONFIG_(PARAMETERS|COUNT|KEY_\d+|VALUE_\d+)|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)|EMAIL"
)
# The keys among those values that affect the branch.
STORABLE_CONFIG_KEY = re.compile(
    r"core\.(autocrlf|eol|filemode|attributesfile|excludesfile)|safe\.directory"
    r"|commit\.gpgsign|user\.signingkey|gpg\.(format|(\w+\.)?program)"
)


class GitSettings(Struct, frozen=True):
    """The user's git configuration in the launching shell, as far as publishing needs it."""

    variables: dict[str, str] = field(name="variables")
    author: Identity = field(name="author")
    committer: Identity = field(name="committer")


def filter_git_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environment` that configure git. The result must not be stored."""
    return {
        name: value
        for name, value in environment.items()
        if name in CONFIG_FILE_VARIABLES or CONFIG_VALUE_VARIABLE.fullmatch(name)
    }


class UserGit:
    """Runs git in `directory` with the user's configuration, but without hooks or writes to the index."""

    def __init__(self, directory: Path | str, environment: Mapping[str, str]) -> None:
        self.directory = Path(directory)
        self.variables = {
            "HOME": str(Path.home()),
            **{name: environment[name] for name in ("PATH", "HOME", "TZ") if name in environment},
            **filter_git_variables(environment),
            **MALLOC_VARIABLES,
            "GIT_OPTIONAL_LOCKS": "0",
        }

    def with_variables(self, variables: Mapping[str, str]) -> UserGit:
        """Return a copy that also has `variables`, which are not filtered."""
        git = UserGit(self.directory, {})
        git.variables = {**self.variables, **variables}
        return git

    def with_index(self, index: Path) -> UserGit:
        """Return a copy that uses the complete private `index` in place of the user's."""
        first = int(self.variables.get("GIT_CONFIG_COUNT") or 0)
        variables = {"GIT_INDEX_FILE": str(index), "GIT_CONFIG_COUNT": str(first + 2)}
        for number, key in enumerate(("core.splitIndex", "core.sparseCheckout"), first):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": "false"}
        return self.with_variables(variables)

    async def run(
        self, *arguments: str, stdin: bytes = b"", accepted_exit_codes: Collection[int] = (0,)
    ) -> ProcessResult:
        return await run_program(
            "git",
            *("-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null"),
            *arguments,
            stdin=stdin,
            working_directory=self.directory,
            environment=self.variables,
            accepted_exit_codes=accepted_exit_codes,
        )

    async def read_text(self, *arguments: str, stdin: bytes = b"") -> str:
        """Return git's output without the final newline."""
        return os.fsdecode((await self.run(*arguments, stdin=stdin)).stdout).removesuffix("\n")

    async def read_list(
        self, *arguments: str, stdin: bytes = b"", accepted_exit_codes: Collection[int] = (0,)
    ) -> list[str]:
        """Return the null-terminated fields of git's output."""
        result = await self.run(*arguments, stdin=stdin, accepted_exit_codes=accepted_exit_codes)
        return split_null_terminated(result.stdout)

    async def has_commit(self, name: str) -> bool:
        options = ["--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"]
        return not (await self.run("rev-parse", *options, accepted_exit_codes=(0, 1))).exit_code

    async def is_ancestor(self, ancestor: str, commit: str) -> bool:
        """Return False also if either commit does not exist."""
        options = ["--is-ancestor", ancestor, commit]
        return not (
            await self.run("merge-base", *options, accepted_exit_codes=(0, 1, FATAL_EXIT_CODE))
        ).exit_code

    async def read_settings(self) -> GitSettings:
        author, committer, fields = await asyncio.gather(
            self._read_identity("GIT_AUTHOR_IDENT"),
            self._read_identity("GIT_COMMITTER_IDENT"),
            self.read_list("config", "--list", "--show-scope", "-z"),
        )
        rows = zip(fields[::2], fields[1::2], strict=True)
        entries = (entry.partition("\n") for scope, entry in rows if scope == "command")
        values = [
            (key, value if separator else "true")
            for key, separator, value in entries
            if STORABLE_CONFIG_KEY.fullmatch(key)
        ]
        variables = {name: value for name, value in self.variables.items() if name in CONFIG_FILE_VARIABLES}
        variables["GIT_CONFIG_COUNT"] = str(len(values))
        for index, (key, value) in enumerate(values):
            variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        return GitSettings(variables, author, committer)

    async def _read_identity(self, variable: str) -> Identity:
        """Return the identity that `git commit` would use, or Lidloop's if git has none."""
        result = await self.run("var", variable, accepted_exit_codes=(0, FATAL_EXIT_CODE))
        if result.exit_code:
            return LIDLOOP_IDENTITY
        name_and_email, _, utc_offset = result.stdout.rsplit(None, 2)
        return Identity(name_and_email, utc_offset.decode())
