"""Plans the edits that `lidloop connect` makes to other agents' config files."""

import difflib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths
from lidloop.integrations.json_edit import rewrite_json
from lidloop.utils.files import write_file_atomically

type Table = MutableMapping[str, Any]
type Hook = dict[str, Any]
type HooksByEvent = dict[str, list[Hook]]

SERVER_NAME = "lidloop"
READ_ONLY_TOOLS = [f"mcp__{SERVER_NAME}__{tool}" for tool in ("list_peers", "read_mail", "goal_status")]
WAKE_HOOK_TIMEOUT_SECONDS = 7 * 24 * 3600
# Claude Code shows its own prompt while the hook waits. Codex shows its own only after the hook times out.
CLAUDE_CODE_APPROVAL_TIMEOUT_SECONDS = 600
CODEX_APPROVAL_TIMEOUT_SECONDS = 60
CODEX_TOOL_TIMEOUT_SECONDS = 660  # longer than the longest wait of read_mail
# Codex passes few variables to a server. A broker that the server starts needs these for its data and D-Bus.
DESKTOP_VARIABLES = ["XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"]

_LIDLOOP_HOOK_PATTERN = re.compile(r"exec .*lidloop'? hook (wake|settle|approve --wait \d+)")


@dataclass(frozen=True)
class ConfigEdit:
    """A planned replacement of one config file's text."""

    path: Path
    old_text: str
    new_text: str

    def format_diff(self) -> list[str]:
        name = str(self.path)
        old_lines, new_lines = self.old_text.splitlines(), self.new_text.splitlines()
        return list(difflib.unified_diff(old_lines, new_lines, name, name, n=1, lineterm=""))

    def apply(self) -> None:
        """Write the file atomically, because the agent may be running. A symbolic link is followed."""
        target_path = self.path.resolve()
        target_path.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(target_path, self.new_text.encode())


class _HookGroup(msgspec.Struct):
    hooks: list[dict[str, Any]] = []


def plan_claude_code_edits(connected: bool, approvals: bool | None) -> list[ConfigEdit]:
    """Plan the edits that add or remove Lidloop. If `approvals` is None, the current choice is kept."""
    directory_override = os.environ.get("CLAUDE_CONFIG_DIR")

    def edit_state(state: Table) -> None:
        with _edit_container(state, "mcpServers") as servers:
            _set_server_entry(servers, {"type": "stdio"} | _build_server_entry() if connected else None)

    def edit_settings(settings: Table) -> None:
        hooks: HooksByEvent = {}
        if connected:
            wake_hook = _build_hook("wake", asyncRewake=True, timeout=WAKE_HOOK_TIMEOUT_SECONDS)
            hooks = {"SessionStart": [wake_hook], "Stop": [wake_hook]}
            if _should_forward_approvals(settings, approvals):
                hooks["PermissionRequest"] = [_build_approval_hook(CLAUDE_CODE_APPROVAL_TIMEOUT_SECONDS)]
                for event in ("PostToolUse", "PostToolUseFailure", "Stop"):
                    hooks.setdefault(event, []).append(_build_hook("settle", **{"async": True}))
        _set_lidloop_hooks(settings, hooks)
        with (
            _edit_container(settings, "permissions") as permissions,
            _edit_container(permissions, "allow", list) as allow_rules,
        ):
            if connected:
                allow_rules += [rule for rule in READ_ONLY_TOOLS if rule not in allow_rules]
            else:
                allow_rules[:] = [rule for rule in allow_rules if rule not in READ_ONLY_TOOLS]

    return [
        *_plan_file_edit(Path(directory_override or Path.home(), ".claude.json"), edit_state),
        *_plan_file_edit(Path(directory_override or Path.home() / ".claude", "settings.json"), edit_settings),
    ]


def plan_codex_edits(connected: bool, approvals: bool | None) -> list[ConfigEdit]:
    """Plan the edits that add or remove Lidloop. If `approvals` is None, the current choice is kept."""
    directory = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")

    def edit_config(config: Table) -> None:
        options = {"env_vars": DESKTOP_VARIABLES, "tool_timeout_sec": CODEX_TOOL_TIMEOUT_SECONDS}
        with _edit_container(config, "mcp_servers") as servers:
            _set_server_entry(servers, _build_server_entry() | options if connected else None)

    def edit_hooks(settings: Table) -> None:
        hooks: HooksByEvent = {}
        if connected and _should_forward_approvals(settings, approvals):
            hooks["PermissionRequest"] = [_build_approval_hook(CODEX_APPROVAL_TIMEOUT_SECONDS)]
        _set_lidloop_hooks(settings, hooks)

    return [
        *_plan_file_edit(directory / "config.toml", edit_config),
        *_plan_file_edit(directory / "hooks.json", edit_hooks),
    ]


def _plan_file_edit(path: Path, edit_table: Callable[[Table], None]) -> list[ConfigEdit]:
    """Return the edit that `edit_table` makes to the TOML or JSON file, or [] if it changes nothing."""
    try:
        old_text = path.read_bytes().decode() if path.exists() else ""
        new_text = (_edit_toml if path.suffix == ".toml" else _edit_json)(old_text, edit_table)
    except (ValueError, RecursionError) as error:
        raise LidloopError(
            f"Cannot edit {path}: {error}. No file was changed.",
            code=ErrorCode.INVALID_FILE,
            remedy="Fix that file, then try again.",
        ) from error
    return [ConfigEdit(path, old_text, new_text)] if new_text != old_text else []


def _edit_toml(text: str, edit_table: Callable[[Table], None]) -> str:
    edit_table(document := tomlkit.parse(text))
    # Removing the last table leaves the blank line that preceded it.
    return document.as_string() if text.endswith("\n\n") else re.sub(r"\n\n\Z", "\n", document.as_string())


def _edit_json(text: str, edit_table: Callable[[Table], None]) -> str:
    document = text.strip() or "{}"
    edit_table(table := msgspec.json.decode(document, type=dict[str, Any]))
    return text if table == json.loads(document) else rewrite_json(text, table)


@contextmanager
def _edit_container(table: Table, key: str, container_type: type = dict) -> Iterator[Any]:
    """Yield the table or list at `key`. It is added if it gains content, and removed if it is emptied."""
    container = table.get(key, container_type())
    if not isinstance(container, container_type):
        raise ValueError(f"`{key}` is not a {'list' if container_type is list else 'table'}")
    had_content = bool(container)
    yield container
    if container and key not in table:
        table[key] = container
    elif had_content and not container:
        table.pop(key, None)


def _build_server_entry() -> dict[str, Any]:
    command, *arguments = paths.get_lidloop_command()
    entry: dict[str, Any] = {"command": command, "args": [*arguments, "mcp"]}
    if home := paths.get_home_override():
        entry["env"] = {"LIDLOOP_HOME": str(home)}
    return entry


def _set_server_entry(servers: Table, entry: dict[str, Any] | None) -> None:
    if entry is None:
        servers.pop(SERVER_NAME, None)
        return
    with _edit_container(servers, SERVER_NAME) as current_entry:
        current_entry.update({key: value for key, value in entry.items() if current_entry.get(key) != value})


def _build_hook(arguments: str, **options: Any) -> Hook:
    home = paths.get_home_override()
    command = [*(["env", f"LIDLOOP_HOME={home}"] if home else []), *paths.get_lidloop_command()]
    # With `exec` the hook's parent is the agent, whose pid identifies the session's wake socket.
    return {"type": "command", "command": f"exec {shlex.join(command)} hook {arguments}"} | options


def _build_approval_hook(timeout_seconds: int) -> Hook:
    return _build_hook(f"approve --wait {timeout_seconds}", timeout=timeout_seconds + 10)


def _should_forward_approvals(settings: Table, approvals: bool | None) -> bool:
    with (
        _edit_container(settings, "hooks") as hooks,
        _edit_container(hooks, "PermissionRequest", list) as groups,
    ):
        return bool(_find_lidloop_hooks(groups)) if approvals is None else approvals


def _set_lidloop_hooks(settings: Table, new_hooks: HooksByEvent) -> None:
    """Replace Lidloop's hooks in `settings` with `new_hooks`, and keep all other hooks."""
    with _edit_container(settings, "hooks") as hooks:
        for event in {**hooks, **new_hooks}:
            with _edit_container(hooks, event, list) as groups:
                if _find_lidloop_hooks(groups) != new_hooks.get(event, []):
                    _remove_lidloop_hooks(groups)
                    if event in new_hooks:
                        groups.append({"hooks": new_hooks[event]})


def _remove_lidloop_hooks(groups: list[Any]) -> None:
    for group in list(groups):
        if lidloop_hooks := _find_lidloop_hooks([group]):
            group["hooks"] = [hook for hook in group["hooks"] if hook not in lidloop_hooks]
            if not group["hooks"]:
                groups.remove(group)


def _find_lidloop_hooks(groups: list[Any]) -> list[Hook]:
    hooks = [*group.hooks for group in msgspec.convert(groups, list[_HookGroup])]
    return [hook for hook in hooks if _LIDLOOP_HOOK_PATTERN.fullmatch(str(hook.get("command")))]
