"""The state and the result of one command in a sandbox."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from lidloop.sandbox.pipes import NamedPipe, OutputBuffer, TextOutputBuffer

# Why a command was killed. The prompt `workspace.stopped_<cause>` explains each to the model.
type StopCause = Literal["timeout", "memory", "processes", "output", "disk", "stopped", "closed"]

KILLED_EXIT_CODE = 137
MAX_STATUS_BYTES = 40


@dataclass(frozen=True)
class CommandResult:
    """The result of a command, with standard output and standard error merged into text."""

    exit_code: int | None  # None if `stop_cause` is set
    output: str
    output_file: str | None = None  # the path of the full output, if `output` is truncated
    stop_cause: StopCause | None = None
    notes: list[str] = field(default_factory=list)  # messages for the model


@dataclass(frozen=True)
class CapturedOutput:
    """The result of a command, with its standard output as unmodified bytes."""

    exit_code: int | None
    stdout: bytes
    stderr: str
    stop_cause: StopCause | None = None


class BackgroundJob(Protocol):
    """A command that runs in the background and writes its output to `output_file`."""

    output_file: str

    async def wait(self) -> CommandResult: ...

    async def stop(self) -> None: ...


class Command:
    """Collects a running command's output and status.

    The runner writes the process group id and then the exit code to `status_pipe`. The command does not
    inherit that pipe, so it cannot forge either.
    """

    def __init__(
        self,
        pipe_directory: Path,
        text_output: TextOutputBuffer,
        raw_stdout: OutputBuffer | None,
        output_file: str,
        kill: Callable[[Command], None],
        on_end: Callable[[], None],
    ) -> None:
        self.output_file = output_file
        self.text_output = text_output
        self.is_captured = raw_stdout is not None
        self.notes: list[str] = []
        self.process_group_id: int | None = None
        self.exit_code: int | None = None
        self.stop_cause: StopCause | None = None
        self.ended = asyncio.Event()
        self._buffers: list[OutputBuffer] = [raw_stdout, text_output] if raw_stdout else [text_output]
        self._kill = kill
        self._on_end = on_end
        self._status_bytes = b""
        self.status_pipe = NamedPipe(
            pipe_directory, self._handle_status_data, lambda: self.finish(KILLED_EXIT_CODE)
        )
        self.output_pipes = [
            self._create_output_pipe(pipe_directory, index) for index in range(len(self._buffers))
        ]

    async def wait(self) -> CommandResult:
        await self.ended.wait()
        output_file = self.output_file if self.text_output.is_truncated else None
        return CommandResult(
            self.exit_code, self.text_output.get_text(), output_file, self.stop_cause, self.notes
        )

    async def stop(self) -> None:
        self.request_stop("stopped")
        await self.ended.wait()

    def request_stop(self, cause: StopCause) -> None:
        if not self.ended.is_set() and not self.stop_cause:
            self.stop_cause = cause
            self._kill(self)

    def finish(self, exit_code: int) -> None:
        """Record the result. Later output, from a child process that keeps the pipes open, is discarded."""
        if self.ended.is_set():
            return
        self.ended.set()
        for pipe, buffer in zip(self.output_pipes, self._buffers, strict=True):
            pipe.read()
            buffer.close()
            if buffer.has_overflowed:
                self.stop_cause = self.stop_cause or "output"
        self.exit_code = None if self.stop_cause else exit_code
        self.status_pipe.close()
        self._on_end()

    def _create_output_pipe(self, pipe_directory: Path, index: int) -> NamedPipe:
        def handle_data(data: bytes) -> None:
            buffer = self._buffers[index]
            try:
                buffer.append(data)
            except OSError:
                buffer.close()
                self.request_stop("disk")
            if buffer.has_overflowed:
                self.request_stop("output")
                self.output_pipes[index].close()

        return NamedPipe(pipe_directory, handle_data, lambda: None)

    def _handle_status_data(self, data: bytes) -> None:
        self._status_bytes += data
        numbers = self._status_bytes.split(b"\n")[:-1]
        if len(self._status_bytes) > MAX_STATUS_BYTES or not all(number.isdigit() for number in numbers):
            self.finish(KILLED_EXIT_CODE)
        elif len(numbers) > 1:
            self.finish(int(numbers[1]))
        elif numbers:
            self.process_group_id = int(numbers[0])
            if self.stop_cause:
                self._kill(self)
