"""Additions to a contract: from `run`'s flags, from a grant that the preflight offers, and from `amend`."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lidloop.contract import schema, values
from lidloop.contract.errors import InvalidValueError
from lidloop.contract.goalfile import GOAL_SCHEMA
from lidloop.contract.types import Contract

# The keys that an amendment may change, each with the noun for one of its values.
AMENDABLE_KEYS = {
    "done.checks": "check",
    "done.criteria": "criterion",
    "constraints": "constraint",
    "setup": "setup command",
    "done.protect": "protected path",
    "permissions.network": "host",
    "permissions.secrets": "secret",
    "permissions.read": "readable path",
    "team.model": "model",
    "team.developers": "number of developers",
}

_CHECK_REFERENCE = re.compile(
    r"\bchecks?\s*(?:#|no\.?|number)?\s*(?:\d|one\b|two\b|three\b)|\bdefinition of done\b|--check\b"
    r"|\bdone\.checks\b|\b(?:as|to) (?:an?|another|the|the new) checks?\b"
    r"|\b(?:first|second|third|fourth|fifth|last|\d+(?:st|nd|rd|th)) check\b",
    re.IGNORECASE,
)
_CHECK_NOUN = re.compile(r"\bchecks?\b|\b(?:test|lint|build) command\b|\bgate\b", re.IGNORECASE)
_CHANGE_WORD = re.compile(
    r"\b(?:add|also|chang|delet|disabl|drop|exclud|forget|ignor|instead|loosen|new|omit|rather|relax|remov"
    r"|replac|rewrit|should|skip|swap|switch|updat|use|wrong|(?:no|not|don.t|never|longer)\b)",
    re.IGNORECASE,
)


def add_to_contract(contract: Contract, additions: Mapping[str, Any]) -> Contract:
    """Append the lists of the goal file table `additions` to those of `contract`, and set other values."""
    parsed = schema.parse_table(additions, GOAL_SCHEMA)
    overrides: dict[str, Any] = {}
    for key, value in _flatten_table(parsed).items():
        if key not in AMENDABLE_KEYS:
            raise InvalidValueError(
                "The key cannot be amended.", f"These can: {', '.join(AMENDABLE_KEYS)}.", field=key
            )
        if key == "permissions.read":
            value = [values.resolve_path(path, Path(contract.project_directory)) for path in value]
        if isinstance(value, list):
            existing = _get_value(contract, key) or []
            value = [*existing, *(entry for entry in dict.fromkeys(value) if entry not in existing)]
        set_dotted_key(overrides, key, value)
    return schema.apply_overrides(contract, overrides)


def drop_checks(contract: Contract, numbers: Sequence[int]) -> Contract:
    """Return `contract` without the checks `numbers`, where 1 is the first."""
    checks = contract.done.checks
    for number in numbers:
        if not 1 <= number <= len(checks):
            listing = "".join(f"\n{index}. {check}" for index, check in enumerate(checks, 1))
            raise InvalidValueError(
                f"There is no check {number}. The goal has {'these:' if checks else 'none.'}{listing}",
                "Give the number of an existing check.",
            )
    remaining = [check for number, check in enumerate(checks, 1) if number not in numbers]
    return replace(contract, done=replace(contract.done, checks=remaining))


def describe_changes(old: Contract, new: Contract) -> list[str]:
    """Return one sentence for each difference in the `AMENDABLE_KEYS`."""
    changes = []
    for key, noun in AMENDABLE_KEYS.items():
        old_value, new_value = _get_value(old, key), _get_value(new, key)
        if isinstance(new_value, list):
            old_entries = old_value or []
            changes += [f"Dropped the {noun}: {entry}" for entry in old_entries if entry not in new_value]
            changes += [f"Added the {noun}: {entry}" for entry in new_value if entry not in old_entries]
            if set(old_entries) == set(new_value) and old_entries != new_value:
                changes.append(f"Changed the order of each {noun}")
        elif new_value != old_value:
            changes.append(f"Set the {noun} to {'the default' if new_value is None else new_value}")
    return changes


def may_request_check_change(text: str, checks: Sequence[str]) -> bool:
    """Return whether the correction `text` may ask for other `checks`, which only an amendment can give.

    A false positive only lists the correction as unproven, so this errs on that side.
    """
    words = set(re.findall(r"[\w./-]*\w", text.lower()))
    programs = {program.lower() for check in checks for program in _list_programs(check)}
    if _CHECK_REFERENCE.search(text) or any(len(check) > 8 and check in text for check in checks):
        return True
    return bool((_CHECK_NOUN.search(text) or words & programs) and _CHANGE_WORD.search(text))


def set_dotted_key(table: dict[str, Any], key: str, value: object) -> None:
    """Set `key`, such as "done.checks", in the nested `table`."""
    section_name, _, name = key.rpartition(".")
    (table.setdefault(section_name, {}) if section_name else table)[name] = value


def _list_programs(command: str) -> list[str]:
    """Return the programs that `command` starts, and the tools that it names after `-m`, `run` or `npx`."""
    names = re.findall(r"(?:^|[;&|]|\s-m|\brun|\bnpx|\bexec)\s*(?:\w+=\S*\s+)*(?=([\w./-]+))", command)
    return [name for name in names if name not in ("echo", "exit", "go", "make", "test", "true", "false")]


def _flatten_table(table: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": entry for name, entry in value.items()}
        else:
            flat[key] = value
    return flat


def _get_value(contract: Contract, key: str) -> Any:
    return reduce(getattr, key.split("."), contract)
