"""The structs of a parsed contract, in which amounts are numbers and paths are absolute.

Each field declares one TOML key. Its `name` is the key in goal files and in stored JSON, so it must never
change: msgspec ignores unknown keys, and a lost key would lift a restriction of a stored goal. Its annotation
selects the value parser in `lidloop.contract.schema`.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

# Contracts of format 1 store this list where `done.protect` was not set.
FORMAT_1_DEFAULT_PROTECT = (
    "tests/", "test/", "spec/", "__tests__/", "test_*.py", "*_test.*", "*.test.*", "*.spec.*", "conftest.py",
    "pytest.ini", "pyproject.toml", "setup.cfg", "tox.ini", "noxfile.py", "Makefile", "package.json",
    "jest.config.*", "vitest.config.*", ".mocharc.*", "justfile", "test*.sh", "check*.sh", "run?tests*",
    # Adding one of these files would override a test runner or its configuration.
    "GNUmakefile", "makefile", ".pytest.ini", "pytest.toml", ".pytest.toml", "/pytest.py", "/pytest/",
    "/unittest.py", "/unittest/", "sitecustomize.py",
)  # fmt: skip

DELEGATED_DEVELOPER_COUNT = 3

type Seconds = float
type Dollars = float
type TokenCount = int
type WindowSize = int
type DeveloperCount = int | Literal["auto"]
type ModelName = str | None
type PathList = list[str]
type PatternList = list[str]
type HostList = list[str]
type WordList = list[str]
type RuleList = list[str]
type RestrictionList = list[str]


class SessionKind(StrEnum):
    """A session's function in a team, which bounds the tools that its role can have."""

    COORDINATOR = "coordinator"
    DEVELOPER = "developer"
    SOLO = "solo"
    VERIFIER = "verifier"
    SUBAGENT = "subagent"


class BudgetAmounts(Struct, frozen=True):
    """The limits of a budget, or the amounts spent against them."""

    seconds: Seconds = field(default=0, name="seconds")  # The TOML key is `time`.
    tokens: TokenCount = field(default=0, name="tokens")
    cost: Dollars = field(default=0, name="cost")


class DoneConfig(Struct, frozen=True):
    """The `[done]` table: what the done gate requires of the result."""

    checks: list[str] = field(default_factory=list, name="checks")
    criteria: list[str] = field(default_factory=list, name="criteria")
    timeout: Seconds = field(default=20 * 60, name="timeout")
    # None protects the detected check inputs, a list adds to them, and [] protects nothing.
    protect: PatternList | None = field(default=None, name="protect")

    @property
    def protected_patterns(self) -> list[str]:
        """The patterns of the paths that only the user may approve a change to."""
        patterns, count = self.protect or [], len(FORMAT_1_DEFAULT_PROTECT)
        return patterns[count:] if tuple(patterns[:count]) == FORMAT_1_DEFAULT_PROTECT else patterns


class Permissions(Struct, frozen=True):
    """The `[permissions]` table: what a goal's sessions may access."""

    write: PatternList = field(default_factory=lambda: ["**"], name="write")
    read: PathList = field(default_factory=list, name="read")
    secrets: PathList = field(default_factory=list, name="secrets")
    network: HostList = field(default_factory=list, name="network")
    peers: WordList = field(default_factory=list, name="peers")
    mcp: list[str] = field(default_factory=list, name="mcp")
    allow: RuleList = field(default_factory=list, name="allow")
    ask: RestrictionList = field(default_factory=list, name="ask")
    deny: RestrictionList = field(default_factory=list, name="deny")
    sandbox: bool = field(default=True, name="sandbox")


class TeamConfig(Struct, frozen=True):
    """The `[team]` table: the team's size and model, and the stages that need the user's approval."""

    developers: DeveloperCount = field(default="auto", name="developers")
    checkpoints: list[Literal["plan", "finish"]] = field(default_factory=list, name="checkpoints")
    model: ModelName = field(default=None, name="model")

    @property
    def starts_as_team(self) -> bool:
        """Whether the first lead is a coordinator. With "auto" it is a solo session, which may delegate."""
        return self.developers not in (0, "auto")

    @property
    def max_developers(self) -> int:
        return DELEGATED_DEVELOPER_COUNT if self.developers == "auto" else self.developers


class CompactionConfig(Struct, frozen=True):
    """The `[compaction]` table: the maximum context size of a session, in tokens."""

    window: WindowSize = field(default=150_000, name="window")


class GoalOptions(Struct, frozen=True, kw_only=True):
    """The keys of a goal file for which config.toml can set defaults."""

    constraints: list[str] = field(default_factory=list, name="constraints")
    setup: list[str] = field(default_factory=list, name="setup")
    done: DoneConfig = field(default_factory=DoneConfig, name="done")
    budget: BudgetAmounts = field(default=BudgetAmounts(2 * 3600, 5_000_000, 20), name="budget")
    permissions: Permissions = field(default_factory=Permissions, name="permissions")
    team: TeamConfig = field(default_factory=TeamConfig, name="team")
    compaction: CompactionConfig = field(default=CompactionConfig(), name="compaction")


class Contract(GoalOptions, frozen=True):
    """A goal's outcome, constraints, definition of done, budget and permissions."""

    outcome: str = field(name="outcome")
    project_directory: str = field(name="folder")


class Action(Struct, frozen=True):
    """An operation outside a session's permissions that the user can grant.

    `target` is the exact command, "host:port", path, tool name or peer name. For "secret", it is the
    absolute path of a withheld file.
    """

    kind: Literal["command", "host", "read", "write", "tool", "message", "secret"] = field(name="kind")
    target: str = field(name="target")


type PermissionCheck = Callable[[Action], str | None]
"""Return None if the user has granted the action. Otherwise record a permission request and return its id."""


def deny_all(action: Action) -> str:
    """Deny `action` without recording a request: the `PermissionCheck` for code that cannot ask the user."""
    return "none"
