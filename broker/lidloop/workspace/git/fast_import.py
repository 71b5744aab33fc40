"""Encodes the commands that `git fast-import` reads."""

import errno
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, field

TEMPORARY_REF = b"refs/lidloop/draft"
REGULAR_MODE = "100644"
EXECUTABLE_MODE = "100755"
SYMLINK_MODE = "120000"
SUBMODULE_MODE = "160000"
CHUNK_BYTES = 1 << 20


class Identity(Struct, frozen=True):
    """The author or committer of a commit."""

    name_and_email: bytes = field(name="person")  # Name <email>
    utc_offset: str = field(name="offset")  # such as +0100


LIDLOOP_IDENTITY = Identity(b"Lidloop <lidloop@localhost>", "+0000")


def encode_commit(timestamp: int, message: bytes, author: Identity, committer: Identity) -> bytes:
    """Start a commit on top of the previous one. The file commands that follow belong to it."""
    signatures = (
        b"%b %b %d %b\n" % (role, identity.name_and_email, timestamp, identity.utc_offset.encode())
        for role, identity in ((b"author", author), (b"committer", committer))
    )
    return b"commit %b\nmark :1\n%b%b" % (TEMPORARY_REF, b"".join(signatures), _encode_data(message))


def encode_parent(parent: str) -> bytes:
    return b"reset %b\nfrom %b\n" % (TEMPORARY_REF, parent.encode())


def encode_blob(content: bytes) -> bytes:
    return b"blob\n" + _encode_data(content)


def encode_blob_reference(path: str, mode: str, blob: str) -> bytes:
    return b"M %b %b %b\n" % (mode.encode(), blob.encode(), _quote_path(path))


def encode_deletion(path: str) -> bytes:
    return b"D %b\n" % _quote_path(path)


def encode_end() -> bytes:
    """Print the id of the last commit, and reset `TEMPORARY_REF` so that no ref is written."""
    return b"\nget-mark :1\nreset %b\n" % TEMPORARY_REF


def generate_initial_commit(repository_root: Path, paths: list[str]) -> Iterator[bytes]:
    """Yield a parentless commit of `paths` in chunks. A path that is no longer a file is skipped."""
    chunk = bytearray(encode_commit(int(time.time()), b"Start\n", LIDLOOP_IDENTITY, LIDLOOP_IDENTITY))
    for path in paths:
        try:
            mode, content = read_file(f"{repository_root}/{path}")
        except FileNotFoundError, NotADirectoryError, IsADirectoryError:
            continue
        chunk += encode_blob_reference(path, mode, "inline") + _encode_data(content)
        if len(chunk) > CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk + encode_end())


def read_file(path: str) -> tuple[str, bytes]:
    """Return the git mode and the content of `path`. The content of a symbolic link is its target."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return SYMLINK_MODE, os.readlink(os.fsencode(path))  # noqa: PTH115 (Path normalizes the target)
    try:
        status = os.fstat(descriptor)
        return get_file_mode(status.st_mode), os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)


def get_file_mode(permissions: int) -> str:
    """Return the git mode of a regular file with `permissions`."""
    return EXECUTABLE_MODE if permissions & 0o100 else REGULAR_MODE


def _encode_data(content: bytes) -> bytes:
    return b"data %d\n%b\n" % (len(content), content)


def _quote_path(path: str) -> bytes:
    return b'"%b"' % re.sub(rb'["\\\x00-\x1f]', lambda match: b"\\%03o" % match[0][0], os.fsencode(path))
