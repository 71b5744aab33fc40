"""The supervisor process: runs the broker, restarts it after a crash, and kills its leftover processes.

It runs for as long as the broker does, so it imports little and blocks in `sigwait` while idle.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple
lazy import traceback

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import orphans, paths
from lidloop.host.startup_error import save_startup_error
from lidloop.host.supervised import CHANNEL_VARIABLE, FATAL_EXIT_CODE, READY_VARIABLE, STOP_TIMEOUT_SECONDS
from lidloop.host.supervisor import build_supervisor_error, get_pid_link_path

STABLE_UPTIME_SECONDS = 10  # a longer uptime resets the crash count
IMMEDIATE_RESTART_LIMIT = 3
MAX_RESTART_DELAY_SECONDS = 20  # less than a client's connect timeout
MAX_LOG_BYTES = 5_000_000  # the current log and one rotated log are kept

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
HANDLED_SIGNALS = STOP_SIGNALS | {signal.SIGCHLD, signal.SIGALRM}


class BrokerExit(NamedTuple):
    """How a broker ended. A negative `code` is a signal number."""

    code: int
    was_ready: bool


def get_restart_delay(consecutive_crash_count: int) -> int:
    exponent = consecutive_crash_count - IMMEDIATE_RESTART_LIMIT - 1
    return 0 if exponent < 0 else min(1 << exponent, MAX_RESTART_DELAY_SECONDS)


class Supervisor:
    """Runs `command` until it exits cleanly, reports a fatal error, or never gets through start-up."""

    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._secrets = b"{}\n"
        self._recent_output: deque[bytes] = deque(maxlen=10)
        self._is_stopping = False

    def run(self) -> int:
        for signal_number in HANDLED_SIGNALS:
            signal.signal(signal_number, lambda *_: None)  # macOS discards a blocked signal with no handler
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
        orphans.become_subreaper()
        consecutive_crash_count, was_ever_ready = 0, False
        while True:
            started_at = time.monotonic()
            code, was_ready = self._run_broker()
            if code == 0 or self._is_stopping:
                return 0
            if code == FATAL_EXIT_CODE:
                return FATAL_EXIT_CODE
            was_ever_ready |= was_ready
            if was_ready and time.monotonic() - started_at > STABLE_UPTIME_SECONDS:
                consecutive_crash_count = 0
            consecutive_crash_count += 1
            delay = get_restart_delay(consecutive_crash_count)
            if delay and not was_ready:
                # After one successful start it keeps retrying: goals depend on the secrets in its memory.
                save_startup_error(self._build_startup_error(code), is_retrying=was_ever_ready)
                if not was_ever_ready:
                    return FATAL_EXIT_CODE
            timestamp = time.strftime("%F %T")
            _write_log(f"{timestamp} The broker {_describe_exit(code)}. Restart in {delay} s.\n".encode())
            if delay and _wait_for_stop_signal(delay):
                return 0

    def _run_broker(self) -> BrokerExit:
        channel, broker_channel = socket.socketpair()
        output_reader, output_writer = os.pipe()
        ready_reader, ready_writer = os.pipe()
        descriptors = {CHANNEL_VARIABLE: broker_channel.detach(), READY_VARIABLE: ready_writer}
        broker = subprocess.Popen(
            self._command,
            env=os.environ | {name: str(descriptor) for name, descriptor in descriptors.items()},
            stdin=subprocess.DEVNULL,
            stdout=output_writer,
            stderr=output_writer,
            pass_fds=descriptors.values(),
            start_new_session=True,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
        )
        for descriptor in (output_writer, *descriptors.values()):
            os.close(descriptor)
        self._recent_output.clear()
        threads = [
            _start_thread(lambda: self._exchange_secrets(channel)),
            _start_thread(lambda: self._copy_output(output_reader)),
        ]
        broker.returncode = self._wait_for_exit(broker.pid)
        orphans.kill_descendants(process_group=broker.pid)
        for thread in threads:
            thread.join(1)
        os.set_blocking(ready_reader, False)
        with os.fdopen(ready_reader, "rb", buffering=0) as pipe:
            return BrokerExit(broker.returncode, was_ready=bool(pipe.read(1)))

    def _wait_for_exit(self, broker_pid: int) -> int:
        """Forward a stop signal and reap orphans until the broker exits. Returns its exit code."""
        while True:
            signal_number = signal.sigwait(HANDLED_SIGNALS)
            if signal_number == signal.SIGALRM:
                os.kill(broker_pid, signal.SIGKILL)
            elif signal_number in STOP_SIGNALS and not self._is_stopping:
                self._is_stopping = True
                os.kill(broker_pid, signal.SIGTERM)
                signal.alarm(STOP_TIMEOUT_SECONDS)
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == broker_pid:
                    return os.waitstatus_to_exitcode(reaped[1])

    def _exchange_secrets(self, channel: socket.socket) -> None:
        """Send the cached secrets to a new broker, then keep the latest that it sends back."""
        with suppress(OSError), channel, channel.makefile("rb") as reader:
            channel.sendall(self._secrets)
            for line in reader:
                if line.endswith(b"\n"):  # otherwise the broker died during the write
                    self._secrets = line

    def _copy_output(self, descriptor: int) -> None:
        with open(descriptor, "rb") as reader:
            while line := reader.readline(65536):
                self._recent_output.append(line)
                _write_log(line)

    def _build_startup_error(self, code: int) -> LidloopError:
        # The lines after the last indented one are the exception that ends a traceback.
        lines = b"".join(self._recent_output).decode(errors="replace").rstrip().splitlines()
        last_lines = list(takewhile(lambda line: not line.startswith(" "), reversed(lines)))
        cause = " ".join(reversed(last_lines)).strip()
        return LidloopError(
            f"The broker {_describe_exit(code)} during start-up" + (f": {cause}" if cause else "."),
            code=ErrorCode.BROKER_START_FAILED,
            remedy=f"Its full output is in {paths.get_log_path()}",
        )


def _describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


def _wait_for_stop_signal(timeout_seconds: int) -> bool:
    signal.alarm(timeout_seconds)
    return signal.sigwait(HANDLED_SIGNALS - {signal.SIGCHLD}) != signal.SIGALRM


def _write_log(text: bytes) -> None:
    with suppress(OSError):
        os.write(2, text)
    # If a write error, as on a full disk, ended the reader thread, the broker would block on its output.
    with suppress(Exception):
        log_path = paths.get_log_path()
        with log_path.open("ab") as log:
            log.write(text)
            if log.tell() > MAX_LOG_BYTES:
                log_path.replace(log_path.with_suffix(".old.log"))


def main(lock: int, detach: bool) -> int:
    os.set_inheritable(lock, False)
    if home := paths.get_home_override():
        os.environ["LIDLOOP_HOME"] = str(home)  # it may be relative to the directory that is left below
    os.chdir("/")
    if detach and os.fork():
        return 0
    get_pid_link_path().symlink_to(str(os.getpid()))
    if detach:
        os.dup2(1, 2)  # stdout is the null device, so this closes the pipe that `start_broker` reads
    try:
        return Supervisor([*paths.get_lidloop_command(), "broker", "serve"]).run()
    except Exception as error:
        _write_log(traceback.format_exc().encode(errors="replace"))
        save_startup_error(build_supervisor_error(f"{type(error).__name__}: {error}"))
        return FATAL_EXIT_CODE


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2] == "detach"))
