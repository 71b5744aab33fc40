"""Tracks which lines of which version of each file are in a session's context."""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from lidloop.tools.base import CallContext


class _SeenLines(NamedTuple):
    lines: range  # 1-based line numbers
    step: int  # the step whose call or result contains them
    known_from_step: int  # the first step whose response can depend on them


@dataclass
class _FileVersion:
    digest: bytes
    seen: list[_SeenLines] = field(default_factory=list)


class ReadTracker:
    """Tells whether the model knew a file's current content when it made a call.

    Versions are compared by digest, so a change is detected whatever made it and whatever its timestamp.
    Lines stop counting once compaction removes their step. Nothing is stored, so after a restart every file
    counts as unread.
    """

    def __init__(self) -> None:
        self._versions: dict[str, _FileVersion] = {}

    def record_read(self, path: str, data: bytes, line_ranges: list[range], context: CallContext) -> None:
        """Record that a result shows `line_ranges` of `data`. The model sees that result at its next step."""
        seen = [_SeenLines(lines, context.step, context.step + 1) for lines in line_ranges]
        self._versions[path] = _FileVersion(_hash(data), self._get_seen(path, data, context) + seen)

    def record_write(self, path: str, data: bytes, context: CallContext) -> None:
        """Record that the model supplied all of `data`."""
        self._record_whole_file(path, data, context.step, context.step)

    def record_edit(self, path: str, old_data: bytes, new_data: bytes, context: CallContext) -> None:
        """Count `new_data` as seen only if all of `old_data` was."""
        seen = self._get_seen(path, old_data, context)
        if seen and _find_gap(seen, old_data) is None:
            step = min(entry.step for entry in seen)
            self._record_whole_file(path, new_data, step, max(entry.known_from_step for entry in seen))

    def has_changed(self, path: str, data: bytes) -> bool:
        """Return whether the model last saw a version of `path` other than `data`."""
        return path in self._versions and self._versions[path].digest != _hash(data)

    def find_unseen_line(self, path: str, data: bytes, context: CallContext) -> int | None:
        """Return the first line of `data` that the model did not know when it made the call, if any."""
        seen = self._get_seen(path, data, context)
        return _find_gap([entry for entry in seen if entry.known_from_step <= context.step], data)

    def _get_seen(self, path: str, data: bytes, context: CallContext) -> list[_SeenLines]:
        if path not in self._versions or self.has_changed(path, data):
            return []
        return [entry for entry in self._versions[path].seen if entry.step >= context.first_step]

    def _record_whole_file(self, path: str, data: bytes, step: int, known_from_step: int) -> None:
        seen = _SeenLines(range(1, _count_lines(data) + 1), step, known_from_step)
        self._versions[path] = _FileVersion(_hash(data), [seen])


def _find_gap(seen: list[_SeenLines], data: bytes) -> int | None:
    line_number = 1
    for entry in sorted(seen, key=lambda entry: entry.lines.start):
        if entry.lines.start <= line_number:
            line_number = max(line_number, entry.lines.stop)
    return line_number if line_number <= _count_lines(data) else None


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data[-1:] not in (b"", b"\n"))


def _hash(data: bytes) -> bytes:
    return sha256(data).digest()
