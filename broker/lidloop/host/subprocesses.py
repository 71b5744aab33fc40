"""Subprocesses that the broker runs outside any sandbox."""

import asyncio
import errno
import os
import shutil
import signal
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from lidloop.errors import ErrorCode, LidloopError
from lidloop_resources import render_prompt

MAX_OUTPUT_BYTES = 256 << 20
MAX_ERROR_CHARACTERS = 1000


class ProcessResult(NamedTuple):
    """The exit code and output of a finished subprocess."""

    exit_code: int
    stdout: bytes
    stderr: str


@cache
def find_executable(program: str) -> str:
    """Return the path of `program`. System directories come first, because PATH may include a project."""
    path = shutil.which(program, path="/usr/local/bin:/usr/bin:/bin") or shutil.which(program)
    if not path:
        package = "bubblewrap" if program == "bwrap" else program
        raise LidloopError(
            f"{program} is not installed.",
            code=ErrorCode.MISSING_PROGRAM,
            remedy=f"Install the package {package} and try again.",
        )
    return path


async def run_program(
    program: str,
    *arguments: str | Path,
    stdin: bytes | Iterator[bytes] = b"",
    working_directory: Path | str = "/",
    environment: Mapping[str, str] | None = None,
    accepted_exit_codes: Collection[int] = (0,),
) -> ProcessResult:
    """Run `program` to completion, and raise unless its exit code is accepted. Cancellation kills it."""
    spawn = asyncio.create_subprocess_exec(
        find_executable(program),
        *arguments,
        stdin=PIPE if stdin else DEVNULL,
        stdout=PIPE,
        stderr=PIPE,
        cwd=working_directory,
        env={"PATH": os.defpath, **(environment or {}), "LC_ALL": "C"},
        start_new_session=True,
    )
    # If cancelled during the spawn, asyncio would kill the process but not its children, and wait for them.
    spawn_task = asyncio.ensure_future(spawn)
    try:
        process = await asyncio.shield(spawn_task)
    except asyncio.CancelledError:
        _kill_process_group(process := await spawn_task)
        await process.communicate()
        raise
    output_future = asyncio.gather(
        _read_stream(process, process.stdout), _read_stream(process, process.stderr)
    )
    try:
        await _write_stdin(process, stdin)
        stdout, stderr = await asyncio.shield(output_future)
    except OSError, asyncio.CancelledError:
        _kill_process_group(process)
        await output_future
        raise
    if len(stdout) > MAX_OUTPUT_BYTES:
        raise create_output_size_error()
    result = ProcessResult(await process.wait(), stdout, stderr.decode(errors="replace").strip())
    raise_if_disk_full(result.stderr)
    if result.exit_code not in accepted_exit_codes:
        raise LidloopError(
            f"{program} failed: {result.stderr[-MAX_ERROR_CHARACTERS:]}", code=ErrorCode.SUBPROCESS_FAILED
        )
    return result


async def _write_stdin(process: asyncio.subprocess.Process, data: bytes | Iterator[bytes]) -> None:
    if not process.stdin:
        return
    with suppress(ConnectionError):  # the exit code reports the failure
        if isinstance(data, bytes):
            process.stdin.write(data)
        else:
            while chunk := await asyncio.to_thread(next, data, b""):
                await process.stdin.drain()
                process.stdin.write(chunk)
        process.stdin.close()


async def _read_stream(process: asyncio.subprocess.Process, stream: asyncio.StreamReader | None) -> bytes:
    assert stream
    data = bytearray()
    while chunk := await stream.read(1 << 20):
        data += chunk
        if len(data) > MAX_OUTPUT_BYTES:
            _kill_process_group(process)
    return bytes(data)


def _kill_process_group(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


def create_output_size_error() -> LidloopError:
    message = render_prompt("workspace.too_large", size=MAX_OUTPUT_BYTES >> 20)
    return LidloopError(message, code=ErrorCode.LIMIT_EXCEEDED)


def raise_if_disk_full(stderr: str) -> None:
    if "No space left on device" in stderr or "Out of diskspace" in stderr:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


async def clone_directory(source: Path, target: Path) -> None:
    """Copy the contents of `source` into `target`, with reflinks if possible and without following links.

    A file that is unreadable, or that a running service has just deleted, is skipped.
    """
    options = ["-Rpc"] if sys.platform == "darwin" else ["-a", "--reflink=auto", "--remove-destination"]
    target.mkdir(parents=True, exist_ok=True)
    await run_program("cp", *options, f"{source}/.", target, accepted_exit_codes=(0, 1))


async def delete_tree(path: Path) -> None:
    """Delete `path` recursively, including the read-only directories of overlays and Go's module cache."""
    if (
        not os.path.lexists(path)
        or (await run_program("rm", "-rf", path, accepted_exit_codes=(0, 1))).exit_code == 0
    ):
        return
    # Change only directories, because a file may be a hard link to one of the user's.
    chmod_action = ["-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", ";"]
    await run_program("find", path, *chmod_action, accepted_exit_codes=(0, 1))
    await run_program("rm", "-rf", path)
