"""Publishing, apply, undo and removal, through the real broker and the CLI."""

import json
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from lidloop.errors import ErrorCode
from lidloop.host import supervisor
from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX, SOLVE, WAIT
from tests.support.polling import wait_until
from tests.support.projects import make_project, read_working_tree, run_git, write_files
from tests.support.workspaces import read_tree_state

FILE_COUNT = 400
TMPFS_BYTES = 1 << 20


def solve_with(command):
    """Return the scripts of a solo goal that runs `command` in addition to meeting its check."""
    return {"solo": [call_tool("Bash", command=command), FIX, FINISH, WAIT]}


def add_submodule(project, library_directory):
    library = make_project(library_directory, {"code": "old\n"})
    run_git(project, "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(library), "lib")
    run_git(project, "commit", "-qm", "Add the library")


def test_branch_has_no_private_file_and_the_goal_reports_the_uncommitted_work(
    broker, launch_goal, project, tmp_path
):
    write_files(tmp_path, {"config/git/ignore": "*.local\n"})
    write_files(project, {"notes.md": "private\n", "keys.local": "private\n", "answer.txt": "41\nmine\n"})
    identity = {"GIT_AUTHOR_NAME": "Shell Name", "EMAIL": "shell@example.invalid"}
    goal = launch_goal(
        solve_with("cp keys.local new.local"),
        environment={"XDG_CONFIG_HOME": f"{tmp_path}/config"} | identity,
    )
    detail = goal.wait_for_state("done")
    log = run_git(project, "log", "--format=%an", "--name-only", f"main..{detail.branch}")
    assert log.split() == ["Shell", "Name", "answer.txt"] * 2
    assert [text.rpartition(": ")[2] for text in detail.unproven] == ["answer.txt", "notes.md"]
    assert json.loads(broker.run_cli("list", "--json").stdout)[0]["unproven"] == detail.unproven
    for command in ("show", "report", "watch"):
        assert "notes.md" in broker.run_cli(command, goal.id).stdout


def test_clean_project_has_nothing_unproven_and_a_paused_goal_lists_its_checks(launch_goal):
    assert launch_goal(SOLVE).wait_for_state("done").unproven == []
    goal = launch_goal()
    goal.get_model("solo").respond_and_wait(FIX)
    assert goal.get_detail().contract.done.checks[0] in goal.send_request(control.Pause).unproven[0]
    with raises_error(ErrorCode.UNDELIVERED_WORK, "unfinished"):
        goal.send_request(control.Remove)


@pytest.mark.parametrize("has_git", [True, False])
def test_work_that_no_branch_can_have_is_kept_until_it_is_applied(
    broker, launch_goal, project, tmp_path, has_git
):
    add_submodule(project, tmp_path / "library")
    if not has_git:
        shutil.rmtree(project / ".git")
    goal = launch_goal(solve_with("echo fixed > lib/code"))
    assert goal.wait_for_state("done").off_branch_count == (1 if has_git else 2)
    output = broker.run_cli("watch", goal.id).stdout
    assert "only in Lidloop's store" in output
    assert "The result is the branch" not in output

    for _ in range(2):
        with raises_error(ErrorCode.UNDELIVERED_WORK, "lib/code"):
            goal.send_request(control.Remove)
        assert goal.send_request(control.Apply) == ["answer.txt", "lib/code"]
        assert goal.get_detail().applied
        assert goal.send_request(control.UndoApply) == ["answer.txt", "lib/code"]
        assert not goal.get_detail().applied
    assert len(goal.get_events("applied")) == 4
    goal.send_request(control.Apply)
    goal.send_request(control.Remove)
    assert (project / "lib/code").read_text() == "fixed\n"


def test_submodule_work_of_a_format_1_goal_is_not_delivered(
    own_broker, broker, launch_goal, project, tmp_path
):
    add_submodule(project, tmp_path / "library")
    goal = launch_goal(solve_with("echo fixed > lib/code"))
    tip = run_git(project, "rev-parse", goal.wait_for_state("done").branch).strip()
    broker.stop()
    [database_path] = broker.home.glob("**/store.db")
    work_directory = database_path.parent / "goals" / goal.id / "work"
    (work_directory / "branch").unlink()
    (work_directory / "published").write_text(json.dumps([tip]))
    with closing(sqlite3.connect(database_path)) as database, database:
        database.execute("DELETE FROM records WHERE kind = 'publication'")
        database.execute(
            "UPDATE records SET body = json_remove(body, '$.off_branch_count', '$.unproven')"
            " WHERE kind = 'goal'"
        )
    broker.start()
    wait_until(lambda: goal.get_detail().off_branch_count == 1)
    assert [text.rpartition(": ")[2] for text in goal.get_detail().unproven] == ["lib/code"]
    assert "only in Lidloop's store" in broker.run_cli("show", goal.id).stdout
    with raises_error(ErrorCode.UNDELIVERED_WORK, "changes to lib/code."):
        goal.send_request(control.Remove)
    goal.send_request(control.Apply)
    goal.send_request(control.Remove)
    assert (project / "lib/code").read_text() == "fixed\n"


@pytest.mark.parametrize("interruption", ["kill", "stop"])
def test_interrupted_apply_is_recovered_without_losing_a_byte(
    own_broker, broker, launch_goal, project, interruption
):
    names = [f"data/{index:04}" for index in range(FILE_COUNT)]
    write_files(project, {name: f"old\n\n{name}\n" for name in names})
    goal = launch_goal(solve_with("sed -i.bak s/old/new/ data/*; rm data/*.bak"))
    goal.wait_for_state("done")
    write_files(project, {name: f"old\n\n{name}\nuser\n" for name in names})
    old_files = read_working_tree(project)
    new_files = (
        old_files | {name: f"new\n\n{name}\nuser\n".encode() for name in names} | {"answer.txt": b"42\n"}
    )

    process = broker.process
    with ThreadPoolExecutor() as executor:
        client = executor.submit(broker.run_cli, "apply", goal.id)
        # Poll without a delay, to interrupt as soon after the first rename as possible.
        while (project / "answer.txt").read_text() == "41\n":
            assert not client.done() or client.result().returncode == 0, client.result().stderr
        if interruption == "kill":
            process.kill()
        else:
            broker.stop()
    broker.start()
    wait_until(lambda: goal.get_events("applied"))
    assert read_working_tree(project) == (new_files if goal.get_detail().applied else old_files)
    goal.send_request(control.Apply)
    assert read_working_tree(project) == new_files
    goal.send_request(control.UndoApply)
    assert read_working_tree(project) == old_files


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs a mount namespace")
def test_apply_on_a_full_disk_changes_nothing_and_succeeds_later(own_broker, broker, launch_goal, project):
    goal = launch_goal(solve_with("mkdir volume; for name in a b c; do seq 30000 > volume/$name; done"))
    goal.wait_for_state("done")
    broker.stop()
    (project / "volume").mkdir()
    tmpfs = ["bwrap", "--dev-bind", "/", "/", "--size", str(TMPFS_BYTES), "--tmpfs", project / "volume"]
    with subprocess.Popen([*tmpfs, sys.executable, "-m", "lidloop", "broker", "run"], env=broker.environment):
        try:
            wait_until(supervisor.is_broker_running)
            directory = Path(f"/proc/{broker.process.pid}/root{project}")
            (directory / "volume/filler").write_bytes(bytes(TMPFS_BYTES * 3 // 4))
            state_before = read_tree_state(directory)
            with raises_error(ErrorCode.DISK_FULL, "Nothing was applied"):
                goal.send_request(control.Apply)
            assert (read_tree_state(directory), goal.get_detail().applied) == (state_before, False)
            (directory / "volume/filler").unlink()
            assert goal.send_request(control.Apply) == ["answer.txt", "volume/a", "volume/b", "volume/c"]
            assert (directory / "volume/c").read_text().endswith("\n30000\n")
        finally:
            broker.stop()
    broker.start()
