"""The Bash and TaskStop tools: a session's foreground and background commands."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from lidloop.sandbox.command import BackgroundJob, CommandResult
from lidloop.tools.base import CallContext, ToolError, ToolParams, create_tool
from lidloop.tools.filesystem import validate_shell_text
from lidloop.tools.guard import Guard
from lidloop.utils.text import truncate_middle
from lidloop.workspace.diagnosis import find_missing_files
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

DEFAULT_TIMEOUT_MS = 120_000
MAX_TIMEOUT_MS = 24 * 3600 * 1000
MAX_BACKGROUND_COMMANDS = 16
MAX_EXIT_MESSAGE_OUTPUT_BYTES = 2_000


class BashParams(ToolParams):
    """Parameters of Bash. `timeout` is in milliseconds."""

    command: str
    timeout: float | None = None
    run_in_background: bool = False


class TaskStopParams(ToolParams):
    """Parameters of TaskStop."""

    task_id: str


class _BackgroundCommand(NamedTuple):
    command: str
    job: BackgroundJob
    exit_reporter: asyncio.Task[None]


class ShellTools:
    """Runs the commands of one session, and tracks those in the background.

    `on_background_exit` receives the message for the model when a background command exits by itself.
    `on_command_exit` receives every command with its exit code, which is None if it was killed.
    """

    def __init__(
        self,
        workspace: Workspace,
        guard: Guard,
        on_background_exit: Callable[[str], None],
        on_command_exit: Callable[[str, int | None], None],
    ) -> None:
        self._workspace = workspace
        self._guard = guard
        self._on_background_exit = on_background_exit
        self._on_command_exit = on_command_exit
        self._task_numbers = count(1)
        self._background_commands: dict[str, _BackgroundCommand] = {}
        self.tools = [
            create_tool("Bash", BashParams, self._run_bash),
            create_tool("TaskStop", TaskStopParams, self._run_task_stop, idempotent=True),
        ]

    @property
    def running_commands(self) -> list[str]:
        return [background.command for background in self._background_commands.values()]

    async def close(self) -> None:
        removed = [self._remove_command(task_id) for task_id in list(self._background_commands)]
        await asyncio.gather(*map(self._stop_command, removed))

    async def _run_bash(self, params: BashParams, context: CallContext) -> str:
        command = validate_shell_text(params.command)
        if params.run_in_background and len(self._background_commands) >= MAX_BACKGROUND_COMMANDS:
            raise ToolError(render_prompt("tools.too_many_commands", max_count=MAX_BACKGROUND_COMMANDS))
        self._guard.check_command(command)
        if params.run_in_background:
            return await self._start_command(command)
        requested_ms = params.timeout or 0
        timeout_ms = min(requested_ms, MAX_TIMEOUT_MS) if requested_ms > 0 else DEFAULT_TIMEOUT_MS
        max_output_bytes = max(context.max_result_bytes - 500, 200)
        result = await self._workspace.run_command(command, timeout_ms / 1000, max_output_bytes)
        self._on_command_exit(command, result.exit_code)
        saved_note = result.output_file and render_prompt("tools.output_saved", path=result.output_file)
        lines = [result.output.rstrip("\n"), saved_note, *_format_status(result, timeout_ms)]
        if result.exit_code:
            lines += await self._request_missing_files(result.output)
        text = truncate_middle("\n".join(filter(None, lines)), context.max_result_bytes)
        if result.exit_code != 0:
            raise ToolError(text)
        return text or render_prompt("tools.no_output")

    async def _request_missing_files(self, output: str) -> list[str]:
        """Request each withheld file that `output` reports as missing, and return a message about each."""
        messages = []
        for name, file in find_missing_files(self._workspace.withheld_files, output).items():
            if request_id := await self._workspace.request_withheld_file(file):
                messages.append(render_prompt("workspace.file_withheld", path=name, request=request_id))
            else:
                messages.append(render_prompt("workspace.file_provided", path=name))
        return messages

    async def _start_command(self, command: str) -> str:
        job = await self._workspace.start_job(command)
        task_id = f"b{next(self._task_numbers)}"
        exit_reporter = asyncio.create_task(self._report_exit(task_id, job))
        self._background_commands[task_id] = _BackgroundCommand(command, job, exit_reporter)
        return render_prompt("tools.command_started", id=task_id, path=job.output_file)

    async def _report_exit(self, task_id: str, job: BackgroundJob) -> None:
        result = await job.wait()
        command = self._background_commands.pop(task_id).command
        self._on_command_exit(command, result.exit_code)
        status_lines = _format_status(result) or [render_prompt("tools.exit_code", code=0)]
        output = truncate_middle(result.output.rstrip("\n"), MAX_EXIT_MESSAGE_OUTPUT_BYTES)
        message = render_prompt(
            "tools.command_ended",
            id=task_id,
            command=truncate_middle(command, 200),
            result="\n".join([output, *status_lines]).lstrip("\n"),
            path=job.output_file,
        )
        self._on_background_exit(message)

    async def _run_task_stop(self, params: TaskStopParams, context: CallContext) -> str:
        if params.task_id not in self._background_commands:
            task_id, running_ids = truncate_middle(params.task_id, 100), ", ".join(self._background_commands)
            raise ToolError(render_prompt("tools.unknown_task", id=task_id, running=running_ids or "none"))
        background = self._remove_command(params.task_id)
        await self._stop_command(background)
        return render_prompt("tools.command_stopped", id=params.task_id, path=background.job.output_file)

    def _remove_command(self, task_id: str) -> _BackgroundCommand:
        """Stop tracking a background command, so that its exit sends no message."""
        background = self._background_commands.pop(task_id)
        background.exit_reporter.cancel()
        return background

    async def _stop_command(self, background: _BackgroundCommand) -> None:
        await background.job.stop()
        self._on_command_exit(background.command, None)


def _format_status(result: CommandResult, timeout_ms: float = 0) -> list[str]:
    """Return the lines that follow a command's output: network denials, then the cause of any failure."""
    if result.stop_cause == "timeout":
        lines = [render_prompt("tools.timed_out", milliseconds=round(timeout_ms))]
    elif result.stop_cause:
        lines = [f"[{render_prompt(f'workspace.stopped_{result.stop_cause}')}]"]
    else:
        lines = [render_prompt("tools.exit_code", code=result.exit_code)] if result.exit_code else []
    return [*result.notes, *lines]
