"""Classification of database and disk errors."""

import errno
import os
import sqlite3
import tempfile
from pathlib import Path

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths

_WRITE_TEST_BYTES = 64 * 1024


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` was caused by a full disk or an exhausted quota."""
    if _get_sqlite_code(error) == sqlite3.SQLITE_IOERR:
        # SQLite also reports a quota, and a failure to grow its -shm file, as an I/O error with no errno.
        return _is_out_of_space(paths.get_data_directory())
    return _get_sqlite_code(error) == sqlite3.SQLITE_FULL or (
        isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    )


def translate_storage_error(error: BaseException, database_path: Path | None = None) -> LidloopError | None:
    """Return the user-facing form of a full disk, damaged database or I/O error, or None for any other."""
    if is_disk_full(error):
        return LidloopError(
            "The disk is full, so nothing was changed.",
            code=ErrorCode.DISK_FULL,
            remedy="Free some space and try again.",
        )
    match _get_sqlite_code(error):
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            return create_damaged_store_error(database_path or paths.get_store_path(), str(error))
        case sqlite3.SQLITE_IOERR | sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
            assert isinstance(error, sqlite3.Error)
            return LidloopError(
                f"The store {database_path or paths.get_store_path()} cannot be read or written: {error} "
                f"({error.sqlite_errorname}).",
                code=ErrorCode.IO_ERROR,
                remedy="Check the disk, the file's permissions and the system log, and try again.",
            )
    return None


def create_damaged_store_error(database_path: Path, cause: str) -> LidloopError:
    return LidloopError(
        f"The store {database_path} is damaged: {cause}.",
        code=ErrorCode.STORE_DAMAGED,
        remedy=f"Run `lidloop broker stop`. Then restore {database_path.name}* from a backup, or move those "
        "files to another directory to start with no goals. Result branches in your repositories remain.",
    )


def _get_sqlite_code(error: BaseException) -> int | None:
    """Return the primary result code. An error that the `sqlite3` module raises by itself has none."""
    extended_code: int | None = getattr(error, "sqlite_errorcode", None)
    return extended_code and extended_code & 0xFF


def _is_out_of_space(directory: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=directory) as test_file:
            test_file.write(os.urandom(_WRITE_TEST_BYTES))
            test_file.flush()
            os.fsync(test_file.fileno())
    except OSError as error:
        return is_disk_full(error)
    return False
