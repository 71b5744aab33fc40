"""Goals whose dependencies come from a loopback registry."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.projects import run_git, write_files
from tests.support.registries import serve_registry
from tests.support.workspaces import run_successfully

# A version manager's shims do not work with a scratch home directory.
PATH = ":".join(
    [
        f"{sys.base_prefix}/bin",
        *(entry for entry in os.get_exec_path() if not entry.endswith(("shims", ".cargo/bin"))),
    ]
)


def requires_program(name):
    return pytest.mark.skipif(not shutil.which(name, path=PATH), reason=f"needs {name}")


def get_program_version(name):
    output = subprocess.check_output([shutil.which(name, path=PATH), "--version"], text=True)
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", output).groups()))


@pytest.fixture
def registry(tmp_path):
    with serve_registry(tmp_path / "company.pem") as registry:
        yield registry


def commit_files(project, files):
    write_files(project, {".gitignore": "node_modules\n.venv\ntarget\n__pycache__\n", **files})
    run_git(project, "add", ".")
    run_git(project, "commit", "-qm", "Add the manifests")


async def start_goal(harness, registry, files, **options):
    """Commit `files`, and return the first workspace of a goal that uses `registry`."""
    commit_files(harness.project_directory, files)
    harness.environment |= registry.environment | {"PATH": PATH}
    return await harness.start_goal(**options)


async def run_in_clean_workspace(harness, workspace, command):
    """Run `command` as the done gate would on the work of `workspace`, and return its output."""
    commit = await workspace.commit_changes("Work")
    checks = await harness.project.open_workspace("checks", harness.check_permission, commit, clean=True)
    assert [result for _, result in await checks.run_setup() if result.exit_code != 0] == []
    return await run_successfully(checks, command)
