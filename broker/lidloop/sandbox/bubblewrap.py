"""The Linux backend: translates a `SandboxPolicy` into bubblewrap's arguments."""

import asyncio
import ctypes
import fcntl
import os
import shutil
import socket
import stat
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import SubprocessError

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import find_executable, run_program
from lidloop.sandbox.overlays import OverlayMounts
from lidloop.sandbox.policy import Mount, SandboxPolicy, is_within

SHARED_MEMORY_BYTES = 2 << 30
NS_GET_USERNS = 0xB701
IP_FREEBIND = 15
ISOLATION_OPTIONS = (
    "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--new-session",
)  # fmt: skip

_supported_options: set[str] = set()
_overlay_support_by_device: dict[int, bool] = {}


async def supports_option(option: str) -> bool:
    if not _supported_options:
        _supported_options.update((await run_program("bwrap", "--help")).stdout.decode().split())
    return option in _supported_options


async def can_overlay(directory: Path) -> bool:
    """Return whether the kernel and the file system of `directory` support an overlay mount."""
    device = directory.stat().st_dev
    if device not in _overlay_support_by_device:
        lower, upper = directory / "trial/lower", directory / "trial/upper"
        for layer in (lower, upper):
            layer.mkdir(parents=True, exist_ok=True)
        overlays = OverlayMounts(await supports_option("--overlay"), directory / "trial/layers")
        mounts = ["--ro-bind", "/", "/", *overlays.add_mount(Mount(upper, lower, True, (lower,)))]
        result = await run_program(
            *overlays.build_launcher(), *ISOLATION_OPTIONS, *mounts, "true", accepted_exit_codes=range(256)
        )
        _overlay_support_by_device[device] = result.exit_code == 0
    return _overlay_support_by_device[device]


async def build_command_line(policy: SandboxPolicy, state_directory: Path) -> list[str]:
    """Build the bubblewrap command. The program appended to it is PID 1, which commands cannot signal."""
    overlays = OverlayMounts(await supports_option("--overlay"), state_directory / "layers")
    arguments = [*ISOLATION_OPTIONS, "--as-pid-1", "--proc", "/proc", "--dev", "/dev"]
    if await supports_option("--disable-userns"):  # added in 0.8, together with --size
        arguments += ["--disable-userns", "--size", str(SHARED_MEMORY_BYTES)]
    arguments += ["--tmpfs", "/dev/shm"]

    policy = replace(policy, mounts=[mount for mount in policy.mounts if _prepare_mount_point(mount, policy)])
    masked_paths = policy.find_masked_paths(_list_unix_sockets())
    operations = [(mount.target, _get_mount_arguments(mount, overlays)) for mount in policy.mounts]
    operations += [
        (path, _get_mask_arguments(path))
        for path in masked_paths
        if _prepare_mount_point(Mount(path, path), policy)
    ]
    operations += [
        (path, ["--perms", "0000", "--dir", str(path)]) for path in _list_inaccessible_directories(policy)
    ]
    for _, mount_arguments in sorted(operations, key=lambda operation: len(operation[0].parts)):
        arguments += mount_arguments
    return [
        *overlays.build_launcher(),
        *arguments,
        "--remount-ro",
        "/dev",
        "--remount-ro",
        "/",
        "--chdir",
        "/",
    ]


def install_unreadable_shell(directory: Path) -> Path:
    """Install an execute-only copy of bash. No command can trace such a process or open its descriptors."""
    bash, shell = Path(find_executable("bash")), directory / "runner"
    # If the file had another group, the kernel would also deny the broker access to the process.
    expected = bash.stat().st_mtime, os.getgid()
    if not shell.exists() or (shell.stat().st_mtime, shell.stat().st_gid) != expected:
        temporary_file = directory / f"runner-{os.urandom(4).hex()}"
        shutil.copy2(bash, temporary_file)
        os.chown(temporary_file, -1, os.getgid())
        temporary_file.chmod(0o111)
        temporary_file.replace(shell)
    return shell


async def listen_in_namespace(pid: int, ports: list[int]) -> list[socket.socket]:
    """Return sockets that listen on loopback in the network namespace of `pid`. Ports in use are skipped.

    The broker owns the sockets, so no relay process runs in the sandbox. Only a single-threaded process can
    enter a user namespace, so a child creates them and passes their descriptors back.
    """
    setns = ctypes.CDLL(None).setns
    parent_socket, child_socket = socket.socketpair()

    def send_listeners() -> None:
        network_namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        if setns(fcntl.ioctl(network_namespace, NS_GET_USERNS), 0) or setns(network_namespace, 0):
            raise OSError
        listeners = []
        for port in ports:
            with suppress(OSError):
                listeners.append(_create_listener(port))
        socket.send_fds(child_socket, [b"."], [listener.fileno() for listener in listeners])

    with parent_socket, child_socket:
        try:
            child = await asyncio.create_subprocess_exec(
                find_executable("true"), preexec_fn=send_listeners, env={}
            )
        except SubprocessError as error:
            raise LidloopError(
                f"Cannot enter the network namespace of the sandbox (process {pid}).",
                code=ErrorCode.SANDBOX_UNAVAILABLE,
                remedy="Run `lidloop doctor`.",
            ) from error
        await child.wait()
        descriptors = socket.recv_fds(parent_socket, 1, len(ports))[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return [socket.socket(fileno=descriptor) for descriptor in descriptors]


def _create_listener(port: int) -> socket.socket:
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, 1)  # bubblewrap may not have configured loopback yet
    listener.bind(("127.0.0.1", port))
    listener.listen()
    return listener


def _get_mount_arguments(mount: Mount, overlays: OverlayMounts) -> list[str]:
    source, target = str(mount.source), str(mount.target)
    if mount.lower_directories:
        return overlays.add_mount(mount)
    if mount.writable:
        return ["--bind", source, target]
    if mount.source.parent == Path("/") and mount.source.is_symlink():
        return ["--symlink", str(mount.source.readlink()), target]
    return ["--ro-bind-try", source, target]


def _get_mask_arguments(path: Path) -> list[str]:
    return ["--tmpfs", str(path)] if path.is_dir() else ["--ro-bind", "/dev/null", str(path)]


def _prepare_mount_point(mount: Mount, policy: SandboxPolicy) -> bool:
    """Remove a symlink or file on the path to `mount.target`. Return False to skip an optional mount instead.

    Bubblewrap creates mount points while it still sees the host's root, so it would follow a symlink that a
    session created. Nothing runs in the sandbox at this point, so the check cannot race.
    """
    parent_mount = policy.find_enclosing_mount(mount.target.parent)
    if parent_mount is None or not parent_mount.writable:
        return True
    path = parent_mount.source
    for part in mount.target.relative_to(parent_mount.target).parts:
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            path.chmod(0o700)
        path /= part
        if not os.path.lexists(path) or stat.S_ISCHR(path.lstat().st_mode):  # missing, or an overlay whiteout
            return True
        if path.is_symlink() or not path.is_dir():
            if not mount.optional:
                path.unlink()
            return not mount.optional
    return True


def _list_inaccessible_directories(policy: SandboxPolicy) -> list[Path]:
    """List the unmounted directories in / that the user cannot enter, such as /root.

    Tests use them to provoke EACCES, so the sandbox has an empty directory with mode 0 for each.
    """
    return [
        path
        for path in Path("/").iterdir()
        if not os.access(path, os.X_OK)
        and path.is_dir(follow_symlinks=False)
        and not any(is_within(mount.target, path) or is_within(path, mount.target) for mount in policy.mounts)
    ]


def _list_unix_sockets() -> list[Path]:
    """List the host's bound Unix sockets. They are masked, because a read-only mount allows connect()."""
    rows = (row.split(None, 7) for row in Path("/proc/net/unix").read_bytes().splitlines())
    bound_paths = {os.fsdecode(row[7]) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
    return list(map(Path, bound_paths))
