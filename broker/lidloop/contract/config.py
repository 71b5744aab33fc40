"""config.toml: the user's settings, and their defaults for goals."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field
lazy import tomlkit
lazy from filelock import FileLock

from lidloop.contract import http_settings, schema, values
from lidloop.contract.amounts import parse_cost
from lidloop.contract.errors import InvalidValueError, locate_errors
from lidloop.contract.files import normalize_key, read_text, read_toml
from lidloop.contract.mcp import McpServer, parse_servers
from lidloop.contract.types import Action, GoalOptions
from lidloop.errors import ErrorCode, LidloopError
lazy from lidloop.utils.files import write_file_atomically

LOCK_TIMEOUT_SECONDS = 10
MIN_DEFAULT_PARALLEL_GOALS = 4
MAX_PARALLEL_GOALS = 100

type TomlTable = MutableMapping[str, Any]
type ServerUrl = str | None
type WorkspaceId = str | None
type ProxyUrl = str | None
type Headers = tuple[tuple[str, str], ...]
type GoalCount = int | None
type OptionalDollars = float | None


class Price(Struct, frozen=True):
    """A model's price in dollars per million tokens. It is stored with each goal."""

    input: float = field(name="input")
    output: float = field(name="output")


class ModelConfig(Struct, frozen=True):
    """The `[model]` table: the Messages API server, how to reach it, and the price of its models."""

    base_url: ServerUrl = field(default=None, name="base_url")
    price: Price | None = field(default=None, name="price")
    workspace: WorkspaceId = field(default=None, name="workspace")
    headers: Headers = field(default=(), name="headers")
    proxy: ProxyUrl = field(default=None, name="proxy")
    ca_file: str | None = field(default=None, name="ca_file")


class LimitsConfig(Struct, frozen=True):
    """The `[limits]` table: the limits on all goals together."""

    daily_cost: OptionalDollars = field(default=None, name="daily_cost")
    parallel_goals: GoalCount = field(default=None, name="parallel_goals")

    def get_parallel_goal_count(self) -> int:
        """Return `parallel_goals`, which defaults to the number of processor cores."""
        core_count = min(os.process_cpu_count() or 1, MAX_PARALLEL_GOALS)
        return self.parallel_goals or max(core_count, MIN_DEFAULT_PARALLEL_GOALS)


class PowerConfig(Struct, frozen=True):
    """The `[power]` table: when a working goal inhibits system sleep."""

    keep_awake: Literal["mains", "always", "never"] = field(default="mains", name="keep_awake")
    lid: bool = field(default=False, name="lid")


class NotifyConfig(Struct, frozen=True):
    """The `[notify]` table: a shell command that receives each notification."""

    command: str | None = field(default=None, name="command")


class Config(GoalOptions, frozen=True, kw_only=True):
    """The parsed config.toml. Its fields declare TOML keys as described in `lidloop.contract.types`."""

    model: ModelConfig = field(default=ModelConfig(), name="model")
    limits: LimitsConfig = field(default=LimitsConfig(), name="limits")
    power: PowerConfig = field(default=PowerConfig(), name="power")
    notify: NotifyConfig = field(default=NotifyConfig(), name="notify")
    mcp: list[McpServer] = field(default_factory=list, name="mcp")
    # The exact actions that the user has granted for every goal. The TOML key is `permissions.granted`.
    granted: list[Action] = field(default_factory=list, name="granted")


def load_config(path: Path) -> Config:
    """Parse the file at `path`, or return the defaults if it does not exist."""
    return _build_config(read_toml(path), path) if os.path.lexists(path) else Config()


def save_settings(path: Path, changes: Mapping[str, Any]) -> None:
    """Change the given keys and preserve the rest of the file, including comments. None removes a key."""
    _edit_file(path, lambda document: _merge_changes(document, changes))


def add_permanent_grant(path: Path, action: Action) -> None:
    """Record in the file at `path` that `action` is granted for every goal.

    Commands and paths go to `granted`, not `allow`: an `ask` rule takes precedence over an `allow` rule, and
    a `*` in the target would act as a wildcard there.
    """
    key = {"host": "network", "message": "peers"}.get(action.kind, "granted")
    entry: object = action.target
    if key == "granted":
        entry = tomlkit.inline_table().add("kind", action.kind).add("target", action.target)

    def add_entry(document: TomlTable) -> None:
        permissions = document.setdefault(_find_raw_key(document, "permissions"), {})
        raw_key = _find_raw_key(permissions, key)
        if not isinstance(permissions.get(raw_key), list):
            existing_entries = values.parse_word_list(permissions.get(raw_key, []))
            permissions[raw_key] = tomlkit.array().multiline(True)
            permissions[raw_key].extend(existing_entries)
        if entry not in permissions[raw_key]:
            permissions[raw_key].append(entry)

    load_config(path)  # Validate the file first, because `add_entry` relies on its structure.
    _edit_file(path, add_entry)


def _parse_rate(value: object) -> float:
    """Parse a dollar amount that may be zero, as it is for a local model."""
    return 0 if re.fullmatch(r"\$?0(\.0+)?", str(value).strip()) else parse_cost(value)


def _parse_price(value: object) -> Price:
    if not isinstance(value, Mapping) or sorted(map(normalize_key, value)) != ["input", "output"]:
        raise InvalidValueError(
            f"{str(value)[:80]} is not a table with the keys input and output.",
            "Write it like {input = 3, output = 15}, in dollars per million tokens.",
        )
    return msgspec.convert({normalize_key(key): _parse_rate(rate) for key, rate in value.items()}, Price)


def _parse_actions(value: object) -> list[Action]:
    try:
        return msgspec.convert(value, list[Action])
    except msgspec.ValidationError as error:
        remedy = 'Write it like [{kind = "command", target = "git push"}].'
        raise InvalidValueError(f"{error}.", remedy) from error


def _build_config_schema() -> schema.Schema:
    parsers = {
        **schema.PARSERS_BY_TYPE,
        ServerUrl: values.parse_url,
        GoalCount: values.make_integer_parser(1, MAX_PARALLEL_GOALS),
        WorkspaceId: http_settings.parse_workspace_id,
        Headers: http_settings.parse_headers,
        ProxyUrl: http_settings.parse_proxy_url,
        OptionalDollars: parse_cost,
        Price | None: _parse_price,
        list[McpServer]: parse_servers,
        list[Action]: _parse_actions,
    }
    config_schema = schema.build_schema(Config, parsers)
    permissions_schema = config_schema["permissions"]
    assert isinstance(permissions_schema, dict)
    permissions_schema["granted"] = config_schema.pop("granted")
    return config_schema


_SCHEMA = _build_config_schema()


def _build_config(table: Mapping[str, Any], path: Path) -> Config:
    with locate_errors(source=path):
        settings = schema.parse_table(table, _SCHEMA)
    if ca_file := settings.get("model", {}).get("ca_file"):
        settings["model"]["ca_file"] = values.resolve_path(ca_file, path.parent)
    permissions = settings.get("permissions", {})
    if "read" in permissions:
        permissions["read"] = [values.resolve_path(entry, path.parent) for entry in permissions["read"]]
    return schema.apply_overrides(Config(granted=permissions.pop("granted", [])), settings)


def _find_raw_key(table: Mapping[str, Any], key: str) -> str:
    """Return `key` as it is spelled in `table`, or unchanged if `table` does not have it."""
    return next((raw_key for raw_key in table if normalize_key(raw_key) == normalize_key(key)), key)


def _merge_changes(table: TomlTable, changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        raw_key = _find_raw_key(table, key)
        if value is None:
            table.pop(raw_key, None)
        elif isinstance(value, Mapping):
            if not isinstance(table.get(raw_key), Mapping):
                table[raw_key] = {}
            _merge_changes(table[raw_key], value)
        else:
            table[raw_key] = value


def _edit_file(path: Path, edit_document: Callable[[TomlTable], None]) -> None:
    """Apply `edit_document` to the file under a lock, and save the result only if it is a valid config."""
    target = path.resolve()  # Preserve a symbolic link, for example into a dotfiles repository.
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=LOCK_TIMEOUT_SECONDS):
            exists = target.exists()
            if exists:
                read_toml(path)  # It reports syntax errors with a remedy, which tomlkit does not.
            document = tomlkit.parse(read_text(path) if exists else "")
            edit_document(document)
            text = document.as_string()
            _build_config(tomllib.loads(text), path)
            write_file_atomically(target, text.encode())
    except OSError as error:
        raise LidloopError(
            f"Cannot save {path}: {error.strerror or error}.",
            code=ErrorCode.IO_ERROR,
            remedy="Check its permissions and the free disk space.",
        ) from error
