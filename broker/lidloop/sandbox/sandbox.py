"""A long-lived sandbox that runs commands concurrently, limits their resources, and kills them on close."""

import asyncio
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path

import psutil

from lidloop.sandbox import bubblewrap, processes
from lidloop.sandbox.command import KILLED_EXIT_CODE, CapturedOutput, Command, CommandResult, StopCause
from lidloop.sandbox.filesystem import SandboxFilesystem
from lidloop.sandbox.pipes import NamedPipe, OutputBuffer, TextOutputBuffer
from lidloop.sandbox.policy import INTERNAL_MOUNT_ROOT, Mount, SandboxPolicy
from lidloop.sandbox.proxy import NetworkProxy
from lidloop.sandbox.runner import Runner, start_in_bubblewrap, start_in_seatbelt, start_unconfined
from lidloop.utils.tasks import BackgroundTasks
from lidloop_resources import render_prompt

MAX_INLINE_COMMAND_BYTES = 8000  # bash reads a socket byte by byte, so a longer command is passed as a file
MAX_STDERR_BYTES = 10_000
KILL_TIMEOUT_SECONDS = 5  # if a killed command has not exited by then, the whole sandbox is closed
MAX_LINGERING_PIPES = 64
MIN_MONITOR_INTERVAL_SECONDS = 0.25
MAX_MONITOR_INTERVAL_SECONDS = 2


def supports_bind_mounts(confined: bool) -> bool:
    """Return whether a sandbox can expose a directory at a different path."""
    return confined and sys.platform == "linux"


class Sandbox:
    """Runs commands under a policy. It starts on first use, and again on the first use after `close`.

    `state_directory` holds its pipes and saved output. Unless `confined` is true, commands are not isolated.
    """

    def __init__(
        self,
        state_directory: Path,
        build_policy: Callable[[], SandboxPolicy],
        variables: dict[str, str],
        proxy: NetworkProxy,
        confined: bool,
    ) -> None:
        self.proxy = proxy
        self.generation = 0  # incremented each time the runner exits
        self._state_directory = state_directory
        self._build_policy = build_policy
        self._variables = variables
        self._is_confined = confined
        self._io_directory = state_directory / "io"
        self._pipe_directory = self._io_directory / "pipes"
        self._output_directory = self._io_directory / "output"
        # The read-only path of `_io_directory` inside the sandbox.
        self.io_mount_path = (
            INTERNAL_MOUNT_ROOT / "io" if supports_bind_mounts(confined) else self._io_directory
        )
        self._marker_prefix = sha256(bytes(state_directory)).hexdigest()[:12] + "-"
        self._runner: Runner | None = None
        self._lock = asyncio.Lock()
        self._running_commands: dict[str, Command] = {}  # by marker
        self._lingering_pipes: list[NamedPipe] = []  # held open by the children of finished commands
        self._started_command_count = 0
        self._tasks = BackgroundTasks()
        self._is_monitoring = False
        proxy.on_denial = self._record_network_denial

    def get_policy(self) -> SandboxPolicy:
        policy = self._build_policy()
        return replace(policy, mounts=[*policy.mounts, Mount(self._io_directory, self.io_mount_path)])

    async def get_filesystem(self) -> SandboxFilesystem:
        """Return direct access to the files. Do not keep it across an `await`: it closes with the sandbox."""
        filesystem = (await self._get_runner()).filesystem
        assert filesystem
        return filesystem

    async def run(self, command: str, timeout: float, max_output_bytes: int) -> CommandResult:
        return await _wait_with_timeout(await self.start(command, max_output_bytes), timeout)

    async def capture(self, command: str, timeout: float, max_output_bytes: int) -> CapturedOutput:
        """Run one of the broker's own commands for its exact standard output, up to `max_output_bytes`."""
        stdout = OutputBuffer(max_output_bytes, max_output_bytes)
        result = await _wait_with_timeout(await self.start(command, MAX_STDERR_BYTES, stdout), timeout)
        return CapturedOutput(result.exit_code, bytes(stdout.head), result.output, result.stop_cause)

    async def start(
        self, text: str, max_output_bytes: int, raw_stdout: OutputBuffer | None = None
    ) -> Command:
        """Start the command `text`. With `raw_stdout`, the result's `output` is only standard error."""
        runner = await self._get_runner()
        command_id = os.urandom(4).hex()
        marker = self._marker_prefix + command_id
        script, script_file = self._prepare_script(text)
        command = Command(
            self._pipe_directory,
            TextOutputBuffer(max_output_bytes, self._output_directory / command_id),
            raw_stdout,
            f"{self.io_mount_path}/output/{command_id}",
            partial(self._kill_command, marker),
            partial(self._handle_command_end, marker, script_file),
        )
        self._running_commands[marker] = command
        self._started_command_count += 1
        if runner is not self._runner:  # the sandbox was closed while it was starting
            command.stop_cause = "closed"
            command.finish(KILLED_EXIT_CODE)
            return command
        stdout_pipe, stderr_pipe = command.output_pipes[0], command.output_pipes[-1]
        runner.start_command(marker, command.status_pipe.name, stdout_pipe.name, stderr_pipe.name, script)
        if not self._is_monitoring:
            self._is_monitoring = True
            self._tasks.start(self._monitor_resources())
        return command

    async def close(self) -> None:
        """Kill every process that was started in the sandbox, and wait until all have exited."""
        await asyncio.shield(self._close("closed"))

    def _prepare_script(self, text: str) -> tuple[bytes, Path | None]:
        """Return the script for the runner, and the file that holds `text` if it is too long to send."""
        script = text.encode(errors="replace")
        if b"\0" in script:
            return f"echo '{render_prompt('workspace.null_byte')}'; exit 2".encode(), None
        if len(script) <= MAX_INLINE_COMMAND_BYTES:
            return script, None
        script_file = self._pipe_directory / os.urandom(12).hex()
        script_file.write_bytes(script)
        quoted_path = bytes(self.io_mount_path / "pipes" / script_file.name).replace(b"'", rb"'\''")
        return b"eval \"$(<'%b')\"" % quoted_path, script_file

    async def _close(self, cause: StopCause, expected_runner: Runner | None = None) -> None:
        """Close the current runner, unless `expected_runner` is given and has already been replaced."""
        async with self._lock:
            runner = self._runner
            if runner is None or expected_runner not in (None, runner):
                return
            self._runner, self._is_monitoring = None, False
            self.generation += 1
            self._tasks.cancel()
            for command in self._running_commands.values():
                command.stop_cause = command.stop_cause or cause
            self.proxy.close()
            await runner.close()
            if not runner.namespace_pid:
                await self._kill_marked_processes()
            for command in list(self._running_commands.values()):
                command.finish(KILLED_EXIT_CODE)
            while self._lingering_pipes:
                self._lingering_pipes.pop().close()

    async def _get_runner(self) -> Runner:
        if self._runner and not self._lock.locked() and not self.proxy.has_pending_ports:
            return self._runner
        # Shielded, because killing bubblewrap during its setup leaves a child that never exits.
        return await asyncio.shield(self._prepare_runner())

    async def _prepare_runner(self) -> Runner:
        async with self._lock:
            runner = self._runner = self._runner or await self._start_runner()
            if runner.namespace_pid and (ports := self.proxy.take_granted_ports()):
                await self.proxy.start_relays(
                    await bubblewrap.listen_in_namespace(runner.namespace_pid, ports)
                )
            return runner

    async def _start_runner(self) -> Runner:
        self._output_directory.mkdir(parents=True, exist_ok=True)
        self._pipe_directory.mkdir(0o300, exist_ok=True)
        policy, pipe_directory, variables = self.get_policy(), self.io_mount_path / "pipes", self._variables
        try:
            if supports_bind_mounts(self._is_confined):
                runner = await start_in_bubblewrap(
                    policy, self._state_directory, pipe_directory, variables, self.proxy
                )
            else:
                await self._kill_marked_processes()  # left by a broker that was killed
                if self._is_confined:
                    runner = await start_in_seatbelt(policy, pipe_directory, variables, self.proxy)
                else:
                    runner = await start_unconfined(policy, pipe_directory, variables)
        except BaseException:
            self.proxy.close()
            raise
        self._tasks.start(self._wait_for_runner_exit(runner))
        return runner

    async def _wait_for_runner_exit(self, runner: Runner) -> None:
        # The runner exits by itself only when bash cannot fork.
        await runner.process.wait()
        await self._close("processes", runner)

    async def _list_processes(self) -> list[psutil.Process]:
        if self._runner and self._runner.namespace_pid:
            return await asyncio.to_thread(processes.find_descendants, self._runner.namespace_pid)
        return await asyncio.to_thread(processes.find_marked_processes, self._marker_prefix)

    async def _kill_marked_processes(self) -> None:
        while remaining := await asyncio.to_thread(processes.find_marked_processes, self._marker_prefix):
            processes.kill_processes(remaining)

    async def _monitor_resources(self) -> None:
        """Enforce the resource limits while any process runs. The interval grows while no command starts."""
        monitor = processes.ResourceMonitor(self._state_directory)
        interval, command_count = MIN_MONITOR_INTERVAL_SECONDS, self._started_command_count
        while True:
            await asyncio.sleep(interval)
            interval = min(interval * 1.2, MAX_MONITOR_INTERVAL_SECONDS)
            if command_count != self._started_command_count:
                interval, command_count = MIN_MONITOR_INTERVAL_SECONDS, self._started_command_count
            running = await self._list_processes()
            if not running and not self._running_commands and command_count == self._started_command_count:
                self._is_monitoring = False
                return None
            match await asyncio.to_thread(monitor.find_exceeded_limit, running):
                case ("disk", _) if self._is_running_only_captured_commands():
                    pass  # the broker's own git must be able to use the remaining space to save the work
                case (cause, None):
                    return await self._close(cause)
                case (cause, psutil.Process() as process):
                    if command := self._running_commands.get(processes.get_marker(process)):
                        command.request_stop(cause)
                    processes.kill_processes([process])

    def _is_running_only_captured_commands(self) -> bool:
        commands = self._running_commands.values()
        return bool(commands) and all(command.is_captured for command in commands)

    def _kill_command(self, marker: str, command: Command) -> None:
        if self._runner:
            self._tasks.start(self._kill_process_tree(self._runner, command, marker))

    async def _kill_process_tree(self, runner: Runner, command: Command, marker: str) -> None:
        """Kill the command's process group, and the descendants that have left that group."""
        if command.process_group_id:
            running = await self._list_processes()
            processes.kill_processes(
                [process for process in running if processes.get_marker(process) == marker]
            )
            runner.kill_process_group(command.process_group_id)
        try:
            async with asyncio.timeout(KILL_TIMEOUT_SECONDS):
                await command.ended.wait()
        except TimeoutError:
            await self._close("closed", runner)

    def _handle_command_end(self, marker: str, script_file: Path | None) -> None:
        command = self._running_commands[marker]
        if command.exit_code and supports_bind_mounts(self._is_confined):
            self.proxy.request_refused_ports(command.text_output.get_text())
        del self._running_commands[marker]
        if not self._running_commands:
            self.proxy.clear_temporary_grants()
        self._lingering_pipes = [
            pipe for pipe in (*self._lingering_pipes, *command.output_pipes) if pipe.is_open
        ]
        while len(self._lingering_pipes) > MAX_LINGERING_PIPES:
            self._lingering_pipes.pop(0).close()
        if script_file:
            script_file.unlink(missing_ok=True)

    def _record_network_denial(self, message: str) -> None:
        for command in self._running_commands.values():
            if message not in command.notes:
                command.notes.append(message)


async def _wait_with_timeout(command: Command, timeout: float) -> CommandResult:
    timer = asyncio.get_running_loop().call_later(timeout, command.request_stop, "timeout")
    try:
        return await command.wait()
    except asyncio.CancelledError:
        await command.stop()
        raise
    finally:
        timer.cancel()
