"""Keeps one workspace's installed dependencies equal to its manifests. Nothing here reaches a registry."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from lidloop.contract.shell_parser import parse_command_line
from lidloop.errors import LidloopError
from lidloop.sandbox.command import CommandResult
from lidloop.sandbox.sandbox import Sandbox
from lidloop.utils.files import get_change_time
from lidloop.utils.text import format_list, truncate_middle
from lidloop.workspace.dependencies import manifests
from lidloop.workspace.dependencies.downloader import Downloader
from lidloop.workspace.dependencies.ecosystems.base import Files, MirrorSettings
from lidloop.workspace.dependencies.manifests import PARSE_ERRORS, InstallRoot
from lidloop.workspace.layout import Layout
from lidloop.workspace.mirror.server import MirrorMode
from lidloop.workspace.staging import StagingArea
from lidloop.workspace.state_files import load_state, save_state
from lidloop_resources import render_prompt

MAX_DOWNLOAD_ROUNDS = 30
MAX_OUTPUT_BYTES = 4000
MAX_LISTED_PACKAGES = 10
PACKAGE_MANAGER_PREFIXES = ("PIP_", "UV_", "POETRY_", "CARGO_", "YARN_", "MAVEN_", "npm_config_update")
INSTALL_WORDS = (" install ", " add ", " get ", " i ")


class DependencyInstaller:
    """Installs from the mirror, and has `downloader` fetch what the mirror lacks."""

    def __init__(
        self, layout: Layout, sandbox: Sandbox, staging: StagingArea, downloader: Downloader
    ) -> None:
        self.keeps_lock_files = False  # a check must see an outdated lock file as it was committed
        self._layout = layout
        self._sandbox = sandbox
        self._staging = staging
        self._downloader = downloader
        self._has_mirror = layout.contract.permissions.sandbox
        self._server = downloader.attach_mirror(layout, sandbox, MirrorMode.REPLAY)
        if not downloader.roots:
            sandbox.proxy.mirror = None
        self._synchronized_files: Files | None = None
        self._state_file = layout.directory / "installed-manifests"
        self._files = downloader.user_files
        self._timestamps: list[int] | None = None
        self._lock = asyncio.Lock()

    def start_recording(self) -> None:
        """Let commands download, if the start commit is the user's. No session may use this workspace."""
        if self._downloader.is_start_trusted:
            self._server.mode = MirrorMode.RECORD

    def build_restore_command(self) -> str:
        """Return the command that resets the mirror's variables that a project's own code may read."""
        environment = self._layout.environment
        names = (
            self._downloader.build_variables(MirrorSettings(0, "", "", environment))
            if self._has_mirror
            else {}
        )
        return "".join(
            f"export {name}={shlex.quote(environment[name])}; " if name in environment else f"unset {name}; "
            for name in names
            if not name.startswith(PACKAGE_MANAGER_PREFIXES)
        )

    async def install_changes(self) -> list[tuple[str, CommandResult]]:
        """Install the manifests that changed since the last call. Return each command with its result."""
        async with self._lock:
            if not self._downloader.roots or self._timestamps == self._read_timestamps():
                return []
            previous_files = None if self._timestamps is None else self._files
            await self._read_files()
            if self._files == previous_files:
                return []
            self._timestamps = None  # so that a cancelled installation is repeated
            installed = load_state(self._state_file, dict[str, bytes]) or self._downloader.user_files
            results = [
                result
                for root in self._downloader.roots
                if (result := await self._install_root(root, installed))
            ]
            if results and self.keeps_lock_files:
                await self._restore_files()
            elif results:
                await self._read_files()
            if results and all(result.exit_code == 0 for _, result in results):
                save_state(self._state_file, self._files)
            self._timestamps = self._read_timestamps()
            return results

    async def prepare_command(self, command: str) -> list[str]:
        """Install changed manifests, and download the packages that `command` names. Return notes."""
        notes = [
            render_prompt("dependencies.install_failed", command=name, output=format_output(result))
            for name, result in await self.install_changes()
            if result.exit_code != 0
        ]
        if (
            self._has_mirror
            and self._server.mode == MirrorMode.REPLAY
            and any(word in command for word in INSTALL_WORDS)
        ):
            commands = _split_commands(command)
            for root in self._downloader.roots:
                if packages := [
                    package for words in commands for package in root.ecosystem.parse_command(words)
                ]:
                    notes += await self._downloader.download_packages(
                        root, root.select_files(self._files), packages
                    )
        if "uv run" in command and self._has_mirror and self._synchronized_files != self._files:
            await self._synchronize_uv_environments()
        return notes

    async def run_with_downloads(
        self, run: Callable[[], Awaitable[CommandResult]], *, may_repeat: bool
    ) -> CommandResult:
        """Call `run`, and download what it missed. With `may_repeat`, call it again while that helps."""
        for _ in range(MAX_DOWNLOAD_ROUNDS):
            result = await run()
            if not self._server.missed_urls:
                break
            missed_urls, self._server.missed_urls = self._server.missed_urls, {}
            download = await self._downloader.download_missed(missed_urls, self._files)
            notes = download.errors
            if download.has_progress:
                if may_repeat and result.exit_code:
                    continue
                names = format_list(download.packages or ["the missing files"], MAX_LISTED_PACKAGES)
                notes.append(render_prompt("dependencies.downloaded", packages=names))
            elif not notes:
                notes.append(render_prompt("dependencies.not_a_package"))
            return add_notes(result, notes)
        errors, self._server.upstream_errors = self._server.upstream_errors, {}
        return add_notes(
            result,
            [
                render_prompt("dependencies.registry_failed", origin=origin, error=error)
                for origin, error in errors.items()
            ],
        )

    async def _synchronize_uv_environments(self) -> None:
        """Rebuild the project as `uv run` would, so that it and its tests need no proxy variables."""
        self._synchronized_files = self._files
        for root in self._downloader.roots:
            if root.ecosystem.is_dependency_file("uv.lock") and f"{root.prefix}uv.lock" in self._files:
                await self._run_script(root, "uv sync -q --inexact --frozen")

    async def _run_script(self, root: InstallRoot, script: str) -> CommandResult:
        command = (
            f"cd {shlex.quote(str(self._layout.sandbox_repository_root / root.prefix))} || exit\n{script}"
        )
        run = partial(self._sandbox.run, command, self._layout.contract.done.timeout, MAX_OUTPUT_BYTES)
        return await self.run_with_downloads(run, may_repeat=True)

    async def _install_root(self, root: InstallRoot, installed: Files) -> tuple[str, CommandResult] | None:
        ecosystem, old, new = root.ecosystem, root.select_files(installed), root.select_files(self._files)
        if old == new or not new:
            return None
        try:
            script = ecosystem.build_install_command(old, new)
        except PARSE_ERRORS as error:
            if not ecosystem.installs_ahead or not _is_parsable(root, old):
                return None
            return f"read the {ecosystem.name} manifests", CommandResult(1, f"A manifest is invalid: {error}")
        if script is None:
            return None
        errors = await self._downloader.download_packages(root, new, []) if self._has_mirror else []
        if not script or self._layout.contract.setup:
            return None
        result = await self._run_script(root, script)
        name = ecosystem.get_user_command(new)
        return name, add_notes(result, errors if result.exit_code != 0 else [])

    async def _read_files(self) -> None:
        paths = set(self._files)
        with suppress(LidloopError):
            paths = set(
                filter(manifests.is_dependency_file, await self._staging.list_paths(manifests.FILE_PATTERNS))
            )
        filesystem, root = await self._sandbox.get_filesystem(), self._layout.sandbox_repository_root
        self._files = manifests.read_files(
            paths, lambda path: filesystem.read_file(f"{root}/{path}", manifests.MAX_FILE_BYTES)
        )
        self._timestamps = self._read_timestamps()

    async def _restore_files(self) -> None:
        original_files = self._files
        await self._read_files()
        filesystem = await self._sandbox.get_filesystem()
        for path, content in original_files.items():
            if self._files.get(path) != content:
                with suppress(OSError):
                    filesystem.write_file(f"{self._layout.sandbox_repository_root}/{path}", content)
        self._files = original_files

    def _read_timestamps(self) -> list[int]:
        """Return what changes when a dependency file, or one of the usual names in a root, is written."""
        usual_paths = (
            root.prefix + name.replace("*", "")
            for root in self._downloader.roots
            for name in root.ecosystem.manifest_names
        )
        return [get_change_time(self._layout.tree / path) for path in (*self._files, *usual_paths)]


def format_output(result: CommandResult) -> str:
    return truncate_middle("\n".join([result.output, *result.notes]), MAX_OUTPUT_BYTES)


def add_notes(result: CommandResult, notes: list[str]) -> CommandResult:
    return replace(result, notes=list(dict.fromkeys([*result.notes, *notes]))) if notes else result


def _is_parsable(root: InstallRoot, files: Files) -> bool:
    with suppress(*PARSE_ERRORS):
        root.ecosystem.build_install_command(files, files)
        return True
    return False


def _split_commands(command_line: str) -> list[list[str]]:
    commands = []
    for spellings in parse_command_line(command_line).commands:
        for text in sorted(spellings):
            with suppress(ValueError):
                commands.append(shlex.split(text))
    return commands
