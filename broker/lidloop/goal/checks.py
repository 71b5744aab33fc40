"""Runs the contract's `setup` and checks in a workspace that no session has used."""

import asyncio
import os
from functools import partial
from typing import NamedTuple

from lidloop.goal import permissions
from lidloop.goal.runner_summary import count_tests
from lidloop.goal.store import GoalStore
from lidloop.protocol.events import GateEvent, PreflightEvent
from lidloop.protocol.records import CommandRecord, Evidence
from lidloop.sandbox.command import CommandResult
from lidloop.utils.excerpts import extract_failing_lines
from lidloop.utils.text import format_single_line
from lidloop.workspace.check_outputs import CheckOutputs
from lidloop.workspace.project import Project
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

MAX_OUTPUT_BYTES = 6000
MAX_SCANNED_BYTES = 16 << 20  # from the end of the output
WORKSPACE_NAME = "checks"


class CheckRun(NamedTuple):
    """The commands of one run of the checks. `check_commands` is empty if `setup` failed."""

    setup_commands: list[CommandRecord]
    check_commands: list[CommandRecord]
    setup_changed_paths: list[str]  # determined only in preflight
    outputs: CheckOutputs = CheckOutputs()  # determined only in preflight


async def run_checks(
    store: GoalStore,
    project: Project,
    commit: str,
    *,
    is_preflight: bool = False,
    workspace_name: str = WORKSPACE_NAME,
    condition: str = "",
) -> CheckRun:
    """Run `setup` and then, if it succeeds, every check, in a new workspace at `commit`.

    `condition` is appended to the progress events, to distinguish concurrent runs.
    """
    done, progress = store.contract.done, PreflightEvent() if is_preflight else GateEvent()
    await project.discard_workspace(workspace_name)
    check_permission = partial(permissions.check_permission, store, WORKSPACE_NAME)
    workspace = await project.open_workspace(workspace_name, check_permission, commit, clean=True)
    try:
        if store.contract.setup:
            store.add_event("Running setup", progress)
        setup_results = await workspace.run_setup(is_first_run=is_preflight)
        setup_commands = [
            await _create_record(store, workspace, command, result) for command, result in setup_results
        ]
        if not all_passed(setup_commands):
            return CheckRun(setup_commands, [], [])
        changed_paths = []
        if is_preflight and setup_commands:
            changed_paths = await project.list_changed_paths(commit, await workspace.commit_changes("Set up"))
        check_commands = []
        for command in done.checks:
            store.add_event(f"Running {command}{condition}", progress)
            result = await workspace.run_command(command, done.timeout, MAX_OUTPUT_BYTES)
            check_commands.append(await _create_record(store, workspace, command, result))
        run = CheckRun(setup_commands, check_commands, changed_paths)
        if is_preflight and check_commands:
            return run._replace(outputs=await workspace.find_check_outputs(all_passed(check_commands)))
        return run
    finally:
        await project.discard_workspace(workspace_name)


def all_passed(commands: list[CommandRecord]) -> bool:
    return all(record.exit_code == 0 for record in commands)


def list_failed_checks(evidence: Evidence) -> list[str]:
    return [record.command for record in evidence.commands if record.exit_code != 0]


def describe_failures(commands: list[CommandRecord]) -> str:
    """Name each of `commands` that failed, with its status and the file that has its output."""
    return " ".join(
        f"`{format_single_line(record.command, 200)}` fails ({_format_status(record)})"
        + (f", with its output in {record.output_file}." if record.output_file else ".")
        for record in commands
        if record.exit_code != 0
    )


def format_failures(commands: list[CommandRecord]) -> str:
    """Format the command line, output and exit status of each of `commands` that failed."""
    return "\n".join(_format_command(record) for record in commands if record.exit_code != 0)


def _format_command(record: CommandRecord) -> str:
    return f"$ {record.command}\n{record.output.rstrip()}\n[{_format_status(record)}]"


def _format_status(record: CommandRecord) -> str:
    return "stopped" if record.exit_code is None else f"exit {record.exit_code}"


async def _create_record(
    store: GoalStore, workspace: Workspace, command: str, result: CommandResult
) -> CommandRecord:
    """Keep the relevant lines of the output. If the command failed and that is not all, save the whole."""
    notes = [render_prompt(f"workspace.stopped_{result.stop_cause}")] if result.stop_cause else []

    def create_record() -> CommandRecord:
        output, file = result.output, workspace.find_output_file(result)
        if file:
            with file.open("rb") as stream:
                stream.seek(max(file.stat().st_size - MAX_SCANNED_BYTES, 0))
                output = stream.read().decode(errors="replace")
        excerpt = result.output if result.exit_code == 0 else extract_failing_lines(output, MAX_OUTPUT_BYTES)
        record = CommandRecord(command, result.exit_code, "\n".join([excerpt, *notes, *result.notes]))
        record.test_counts = count_tests(output)
        if result.exit_code != 0 and excerpt != output:
            saved_file = store.directory / "output" / f"{os.urandom(4).hex()}.log"
            saved_file.parent.mkdir(parents=True, exist_ok=True)
            if file:
                file.move(saved_file)
            else:
                saved_file.write_text(output, encoding="utf-8")
            record.output_file = str(saved_file)
        return record

    return await asyncio.to_thread(create_record)
