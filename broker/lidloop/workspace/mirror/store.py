"""The recorded responses of one project's registries."""

import os
import re
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec

RETENTION_SECONDS = 14 * 24 * 3600
ARCHIVE_URL = re.compile(r".*\.(tgz|whl|metadata|tar\.gz|zip|crate|mod)|.*/\d[^/]*/download")


class ResponseHead(msgspec.Struct, frozen=True):
    """The status and the end-to-end headers of a response."""

    status: int
    headers: dict[str, str] = {}


class StoredResponse(NamedTuple):
    """A response whose body is in `file`, from `body_offset` on."""

    head: ResponseHead
    file: Path
    body_offset: int


def is_immutable(url: str) -> bool:
    """Return whether `url` names one version of a package, which a registry never replaces."""
    return bool(ARCHIVE_URL.fullmatch(url))


class ResponseStore:
    """Has a directory for each URL, with a file for each `Accept` value: one line of JSON, then the body."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def find_response(self, url: str, accept: str) -> StoredResponse | None:
        """Return the latest response for `url`. That for `accept` is preferred while it is as recent."""
        exact_file = self._get_file(url, accept)
        with suppress(FileNotFoundError, ValueError):
            times = {file: file.stat().st_mtime for file in exact_file.parent.glob("[!.]*")}
            latest_file = max(times, key=times.__getitem__)
            file = exact_file if times.get(exact_file, 0) > times[latest_file] - 600 else latest_file
            os.utime(file.parent)
            with file.open("rb") as stream:
                line = stream.readline()
            return StoredResponse(msgspec.json.decode(line, type=ResponseHead), file, len(line))
        return None

    def create_temporary_file(self, url: str, head: ResponseHead) -> Path:
        """Create a file to which the caller appends the body, before it calls `commit_file`."""
        file = self._get_file(url, "").with_name(f".{os.urandom(8).hex()}")
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.encode(head) + b"\n")
        return file

    def commit_file(self, temporary_file: Path, url: str, accept: str) -> None:
        temporary_file.replace(self._get_file(url, accept))

    def _get_file(self, url: str, accept: str) -> Path:
        # Package managers differ in how they escape the "/" of a scope and the "+" of a version.
        key = re.sub("%(2f|2b|40|21)", lambda match: chr(int(match[1], 16)), url, flags=re.IGNORECASE)
        return self._directory / sha256(key.encode()).hexdigest() / sha256(accept.encode()).hexdigest()[:16]


def delete_expired_responses(root: Path) -> None:
    """Delete the responses, in every store directly below `root`, that no goal has used recently."""
    for directory in root.glob("*/*/"):
        with suppress(OSError):
            if directory.stat().st_mtime < time.time() - RETENTION_SECONDS:
                for file in directory.iterdir():
                    file.unlink()
                directory.rmdir()
