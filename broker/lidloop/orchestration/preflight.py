"""Everything that is validated and prepared before a goal's first model request."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from lidloop.contract.config import Config
from lidloop.contract.goalfile import validate_contract
from lidloop.contract.instructions import load_instructions
from lidloop.contract.mcp import resolve_servers
from lidloop.contract.roles import BUILT_IN_SOURCE, RoleRegistry, load_roles
from lidloop.contract.rules import add_user_rules
from lidloop.contract.types import Contract
from lidloop.goal.checks import CheckRun, all_passed, run_checks
from lidloop.goal.records import GoalSettings
from lidloop.goal.store import GoalStore
from lidloop.host import paths
from lidloop.orchestration.baselines import BaselineCache, encode_command_inputs
from lidloop.orchestration.project_changes import compute_server_digests
from lidloop.protocol.enums import EvidenceKind
from lidloop.protocol.events import PreflightEvent
from lidloop.protocol.preflight import CommandFailure, PreflightError, PreflightFailure, SuggestedGrant
from lidloop.protocol.records import CommandRecord
from lidloop.sandbox.environment import filter_storable_variables
from lidloop.utils.excerpts import extract_failing_lines
from lidloop.utils.text import format_list
from lidloop.workspace.project import Project

UNRUNNABLE_EXIT_CODES = (126, 127)  # the shell's codes for "not executable" and "not found"
MAX_LISTED_RULES = 3
MAX_EXCERPT_LENGTH = 1500


def resolve_settings(
    contract: Contract, config: Config, base_url: str, environment: dict[str, str]
) -> GoalSettings:
    """Validate `contract`, and read the rules, roles, instructions and MCP servers that the goal will use."""
    validate_contract(contract)
    contract, ignored_rules = add_user_rules(contract)
    project_directory = Path(contract.project_directory)
    servers = resolve_servers(contract, config.mcp)
    roles = load_roles(project_directory, paths.get_config_directory())
    warnings = [f"The role file {role.source} is not used. {role.reason}" for role in roles.invalid_roles]
    if ignored_rules:
        warnings.append(
            f"These rules have no effect here: {format_list(ignored_rules, MAX_LISTED_RULES, '; ')}."
        )
    settings = GoalSettings(
        contract=_resolve_team_size(contract, roles),
        base_url=base_url,
        price=config.model.price,
        environment=filter_storable_variables(contract, environment),
        roles=roles,
        instructions=load_instructions(project_directory, contract.permissions.deny),
        warnings=warnings,
        mcp_server_digests=compute_server_digests(servers),
    )
    validate_models(settings)
    return settings


def _resolve_team_size(contract: Contract, roles: RoleRegistry) -> Contract:
    """Replace "auto" with a team if the built-in solo role would bypass the user's roles for a team."""
    custom_names = {role.name for role in roles.by_name.values() if role.source != BUILT_IN_SOURCE}
    bypasses_roles = "solo" not in custom_names and not custom_names.isdisjoint(("coordinator", "developer"))
    if contract.team.developers != "auto" or not bypasses_roles:
        return contract
    return replace(contract, team=replace(contract.team, developers=contract.team.max_developers))


def validate_models(settings: GoalSettings) -> None:
    """Raise if a model that the goal would use has no price."""
    for role_name in (settings.lead_name, "developer", "verifier"):
        settings.get_model_info(settings.resolve_model_name(role_name))
    if settings.contract.team.developers:
        settings.get_model_info(settings.resolve_model_name("coordinator"))


class PreflightResult(NamedTuple):
    """The run of the checks on the start commit, and what the user should know of it."""

    commit: str
    baseline: CheckRun
    warnings: list[str]
    failures: list[CommandFailure]

    def add_findings(self, settings: GoalSettings) -> GoalSettings:
        return replace(settings, baseline_warnings=self.warnings, baseline_failures=self.failures)


class Preflight:
    """Runs the setup and the checks of a goal on its snapshot, and refuses a contract that cannot work."""

    def __init__(self) -> None:
        self._cache = BaselineCache()

    async def run(
        self,
        store: GoalStore,
        project: Project,
        *,
        shell_environment: Mapping[str, str] | None = None,
        ignore_denials: bool = False,
        is_trial: bool = False,
        has_pending_predecessor: bool = False,
    ) -> PreflightResult:
        """Return the baseline, or raise `PreflightError`.

        With `is_trial` the caller discards `project`, so a cached baseline needs no setup. With
        `has_pending_predecessor`, another goal may yet create the program of a check.
        """
        contract = store.contract
        if not (contract.setup or contract.done.checks):
            return _build_result(project, CheckRun([], [], []))
        key = encode_command_inputs(contract) + (await project.compute_fingerprint()).encode()
        async with self._cache.get_lock(key):
            cached = self._cache.get(key)
            baseline = cached or await run_checks(store, project, project.start_commit, is_preflight=True)
            _validate_setup(store, project, baseline, shell_environment or {})
            unrunnable = list(filter(_is_unrunnable, baseline.check_commands))
            _validate_checks(
                [record for record in baseline.check_commands if record.exit_code != 0],
                [] if has_pending_predecessor else unrunnable,
                []
                if ignore_denials
                else _find_grants(project, baseline.check_commands, shell_environment or {}),
            )
            if not (cached or unrunnable):
                self._cache.put(key, baseline)
        if cached:
            store.add_event("The checks have already run on the same files", PreflightEvent())
            if contract.setup and not is_trial:
                setup_contract = replace(contract, done=replace(contract.done, checks=[]))
                setup_store = store.with_settings(replace(store.settings, contract=setup_contract))
                setup_run = await run_checks(setup_store, project, project.start_commit, is_preflight=True)
                _validate_setup(store, project, setup_run, shell_environment or {})
        project.set_check_outputs(baseline.outputs)
        return _build_result(project, baseline)


def store_baseline(store: GoalStore, result: PreflightResult) -> GoalSettings:
    """Store `result` as evidence, and return the goal's settings with what it revealed."""
    commands = result.baseline.check_commands
    if commands or store.contract.setup or store.get_baseline():
        store.add_evidence(
            f"At the start, {len(result.failures)} of {len(commands)} checks fail",
            kind=EvidenceKind.BASELINE,
            commit=result.commit,
            passed=not result.failures,
            commands=[_adopt_output_file(store, record) for record in commands],
        )
    return replace(
        result.add_findings(store.settings),
        setup_changed_paths=result.baseline.setup_changed_paths,
    )


def _adopt_output_file(store: GoalStore, record: CommandRecord) -> CommandRecord:
    """Link the output of a cached `record` into this goal's directory, as its own goal may be removed."""
    if not record.output_file:
        return record
    link = store.directory / "output" / Path(record.output_file).name
    try:
        if not link.exists():
            link.parent.mkdir(exist_ok=True)
            link.hardlink_to(record.output_file)
    except OSError:
        return replace(record, output_file=None)
    return replace(record, output_file=str(link))


def _validate_setup(
    store: GoalStore, project: Project, run: CheckRun, shell_environment: Mapping[str, str]
) -> None:
    if all_passed(run.setup_commands):
        return
    grants = _find_grants(project, run.setup_commands, shell_environment)
    remedy = "Fix the command, or give it what it needs with --read, --secret or --network."
    raise PreflightError(
        PreflightFailure(
            "A command failed in the sandbox:", _list_failures(run.setup_commands), grants, can_ignore=False
        ),
        field="setup",
        remedy=_format_grant_remedy(grants) if grants else remedy,
    )


def _validate_checks(
    failed: list[CommandRecord], unrunnable: list[CommandRecord], grants: list[SuggestedGrant]
) -> None:
    if unrunnable:
        summary = "A check cannot run in the sandbox:"
        remedy = (
            _format_grant_remedy(grants)
            if grants
            else (
                "Install the program, yourself or with --setup, or add its directory with --read. "
                "If the goal is to create it, write the check as `test -x PROGRAM && PROGRAM`."
            )
        )
    elif grants:
        summary = "A check fails, and the sandbox denied it something that your shell allows:"
        remedy = f"{_format_grant_remedy(grants)} If the check does not need that, add --ignore-denials."
    else:
        return
    failure = PreflightFailure(summary, _list_failures(failed), grants, can_ignore=not unrunnable)
    raise PreflightError(failure, field="done.checks", remedy=remedy)


def _find_grants(
    project: Project, commands: list[CommandRecord], shell_environment: Mapping[str, str]
) -> list[SuggestedGrant]:
    """Return the distinct grants that the failed ones among `commands` lack."""
    grants = {
        grant.flag: grant
        for record in commands
        if record.exit_code != 0
        for grant in project.find_missing_grants(record.command, record.output, shell_environment)
    }
    return list(grants.values())


def _format_grant_remedy(grants: list[SuggestedGrant]) -> str:
    return f"To allow it, add {' '.join(grant.flag for grant in grants)} to the command."


def _list_failures(commands: list[CommandRecord]) -> list[CommandFailure]:
    return [
        CommandFailure(
            record.command, record.exit_code, extract_failing_lines(record.output, MAX_EXCERPT_LENGTH)
        )
        for record in commands
        if record.exit_code != 0
    ]


def _build_result(project: Project, baseline: CheckRun) -> PreflightResult:
    commands, warnings = baseline.check_commands, []
    if project.withheld_paths:
        warnings.append(
            f"Sessions will not see {format_list(project.withheld_paths)}. If they need a secret file, "
            "name it in permissions.secrets."
        )
    if output_paths := project.list_check_output_paths():
        warnings.append(
            f"The checks write {format_list(output_paths)}, which git does not ignore. The result omits "
            "their output unless a session stages it."
        )
    if commands and all_passed(commands):
        warnings.append("The checks pass already, so only the verifier will tell whether the goal is met.")
    for record in commands:
        if record.exit_code is None:
            warnings.append(
                f"The check `{record.command}` was stopped before it ended. If it needs longer, raise "
                "done.timeout."
            )
        elif _is_unrunnable(record):
            warnings.append(f"The check `{record.command}` cannot run yet. It must when the goal starts.")
    return PreflightResult(project.start_commit, baseline, warnings, _list_failures(commands))


def _is_unrunnable(record: CommandRecord) -> bool:
    """Whether the command's program, or the test runner that it names with `-m`, is missing."""
    runner = re.search(r"-m\s+(pytest|tox|nox|mypy|ruff)\b", record.command)
    return record.exit_code in UNRUNNABLE_EXIT_CODES or bool(
        record.exit_code and runner and f"No module named {runner[1]}\n" in record.output
    )
