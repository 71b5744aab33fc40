"""Installs the real Claude Code and Codex, and runs them in private namespaces.

They use the network and discover other instances. So they, the broker and the mock API run with only
loopback, an empty home, a new /run and /tmp, and no other process. This needs Linux and bubblewrap.
"""

import compileall
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
DOWNLOAD_DIRECTORY = REPOSITORY_ROOT / "build/agents"
UV_PATH = REPOSITORY_ROOT / "build/uv/bin/uv"  # ./test installs it; the virtual environment has no pip
SCRATCH_DIRECTORY = Path("/scratch")  # on a real disk, so that durable writes have their real cost

# The vendor's own package for each program, and the program's path in it.
PACKAGES = {
    "claude": ("claude-agent-sdk==0.2.205", "claude_agent_sdk/_bundled/claude"),
    "codex": ("openai-codex-cli-bin==0.173.0", "codex_cli_bin/bin/codex"),
}
OFFLINE_ENVIRONMENT = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
}
MODEL = "claude-opus-5-5"


def get_program_path(name: str) -> str:
    package, path = PACKAGES[name]
    return str(DOWNLOAD_DIRECTORY / package / path)


def is_inside_namespaces() -> bool:
    return os.environ.get("IN_PRIVATE_NAMESPACES") == "1"


def run_in_namespaces(programs: list[str], arguments: list[str], extra_paths: Sequence[Path] = ()) -> int:
    """Install any missing `programs`, and run this Python with `arguments` in the namespaces.

    `extra_paths` are mounted read-only.
    """
    for name in programs:
        if not Path(get_program_path(name)).exists():
            package = PACKAGES[name][0]
            options = ["--python", sys.executable, "--no-deps", "--target", DOWNLOAD_DIRECTORY / package]
            subprocess.run([UV_PATH, "pip", "install", "--system-certs", *options, package], check=True)
    for source_directory in ("broker", "resources"):
        compileall.compile_dir(REPOSITORY_ROOT / source_directory, quiet=1)  # as an installation would
    system_paths = [
        "/usr",
        "/bin",
        "/sbin",
        "/lib",
        "/lib64",
        "/etc",
        sys.prefix,
        sys.base_prefix,
        REPOSITORY_ROOT,
        *extra_paths,
    ]
    environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "IN_PRIVATE_NAMESPACES": "1"}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also runs the cleanup
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch_directory:
        # A /proc that bubblewrap mounts has masked paths, which stops the sandbox from mounting its own.
        command = ["unshare", "--map-current-user", "--pid", "--kill-child", "--mount-proc"]
        command += ["bwrap", "--unshare-net", "--unshare-ipc", "--bind", "/proc", "/proc"]
        command += ["--dev", "/dev", "--tmpfs", "/run", "--tmpfs", "/tmp"]
        for path in map(Path, system_paths):
            command += (
                ["--symlink", path.readlink(), path]
                if _is_top_level_symlink(path)
                else ["--ro-bind-try", path, path]
            )
        command += ["--bind", scratch_directory, SCRATCH_DIRECTORY, "--chdir", REPOSITORY_ROOT]
        return subprocess.run([*command, sys.executable, *arguments], env=environment).returncode


def _is_top_level_symlink(path: Path) -> bool:
    return path.parent == Path("/") and path.is_symlink()
