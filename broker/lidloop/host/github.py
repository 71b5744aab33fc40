"""Runs the user's GitHub CLI, `gh`, with the login and settings of a client's shell."""

import asyncio
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import MAX_ERROR_CHARACTERS, ProcessResult, run_program

TIMEOUT_SECONDS = 120
NOT_AUTHENTICATED_EXIT_CODE = 4
# These would change the output, wait for a terminal, or give `gh` the model's key.
DROPPED_VARIABLE_PREFIXES = ("ANTHROPIC_", "GH_FORCE_TTY", "GH_DEBUG", "CLICOLOR_FORCE")
NON_INTERACTIVE_VARIABLES = {"GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1", "NO_COLOR": "1"}


class GitHubCli:
    """`gh` in `directory`, whose git remotes select the repository."""

    def __init__(self, directory: Path | str, shell_environment: Mapping[str, str]) -> None:
        self._directory = directory
        self._environment = {
            name: value
            for name, value in shell_environment.items()
            if not name.startswith(DROPPED_VARIABLE_PREFIXES)
        } | NON_INTERACTIVE_VARIABLES
        search_path = filter(os.path.isabs, shell_environment.get("PATH", os.defpath).split(":"))
        self._executable = shutil.which("gh", path=":".join(search_path))

    @property
    def is_installed(self) -> bool:
        return self._executable is not None

    async def run(
        self, *arguments: str, stdin: bytes = b"", accepted_exit_codes: Collection[int] = (0,)
    ) -> ProcessResult:
        """Run `gh`, and raise with its own message unless its exit code is accepted."""
        if self._executable is None:
            raise LidloopError(
                "The GitHub CLI, gh, is not on PATH.",
                code=ErrorCode.MISSING_PROGRAM,
                remedy="Install it, and run `gh auth login`.",
            )
        command = " ".join(["gh", *arguments[:2]])
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                result = await run_program(
                    self._executable,
                    *arguments,
                    stdin=stdin,
                    working_directory=self._directory,
                    environment=self._environment,
                    accepted_exit_codes=range(-255, 256),
                )
        except TimeoutError:
            raise LidloopError(
                f"`{command}` did not finish within {TIMEOUT_SECONDS} seconds.",
                code=ErrorCode.SUBPROCESS_FAILED,
                remedy="Check the network, and try again.",
            ) from None
        if result.exit_code not in accepted_exit_codes:
            raise LidloopError(
                f"`{command}` failed: {result.stderr[-MAX_ERROR_CHARACTERS:]}",
                code=ErrorCode.SUBPROCESS_FAILED,
                remedy="Run `gh auth login`." if result.exit_code == NOT_AUTHENTICATED_EXIT_CODE else "",
            )
        return result

    async def read_json[T](self, result_type: type[T], *arguments: str) -> T:
        """Run `gh` and decode its output as `result_type`."""
        try:
            return msgspec.json.decode((await self.run(*arguments)).stdout, type=result_type)
        except msgspec.DecodeError as error:
            raise LidloopError(
                f"The output of `gh {' '.join(arguments[:2])}` is not the expected JSON: {error}.",
                code=ErrorCode.SUBPROCESS_FAILED,
                remedy="Upgrade gh.",
            ) from error
