"""Conversion of the options of `run` to contracts and a start time."""

import contextlib
import re
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lidloop.cli.contract_flags import (
    GOAL_FILE_KEYS,
    build_flag_table,
    find_flag,
    locate_flag_error,
    select_provided_flags,
)
from lidloop.cli.goal_sources import GoalSource
from lidloop.contract import values
from lidloop.contract.amendments import add_to_contract
from lidloop.contract.config import Config
from lidloop.contract.goalfile import build_contract
from lidloop.contract.types import Contract
from lidloop.errors import ErrorCode, LidloopError

# These add to the defaults of config.toml, so that granting one host does not withdraw another.
ADDITIVE_FLAGS = ("setup", "network", "secret", "read", "protect")
TIME_FORMATS = ("%H:%M", "%I%p", "%I:%M%p")


def build_run_contract(
    source: GoalSource,
    flags: Mapping[str, Any],
    config: Config,
    find_checks: Callable[[str], list[str]] | None = None,
) -> Contract:
    """Build the contract from `source` and `flags`.

    If neither they nor `config` define done, `find_checks` supplies the checks for a project directory.
    """
    table, flags = source.table, select_provided_flags(flags)
    base = Path(source.goal_file).absolute().parent if source.goal_file else Path.cwd()
    has_own_definition = bool({"checks", "criteria"} & table.get("done", {}).keys())
    for flag, value in flags.items():
        if flag not in ADDITIVE_FLAGS:
            _set_option(table, GOAL_FILE_KEYS[flag], value)
    try:
        if find_checks and not (has_own_definition or "check" in flags or config.done.checks):
            directory = values.resolve_path(values.parse_text(table.get("folder", ".")), base)
            config = replace(config, done=replace(config.done, checks=find_checks(directory)))
        additions = build_flag_table({flag: flags.get(flag) for flag in ADDITIVE_FLAGS})
        return add_to_contract(build_contract(table, base, config), additions)
    except LidloopError as error:
        if source.goal_file and find_flag(error.field) not in flags:
            raise error.with_location(source=error.source or source.goal_file) from error
        raise locate_flag_error(error) from error


def _set_option(table: dict[str, Any], key: str, value: object) -> None:
    """Set the dotted `key` in `table`. A tuple, from a repeatable flag, extends the existing list."""
    section_name, _, key = key.rpartition(".")
    section = table.setdefault(section_name, {}) if section_name else table
    if isinstance(value, tuple):
        existing = section.get(key, [])
        value = [*(existing if isinstance(existing, list) else [existing]), *value]
    section[key] = value


def parse_start_time(text: str, now: datetime) -> datetime:
    """Parse `23:00` or `11pm` as its next occurrence after `now`, and `2031-05-17 23:00` as local time."""
    for time_format in TIME_FORMATS:
        with contextlib.suppress(ValueError):
            today = datetime.combine(now, datetime.strptime(re.sub(r"\s", "", text), time_format).time())
            return today if today > now else today + timedelta(days=1)
    try:
        start = datetime.strptime(text.replace("T", " "), "%Y-%m-%d %H:%M")
    except ValueError:
        raise LidloopError(
            f"--at {text} is not a valid time.",
            code=ErrorCode.INVALID_VALUE,
            remedy=f"Write 23:00, or '{now:%Y-%m-%d} 23:00'.",
        ) from None
    if start <= now:
        raise LidloopError(
            f"--at {text} is in the past.",
            code=ErrorCode.INVALID_VALUE,
            remedy="Choose a later time, or omit --at to start now.",
        )
    return start
