import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from lidloop.sandbox import bubblewrap, processes, sandbox
from lidloop.sandbox.pipes import TextOutputBuffer
from tests.support.polling import wait_until_async
from tests.support.workspaces import (
    TIMEOUT_SECONDS,
    find_processes,
    linux_only,
    make_sleep_command,
    run_successfully,
    run_unchecked,
)

with_and_without_isolation = pytest.mark.parametrize("confined", [True, False])


@with_and_without_isolation
async def test_command_returns_exit_code_and_both_streams_in_order(harness, confined):
    workspace = await harness.start_goal(sandbox=confined)
    result = await run_unchecked(
        workspace, "cat answer.txt; echo 'é \\n %s' > /dev/stderr; printf '\\xff'; pwd; exit 3"
    )
    assert (result.exit_code, result.output, result.stop_cause) == (
        3,
        f"41\né \\n %s\n\ufffd{workspace.root}\n",
        None,
    )


async def test_capture_returns_exact_bytes_up_to_limit(harness):
    workspace, data = await harness.start_goal(), bytes(range(256)) * 4000
    (await workspace.get_filesystem()).write_file(f"{workspace.root}/data", data)
    captured = await workspace.capture_output("cat data; echo warning >&2", TIMEOUT_SECONDS, len(data))
    assert (captured.exit_code, captured.stdout, captured.stderr) == (0, data, "warning\n")
    truncated = await workspace.capture_output("yes", TIMEOUT_SECONDS, 6)
    assert (truncated.stdout, truncated.stop_cause) == (b"y\ny\ny\n", "output")


async def test_command_may_exceed_argument_limit_but_not_contain_null_byte(harness):
    workspace = await harness.start_goal()
    assert await run_successfully(workspace, f"wc -c <<'END'\n{'x' * 500_000}\nEND") == "500001"
    assert "null byte" in (await run_unchecked(workspace, "echo a\0b")).output


async def test_long_output_keeps_both_ends_and_is_saved_in_full(harness):
    workspace = await harness.start_goal()
    result = await workspace.run_command("seq 100000", TIMEOUT_SECONDS, 200)
    assert len(result.output) <= 200
    assert result.output.startswith("1\n2\n")
    assert result.output.endswith("\n100000\n")
    assert workspace.is_readable(result.output_file)
    assert (
        await run_successfully(workspace, f"seq 100000 | cmp - '{result.output_file}' && echo same") == "same"
    )


async def test_ansi_escapes_are_removed_even_when_split_across_chunks(harness):
    assert await run_successfully(await harness.start_goal(), r"printf '\033[1;32m.\033[0m done'") == ". done"
    buffer = TextOutputBuffer(100, harness.scratch_directory / "unused")
    for chunk in (b"a\x1b", b"[3", b"1mb"):
        buffer.append(chunk)
    assert buffer.get_text() == "ab"


async def test_commands_run_concurrently(harness):
    workspace = await harness.start_goal()
    await run_successfully(workspace, "mkfifo fifo")
    reader, writer = run_successfully(workspace, "cat fifo"), run_successfully(workspace, "echo data > fifo")
    assert await asyncio.gather(reader, writer) == ["data", ""]
    results = await asyncio.gather(
        *(run_unchecked(workspace, f"echo {number}; exit {number}") for number in range(50))
    )
    assert [(result.exit_code, result.output) for result in results] == [
        (number, f"{number}\n") for number in range(50)
    ]


async def test_background_process_outlives_its_command_and_can_alive_print(harness):
    workspace = await harness.start_goal()
    await run_successfully(
        workspace, "mkfifo in out; while read line < in; do echo log; echo $line! > out; done &"
    )
    assert [await run_successfully(workspace, f"echo {word} > in; cat out") for word in "ab"] == ["a!", "b!"]


async def test_background_job_writes_output_file_and_can_be_stopped(harness):
    workspace, sleep_command = await harness.start_goal(), make_sleep_command()
    job = await workspace.start_job(f"echo ready; {sleep_command}")
    await wait_until_async(lambda: find_processes(sleep_command))
    assert await run_successfully(workspace, f"cat '{job.output_file}'") == "ready"
    await job.stop()
    assert (await job.wait()).stop_cause == "stopped"
    await wait_until_async(lambda: not find_processes(sleep_command))


@with_and_without_isolation
async def test_timeout_kills_command_but_not_earlier_background_process(harness, confined):
    workspace, server = await harness.start_goal(sandbox=confined), make_sleep_command()
    await run_successfully(workspace, f"{server} &")
    result = await workspace.run_command(f"trap '' TERM; {make_sleep_command()}", 0.05)
    assert (result.exit_code, result.stop_cause) == (None, "timeout")
    await wait_until_async(lambda: find_processes(server))


@with_and_without_isolation
async def test_cancellation_kills_descendants_outside_process_group(harness, confined):
    workspace, sleep_command = await harness.start_goal(sandbox=confined), make_sleep_command()
    task = asyncio.create_task(
        run_unchecked(workspace, f"set -m; ({sleep_command} &); {make_sleep_command()}")
    )
    await wait_until_async(lambda: find_processes(sleep_command))
    task.cancel()
    await asyncio.wait([task])
    await wait_until_async(lambda: not find_processes(sleep_command))
    assert await run_successfully(workspace, "echo alive") == "alive"


@with_and_without_isolation
async def test_close_kills_every_process_and_next_command_restarts_sandbox(harness, confined):
    workspace, sleep_command = await harness.start_goal(sandbox=confined), make_sleep_command()
    job = await workspace.start_job(f"set -m; ({sleep_command} &); {sleep_command}")
    await wait_until_async(lambda: len(find_processes(sleep_command)) == 2)
    await harness.project.close()
    assert not find_processes(sleep_command)
    assert (await job.wait()).stop_cause == "closed"
    assert await run_successfully(workspace, "cat answer.txt") == "41"


@pytest.mark.parametrize("cancel", [True, False])
async def test_close_at_any_point_of_startup_leaves_no_process(harness, cancel):
    workspace, original_children = await harness.start_goal(), psutil.Process().children()
    for iteration_count in range(1, 40, 2):
        task = asyncio.create_task(run_unchecked(workspace, make_sleep_command()))
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        if cancel:
            task.cancel()
        await workspace.close()
        await asyncio.wait([task])
        assert task.cancelled() or task.result().stop_cause == "closed"
        assert set(psutil.Process().children()) <= set(original_children)


BROKER_SCRIPT = """
import asyncio, sys
from pathlib import Path
from lidloop.contract.types import Contract, Permissions
from lidloop.workspace.project import Project

async def main(goal_directory, project_directory, confined, command):
    contract = Contract("Any", project_directory, permissions=Permissions(sandbox=confined == "True"))
    project = Project(Path(goal_directory), contract, {})
    await project.take_snapshot()
    workspace = await project.open_workspace("solo", lambda action: "r1")
    await workspace.run_command(command, 600)

asyncio.run(main(*sys.argv[1:]))
"""


@with_and_without_isolation
async def test_no_process_survives_killed_broker(harness, confined):
    sleep_command = make_sleep_command()
    prefix = f"setsid {sleep_command} &" if confined and sys.platform == "linux" else f"{sleep_command} &"
    arguments = [
        harness.scratch_directory / "goal",
        harness.project_directory,
        str(confined),
        f"{prefix} {sleep_command}",
    ]
    with subprocess.Popen([sys.executable, "-c", BROKER_SCRIPT, *arguments]) as broker:
        try:
            await wait_until_async(lambda: len(find_processes(sleep_command)) == 2)
        finally:
            broker.kill()
    assert await wait_until_async(lambda: not find_processes(sleep_command))


@linux_only
@pytest.mark.parametrize(
    "command", ["kill -9 -1", "kill -9 $PPID", "kill -9 0", "kill -STOP 1; kill -9 1; exit 137"]
)
async def test_sandbox_alive_works_after_command_signals_other_processes(harness, command):
    workspace = await harness.start_goal()
    assert (await run_unchecked(workspace, command)).exit_code == 137
    assert await run_successfully(workspace, "echo alive") == "alive"


async def test_script_that_signals_own_group_keeps_its_exit_code(harness):
    assert (await run_unchecked(await harness.start_goal(), "trap '' TERM; kill 0; exit 4")).exit_code == 4


@linux_only
async def test_command_cannot_forge_exit_code_of_another(harness):
    workspace = await harness.start_goal()
    await run_successfully(workspace, "mkfifo started go")
    check = asyncio.create_task(run_unchecked(workspace, "echo > started; cat go; exit 7"))
    await run_successfully(workspace, "cat started")
    await run_unchecked(
        workspace,
        """chmod 700 /.lidloop/io/pipes
        for pipe in /proc/[0-9]*/fd/* /.lidloop/io/pipes/*; do [ -p $pipe ] && echo 0 1<> $pipe; done
        echo > go""",
    )
    assert (await check).exit_code == 7


async def test_command_over_output_limit_is_killed(harness):
    workspace = await harness.start_goal()
    result = await run_unchecked(workspace, "yes")
    assert (result.exit_code, result.stop_cause) == (None, "output")
    assert len(result.output) <= 30000
    await harness.project.delete_all_data()


async def test_memory_limit_kills_only_the_largest_command(harness, monkeypatch):
    monkeypatch.setattr(processes, "MAX_MEMORY_BYTES", 60 << 20)
    monkeypatch.setattr(sandbox, "MIN_MONITOR_INTERVAL_SECONDS", 0.02)
    workspace, server = await harness.start_goal(), make_sleep_command()
    await run_successfully(workspace, f"{server} &")
    result = await run_unchecked(
        workspace, f"{{ head -c 150000000 /dev/zero; {make_sleep_command()}; }} | tail"
    )
    assert result.stop_cause == "memory"
    assert find_processes(server)


async def test_process_limit_closes_sandbox_and_keeps_workspace(harness, monkeypatch):
    monkeypatch.setattr(processes, "MAX_PROCESSES", 20)
    workspace, sleep_command = await harness.start_goal(), make_sleep_command()
    result = await run_unchecked(
        workspace, f"echo kept > work; for number in $(seq 40); do {sleep_command} & done; wait"
    )
    assert result.stop_cause == "processes"
    assert await run_successfully(workspace, "cat work") == "kept"
    assert not find_processes(sleep_command)


async def test_command_that_fills_disk_is_killed(harness, monkeypatch):
    monkeypatch.setattr(processes, "MIN_FREE_DISK_BYTES", 1 << 60)
    monkeypatch.setattr(sandbox, "MIN_MONITOR_INTERVAL_SECONDS", 0.02)
    result = await run_unchecked(
        await harness.start_goal(),
        "for number in $(seq 300); do head -c 2000000 /dev/zero >> big; sleep 0.02; done",
    )
    assert result.stop_cause == "disk"


async def test_disk_limit_does_not_kill_brokers_own_command(harness, monkeypatch):
    checks = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def report_full_disk(monitor, running):
        loop.call_soon_threadsafe(checks.put_nowait, None)
        return "disk", None

    workspace = await harness.start_goal()
    await run_successfully(workspace, "mkfifo fifo")
    await workspace.close()
    monkeypatch.setattr(processes.ResourceMonitor, "find_exceeded_limit", report_full_disk)
    monkeypatch.setattr(sandbox, "MIN_MONITOR_INTERVAL_SECONDS", 0.02)
    task = asyncio.create_task(workspace.capture_output("cat fifo", TIMEOUT_SECONDS, 100))
    async with asyncio.timeout(TIMEOUT_SECONDS):
        for _ in range(2):  # the second check shows that the first did not close the sandbox
            await checks.get()
    await workspace.capture_output("echo data > fifo", TIMEOUT_SECONDS, 100)
    assert (await task).stdout == b"data\n"


@linux_only
async def test_commands_have_highest_oom_score(harness):
    assert await run_successfully(await harness.start_goal(), "cat /proc/self/oom_score_adj") == "1000"


@pytest.mark.skipif(os.getuid() != 0 or sys.platform != "linux", reason="changing the group needs root")
def test_runner_shell_with_another_group_is_reinstalled(tmp_path):
    os.chown(bubblewrap.install_unreadable_shell(tmp_path), -1, os.getgid() + 1)
    assert bubblewrap.install_unreadable_shell(tmp_path).stat().st_gid == os.getgid()
