"""The directories that make up a workspace, and the sandbox policy that mounts them.

Below the goal's directory:

    carried/             the user's ignored files, except dependency directories
    installed/PART/      what the first run of `setup` left in each part
    copies/NAME/masks/   in a clean checkout, whiteouts for the build products in the two above
    copies/NAME/PART/    a workspace's own files. The parts are tree, home, tmp and each host directory

With overlays, a part is the upper layer above the installed files and the user's. Otherwise it is a copy.
"""

import asyncio
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from lidloop.contract.rules import get_denied_read_patterns
from lidloop.contract.types import Contract
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import clone_directory, delete_tree
from lidloop.sandbox import tool_settings, toolchains
from lidloop.sandbox.environment import WRITABLE_DIRECTORY_PATTERN, build_command_environment
from lidloop.sandbox.hosts import get_local_ports
from lidloop.sandbox.policy import INTERNAL_MOUNT_ROOT, Mount, SandboxPolicy, is_within
from lidloop.sandbox.sandbox import supports_bind_mounts
from lidloop.workspace.build_products import BuildProductFinder, delete_products, mask_products
from lidloop.workspace.environments import relocate_environments
from lidloop.workspace.git.origin import CACHE_NAMES
from lidloop.workspace.git.repository import ABSENT_MODE, Change
from lidloop.workspace.git.snapshot import Snapshot
from lidloop.workspace.withheld_files import WithheldFiles


class Layout:
    """The paths of the workspace `name`. Those that start with `sandbox_` are as its commands see them."""

    def __init__(
        self,
        goal_directory: Path,
        name: str,
        contract: Contract,
        environment: Mapping[str, str],
        snapshot: Snapshot,
    ) -> None:
        self.goal_directory = goal_directory
        self.contract = contract
        self.environment = environment
        self.snapshot = snapshot
        self.withheld_files = WithheldFiles(goal_directory, contract, snapshot)
        self.directory = goal_directory / "copies" / name
        self.tree = self.directory / "tree"
        self.repository_root = Path(snapshot.origin.repository_root)
        self._prefix = snapshot.origin.prefix
        self._user_home = toolchains.get_user_home(environment)
        self._has_mounts = supports_bind_mounts(contract.permissions.sandbox)
        if self._has_mounts:
            self.sandbox_repository_root = self.repository_root
            self.sandbox_git_directory = INTERNAL_MOUNT_ROOT / "repository"
            self.sandbox_staging_directory = INTERNAL_MOUNT_ROOT / "staging"
        else:
            self.sandbox_repository_root = self.tree
            self.sandbox_git_directory = goal_directory / "repository"
            self.sandbox_staging_directory = self.directory / "staging"
        self.sandbox_project_directory = self.sandbox_repository_root / self._prefix
        self._readable_paths = self._resolve_paths(contract.permissions.read)
        self.granted_paths = self._resolve_paths(contract.permissions.secrets)
        if any(path.resolve() == Path("/") for path in self._readable_paths + self.granted_paths):
            raise LidloopError(
                "`permissions.read` and `permissions.secrets` cannot include /, which is the whole disk.",
                code=ErrorCode.INVALID_VALUE,
                remedy="List only the directories that are needed.",
                field="permissions.read",
            )

    @cached_property
    def host_paths(self) -> toolchains.HostPaths:
        """The host's toolchains and hidden paths. They are searched for only when a sandbox starts."""
        root = self.repository_root
        environments = [root / f"{self._prefix}.venv", *self._get_dependency_directories(root)]
        _, absolute_patterns = get_denied_read_patterns(self.contract)
        patterns = (pattern.removesuffix("/**").strip("/") for pattern in absolute_patterns)
        denied_paths = [
            path.resolve()
            for pattern in patterns
            if pattern and "**" not in pattern
            for path in Path("/").glob(pattern)
            if not is_within(root, path)
        ]
        return toolchains.find_host_paths(
            self.environment, root, environments, self._readable_paths, self.granted_paths, denied_paths
        )

    def build_environment(self) -> dict[str, str]:
        variables = build_command_environment(
            self.environment, self.repository_root, self.sandbox_repository_root, self._prefix
        )
        variables["HOME"] = str(self._user_home)
        if self.contract.permissions.sandbox:
            variables = {name: value for name, value in variables.items() if self._is_usable(name, value)}
        if self.contract.permissions.sandbox and not self._has_mounts:
            tool_homes = {
                name: self._user_home / path for name, path in toolchains.TOOL_HOME_VARIABLES.items()
            }
            variables = {name: str(path) for name, path in tool_homes.items() if path.is_dir()} | variables
            variables |= {"HOME": str(self.directory / "home"), "TMPDIR": str(self.directory / "tmp")}
        return variables

    def build_policy(self) -> SandboxPolicy:
        host_directories = self._get_host_directories()
        mounts = [Mount(path, path) for path in self.host_paths.readable if path not in host_directories]
        mounts += [
            Mount(self.goal_directory / "repository", self.sandbox_git_directory),
            Mount(self.directory / "staging", self.sandbox_staging_directory, writable=True),
            self._create_mount("tree", self.sandbox_repository_root, self.goal_directory / "carried"),
        ]
        for name, target in (("home", self._user_home), ("tmp", Path("/tmp"))):
            if not self._has_mounts:
                mounts.append(self._create_mount(name, self.directory / name))
            elif not any(is_within(target, path) for path in self._readable_paths):
                mounts.append(self._create_mount(name, target))
        if self._has_mounts and not any(is_within(Path("/var/tmp"), path) for path in self._readable_paths):
            mounts.append(self._create_mount("var-tmp", Path("/var/tmp")))
        mounts += [self._create_mount(_get_part_name(path), path, path) for path in host_directories]
        mounts += [Mount(path, path) for path in self.host_paths.stores if path not in host_directories]
        hidden_paths = [
            *self.host_paths.hidden,
            *self._find_dependency_credentials(self.repository_root),
            self.goal_directory,
        ]
        if not self._has_mounts:
            hidden_paths.append(self.repository_root)
        local_ports = get_local_ports(self.contract.permissions.network)
        return SandboxPolicy(self.sandbox_project_directory, mounts, hidden_paths, local_ports)

    def is_provided_by_host(self, path: str) -> bool:
        """Return whether workspaces get the file `path` from the user's files instead of from a commit."""
        if path in self.withheld_files.list_granted_paths():
            return True
        ignored_file = self.goal_directory / "carried" / path
        if os.path.lexists(ignored_file):
            return not ignored_file.is_dir(follow_symlinks=False)
        return any(path.startswith(f"{directory}/") for directory in self.snapshot.dependency_directories)

    async def create_directories(self) -> None:
        """Create all but the tracked files. Git writes those later, so no session's link is followed here."""
        for name in ("tree", "home", "tmp", "staging"):
            (self.directory / name).mkdir(parents=True)
        tool_settings.copy_settings(self._user_home, self.directory / "home", self.environment)
        if self.snapshot.uses_overlay:
            return
        if (installed_directory := self.goal_directory / "installed").exists():
            await clone_directory(installed_directory, self.directory)
        else:
            sources = {_get_part_name(path): path for path in self._get_host_directories()}
            for path in self.snapshot.dependency_directories:
                sources[f"tree/{path}"] = self.repository_root / path
            sources["tree"] = self.goal_directory / "carried"
            for name, source in sources.items():
                if source.is_dir():
                    await clone_directory(source, self.directory / name)
            for file in self._find_dependency_credentials(self.tree):
                file.unlink()
        if not self._has_mounts:
            await asyncio.to_thread(self._relocate_environments)

    def create_product_finder(self, changes: Sequence[Change] = ()) -> BuildProductFinder:
        """Create the finder for a commit that differs from the snapshot by `changes`."""
        root = self.repository_root
        return BuildProductFinder(
            self.snapshot.source_directories,
            {str(path.relative_to(root)) for path in self._readable_paths if is_within(path, root)},
            [change.path for change in changes],
            [change.path for change in changes if change.mode == ABSENT_MODE],
        )

    def remove_build_products(self, changes: Sequence[Change]) -> None:
        """Leave out the build products of the user and of `setup`. Call this before the checkout."""
        finder = self.create_product_finder(changes)
        if not self.snapshot.uses_overlay:
            delete_products(self.tree, finder.find_products(self.tree))
            return
        for layer in (self.goal_directory / "installed/tree", self.goal_directory / "carried"):
            mask_products(self._get_mask_directory(layer), finder.find_products(layer))

    async def save_installed_files(self, ignored_paths: list[str]) -> None:
        """Save what `setup` installed, for later workspaces. No session may have used this workspace."""
        temporary_directory = self.goal_directory / "installing"
        await delete_tree(temporary_directory)
        for name in ["home", *map(_get_part_name, self._get_host_directories())]:
            await clone_directory(self.directory / name, temporary_directory / name)
        for path in ignored_paths:
            source, target = self.tree / path, temporary_directory / "tree" / path
            if source.name in CACHE_NAMES:
                continue
            if path.endswith("/") and source.is_dir():
                await clone_directory(source, target)
            elif source.is_symlink() or source.is_file():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                await asyncio.to_thread(shutil.copy2, source, target, follow_symlinks=False)
        await delete_tree(self.goal_directory / "installed")
        temporary_directory.rename(self.goal_directory / "installed")

    def _get_mask_directory(self, layer: Path) -> Path:
        return self.directory / "masks" / _get_part_name(layer)

    def _is_usable(self, name: str, value: str) -> bool:
        """Return False for a variable that points tools at a directory that the sandbox cannot write."""
        if not (WRITABLE_DIRECTORY_PATTERN.fullmatch(name) and value.startswith("/")):
            return True
        if is_within(Path(value), self.sandbox_repository_root):
            return True
        if not self._has_mounts:
            return False
        directories = [self._user_home, Path("/tmp"), Path("/var/tmp")]
        if any(is_within(Path(value), directory) for directory in directories):
            return True
        return any(is_within(path, Path(value)) for path in self._get_host_directories())

    def _get_dependency_directories(self, root: Path) -> list[Path]:
        return [root / path for path in self.snapshot.dependency_directories]

    def _get_host_directories(self) -> list[Path]:
        """Return the user's directories that commands may change, each in a private part."""
        if self.snapshot.uses_overlay:
            dependencies = self._get_dependency_directories(self.repository_root)
            return [*dependencies, *self.host_paths.stores, *self.host_paths.caches]
        # Package stores are expensive to copy, and only a goal that can download needs to write to them.
        can_download = self.contract.setup or self.contract.permissions.network
        return self.host_paths.stores if can_download and self._has_mounts else []

    def _create_mount(self, name: str, target: Path, lowest_layer: Path | None = None) -> Mount:
        (self.directory / name).mkdir(exist_ok=True)
        layers = (
            [self.goal_directory / "installed" / name, lowest_layer] if self.snapshot.uses_overlay else []
        )
        lower_layers = tuple(
            directory
            for layer in filter(None, layers)
            for directory in (self._get_mask_directory(layer), layer)
            if directory.is_dir()
        )
        is_optional = is_within(target.parent, self.repository_root)
        return Mount(self.directory / name, target, True, lower_layers, optional=is_optional)

    def _resolve_paths(self, names: list[str]) -> list[Path]:
        """Make `names` absolute, relative to the project directory and with ~ as the user's home."""
        expanded_names = (re.sub(r"^~(?=/|$)", lambda _: str(self._user_home), name) for name in names)
        return [Path(os.path.normpath(self.repository_root / self._prefix / name)) for name in expanded_names]

    def _find_dependency_credentials(self, root: Path) -> list[Path]:
        directories = self._get_dependency_directories(root)
        candidates = (directory / name for directory in directories for name in (".env", "pip.conf"))
        return [path for path in candidates if toolchains.is_credential(path) and not path.is_dir()]

    def _relocate_environments(self) -> None:
        """Point editable installs at the workspace, where it cannot be mounted at the project's path."""
        environments = {
            self.sandbox_project_directory / ".venv",
            *self._get_dependency_directories(self.tree),
        }
        old_roots = [self.goal_directory / "copies/*/tree", self.repository_root]
        relocate_environments(environments, old_roots, self.tree)


def _get_part_name(path: Path) -> str:
    return f"{path.name}-{sha256(bytes(path)).hexdigest()[:8]}"
