"""Verifies that the sandbox works on this host by running a command in it."""

import re
import socket
import sys
import tempfile
from pathlib import Path
from shlex import quote

from lidloop.contract.types import deny_all
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import delete_tree, find_executable, run_program
from lidloop.sandbox import toolchains
from lidloop.sandbox.policy import Mount, SandboxPolicy
from lidloop.sandbox.proxy import NetworkProxy
from lidloop.sandbox.sandbox import Sandbox

MIN_GIT_VERSION = (2, 38)
PROBE_TIMEOUT_SECONDS = 30
APPARMOR_SYSCTL_FILE = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
APPARMOR_REMEDY = """\
AppArmor prevents bubblewrap from creating namespaces, as on Ubuntu 24.04 and later. To allow it, run once:
  echo 'abi <abi/4.0>, profile lidloop-bwrap {bwrap} flags=(unconfined) {{ userns, }}' \
| sudo tee /etc/apparmor.d/lidloop-bwrap
  sudo apparmor_parser -r /etc/apparmor.d/lidloop-bwrap"""
NAMESPACE_REMEDY = (
    "The sandbox needs unprivileged user namespaces. Check that `sysctl user.max_user_namespaces` is "
    "above 0. A container must be started with user namespaces allowed."
)
MACOS_REMEDY = "The sandbox cannot start inside another sandbox. Start Lidloop from a terminal or Finder."

_has_passed = False


async def check_sandbox() -> None:
    """Raise `LidloopError` unless a sandboxed command runs and can neither read nor connect to the host."""
    global _has_passed
    if _has_passed:
        return
    await _check_git_version()
    find_executable("bwrap" if sys.platform == "linux" else "sandbox-exec")
    directory = Path(tempfile.mkdtemp(prefix="lidloop-probe-")).resolve()
    try:
        await _verify_isolation(directory)
    except LidloopError as error:
        message = f"{error.message.rstrip().removesuffix('.')}."
        raise LidloopError(message, code=ErrorCode.SANDBOX_UNAVAILABLE, remedy=get_remedy()) from error
    finally:
        await delete_tree(directory)
    _has_passed = True


def get_remedy() -> str:
    if sys.platform == "darwin":
        return MACOS_REMEDY
    if APPARMOR_SYSCTL_FILE.exists() and APPARMOR_SYSCTL_FILE.read_text().strip() == "1":
        return APPARMOR_REMEDY.format(bwrap=Path(find_executable("bwrap")).resolve())
    return NAMESPACE_REMEDY


async def _check_git_version() -> None:
    version = re.findall(r"\d+", (await run_program("git", "--version")).stdout.decode())[:2]
    if tuple(map(int, version)) < MIN_GIT_VERSION:
        required = ".".join(map(str, MIN_GIT_VERSION))
        raise LidloopError(
            f"Lidloop needs git {required} or later, and {find_executable('git')} is {'.'.join(version)}.",
            code=ErrorCode.MISSING_PROGRAM,
            remedy="Upgrade git.",
        )


async def _verify_isolation(directory: Path) -> None:
    working_directory, host_file = directory / "work", directory / "host-file"
    working_directory.mkdir()
    host_file.write_text("host content")
    mounts = [Mount(path, path) for path in toolchains.get_system_directories()]
    mounts.append(Mount(working_directory, working_directory, writable=True))
    policy = SandboxPolicy(working_directory, mounts, [directory])
    sandbox = Sandbox(directory, lambda: policy, {"PATH": "/usr/bin:/bin"}, NetworkProxy([], deny_all), True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = f"""
            echo content > created || echo 'a command cannot write in its working directory.'
            [ -z "$(cat {quote(str(host_file))})" ] || echo 'a command can read host files.'
            : <>/dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo 'a command can connect to the host.'
            exit 0
        """
        try:
            output = await sandbox.capture(script, PROBE_TIMEOUT_SECONDS, 1000)
        finally:
            await sandbox.close()
    if output.exit_code != 0 or output.stdout or not (working_directory / "created").exists():
        cause = output.stdout.decode().strip() or output.stderr
        raise LidloopError(f"The sandbox does not work: {cause}", code=ErrorCode.SANDBOX_UNAVAILABLE)
