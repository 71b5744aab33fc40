"""Apply and undo lose nothing when they are interrupted at any of their file operations."""

import errno
import itertools
import os
import random
import stat
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

from lidloop.errors import ErrorCode, LidloopError
from tests.support.projects import make_project, read_working_tree, write_files
from tests.support.workspaces import read_tree_state

ALLOCATING_EVENTS = {"open", "fsync", "os.mkdir", "os.symlink"}
WRITE_EVENTS = ALLOCATING_EVENTS | {"os.rename", "os.remove", "os.rmdir", "os.chmod", "os.chown"}
SEED = 21
GOAL_COMMAND = """set -e
    echo goal >> edited; chmod +x edited; mv source renamed
    rm to_directory; mkdir -p to_directory/a; echo goal > to_directory/a/file
    rm -r to_file; ln -s edited to_file; rm -r deleted"""


class SimulatedKill(BaseException):
    """The process has died. Every later write raises it too, so no cleanup code has any effect."""


class FaultInjector:
    """Fails the file operations of this process, which it observes through audit events."""

    def __init__(self):
        self.fault = None
        self.remaining_operations = 0
        self.failed_events = []
        self._lock = threading.Lock()
        sys.addaudithook(self.handle_event)

    @contextmanager
    def inject(self, fault, operation_index):
        """Let `operation_index` writes succeed. `fault` is "kill" or "full disk"."""
        self.fault, self.remaining_operations, self.failed_events = fault, operation_index, []
        try:
            with suppress(SimulatedKill):
                yield
        finally:
            self.fault = None

    def handle_event(self, event, arguments):
        if not (self.fault and event in WRITE_EVENTS) or (event == "open" and not is_file_write(*arguments)):
            return
        with self._lock:
            self.remaining_operations -= 1
            is_first = self.remaining_operations == -1
            is_later = self.remaining_operations < -1
        if self.fault == "kill" and (is_first or is_later):
            self.failed_events.append(event)
            raise SimulatedKill
        if is_first or (is_later and self.fault == "full disk" and event in ALLOCATING_EVENTS):
            self.failed_events.append(event)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def is_file_write(path, mode, flags):
    """Return whether an `open` event creates a file, or starts writing to a descriptor of one."""
    if isinstance(path, int):
        return "w" in mode and stat.S_ISREG(os.fstat(path).st_mode)
    return bool(flags & os.O_CREAT) and "__pycache__" not in str(path)


@pytest.fixture(scope="session")
def _fault_injector():
    return FaultInjector()  # an audit hook cannot be removed


@pytest.fixture
def faults(_fault_injector, monkeypatch):
    fsync = os.fsync

    def observe_fsync(descriptor):
        _fault_injector.handle_event("fsync", ())
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", observe_fsync)
    return _fault_injector


@pytest.fixture
def project(tmp_path):
    generator = random.Random(SEED)
    names = ["edited", "source", "to_directory", "to_file/file", "deleted/file", "unchanged"]
    files = {name: "".join(f"{generator.random()}\n" for _ in range(9)) for name in names}
    directory = make_project(tmp_path / "project", files)
    for name in names:
        (directory / name).chmod(generator.choice([0o600, 0o640, 0o664]))
    (directory / "deleted").chmod(0o770)
    return directory


@pytest.fixture
async def goal(harness, project):
    """A result with every kind of change, after which the user has edited two of its files."""
    goal = await harness.create_result(GOAL_COMMAND)
    await goal.delete_workspaces()
    write_files(project, {name: "user\n" + (project / name).read_text() for name in ("edited", "source")})
    return goal


async def run_with_fault(faults, fault, operation_index, operation):
    """Run `operation` with a fault, and return the event at which the fault occurred, if it did."""
    with faults.inject(fault, operation_index):
        try:
            await operation()
        except LidloopError as error:
            assert faults.failed_events, error
            assert error.code == ErrorCode.DISK_FULL
    return faults.failed_events[0] if faults.failed_events else None


@pytest.mark.parametrize("fault", ["kill", "full disk"])
@pytest.mark.parametrize("is_undo", [False, True], ids=["apply", "undo"])
async def test_interruption_at_every_write_leaves_the_old_or_the_new_tree(
    harness, goal, project, faults, is_undo, fault
):
    states = {None: read_tree_state(project)}
    await goal.apply_result()
    states[goal.result_commit] = read_tree_state(project)
    assert states[goal.result_commit]["renamed"][1].startswith(b"user\n")
    operation, inverse = (
        (goal.undo_apply, goal.apply_result) if is_undo else (goal.apply_result, goal.undo_apply)
    )
    final_commit = None if is_undo else goal.result_commit
    generator, failed_events, outcomes = random.Random(SEED), set(), set()

    for operation_index in itertools.count():
        if goal.applied_commit == final_commit:
            await inverse()
        if not (event := await run_with_fault(faults, fault, operation_index, operation)):
            break
        failed_events.add(event)
        recover = harness.load_project().recover_apply
        await run_with_fault(faults, fault, generator.randrange(30), recover)
        await recover()
        outcomes.add(goal.applied_commit)
        assert read_tree_state(project) == states[goal.applied_commit], (operation_index, event)
        assert goal.list_backup_directories() == []

    assert read_tree_state(project) == states[final_commit]
    assert failed_events >= WRITE_EVENTS - ({"os.symlink"} if is_undo else set())
    assert outcomes == states.keys()


async def kill_apply_when(goal, faults, predicate):
    """Kill `apply` at the first write before which `predicate` holds."""
    for operation_index in itertools.count():
        await goal.recover_apply()
        assert await run_with_fault(faults, "kill", operation_index, goal.apply_result)
        if predicate():
            return


async def test_second_apply_completes_an_interrupted_one(goal, project, faults):
    await kill_apply_when(goal, faults, lambda: not (project / "source").exists())
    assert "renamed" in await goal.apply_result()
    assert (project / "renamed").read_text().startswith("user\n")
    assert list(project.rglob(".lidloop*")) == []


async def test_recovery_keeps_edits_made_after_the_interruption_and_saves_the_old_versions(
    goal, project, faults
):
    files_before = read_working_tree(project)
    await kill_apply_when(goal, faults, lambda: not (project / "source").exists())
    write_files(project, {"source": "written after the crash\n"})
    recovery = await goal.recover_apply()
    assert read_working_tree(project) == files_before | {"source": b"written after the crash\n"}
    assert read_working_tree(recovery.backup_directory) == {"source": files_before["source"]}
    assert (recovery.is_committed, goal.list_backup_directories()) == (False, [recovery.backup_directory])
