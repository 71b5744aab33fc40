"""Starts the broker and the tray app at login, so that goals resume after a reboot.

It only writes or removes files. A change takes effect at the next login and never affects a running broker.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal
lazy import plistlib

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths
from lidloop.utils.files import write_file_atomically

SYSTEMD_RUNTIME_DIRECTORY = Path("/run/systemd/system")  # it exists only if systemd is the init system

type _Component = Literal["broker", "tray"]


def is_enabled() -> bool:
    """Whether the broker's entry exists and matches this installation's path and LIDLOOP_HOME."""
    path, expected_text = next(iter(_build_entries().items()))
    try:
        return path.read_text(encoding="utf-8") == expected_text
    except FileNotFoundError:
        return False


def enable() -> str:
    """Write the autostart entries, and return a sentence that lists them."""
    disable()
    entries = _build_entries()
    try:
        for path, text in entries.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file_atomically(path, text.encode(), default_mode=0o644)
        if _get_unit_path() in entries:
            _get_unit_link_path().parent.mkdir(exist_ok=True)
            _get_unit_link_path().symlink_to(_get_unit_path())
    except OSError as error:
        disable()
        raise LidloopError(
            f"Cannot write {error.filename}: {error.strerror}. Autostart is off.",
            code=ErrorCode.IO_ERROR,
            remedy="Make that directory writable, then turn autostart on again.",
        ) from error
    return f"Lidloop starts when you log in: {', '.join(map(str, entries))}"


def disable() -> None:
    """Remove the autostart entries of every platform."""
    entry_paths = [_get_unit_link_path(), _get_unit_path()]
    for component in ("broker", "tray"):
        entry_paths += [_get_desktop_entry_path(component), _get_launch_agent_path(component)]
    for path in entry_paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def _build_entries() -> dict[Path, str]:
    """The text of each entry for this platform, by path. The broker's entry is first."""
    command = paths.get_lidloop_command()
    if home := paths.get_home_override():
        command = ["/usr/bin/env", f"LIDLOOP_HOME={home}", *command]
    broker_command, tray_command = [*command, "broker", "run"], [*command, "--at-login"]
    if sys.platform == "darwin":
        return {
            _get_launch_agent_path("broker"): _format_launch_agent("broker", broker_command),
            _get_launch_agent_path("tray"): _format_launch_agent("tray", tray_command),
        }
    broker_entry = (
        {_get_unit_path(): _format_unit(broker_command)}
        if SYSTEMD_RUNTIME_DIRECTORY.is_dir()
        else {_get_desktop_entry_path("broker"): _format_desktop_entry("Lidloop broker", broker_command)}
    )
    return broker_entry | {_get_desktop_entry_path("tray"): _format_desktop_entry("Lidloop", tray_command)}


def _get_xdg_config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _get_unit_path() -> Path:
    return _get_xdg_config_home() / "systemd/user/lidloop.service"


def _get_unit_link_path() -> Path:
    return _get_xdg_config_home() / "systemd/user/default.target.wants/lidloop.service"


def _get_desktop_entry_path(component: _Component) -> Path:
    return _get_xdg_config_home() / f"autostart/lidloop-{component}.desktop"


def _get_launch_agent_path(component: _Component) -> Path:
    return Path.home() / f"Library/LaunchAgents/lidloop.{component}.plist"


def _format_unit(command: list[str]) -> str:
    program, *arguments = (
        '"' + re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%") + '"' for word in command
    )
    # systemd expands variables in the arguments, but not in the program's path.
    command_line = " ".join([program, *(argument.replace("$", "$$") for argument in arguments)])
    return (
        "[Unit]\nDescription=Lidloop broker\n\n"
        f"[Service]\nExecStart={command_line}\nRestart=on-abnormal\nKillMode=mixed\n\n"
        "[Install]\nWantedBy=default.target\n"
    )


def _format_desktop_entry(name: str, command: list[str]) -> str:
    # The format needs two levels of escaping: one for each argument, and one for the whole Exec value.
    quoted_words = ['"' + re.sub(r'["`$\\]', r"\\\g<0>", word) + '"' for word in command]
    command_line = " ".join(quoted_words).replace("\\", "\\\\").replace("%", "%%")
    return (
        f"[Desktop Entry]\nType=Application\nName={name}\nIcon=lidloop\nExec={command_line}\nTerminal=false\n"
    )


def _format_launch_agent(component: _Component, command: list[str]) -> str:
    properties = {
        "Label": f"lidloop.{component}",
        "ProgramArguments": command,
        "RunAtLoad": True,
        "KeepAlive": {"Crashed": True},
        "AbandonProcessGroup": True,
    }
    return plistlib.dumps(properties).decode()
