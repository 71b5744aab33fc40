"""The typed cause of a failed preflight, which clients render and offer grants from."""

import shlex
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from lidloop.errors import ErrorCode, LidloopError

_FLAGS_BY_PERMISSION = {"network": "--network", "read": "--read", "secrets": "--secret"}


class SuggestedGrant(Struct, frozen=True):
    """An entry for the list `permissions.<key>` that would lift a denial of the sandbox."""

    key: Literal["network", "read", "secrets"]
    value: str
    reason: str  # one sentence

    @property
    def flag(self) -> str:
        return f"{_FLAGS_BY_PERMISSION[self.key]} {shlex.quote(self.value)}"


def add_grants(table: Mapping[str, Any], grants: list[SuggestedGrant]) -> dict[str, Any]:
    """Return the goal file `table` with `grants` appended to its permissions."""
    permissions = dict(table.get("permissions", {}))
    for grant in grants:
        permissions[grant.key] = [*permissions.get(grant.key, []), grant.value]
    return {**table, "permissions": permissions}


class CommandFailure(Struct, frozen=True):
    """A setup command or check that failed. `excerpt` has the relevant lines of its output."""

    command: str
    exit_code: int | None  # None if it was killed
    excerpt: str

    def __str__(self) -> str:
        status = "stopped" if self.exit_code is None else f"exit {self.exit_code}"
        return "\n".join(filter(None, (f"$ {self.command}", self.excerpt.rstrip(), f"[{status}]")))


class PreflightFailure(Struct, frozen=True):
    """Why a contract was refused. With `can_ignore`, a request with `ignore_denials` would be accepted."""

    summary: str
    commands: list[CommandFailure]
    grants: list[SuggestedGrant]
    can_ignore: bool

    def __str__(self) -> str:
        return "\n".join([self.summary, *map(str, self.commands), *(grant.reason for grant in self.grants)])


class PreflightError(LidloopError):
    """A `LidloopError` that has its cause as the value `failure`, also on the client's side."""

    def __init__(self, failure: PreflightFailure, *, field: str, remedy: str) -> None:
        super().__init__(str(failure), field=field, code=ErrorCode.PREFLIGHT_FAILED, remedy=remedy)
        self.failure = failure
