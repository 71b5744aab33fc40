"""The macOS backend: translates a `SandboxPolicy` into a Seatbelt profile.

Seatbelt has no mounts, so each mount's target must equal its source. The last matching rule takes effect.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from lidloop.host.subprocesses import find_executable, run_program
from lidloop.sandbox.policy import SandboxPolicy

# The allowed Mach services exclude the keychain, the DNS resolver and every service that starts programs.
PREAMBLE = """\
(version 1)
(deny default)
(allow process-fork process-exec sysctl-read ipc-posix-sem ipc-posix-shm pseudo-tty file-read-metadata)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo" "com.apple.system.logger"
  "com.apple.system.notification_center" "com.apple.bsd.dirhelper" "com.apple.trustd.agent"))
(allow file-read* (literal "/" "/dev/random" "/dev/urandom"))
(allow file-read* file-write-data file-ioctl
  (literal "/dev/null" "/dev/zero" "/dev/ptmx") (subpath "/dev/fd"))
(allow system-socket (socket-domain AF_UNIX))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
"""


async def build_command_line(policy: SandboxPolicy, pipe_directory: Path, proxy_port: int) -> list[str]:
    netstat = await run_program("netstat", "-an", "-p", "tcp", environment={"PATH": "/usr/sbin"})
    listening_ports = {int(port) for port in re.findall(r"\.(\d+)\s+\S+\s+LISTEN", netstat.stdout.decode())}
    profile = build_profile(policy, pipe_directory, listening_ports - {proxy_port})
    return [find_executable("sandbox-exec"), "-p", profile]


def build_profile(policy: SandboxPolicy, pipe_directory: Path, listening_ports: Iterable[int]) -> str:
    """Build the profile. Loopback is shared with the host, so each of `listening_ports` gets a deny rule."""
    path_rules = [
        (path, f"(deny file-read* file-write* {_format_subpath(path)})") for path in policy.hidden_paths
    ]
    for mount in policy.mounts:
        subpath = _format_subpath(mount.source)
        path_rules.append((mount.source, f"(allow file-read* {subpath})"))
        if mount.writable:
            path_rules.append((mount.source, f"(allow file-write* network-bind network-outbound {subpath})"))
    rules = [rule for _, rule in sorted(path_rules, key=lambda path_rule: len(path_rule[0].parts))]
    rules.append(f"(allow file-write-data {_format_subpath(pipe_directory)})")
    denied_ports = sorted(set(listening_ports) - set(policy.host_ports))
    rules += [f'(deny network-outbound (remote ip "localhost:{port}"))' for port in denied_ports]
    return PREAMBLE + "\n".join(rules)


def _format_subpath(path: Path) -> str:
    return f"(subpath {json.dumps(str(path), ensure_ascii=False)})"
