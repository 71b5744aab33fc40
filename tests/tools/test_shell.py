import re

import pytest

from lidloop.contract.types import Action
from lidloop.tools.shell import MAX_BACKGROUND_COMMANDS
from tests.tools.harness import open_harness


@pytest.fixture
async def harness(tmp_path):
    async with open_harness(tmp_path, {}, deny=["Bash(touch denied)"]) as harness:
        await harness.run_shell("mkfifo /tmp/fifo")
        yield harness


async def test_bash_returns_output_and_reports_nonzero_exit_code(harness):
    assert await harness.call("Bash", command="echo out") == "out"
    assert await harness.call("Bash", command="true") == "[no output]"
    assert await harness.call_expecting_error("Bash", command="echo bad >&2; exit 3") == "bad\n[exit code 3]"
    assert [exit_code for _, exit_code in harness.command_exits] == [0, 0, 3]


async def test_no_part_of_denied_command_line_runs(harness):
    for background in (False, True):
        arguments = {"command": "touch a; touch denied", "run_in_background": background}
        assert "forbids" in await harness.call_expecting_error("Bash", **arguments)
    assert (await harness.run_shell("ls"), harness.command_exits) == (b"", [])


async def test_command_is_killed_at_timeout(harness):
    assert "Stopped after 50 ms" in await harness.call_expecting_error(
        "Bash", command="cat /tmp/fifo", timeout=50
    )
    assert harness.command_exits == [("cat /tmp/fifo", None)]


async def test_long_output_is_truncated_and_saved_for_read_and_grep(harness):
    result = await harness.call("Bash", command="seq 1000000", max_result_bytes=2000)
    [path] = re.findall(r"Read or Grep (.*) for all", result)
    assert len(result.encode()) <= 2000
    assert result.startswith("1\n2\n")
    assert "\n1000000\n" in result
    assert (await harness.call("Read", file_path=path, offset=500_000, limit=1)).startswith(
        "500000\t500000\n"
    )
    assert await harness.call("Grep", pattern="^777777$", path=path) == f"{path}:777777:777777"


async def test_background_command_sends_message_on_exit(harness):
    command = "cat /tmp/fifo; exit 2"
    [path] = re.findall(
        r"goes to (.*)\. You", await harness.call("Bash", command=command, run_in_background=True)
    )
    assert harness.shell.running_commands == [command]
    assert harness.exit_messages.empty()
    await harness.call("Bash", command="echo hello > /tmp/fifo")
    assert "hello\n[exit code 2]" in await harness.exit_messages.get()
    assert await harness.call("Read", file_path=path) == "1\thello"
    assert harness.shell.running_commands == []
    assert (command, 2) in harness.command_exits


async def test_task_stop_and_close_kill_background_commands_without_message(harness):
    for name in "ab":
        command = f"mkfifo {name}; exec 3<> {name}; echo > /tmp/fifo; cat <&3"
        await harness.call("Bash", command=command, run_in_background=True)
        await harness.run_shell("read < /tmp/fifo")
    assert "Running: b1, b2" in await harness.call_expecting_error("TaskStop", task_id="b9")
    await harness.call("TaskStop", task_id="b1")
    await harness.shell.close()
    # A nonblocking open for writing fails on a FIFO that no process has open.
    for name in "ab":
        result = await harness.workspace.run_command(f"dd if=/dev/null of={name} oflag=nonblock", 60)
        assert result.exit_code == 1
    assert harness.shell.running_commands == []
    assert harness.exit_messages.empty()


async def test_background_command_over_count_limit_is_refused(harness):
    for _ in range(MAX_BACKGROUND_COMMANDS):
        await harness.call("Bash", command="cat /tmp/fifo", run_in_background=True)
    assert "TaskStop" in await harness.call_expecting_error("Bash", command="true", run_in_background=True)


async def test_command_without_sandbox_needs_allow_rule_or_grant(tmp_path):
    async with open_harness(tmp_path, {}, sandbox=False, allow=["Bash(ls)"]) as harness:
        assert "request r1" in await harness.call_expecting_error("Bash", command="touch a")
        assert await harness.call("Bash", command="ls") == "[no output]"
        harness.granted_actions.add(Action("command", "touch a"))
        await harness.call("Bash", command="touch a")
        assert await harness.call("Bash", command="ls") == "a"
