"""Reading and writing of goal files, and building a contract from a goal file and the user's defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
lazy import tomlkit

from lidloop.contract import schema, values
from lidloop.contract.config import Config
from lidloop.contract.errors import InvalidValueError, locate_errors
from lidloop.contract.files import read_toml
from lidloop.contract.types import Contract, GoalOptions

GOAL_SCHEMA = schema.build_schema(Contract)


def read_goal_file(path: Path) -> dict[str, Any]:
    """Return the file's table with canonical keys and unparsed values."""
    table = read_toml(path)
    with locate_errors(source=path):
        return schema.normalize_keys(table, GOAL_SCHEMA)


def build_contract(table: Mapping[str, Any], base: Path, config: Config) -> Contract:
    """Build a contract from a goal file's `table`, whose `folder` is relative to `base`.

    The table's values replace the defaults in `config`, except that `ask` and `deny` rules are combined.
    """
    overrides = schema.parse_table(table, GOAL_SCHEMA)
    project_directory = values.resolve_path(overrides.pop("folder", "."), base)
    permissions = overrides.setdefault("permissions", {})
    if "read" in permissions:
        permissions["read"] = [
            values.resolve_path(path, Path(project_directory)) for path in permissions["read"]
        ]
    for key, default_rules in (("ask", config.permissions.ask), ("deny", config.permissions.deny)):
        permissions[key] = list(dict.fromkeys([*default_rules, *permissions.get(key, [])]))
    defaults = {name: getattr(config, name) for name in GoalOptions.__struct_fields__}
    contract = schema.apply_overrides(Contract("", project_directory, **defaults), overrides)
    _validate_required_fields(contract)
    return contract


def validate_contract(contract: Contract) -> None:
    """Apply the validation of a goal file to a contract that a client has sent."""
    table = msgspec.to_builtins(contract)
    table["budget"]["time"] = f"{table['budget'].pop('seconds')}s"
    table["done"]["timeout"] = f"{contract.done.timeout}s"
    table["done"]["protect"] = contract.done.protect or []
    table["team"]["model"] = contract.team.model or ""
    schema.parse_table(table, GOAL_SCHEMA)
    _validate_required_fields(contract)


def format_goal_file(table: Mapping[str, Any]) -> str:
    return tomlkit.dumps(_remove_empty_values(table))


def describe_grants(contract: Contract) -> list[str]:
    """Return one line for each kind of access that `contract` grants beyond the built-in defaults."""
    permissions = contract.permissions
    unprotected = [pattern[1:] for pattern in contract.done.protected_patterns if pattern.startswith("!")]
    unprotected += ["all, including tests and the Makefile"] if contract.done.protect == [] else []
    entries_by_label = {
        "Set up with these commands, which may reach public hosts": contract.setup,
        "Read outside the project": permissions.read,
        "Give commands these secrets": permissions.secrets,
        "Reach these hosts": permissions.network,
        "Send messages to these external peers": permissions.peers,
        "Start these MCP servers, outside the sandbox": permissions.mcp,
        "Allow without asking": permissions.allow,
        "Change files that usually decide the checks": unprotected,
    }
    lines = [f"{label}: {', '.join(entries)}" for label, entries in entries_by_label.items() if entries]
    no_sandbox_line = "Run commands with no sandbox: an allowed command can do all that you can"
    return lines if permissions.sandbox else [no_sandbox_line, *lines]


def _validate_required_fields(contract: Contract) -> None:
    if not contract.outcome.strip():
        raise InvalidValueError(
            "The outcome is missing.", "State what must be true when the goal is done.", field="outcome"
        )
    if not any(map(str.strip, [*contract.done.checks, *contract.done.criteria])):
        raise InvalidValueError(
            "The goal has no check and no criterion.",
            "Give a check (a command that must exit 0) or a criterion (a statement that a model judges).",
            field="done.checks",
        )
    with locate_errors(field="folder"):
        _validate_project_directory(Path(contract.project_directory))


def _validate_project_directory(directory: Path) -> None:
    if not (directory.is_absolute() and directory.is_dir()):
        raise InvalidValueError(
            f"{directory} is not a directory, or is not accessible.", "Give the project's directory."
        )
    if Path.home().resolve().is_relative_to(directory.resolve()):
        raise InvalidValueError(
            f"{directory} contains your whole home directory, including your keys.",
            "Give the directory of one project.",
        )


def _remove_empty_values(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` without None values and empty tables, recursively."""
    pruned = {
        key: _remove_empty_values(value) if isinstance(value, Mapping) else value
        for key, value in table.items()
    }
    return {key: value for key, value in pruned.items() if value not in (None, {})}
