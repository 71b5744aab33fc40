"""Recovery from a full disk, using a small tmpfs in the broker's own mount namespace."""

import errno
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from textwrap import dedent

import pytest

from lidloop.host import paths, supervisor
from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.support.goals import FINISH, FIX, WAIT
from tests.support.polling import wait_until

DISK_BYTES = 24 << 20

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs a mount namespace")


@pytest.fixture
def data_directory(broker):
    """Restart the broker on a tmpfs, and return a path through which the test can reach it."""
    broker.stop()
    data_path = broker.home / "data"
    bwrap_command = ["bwrap", "--dev-bind", "/", "/", "--size", str(DISK_BYTES), "--tmpfs", data_path]
    command = [*bwrap_command, sys.executable, "-m", "lidloop", "broker", "run"]
    process = subprocess.Popen(command, env=broker.environment, stderr=subprocess.PIPE, text=True)
    wait_until(supervisor.is_broker_running)
    broker.call(control.GetStatus())
    yield Path(f"/proc/{broker.supervisor.pid}/root{data_path}")
    broker.stop()
    log = process.communicate()[1]
    assert "Traceback" not in log, log


def fill_disk(data_directory):
    with pytest.raises(OSError) as error_info, (data_directory / "filler").open("ab") as filler:
        filler.write(bytes(DISK_BYTES))
    assert error_info.value.errno == errno.ENOSPC


def test_a_full_disk_pauses_every_goal_and_leaves_the_store_intact(
    broker, data_directory, launch_goal, tmp_path
):
    goals = [launch_goal(), launch_goal()]
    for goal in goals:
        goal.get_model("solo").respond_and_wait(FIX)
    for goal in goals:
        fill_disk(data_directory)
        goal.get_model("solo").send_response(FINISH)
        assert "disk is full" in goal.wait_for_state("paused", "disk").detail

    fill_disk(data_directory)  # also consume the reserved space that the broker has released
    broker.kill()
    assert broker.run_cli("list").stdout.count("paused") == 2

    (data_directory / "filler").unlink()
    for goal in goals:
        goal.get_model("solo").set_default_response([FIX, FINISH, WAIT])
        goal.send_request(control.Resume)
        goal.wait_for_state("done")
        assert goal.read_result_file("answer.txt") == "42\n"
    for path in data_directory.glob("store.db*"):
        shutil.copy(path, tmp_path)
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_startup_error_can_be_saved_on_a_full_disk(broker):
    program = dedent("""
        from contextlib import suppress
        from lidloop.errors import ErrorCode, LidloopError
        from lidloop.host import paths, startup_error, supervisor
        startup_error.clear_startup_error()
        with suppress(OSError):
            (paths.get_runtime_directory() / "filler").write_bytes(bytes(1 << 21))
        startup_error.save_startup_error(LidloopError("No space.", code=ErrorCode.DISK_FULL))
        print(supervisor.get_startup_error())
    """)
    small_disk = [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--size",
        str(1 << 20),
        "--tmpfs",
        paths.get_runtime_directory(),
    ]
    assert subprocess.check_output([*small_disk, sys.executable, "-c", program], text=True) == "No space.\n"


def test_a_crash_on_a_full_disk_pauses_the_goal(broker, data_directory, launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.respond_and_wait(FIX)
    fill_disk(data_directory)
    broker.kill()
    solo.set_default_response([FIX, call_tool("Note", text="x" * 900), FINISH, WAIT])
    goal.wait_for_state("paused", "disk")
    (data_directory / "filler").unlink()
    goal.send_request(control.Resume)
    goal.wait_for_state("done")


def test_a_stop_on_a_full_disk_warns_and_delivers_the_work_once_space_is_free(
    broker, data_directory, launch_goal
):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.respond_and_wait(FIX)
    solo.call_expecting_success("Bash", command="head -c 5000000 /dev/urandom > picture.bin")
    fill_disk(data_directory)
    solo.send_response(FINISH)
    goal.wait_for_state("paused", "disk")
    assert "only in its workspace" in broker.run_cli("stop", "--wait", goal.id).stderr
    (data_directory / "filler").unlink()
    assert "+42" in goal.send_request(control.GetDiff)
