"""Overlay mounts for bubblewrap.

Bubblewrap creates them itself from version 0.11. With an older version, as in Ubuntu 24.04, an outer
bubblewrap creates them with `mount` and then starts the sandbox, which bind-mounts them.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

from lidloop.host.subprocesses import find_executable
from lidloop.sandbox.policy import Mount


@dataclass
class OverlayMounts:
    """Collects the overlay mounts of one sandbox, and builds the command that starts it."""

    is_native: bool  # bubblewrap has --overlay
    scratch_directory: Path  # the outer bubblewrap mounts a tmpfs here
    _outer_arguments: list[str] = field(default_factory=list)
    _mount_commands: list[str] = field(default_factory=list)

    def add_mount(self, mount: Mount) -> list[str]:
        """Register `mount`, and return its arguments for the sandbox's bubblewrap."""
        work_directory = Path(f"{mount.source}.work")
        work_directory.mkdir(exist_ok=True)
        if self.is_native:
            sources = [
                argument
                for lower in reversed(mount.lower_directories)
                for argument in ("--overlay-src", str(lower))
            ]
            return [*sources, "--overlay", str(mount.source), str(work_directory), str(mount.target)]
        lower = ":".join(map(self._add_layer_alias, mount.lower_directories))
        upper, work = self._add_layer_alias(mount.source), self._add_layer_alias(work_directory)
        mount_point = f"merged{len(self._mount_commands)}"
        self._outer_arguments += ["--dir", str(self.scratch_directory / mount_point)]
        options = f"userxattr,lowerdir={lower},upperdir={upper},workdir={work}"
        self._mount_commands.append(f"/bin/mount -n -t overlay -o {options} overlay {mount_point}")
        return ["--bind", str(self.scratch_directory / mount_point), str(mount.target)]

    def build_launcher(self) -> list[str]:
        """Return the command that precedes the sandbox's arguments. Call this after every `add_mount`."""
        bwrap, scratch = find_executable("bwrap"), str(self.scratch_directory)
        if not self._mount_commands:
            return [bwrap]
        self.scratch_directory.mkdir(exist_ok=True)
        return [
            bwrap, "--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL", "--die-with-parent",
            "--dev-bind", "/", "/", "--tmpfs", scratch, *self._outer_arguments, "--chdir", scratch,
            "/bin/sh", "-c", " && ".join([*self._mount_commands, 'exec "$@"']), "sh",
            bwrap, "--uid", str(os.getuid()), "--gid", str(os.getgid()),
        ]  # fmt: skip

    def _add_layer_alias(self, layer: Path) -> str:
        """Add a symlink to `layer` and return its name, because a mount option cannot contain every path."""
        name = f"layer{len(self._outer_arguments)}"
        self._outer_arguments += ["--symlink", str(layer), str(self.scratch_directory / name)]
        return name
