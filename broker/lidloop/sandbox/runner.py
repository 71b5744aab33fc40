"""The resident process of a sandbox: a bash loop that starts and kills commands for the broker.

It reads one request per line from a socket that no command inherits or can reopen. The script must run on
bash 3.2, which macOS ships.
"""

import asyncio
import json
import socket
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Self

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths
from lidloop.host.subprocesses import find_executable
from lidloop.sandbox import bubblewrap, processes, seatbelt
from lidloop.sandbox.filesystem import SandboxFilesystem
from lidloop.sandbox.policy import INTERNAL_MOUNT_ROOT, Mount, SandboxPolicy
from lidloop.sandbox.proxy import NetworkProxy

PROXY_PORT = 47311
EXIT_TIMEOUT_SECONDS = 5
# If memory runs out between two resource checks, the OOM killer selects a sandboxed process first.
OOM_PRIORITY_SCRIPT = 'echo 1000 > /proc/self/oom_score_adj; exec "$@"'

# A request is "run MARKER STATUS_PIPE STDOUT_PIPE STDERR_PIPE COMMAND" or "kill PROCESS_GROUP_ID".
RUNNER_SCRIPT = rf"""
_shell=$1 _pipes=$2 _directory=$3
export SHELL=${{SHELL:-$_shell}}  # otherwise each bash reads the password database
[ $$ = 1 ] && ulimit -u {4 * processes.MAX_PROCESSES}
ulimit -c 0
exec 2>/dev/null
echo ready >&0
set -m
while read -r _verb _id _status _stdout _stderr _command; do
  if [ "$_verb" = kill ]; then kill -9 -- "-$_id"; continue; fi
  {{
    trap : HUP INT TERM
    echo "${{BASHPID:-$(exec /bin/sh -c 'echo $PPID')}}" >&3
    printf -v _command %b "$_command"
    cd "$_directory" || {{ /bin/mkdir -p "$_directory"; /bin/chmod u+rwx "$_directory"; }} 3>&-
    cd "$_directory" 2>&4 &&
      {processes.MARKER_VARIABLE}=$_id "$_shell" -c "$_command" bash >&5 2>&4 3>&- 4>&- 5>&-
    echo $? >&3
  }} </dev/null 3>"$_pipes/$_status" 4>"$_pipes/$_stderr" 5>"$_pipes/$_stdout" &
  jobs >/dev/null  # bash keeps each finished job until it is listed, which slows the loop
done
for _job in $(jobs -p); do kill -9 -- "-$_job"; done
"""


class Runner:
    """The broker's handle on a runner process.

    The process exits when its socket closes, even if the broker is killed. On Linux, that also kills every
    process in its PID namespace.
    """

    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.process = process
        self.namespace_pid: int | None = None  # the host's id for PID 1 of the namespace, if there is one
        self.filesystem: SandboxFilesystem | None = None  # None until the runner is ready
        self._reader = reader
        self._writer = writer

    async def wait_until_ready(self) -> Self:
        if not await self._reader.readline():
            self._writer.close()
            stderr = (await self.process.communicate())[1].decode(errors="replace").strip()
            raise LidloopError(
                f"The sandbox did not start: {stderr[-500:]}", code=ErrorCode.SANDBOX_UNAVAILABLE
            )
        self.filesystem = SandboxFilesystem(f"/proc/{self.namespace_pid}/root" if self.namespace_pid else "/")
        return self

    def start_command(
        self, marker: str, status_pipe: str, stdout_pipe: str, stderr_pipe: str, script: bytes
    ) -> None:
        escaped_script = script.decode("latin-1").encode("unicode_escape").replace(b" ", rb"\x20")
        self._writer.write(
            f"run {marker} {status_pipe} {stdout_pipe} {stderr_pipe} ".encode() + escaped_script + b"\n"
        )

    def kill_process_group(self, process_group_id: int) -> None:
        self._writer.write(f"kill {process_group_id}\n".encode())

    async def close(self) -> None:
        self._writer.transport.abort()
        if self.filesystem:
            self.filesystem.close()
        try:
            async with asyncio.timeout(EXIT_TIMEOUT_SECONDS):
                await self.process.wait()
        except TimeoutError:
            with suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()


async def start_in_bubblewrap(
    policy: SandboxPolicy,
    state_directory: Path,
    pipe_directory: Path,
    variables: dict[str, str],
    proxy: NetworkProxy,
) -> Runner:
    proxy_port = next(port for port in range(PROXY_PORT, 65536) if port not in policy.host_ports)
    variables = variables | proxy.build_variables(proxy_port)
    shell = Mount(
        bubblewrap.install_unreadable_shell(paths.get_data_directory()), INTERNAL_MOUNT_ROOT / "runner"
    )
    arguments = await bubblewrap.build_command_line(
        replace(policy, mounts=[*policy.mounts, shell]), state_directory
    )
    parent_socket, child_socket = socket.socketpair()
    info_reader, info_writer = await asyncio.open_unix_connection(sock=parent_socket)
    with child_socket, closing(info_writer):
        info_descriptor = child_socket.fileno()
        arguments += [
            "--info-fd",
            str(info_descriptor),
            "/bin/sh",
            "-c",
            OOM_PRIORITY_SCRIPT,
            "sh",
            str(shell.target),
        ]
        runner = await _spawn_runner(
            arguments, policy.working_directory, pipe_directory, variables, info_descriptor
        )
        child_socket.close()
        try:
            # The namespaces exist immediately, so start the proxy while bubblewrap is still mounting.
            try:
                runner.namespace_pid = pid = json.loads(await info_reader.readuntil(b"}"))["child-pid"]
                proxy_listener, *relay_listeners = await bubblewrap.listen_in_namespace(
                    pid, [proxy_port, *policy.host_ports]
                )
                await proxy.start_server(proxy_listener)
                await proxy.start_relays(relay_listeners)
            finally:
                await runner.wait_until_ready()  # if this fails, its error is the cause of any error above
        except BaseException:
            await runner.close()
            raise
    return runner


async def start_in_seatbelt(
    policy: SandboxPolicy, pipe_directory: Path, variables: dict[str, str], proxy: NetworkProxy
) -> Runner:
    listener = socket.create_server(("127.0.0.1", 0))
    proxy_port = listener.getsockname()[1]
    await proxy.start_server(listener)
    arguments = [
        *await seatbelt.build_command_line(policy, pipe_directory, proxy_port),
        find_executable("bash"),
    ]
    variables = variables | proxy.build_variables(proxy_port)
    runner = await _spawn_runner(arguments, policy.working_directory, pipe_directory, variables)
    return await runner.wait_until_ready()


async def start_unconfined(policy: SandboxPolicy, pipe_directory: Path, variables: dict[str, str]) -> Runner:
    runner = await _spawn_runner(
        [find_executable("bash")], policy.working_directory, pipe_directory, variables
    )
    return await runner.wait_until_ready()


async def _spawn_runner(
    shell_command: list[str],
    working_directory: Path,
    pipe_directory: Path,
    variables: dict[str, str],
    *inherited_descriptors: int,
) -> Runner:
    parent_socket, child_socket = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=parent_socket)
    try:
        with child_socket:
            process = await asyncio.create_subprocess_exec(
                *shell_command, "--norc", "-c", RUNNER_SCRIPT,
                "runner", find_executable("bash"), pipe_directory, working_directory,
                stdin=child_socket.fileno(), stdout=DEVNULL, stderr=PIPE, cwd="/", env=variables,
                pass_fds=inherited_descriptors, start_new_session=True,
            )  # fmt: skip
    except BaseException:
        writer.close()
        raise
    return Runner(process, reader, writer)
