"""Runs the contract's `setup` commands in a workspace."""

import asyncio
from contextlib import suppress
from functools import partial

from lidloop.errors import LidloopError
from lidloop.sandbox.command import CommandResult
from lidloop.sandbox.sandbox import Sandbox
from lidloop.utils.files import get_change_time
from lidloop.workspace.dependencies.installer import DependencyInstaller
from lidloop.workspace.layout import Layout
from lidloop.workspace.staging import StagingArea
from lidloop.workspace.state_files import load_state, save_state

MAX_OUTPUT_CHARACTERS = 30_000
HOSTS_FILE_NAME = "hosts"
INHERITED_HOSTS_FILE_NAME = "inherited-hosts"  # exists if a session wrote part of the start commit


class SetupRunner:
    """Runs `setup` once in each sandbox, and again whenever a dependency manifest changes."""

    def __init__(
        self, layout: Layout, sandbox: Sandbox, staging: StagingArea, installer: DependencyInstaller
    ) -> None:
        self._installer = installer
        self._layout = layout
        self._sandbox = sandbox
        self._staging = staging
        self._lock = asyncio.Lock()
        self._generation: int | None = None  # of the sandbox in which `setup` last ran
        self._checksums: dict[str, str] = {}
        self._timestamps: list[int] = []

    async def run_if_needed(self, is_first_run: bool) -> list[tuple[str, CommandResult]]:
        """Return each command that ran, with its result. The first failure ends the run."""
        if not self._layout.contract.setup:
            return []
        async with self._lock:
            if self._generation == self._sandbox.generation and not await self._have_dependencies_changed():
                return []
            results = await self._run_commands(is_first_run)
            await self._record_dependencies()
            self._generation = self._sandbox.generation
            return results

    def invalidate_timestamps(self) -> None:
        self._timestamps = []

    async def _run_commands(self, is_first_run: bool) -> list[tuple[str, CommandResult]]:
        contract, proxy = self._layout.contract, self._sandbox.proxy
        hosts_file = self._layout.goal_directory / HOSTS_FILE_NAME
        recorded_hosts, discovered_hosts = load_state(hosts_file, list[str]), set[str]()
        is_first_run = is_first_run and recorded_hosts is None
        inherited_hosts = load_state(self._layout.goal_directory / INHERITED_HOSTS_FILE_NAME, list[str])
        proxy.setup_hosts = recorded_hosts or inherited_hosts or []
        proxy.discovered_hosts = discovered_hosts if is_first_run and inherited_hosts is None else None
        results = []
        try:
            for command in contract.setup:
                run = partial(self._sandbox.run, command, contract.done.timeout, MAX_OUTPUT_CHARACTERS)
                result = await self._installer.run_with_downloads(run, may_repeat=True)
                results.append((command, result))
                if result.exit_code != 0:
                    return results
        finally:
            proxy.setup_hosts, proxy.discovered_hosts = [], None
        if is_first_run:
            await self._layout.save_installed_files(await self._staging.list_ignored_paths())
            save_state(hosts_file, inherited_hosts or sorted(discovered_hosts))
        return results

    async def _have_dependencies_changed(self) -> bool:
        """Compare the manifests' checksums. This runs at every step, so it first compares timestamps."""
        if self._timestamps == self._read_timestamps():
            return False
        previous_checksums = self._checksums
        await self._record_dependencies()
        return self._checksums != previous_checksums

    async def _record_dependencies(self) -> None:
        with suppress(LidloopError):
            self._checksums = await self._staging.get_dependency_checksums()
        self._timestamps = self._read_timestamps()

    def _read_timestamps(self) -> list[int]:
        project_directory = self._layout.tree / self._layout.snapshot.origin.prefix
        files = [project_directory / path for path in self._checksums]
        directories = sorted({file.parent for file in files})
        return [get_change_time(path) for path in (project_directory, *files, *directories)]
