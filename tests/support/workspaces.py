"""Real projects and sandboxes for the workspace and sandbox tests."""

import os
import stat
import sys
from pathlib import Path

import psutil
import pytest
import pytest_asyncio

from lidloop.contract.types import Contract, Permissions
from lidloop.host import paths
from lidloop.sandbox import bubblewrap
from lidloop.workspace.project import Project

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs namespaces")
TIMEOUT_SECONDS = 60


class WorkspaceHarness:
    """Creates `Project` objects without a broker, and records their permission checks."""

    def __init__(self, scratch_directory: Path, project_directory: Path):
        self.scratch_directory = scratch_directory
        self.project_directory = project_directory
        self.home = Path(os.environ["HOME"])
        self.environment = {"HOME": str(self.home), "PATH": "/usr/bin:/bin"}
        self.requested_targets = []
        self.granted_targets = set()
        self.project = None  # the one that was loaded last
        self._projects = []

    def check_permission(self, action):
        self.requested_targets.append(action.target)
        return None if action.target in self.granted_targets else "r1"

    def load_project(self, name="goal", directory=None, setup=(), **permissions):
        """Return a new `Project`, which has only the state that is on disk."""
        contract = Contract(
            "Any",
            str(directory or self.project_directory),
            setup=list(setup),
            permissions=Permissions(**permissions),
        )
        self.project = Project(paths.get_data_directory() / name, contract, self.environment)
        self._projects.append(self.project)
        return self.project

    async def start_goal(self, **options):
        """Take the snapshot of a new goal, and return its first workspace."""
        await self.load_project(**options).take_snapshot(self.environment)
        return await self.open_workspace("solo")

    async def open_workspace(self, name, commit=None):
        return await self.project.open_workspace(name, self.check_permission, commit)

    async def run_and_merge(self, workspace, command, message="Work"):
        await run_successfully(workspace, command)
        assert await self.project.merge_commit(await workspace.commit_changes(message), message) == []

    async def create_result(self, command, **options):
        """Start a goal whose result is the effect of `command`, and return its `Project`."""
        await self.run_and_merge(await self.start_goal(**options), command)
        return self.project

    async def list_changed_paths(self):
        return await self.project.list_changed_paths(self.project.start_commit, self.project.result_commit)

    async def close(self):
        for project in self._projects:
            await project.delete_workspaces()


@pytest_asyncio.fixture
async def harness(tmp_path, project):
    harness = WorkspaceHarness(tmp_path, project)
    yield harness
    await harness.close()


@pytest.fixture(params=["overlay", "outer overlay", "copies"])
def layering(request, monkeypatch):
    """Each method of providing ignored files. The second is used with bubblewrap before 0.11."""
    supports_option = bubblewrap.supports_option

    async def supports_option_except_overlay(option):
        return option != "--overlay" and await supports_option(option)

    async def reject_overlay(directory):
        return False

    if request.param == "outer overlay":
        monkeypatch.setattr(bubblewrap, "supports_option", supports_option_except_overlay)
    if request.param == "copies":
        monkeypatch.setattr(bubblewrap, "can_overlay", reject_overlay)


async def run_successfully(workspace, command):
    """Assert that `command` exits 0, and return its stripped output."""
    result = await run_unchecked(workspace, command)
    assert result.exit_code == 0, result
    return result.output.strip()


async def run_unchecked(workspace, command):
    return await workspace.run_command(command, TIMEOUT_SECONDS)


def make_sleep_command():
    """Return a unique command that does not end, for `find_processes`."""
    return f"sleep 9{int.from_bytes(os.urandom(3)):08}"


def find_processes(command):
    processes = psutil.process_iter(["cmdline"])
    return [process for process in processes if process.info["cmdline"] == command.split()]


def read_all_files(directory: Path):
    """Return the content of every file by path, including those in .git."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_tree_state(directory: Path):
    """Return the type, permissions and content of every entry outside .git, including directories."""
    state = {}
    for parent, subdirectories, names in directory.walk():
        if ".git" in subdirectories:
            subdirectories.remove(".git")
        for path in (parent / name for name in subdirectories + names):
            is_file = path.is_file(follow_symlinks=False)
            content = path.readlink() if path.is_symlink() else path.read_bytes() if is_file else None
            state[str(path.relative_to(directory))] = (stat.filemode(path.lstat().st_mode), content)
    return state
