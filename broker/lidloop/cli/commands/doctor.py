"""`doctor`: checks everything that a goal depends on, and prints the remedy for each failure."""

import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
lazy import asyncio

import click
import msgspec

from lidloop.cli.arguments import call_broker
from lidloop.cli.output import format_hanging_indent, json_option, print_json, print_lines
from lidloop.contract.config import load_config
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import api_keys, autostart, paths
from lidloop.protocol.build import get_build_id
from lidloop.protocol.client import Client
from lidloop.protocol.control import GetStatus, ListGoals
from lidloop.protocol.frames import create_build_mismatch_error
lazy from lidloop.host.notify.notifier import Notifier
lazy from lidloop.sandbox.probe import check_sandbox
lazy from lidloop.store.database import check_store
lazy from lidloop.workspace.git.snapshot_branches import find_snapshot_branches

# A check returns a description of what it found, or raises an error that states the cause and the remedy.
type Check = Callable[[], str]


class Finding(msgspec.Struct):
    """The result of one check, as `doctor --json` prints it."""

    name: str
    ok: bool
    is_required: bool = msgspec.field(name="needed")
    detail: str


@click.command("doctor")
@json_option
def run_doctor(as_json: bool) -> None:
    """Check this machine, and print how to fix each problem.

    Exits 1 if a check fails that every goal depends on.
    """
    required_checks: dict[str, Check] = {
        "git": lambda: _check_program("git", package="git"),
        "ripgrep": lambda: _check_program("rg", package="ripgrep"),
        "sandbox": _check_sandbox,
        "config": _check_config,
        "store": _check_store,
        "broker": _check_broker,
        "key": _check_api_key,
    }
    optional_checks: dict[str, Check] = {
        "keyring": api_keys.get_keyring_name,
        "autostart": _check_autostart,
        "notifications": _check_notifications,
        "branches": _check_branches,
    }
    findings = []
    for name, check in (required_checks | optional_checks).items():
        findings.append(finding := _run_check(name, check, is_required=name in required_checks))
        if not as_json:
            label = "ok" if finding.ok else "FAIL" if finding.is_required else "note"
            print_lines(format_hanging_indent(f"{label:5}{name:15}", finding.detail))
    if as_json:
        print_json(findings)
    sys.exit(int(any(finding.is_required and not finding.ok for finding in findings)))


def _run_check(name: str, check: Check, is_required: bool) -> Finding:
    try:
        return Finding(name, True, is_required, check())
    except (LidloopError, OSError) as error:
        return Finding(name, False, is_required, str(error))


def _check_program(command: str, package: str) -> str:
    if path := shutil.which(command):
        return path
    installer = "brew install" if sys.platform == "darwin" else "sudo apt install"
    raise LidloopError(
        f"`{command}` is not on PATH.", code=ErrorCode.MISSING_PROGRAM, remedy=f"Run `{installer} {package}`."
    )


def _check_sandbox() -> str:
    asyncio.run(check_sandbox())
    return "A test command ran in the sandbox and was confined."


def _check_config() -> str:
    path = paths.get_config_path()
    load_config(path)
    return str(path) if path.exists() else f"There is no {path}, so the defaults apply."


def _check_store() -> str:
    path = paths.get_store_path()
    check_store(path)
    return f"{path} passes the integrity check." if path.exists() else f"The broker will create {path}"


def _check_broker() -> str:
    status = call_broker(GetStatus())
    if not status.is_same_build:
        raise create_build_mismatch_error(get_build_id(), status.build or "an earlier build")
    return f"Version {status.version} runs as process {status.pid}. Its log is {paths.get_log_path()}"


def _check_api_key() -> str:
    try:
        url = api_keys.get_server_url(load_config(paths.get_config_path()))
    except LidloopError as error:
        message = "Not checked, because the server's URL is unknown."
        raise LidloopError(message, code=error.code, remedy=f"Fix this error first: {error}") from error
    if name := api_keys.find_key_variable():
        return f"{name} is set, for {url}. `lidloop login` keeps a key across reboots."
    if api_keys.load_key(url):
        return f"The keyring has a key for {url}"
    raise LidloopError(
        f"There is no API key for {url}.",
        code=ErrorCode.API_KEY_MISSING,
        remedy="Run `lidloop login`, or set ANTHROPIC_API_KEY.",
    )


def _check_autostart() -> str:
    if autostart.is_enabled():
        return "The broker starts when you log in."
    raise LidloopError(
        "Autostart is off, so after a reboot goals wait until you next run Lidloop.",
        code=ErrorCode.NOT_FOUND,
        remedy="Run `lidloop autostart on`.",
    )


def _check_notifications() -> str:
    if Notifier().check_available().result():
        return "The desktop can show notifications."
    raise LidloopError(
        "No notification server is running.",
        code=ErrorCode.MISSING_PROGRAM,
        remedy="Start one, such as dunst, or set `command` under [notify] in config.toml.",
    )


def _check_branches() -> str:
    """Search the current repository, and those of all stored goals if the broker can list them."""
    directories, scope = [Path.cwd()], "the current repository"
    with suppress(LidloopError), Client(start=False) as client:
        directories += [Path(goal.project_directory) for goal in client.call(ListGoals()).goals]
        scope += " or the repository of any goal"
    if not (branches := asyncio.run(find_snapshot_branches(directories))):
        return f"No lidloop/* branch in {scope} has a snapshot of your uncommitted work."
    raise LidloopError(
        "An earlier version committed all of your uncommitted files to these branches:\n"
        + "\n".join(f"{branch} in {root}" for root, branch in branches),
        code=ErrorCode.CONFLICT,
        remedy="Review each with `git log --stat BRANCH` before you push or merge it.",
    )
