"""Signs the commits of a branch with the user's git, which may be waiting for a passphrase."""

import asyncio

from lidloop.errors import ErrorCode, LidloopError
from lidloop.utils.text import format_single_line
from lidloop.workspace.git.user_git import UserGit

UNATTENDED_TIMEOUT_SECONDS = 5
INTERACTIVE_TIMEOUT_SECONDS = 60
MAX_CAUSE_LENGTH = 200
_METADATA_VARIABLES = {
    "GIT_AUTHOR_NAME": "%an", "GIT_AUTHOR_EMAIL": "%ae", "GIT_AUTHOR_DATE": "%ad",
    "GIT_COMMITTER_NAME": "%cn", "GIT_COMMITTER_EMAIL": "%ce", "GIT_COMMITTER_DATE": "%cd",
}  # fmt: skip


async def is_signing_enabled(git: UserGit) -> bool:
    return await git.read_text("config", "--type=bool", "--default=false", "commit.gpgSign") == "true"


async def sign_commits(
    git: UserGit, base: str | None, tip: str, signed_ids: dict[str, str], timeout: float
) -> str:
    """Return the tip of a signed copy of the commits after `base`. Each may take `timeout` seconds.

    `signed_ids` has the copies of earlier calls by their original's id, and receives the new ones.
    """
    log_format = "%n".join(["%H", "%T", *_METADATA_VARIABLES.values(), "%B"])
    options = ["-z", "--reverse", "--no-show-signature", "--date=raw", f"--format={log_format}"]
    parent = base
    for row in await git.read_list("log", *options, f"{base}..{tip}" if base else tip):
        commit, tree, *values, message = row.split("\n", len(_METADATA_VARIABLES) + 2)
        if commit not in signed_ids or not await git.has_commit(signed_ids[commit]):
            signer = git.with_variables(dict(zip(_METADATA_VARIABLES, values, strict=True)))
            arguments = ["commit-tree", "-S", *(["-p", parent] if parent else []), tree]
            try:
                async with asyncio.timeout(timeout):
                    signed_ids[commit] = await signer.read_text(
                        *arguments, stdin=message.encode(errors="replace")
                    )
            except TimeoutError:
                message = f"the signing program did not finish in {timeout:g} seconds"
                raise LidloopError(message, code=ErrorCode.SUBPROCESS_FAILED) from None
            except LidloopError as error:
                message = format_single_line(" ".join(error.message.split()), MAX_CAUSE_LENGTH)
                raise LidloopError(message, code=error.code) from error
        parent = signed_ids[commit]
    return parent or tip
