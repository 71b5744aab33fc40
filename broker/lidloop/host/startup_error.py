"""The file through which a failed start of the supervisor or the broker reaches the clients.

It has a fixed size and is overwritten in place, so that an error can still be saved on a full disk.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths

FILE_BYTES = 16384
MAX_TEXT_LENGTH = 1300  # of the message and of the remedy; in JSON a character is at most 6 bytes


def save_startup_error(error: LidloopError, is_retrying: bool = False) -> None:
    """Save `error`. Unless `is_retrying` is set, the supervisor is about to exit."""
    texts = [text[:MAX_TEXT_LENGTH] for text in (error.message, error.remedy)]
    _overwrite_file(
        json.dumps([is_retrying, error.code, *texts], ensure_ascii=False).encode(errors="replace")
    )


def clear_startup_error() -> None:
    _overwrite_file(b"")


def load_startup_error(only_if_retrying: bool) -> LidloopError | None:
    try:
        is_retrying, code, message, remedy = json.loads(_get_path().read_bytes())
        if only_if_retrying and not is_retrying:
            return None
        return LidloopError(message, code=ErrorCode(code), remedy=remedy)
    except FileNotFoundError, ValueError:  # a cleared file holds only spaces
        return None


def _overwrite_file(content: bytes) -> None:
    with suppress(OSError), os.fdopen(os.open(_get_path(), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(content.ljust(FILE_BYTES))


def _get_path() -> Path:
    return paths.get_runtime_directory() / "startup-error.json"
