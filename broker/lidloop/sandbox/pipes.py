"""The named pipes that carry a command's output and exit code to the broker, and the output buffers."""

import asyncio
import fcntl
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, override

from lidloop.host.subprocesses import MAX_OUTPUT_BYTES
from lidloop.utils.text import join_head_and_tail

MAX_SAVED_OUTPUT_BYTES = 1 << 30  # for all the saved output of one sandbox
DEFAULT_PIPE_CAPACITY_BYTES = 1 << 16
READ_CHUNK_BYTES = 1 << 20
ANSI_ESCAPE = re.compile(rb"\x1b\[[0-?]{0,40}[@-~]")
INCOMPLETE_ANSI_ESCAPE = re.compile(rb"\x1b(\[[0-?]{0,40})?\Z")


class NamedPipe:
    """The read end of a FIFO that commands cannot find: its name is random, and `directory` unlistable."""

    def __init__(
        self, directory: Path, on_data: Callable[[bytes], None], on_close: Callable[[], None]
    ) -> None:
        self.name = os.urandom(12).hex()
        self._path = directory / self.name
        self._on_data = on_data
        self._on_close = on_close
        os.mkfifo(self._path, 0o600)
        self._descriptor: int | None = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        asyncio.get_running_loop().add_reader(self._descriptor, self.read)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def read(self) -> None:
        """Pass all buffered data to `on_data`, or close the pipe at EOF."""
        if self._descriptor is None:
            return
        with suppress(BlockingIOError):
            data = os.read(self._descriptor, READ_CHUNK_BYTES)
            if len(data) == DEFAULT_PIPE_CAPACITY_BYTES and sys.platform == "linux":
                with suppress(PermissionError):  # the pipe was full: enlarge it to need fewer reads
                    fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, READ_CHUNK_BYTES)
            if data:
                self._on_data(data)
            else:
                self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
            self._path.unlink(missing_ok=True)
            self._on_close()


class OutputBuffer:
    """Keeps the first `max_head_bytes` of a stream unmodified. It overflows after `max_total_bytes`."""

    def __init__(self, max_head_bytes: int, max_total_bytes: int) -> None:
        self.head = bytearray()
        self._max_head_bytes = max_head_bytes
        self._remaining_bytes = max_total_bytes
        self._is_closed = False

    @property
    def has_overflowed(self) -> bool:
        return self._remaining_bytes < 0

    def append(self, data: bytes) -> None:
        available_bytes = self._remaining_bytes
        self._remaining_bytes -= len(data)
        if not self._is_closed and available_bytes > 0:
            self._store(data[:available_bytes])

    def close(self) -> None:
        self._is_closed = True

    def _store(self, data: bytes) -> None:
        self.head += data[: self._max_head_bytes - len(self.head)]


class TextOutputBuffer(OutputBuffer):
    """Keeps both ends of a stream, without ANSI escapes. Past `max_bytes`, all is saved to `path`."""

    def __init__(self, max_bytes: int, path: Path) -> None:
        super().__init__(max(max_bytes, 2), MAX_OUTPUT_BYTES)
        self._path = path
        self._file: BinaryIO | None = None
        self._total_bytes = 0
        self._tail = b""
        self._incomplete_escape = b""

    @property
    def is_truncated(self) -> bool:
        return self._total_bytes > self._max_head_bytes

    def start_saving(self) -> None:
        if not self._file:
            _delete_old_output_files(self._path.parent)
            self._file = self._path.open("wb", buffering=0)
            self._file.write(self.head)

    @override
    def close(self) -> None:
        super().close()
        if self._file:
            self._file.close()

    def get_text(self) -> str:
        if not self.is_truncated:
            return self.head.decode(errors="replace")
        head, max_bytes = bytes(self.head), self._max_head_bytes
        return join_head_and_tail(head, self._tail, self._total_bytes, max_bytes, errors="replace")

    @override
    def _store(self, data: bytes) -> None:
        if self._incomplete_escape or b"\x1b" in data:
            data = ANSI_ESCAPE.sub(b"", self._incomplete_escape + data)
            match = INCOMPLETE_ANSI_ESCAPE.search(data, max(len(data) - 50, 0))
            data, self._incomplete_escape = (data[: match.start()], match[0]) if match else (data, b"")
        self._total_bytes += len(data)
        if self.is_truncated:
            self.start_saving()
        if self._file:
            self._file.write(data)
        super()._store(data)
        self._tail = (self._tail + data[-self._max_head_bytes :])[-self._max_head_bytes :]


def _delete_old_output_files(directory: Path) -> None:
    total_bytes = 0
    for entry in sorted(os.scandir(directory), key=lambda entry: -entry.stat().st_mtime):
        total_bytes += entry.stat().st_size
        if total_bytes > MAX_SAVED_OUTPUT_BYTES:
            Path(entry).unlink()
