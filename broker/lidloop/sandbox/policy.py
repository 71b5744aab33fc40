"""The description of what a sandbox may read and write, which bubblewrap and Seatbelt both enforce."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

INTERNAL_MOUNT_ROOT = Path("/.lidloop")  # contains Lidloop's own mounts in a Linux sandbox


@dataclass(frozen=True)
class Mount:
    """Exposes the host path `source` at `target`. With `lower_directories`, it is an overlay."""

    source: Path
    target: Path
    writable: bool = False
    lower_directories: tuple[Path, ...] = ()  # topmost first
    optional: bool = False  # skipped if a session has created a file or symlink on the path to `target`


@dataclass(frozen=True)
class SandboxPolicy:
    """An allowlist of paths and ports. Commands have no access to anything else, including the network."""

    working_directory: Path
    mounts: list[Mount]
    hidden_paths: list[Path] = field(default_factory=list)  # hidden even inside a mount
    host_ports: list[int] = field(default_factory=list)  # reachable on the host's loopback interface

    def find_enclosing_mount(self, path: Path) -> Mount | None:
        """Return the innermost mount that contains `path`."""
        mounts = (mount for mount in self.mounts if is_within(path, mount.target))
        return max(mounts, key=lambda mount: len(mount.target.parts), default=None)

    def find_masked_paths(self, extra_hidden_paths: Iterable[Path] = ()) -> set[Path]:
        """Return each sandbox path at which a mount exposes a hidden path, including through a symlink."""
        hidden_paths = {path.resolve() for path in (*self.hidden_paths, *extra_hidden_paths)}
        exposed = set()
        for mount in self.mounts:
            if mount.target not in (mount.source, *mount.lower_directories):
                continue
            real_target = mount.target.resolve()
            candidates = (
                mount.target / path.relative_to(real_target)
                for path in hidden_paths
                if is_within(path.parent, real_target)
            )
            exposed |= {
                path
                for path in candidates
                if self.find_enclosing_mount(path) is mount and os.access(path, os.F_OK)
            }
        return {path for path in exposed if exposed.isdisjoint(path.parents)}

    def is_readable(self, path: Path) -> bool:
        mount = self.find_enclosing_mount(path)
        return mount is not None and not any(
            is_within(path, masked) and is_within(masked, mount.target) for masked in self._masked_paths
        )

    @cached_property
    def _masked_paths(self) -> set[Path]:
        return self.find_masked_paths()


def is_within(path: Path, directory: Path) -> bool:
    """Return `path.is_relative_to(directory)`, about ten times faster."""
    return path.parts[: len(directory.parts)] == directory.parts
