"""The broker's private records of a goal. JSON keys must not change: rename with `field(name=...)`."""

from typing import Literal

from msgspec import Struct, field

from lidloop.contract.config import Price
from lidloop.contract.roles import BUILT_IN_SOURCE, RoleRegistry
from lidloop.contract.types import Action, BudgetAmounts, Contract
from lidloop.host.api_keys import DEFAULT_URL
from lidloop.model.prices import ModelInfo, find_model
from lidloop.protocol.preflight import CommandFailure
from lidloop.protocol.records import CommandRecord
from lidloop.workspace.git.user_git import GitSettings

GATE_VERIFIER_MODEL = "sonnet"  # the task verifiers' model finds fewer defects


class GoalSettings(Struct, frozen=True, kw_only=True):
    """The inputs of a goal, resolved at its launch so that no later change to a file alters the goal."""

    contract: Contract = field(name="contract")
    base_url: str = field(name="url")
    price: Price | None = field(name="price")
    environment: dict[str, str] = field(name="environment")
    roles: RoleRegistry = field(name="roles")
    instructions: str = field(name="instructions")
    warnings: list[str] = field(default_factory=list, name="warnings")
    # From the latest preflight.
    baseline_warnings: list[str] = field(default_factory=list, name="baseline_warnings")
    baseline_failures: list[CommandFailure] = field(default_factory=list, name="baseline_failures")
    # From the launching shell, for a snapshot that is taken later.
    git_settings: GitSettings | None = field(default=None, name="git_settings")
    # The name that the user chose for the result branch.
    branch_name: str | None = field(default=None, name="branch_name")
    # The tracked files that `setup` changed in preflight.
    setup_changed_paths: list[str] = field(default_factory=list, name="rewritten")
    # By name, for servers defined in the project's .mcp.json. None for a goal that 67efc68 launched.
    mcp_server_digests: dict[str, str] | None = field(default=None, name="mcp_server_digests")
    # Whether the solo session has handed the goal to a team.
    is_delegated: bool = field(default=False, name="delegated")

    @property
    def is_solo(self) -> bool:
        team = self.contract.team
        return not (self.is_delegated if team.developers == "auto" else team.developers)

    @property
    def lead_name(self) -> str:
        """The session id of the lead, which is also the name of its role."""
        return "solo" if self.is_solo else "coordinator"

    def resolve_model_name(self, role: str, inherited: str | None = None) -> str:
        """Return the first that is set of the contract's, `role`'s, `inherited` and the lead's model."""
        lead_model = self.roles.get_role(self.lead_name).model or ("sonnet" if self.is_solo else "opus")
        return self.contract.team.model or self.roles.get_role(role).model or inherited or lead_model

    def resolve_gate_model_name(self) -> str:
        """Return the model of the done gate's verifier, unless the user's contract or role sets another."""
        if self.contract.team.model or self.roles.get_role("verifier").source != BUILT_IN_SOURCE:
            return self.resolve_model_name("verifier")
        return GATE_VERIFIER_MODEL

    def get_model_info(self, name: str) -> ModelInfo:
        return get_model_info(name, self.base_url, self.price)


def get_model_info(name: str, base_url: str, price: Price | None) -> ModelInfo:
    """Look up the model `name` of the server at `base_url`. `price` is the user's own price, if any."""
    return find_model(
        name, (price.input, price.output) if price else None, is_custom_server=base_url != DEFAULT_URL
    )


class GoalInternalState(Struct):
    """The broker's bookkeeping for a goal, which no client sees."""

    # The `BudgetKind` that last paused the goal.
    exhausted_limit: Literal["", "seconds", "tokens", "cost"] = field(default="", name="ran_out")
    # The budget for which the user has been warned that it is nearly used.
    warned_budget: BudgetAmounts | None = field(default=None, name="warned_of")
    # The commit whose tree is the result. Empty while a workspace may hold newer work.
    delivered_commit: str = field(default="", name="delivered")
    # The result that was last applied to the user's working tree.
    applied_commit: str = field(default="", name="applied")
    # The paths that the goal had changed, and that were modified in the working tree, at the last resume.
    paths_in_working_tree: list[str] = field(default_factory=list, name="paths_in_working_tree")
    # From the last call of Finish. Empty if the lead gave none.
    commit_message: str = field(default="", name="commit_message")
    # Whether an amendment has outdated the baseline, and the files that `setup` installed.
    needs_baseline: bool = field(default=False, name="needs_baseline")
    needs_setup: bool = field(default=False, name="needs_setup")


class SubagentAssignment(Struct, kw_only=True):
    """The input of a subagent."""

    session: str = field(name="session")
    call_key: str = field(name="key")  # identifies the tool call that started the session
    text: str = field(name="text")  # including its markup


class VerifierAssignment(SubagentAssignment, kw_only=True):
    """The input of a verifier, and what the broker has observed of its work."""

    subject: str = field(name="subject")  # a task id, or RESULT_SUBJECT
    commit: str = field(name="commit")
    items: list[str] = field(name="items")  # the ids that it must judge
    commands: list[CommandRecord] = field(default_factory=list, name="commands")
    modified_paths: list[str] = field(default_factory=list, name="tampered")  # tracked files only
    reminded_turn_key: str = field(default="", name="reminded")  # the turn that ended without a report


class PermissionRequest(Struct):
    """An action that a session was denied, and that the user can grant at a checkpoint."""

    id: str = field(name="id")
    session: str = field(name="session")
    action: Action = field(name="action")


class Grant(Struct):
    """An action that the user has allowed for this goal."""

    action: Action = field(name="action")
    is_single_use: bool = field(name="once")
    is_used: bool = field(default=False, name="used")
