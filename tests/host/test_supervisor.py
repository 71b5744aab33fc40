"""How a failed start of the real supervisor or broker reaches clients."""

import os
import subprocess
import sys

import pytest

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import locks, paths, startup_error, supervisor
from lidloop.protocol.client import Client
from lidloop.protocol.control import GetStatus
from tests.support.errors import raises_error


@pytest.fixture(autouse=True)
def _stop_broker():
    yield
    supervisor.stop_broker()


def request_status(start=True):
    with Client(start=start) as client:
        return client.call(GetStatus())


def assert_all_clients_report(cause):
    """The client that starts the broker, and one that does not, as the tray's later ones, get `cause`."""
    for start in (True, False):
        with raises_error(ErrorCode.BROKER_START_FAILED, cause):
            request_status(start)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (paths.get_module_command("lidloop.missing"), r"No module named lidloop\.missing"),
        (["/missing/python"], "No such file or directory: '/missing/python'"),
    ],
)
def test_a_supervisor_that_cannot_be_run_reports_the_cause_and_releases_the_lock(monkeypatch, command, cause):
    monkeypatch.setattr(paths, "get_module_command", lambda _: command)
    assert_all_clients_report(cause)
    assert not supervisor.is_broker_running()


def test_a_supervisor_that_crashes_after_detaching_reports_and_logs_the_exception(monkeypatch):
    program = (
        "import runpy, sys; sys.executable = '/missing/python';"
        "runpy.run_module('lidloop.host.supervisor_process', run_name='__main__')"
    )
    monkeypatch.setattr(paths, "get_module_command", lambda _: [sys.executable, "-c", program])
    assert_all_clients_report("FileNotFoundError.*/missing/python")
    assert "Traceback" in paths.get_log_path().read_text()


def test_a_broker_that_crashes_at_start_reports_the_exception_until_the_cause_is_fixed():
    blocking_directory = paths.get_runtime_directory() / "broker.lock"
    blocking_directory.mkdir()
    assert_all_clients_report("exited with code 1 during start-up: IsADirectoryError")
    for arguments in (["list"], ["broker", "status"], ["doctor"]):
        result = subprocess.run([*paths.get_lidloop_command(), *arguments], capture_output=True, text=True)
        assert result.returncode == 1
        assert "IsADirectoryError" in result.stdout + result.stderr
    blocking_directory.rmdir()
    assert request_status().pid
    assert supervisor.get_startup_error() is None


def test_a_long_startup_error_is_truncated_and_keeps_its_code():
    text = "\U0001f4a5\0" * 10_000
    startup_error.save_startup_error(LidloopError(text, code=ErrorCode.STORE_DAMAGED, remedy=text))
    error = supervisor.get_startup_error()
    expected_text = text[: startup_error.MAX_TEXT_LENGTH]
    assert (error.code, error.message, error.remedy) == (
        ErrorCode.STORE_DAMAGED,
        expected_text,
        expected_text,
    )
    startup_error.clear_startup_error()
    assert supervisor.get_startup_error() is None


@pytest.mark.parametrize("is_retrying", [False, True])
def test_a_running_supervisors_error_is_reported_only_if_it_is_retrying(is_retrying):
    with os.fdopen(locks.acquire("supervisor")):
        startup_error.save_startup_error(LidloopError("Failed.", code=ErrorCode.INTERNAL), is_retrying)
        assert bool(supervisor.get_startup_error()) == is_retrying
    assert supervisor.get_startup_error().message == "Failed."


def test_restart_broker_replaces_the_running_broker():
    first_pid = request_status().pid
    supervisor.restart_broker()
    assert request_status(start=False).pid != first_pid


def test_stop_broker_returns_false_when_none_is_running():
    assert supervisor.stop_broker() is False
