"""A session's file and shell tools on a real workspace."""

import asyncio
import os
from base64 import b64encode
from contextlib import asynccontextmanager

import pytest

from lidloop.contract.types import Contract, Permissions
from lidloop.tools.base import CallContext, ToolError
from lidloop.tools.files import create_file_tools
from lidloop.tools.guard import Guard
from lidloop.tools.shell import ShellTools
from lidloop.workspace.project import Project
from tests.support.polling import TIMEOUT_SECONDS
from tests.support.projects import make_project


class ToolHarness:
    """Calls the tools of one session. By default each call is a separate step."""

    def __init__(self, project, workspace, contract, roles):
        self.project = project
        self.workspace = workspace
        self.project_directory = contract.project_directory
        self.granted_actions = set()
        self.requested_actions = []
        self.command_exits = []
        self.exit_messages = asyncio.Queue()
        self.step = 0
        self.first_step = 0
        self._contract = contract
        self.guard = Guard(contract, roles, None, self._check_permission)
        self.shell = ShellTools(
            workspace,
            self.guard,
            self.exit_messages.put_nowait,
            lambda *values: self.command_exits.append(values),
        )
        self.tools = {
            tool.name: tool for tool in [*create_file_tools(workspace, self.guard), *self.shell.tools]
        }

    def create_other_session(self):
        """Return a session with new tools on the same workspace, as for a subagent or after a restart."""
        return ToolHarness(self.project, self.workspace, self._contract, [])

    async def call(self, name, *, max_result_bytes=30_000, same_step=False, **arguments):
        self.step += not same_step
        context = CallContext("key", 0, max_result_bytes, self.step, self.first_step)
        return await self.tools[name].run(arguments, context)

    async def call_expecting_error(self, name, **arguments):
        """Return the message of the `ToolError` that the call must raise."""
        with pytest.raises(ToolError) as error:
            await self.call(name, **arguments)
        return str(error.value)

    async def run_shell(self, command, stdin=b""):
        """Run `command` without the guard, assert that it exits 0, and return its exact standard output."""
        pipe_prefix = f"base64 -d <<< '{b64encode(stdin).decode()}' | " if stdin else ""
        output = await self.workspace.capture_output(pipe_prefix + command, TIMEOUT_SECONDS, 1 << 24)
        assert output.exit_code == 0, output.stderr
        return output.stdout

    def _check_permission(self, action):
        self.requested_actions.append(action)
        return None if action in self.granted_actions else f"r{len(self.requested_actions)}"


@asynccontextmanager
async def open_harness(directory, files, roles=(), **permissions):
    project_directory = make_project(directory / "my prøject", {".gitignore": "ignored/\n", **files})
    contract = Contract("x", str(project_directory), permissions=Permissions(**permissions))
    project = Project(directory / "goal", contract, {"PATH": os.environ["PATH"]})
    await project.take_snapshot()
    workspace = await project.open_workspace("t1", lambda action: "h1")
    harness = ToolHarness(project, workspace, contract, list(roles))
    try:
        yield harness
    finally:
        await harness.shell.close()
        await project.close()
