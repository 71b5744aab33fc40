"""The supervisor with small scripted programs as its broker. tests/recovery uses the real broker."""

import subprocess
import sys
from textwrap import dedent

import psutil
import pytest

from lidloop.errors import ErrorCode
from lidloop.host import paths, supervisor, supervisor_process
from lidloop.host.supervised import FATAL_EXIT_CODE
from tests.support.polling import TIMEOUT_SECONDS, wait_until

PRELUDE = """
import os, signal, subprocess, sys
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.secret_cache import SecretCache
from lidloop.host.supervised import exit_with_fatal_error, notify_ready
with open("starts", "a") as starts:
    starts.write("x")
    start_count = starts.tell()
def crash(): os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    """A function that supervises `PRELUDE` + `program`. `constants` override the supervisor's constants."""
    monkeypatch.chdir(tmp_path)
    processes = []

    def supervise(program, **constants):
        command = [sys.executable, "-c", PRELUDE + dedent(program)]
        script = (
            f"import {supervisor_process.__name__} as module; vars(module).update({constants});"
            f"exit(module.Supervisor({command}).run())"
        )
        processes.append(subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL))
        return processes[-1]

    yield supervise
    for process in processes:
        process.terminate()
        process.wait(TIMEOUT_SECONDS)


def read_log():
    return paths.get_log_path().read_text() if paths.get_log_path().exists() else ""


def count_starts(directory):
    return len((directory / "starts").read_text())


def test_the_broker_is_restarted_after_a_crash_but_not_after_a_clean_exit(supervise, tmp_path):
    assert supervise("start_count == 1 and crash(); start_count == 2 and 1 / 0").wait(TIMEOUT_SECONDS) == 0
    assert count_starts(tmp_path) == 3
    assert "ZeroDivisionError" in read_log()
    assert supervisor.get_startup_error() is None


def test_the_broker_leads_a_new_session_and_has_no_blocked_signals(supervise):
    process = supervise("print(os.getsid(0) == os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, []))")
    assert (process.wait(TIMEOUT_SECONDS), read_log()) == (0, "True set()\n")


def test_a_fatal_error_is_saved_with_its_code_and_is_not_retried(supervise, tmp_path):
    process = supervise(
        "exit_with_fatal_error(LidloopError('New.', code=ErrorCode.STORE_TOO_NEW, remedy='Up.'))"
    )
    assert process.wait(TIMEOUT_SECONDS) == FATAL_EXIT_CODE
    error = supervisor.get_startup_error()
    assert (error.code, error.message, error.remedy) == (ErrorCode.STORE_TOO_NEW, "New.", "Up.")
    assert count_starts(tmp_path) == 1


@pytest.mark.parametrize(
    ("program", "expected_message"),
    [
        (r"raise OSError('two\nlines')", "The broker exited with code 1 during start-up: OSError: two lines"),
        ("crash()", "The broker was killed by signal 9 during start-up."),
    ],
)
def test_a_broker_that_never_becomes_ready_ends_the_supervisor_with_the_cause(
    supervise, program, expected_message
):
    assert supervise(program).wait(TIMEOUT_SECONDS) == FATAL_EXIT_CODE
    error = supervisor.get_startup_error()
    assert (error.code, error.message) == (ErrorCode.BROKER_START_FAILED, expected_message)
    assert str(paths.get_log_path()) in error.remedy


def test_failed_restarts_are_reported_and_retried_with_the_secrets_kept(supervise, tmp_path):
    process = supervise(
        """
        cache = SecretCache()
        if start_count == 1:
            cache.put("key", "kept")
            notify_ready()
            crash()
        if not os.path.exists("fixed"):
            raise OSError("not fixed")
        notify_ready()
        print(cache.get("key"))
        """,
        MAX_RESTART_DELAY_SECONDS=1,
    )
    assert "not fixed" in wait_until(supervisor.get_startup_error).message
    (tmp_path / "fixed").touch()
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert read_log().endswith("kept\n")
    assert supervisor.get_startup_error() is None


def test_the_restart_delay_doubles_up_to_its_maximum():
    delays = [supervisor_process.get_restart_delay(crash_count) for crash_count in range(1, 11)]
    assert delays == [0, 0, 0, 1, 2, 4, 8, 16, 20, 20]


def test_a_crash_loop_backs_off_and_can_be_stopped_during_the_delay(supervise, tmp_path):
    process = supervise("notify_ready(); crash()", IMMEDIATE_RESTART_LIMIT=-10, MAX_RESTART_DELAY_SECONDS=600)
    wait_until(lambda: "Restart in 600 s" in read_log())
    process.terminate()
    assert (process.wait(TIMEOUT_SECONDS), count_starts(tmp_path)) == (0, 1)


def test_a_broker_that_ignores_sigterm_is_killed(supervise):
    program = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print('started', flush=True); signal.pause()"
    process = supervise(program, STOP_TIMEOUT_SECONDS=1)
    wait_until(lambda: "started" in read_log())
    [broker] = psutil.Process(process.pid).children()
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert not broker.is_running()


@pytest.mark.parametrize("new_session", [False, True] if sys.platform == "linux" else [False])
def test_no_descendant_survives_a_killed_broker(supervise, tmp_path, new_session):
    process = supervise(f"""
        if start_count == 1:
            subprocess.run("sleep 600 & echo $! > child", shell=True, start_new_session={new_session})
            crash()
    """)
    assert process.wait(TIMEOUT_SECONDS) == 0
    wait_until(lambda: not psutil.pid_exists(int((tmp_path / "child").read_text())))


def test_cached_secrets_survive_crashes_and_reach_no_child_process_or_file(supervise):
    process = supervise("""
        cache = SecretCache()
        if start_count == 1:
            cache.put("key", "se" + "cret\\n")
            cache.put("removed", "x")
            cache.put("removed", None)
        start_count < 3 and crash()
        output = subprocess.check_output("env; ls -l /dev/fd/", shell=True, close_fds=False, text=True)
        is_kept = cache.get("key") == "se" + "cret\\n"
        print(is_kept, cache.get("removed"), "socket:" in output, "SUPERVISOR" in output)
    """)
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert read_log().endswith("True None False False\n")
    files = [path for path in paths.get_home_override().rglob("*") if path.is_file()]
    assert not [path for path in files if "secret" in path.read_text()]


def test_the_log_is_rotated_at_its_size_limit(supervise):
    process = supervise("for index in range(1000): print(index, 'x' * 95)", MAX_LOG_BYTES=5000)
    assert process.wait(TIMEOUT_SECONDS) == 0
    log_paths = list(paths.get_data_directory().glob("*.log"))
    assert sum(path.stat().st_size for path in log_paths) < 10_200
    assert any("999 x" in path.read_text() for path in log_paths)
