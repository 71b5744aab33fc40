"""The time and memory of workspaces: `python -m tests.bench.workspace [small] [history] [large]`."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import perf_counter

import psutil

from lidloop.contract.types import Contract
from lidloop.host import paths
from lidloop.host.subprocesses import delete_tree
from lidloop.sandbox.environment import filter_storable_variables
from lidloop.workspace.project import Project
from tests.support.isolation import create_isolated_environment
from tests.support.projects import make_project, run_git, write_files

TRACKED, DEPENDENCY_FILES, DEPENDENCY_SIZE, CHANGED = 50_000, 20_000, 1 << 30, 5_000
COMMIT_COUNT = 50_000
durations = defaultdict(list)


async def time_awaitable(name, awaitable):
    started = perf_counter()
    result = await awaitable
    durations[name].append(perf_counter() - started)
    return result


def print_timings():
    for name, seconds in durations.items():
        print(f"  {name:<58}{median(seconds) * 1000:9.1f} ms  (median of {len(seconds)})")
    durations.clear()


def generate_source(number):
    return "".join(f"def function_{number}_{line}(value):\n    return value + {line}\n" for line in range(20))


def format_source_path(number):
    return f"p{number // 1000}/m{number // 20}/f{number}.py"


def add_history(directory):
    """Add commits that each change one file, with a tag on every 500th, and pack them as a clone is."""
    commands = []
    for index in range(1, COMMIT_COUNT):
        number = index * 7919 % TRACKED
        content = f"{generate_source(number)}# {index}\n"
        commands += [
            f"commit refs/heads/main\ncommitter A <a@localhost> {2_000_000_000 + index} +0000\ndata 0\n",
            "from refs/heads/main^0\n" if index == 1 else "",
            f"M 100644 inline {format_source_path(number)}\ndata {len(content)}\n{content}\n",
            f"reset refs/tags/v{index}\nfrom refs/heads/main\n" if index % 500 == 0 else "",
        ]
    subprocess.run(
        ["git", "fast-import", "--quiet"], cwd=directory, input="".join(commands).encode(), check=True
    )
    run_git(directory, "reset", "-q", "--hard")
    run_git(directory, "repack", "-adfq")
    run_git(directory, "status")  # refreshes the index


def make_large_project(directory):
    make_project(directory, {format_source_path(n): generate_source(n) for n in range(TRACKED)})
    add_history(directory)
    return directory


def create_project(directory):
    contract = Contract("Any", str(directory))
    return Project(
        paths.get_data_directory() / os.urandom(4).hex(),
        contract,
        filter_storable_variables(contract, os.environ),
    )


async def run(workspace, command):
    result = await workspace.run_command(command, 600)
    assert result.exit_code == 0, result
    return result


async def open_and_run(project, name, command):
    workspace = await project.open_workspace(name, lambda action: "r1")
    await run(workspace, command)
    return workspace


async def snapshot_and_run(project, command):
    await time_awaitable("snapshot", project.take_snapshot())
    return await time_awaitable(
        "first workspace, sandbox and command", open_and_run(project, "first", command)
    )


async def measure_small_project(scratch):
    directory = make_project(
        scratch / "small", {f"src/m{number}.py": generate_source(number) for number in range(30)}
    )
    write_files(directory, {"node_modules/a/index.js": "a"})
    print("A small project: 30 files and node_modules")
    for _ in range(15):
        project = create_project(directory)
        workspace = await time_awaitable(
            "both together", snapshot_and_run(project, "test -f node_modules/a/index.js")
        )
        for _ in range(40):
            await time_awaitable("a short command", run(workspace, "echo hello"))
        await run(workspace, "echo >> src/m1.py")
        commit = await time_awaitable("commit of one change", workspace.commit_changes("Change"))
        await time_awaitable("merge", project.merge_commit(commit, "Change"))
        resident = [process.memory_full_info().pss for process in psutil.Process().children(recursive=True)]
        await time_awaitable("close", project.close())
        await project.delete_all_data()
    project = create_project(directory)
    await project.take_snapshot()
    workspace = await open_and_run(project, "loud", "true")
    for _ in range(3):
        await time_awaitable("100 MB of output", run(workspace, "yes | head -c 100000000"))
    await project.delete_all_data()
    print_timings()
    print(f"  one idle sandbox: {len(resident)} processes, {sum(resident) / 2**20:.1f} MiB PSS")


async def measure_history(scratch):
    directory = make_large_project(scratch / "history")
    print(f"The first workspace for {TRACKED:,} files and {COMMIT_COUNT:,} commits")
    for _ in range(3):
        project = create_project(directory)
        os.sync()
        workspace = await time_awaitable("both together", snapshot_and_run(project, "true"))
        assert int((await run(workspace, "git rev-list --count HEAD")).output) == COMMIT_COUNT
        await project.delete_all_data()  # so that the next goal cannot share the pack
    print_timings()


async def measure_large_project(scratch):
    directory = make_large_project(scratch / "large")
    filler = "x" * (DEPENDENCY_SIZE // DEPENDENCY_FILES)
    write_files(directory, {f"node_modules/p{n // 20}/f{n}.js": filler for n in range(DEPENDENCY_FILES)})
    print(f"A large project: {TRACKED:,} tracked files, {COMMIT_COUNT:,} commits, 1 GiB in ignored files")
    projects = [create_project(directory) for _ in range(3)]
    for project in projects:
        os.sync()
        free = shutil.disk_usage(scratch).free
        workspace = await time_awaitable(
            "both together", snapshot_and_run(project, "test -f node_modules/p0/f0.js")
        )
        used = free - shutil.disk_usage(scratch).free
    other = await time_awaitable(
        "another workspace, sandbox and command", open_and_run(project, "other", "true")
    )
    await run(other, "echo >> p49/m2499/f49999.py")
    await project.merge_commit(
        await time_awaitable("commit of one change", other.commit_changes("One")), "One"
    )
    await time_awaitable("git status in the workspace", run(other, "git status"))
    await run(
        workspace, f"git ls-files | head -{CHANGED} | while read -r file; do echo '# more' >> $file; done"
    )
    commit = await time_awaitable(f"commit of {CHANGED:,} changed files", workspace.commit_changes("Many"))
    assert await time_awaitable("merge of those", project.merge_commit(commit, "Many")) == []
    await time_awaitable("diff of those", project.get_diff(project.start_commit, project.result_commit))
    await time_awaitable("another workspace catching up", other.merge_latest_result())
    await time_awaitable("publish", project.publish_branch("result"))
    assert len(await time_awaitable("apply", project.apply_result())) == CHANGED + 1
    for project in projects:
        await time_awaitable("remove", project.delete_all_data())
    print_timings()
    print(f"  disk taken by the snapshot and one workspace: {used / 2**20:.0f} MiB")


async def main():
    scratch = Path(tempfile.mkdtemp(prefix="lidloop-bench-")).resolve()
    environment = create_isolated_environment(scratch)
    os.environ.clear()
    os.environ.update(environment)
    try:
        benchmarks = {
            "small": measure_small_project,
            "history": measure_history,
            "large": measure_large_project,
        }
        for name in sys.argv[1:] or benchmarks:
            await benchmarks[name](scratch)
    finally:
        await delete_tree(scratch)


if __name__ == "__main__":
    asyncio.run(main())
