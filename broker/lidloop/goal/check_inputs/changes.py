"""The records that the detection of check inputs reads and returns."""

from collections import Counter
from dataclasses import dataclass

from lidloop.goal.check_inputs.conventions import InputKind


@dataclass(frozen=True)
class FileChange:
    """The text of `path` at the start and in the result. None means that the file does not exist."""

    path: str
    old: str | None
    new: str | None

    def list_added_lines(self) -> list[str]:
        return _subtract_lines(self.new, self.old)

    def list_removed_lines(self) -> list[str]:
        return _subtract_lines(self.old, self.new)


@dataclass(frozen=True)
class InputChange:
    """A changed check input. If it is only part of `file`, `restored` is the file without that change."""

    file: FileChange
    kind: InputKind
    restored: str | None = None
    transplanted: str | None = None  # the original file with only that change, if it can be separated

    @property
    def path(self) -> str:
        return self.file.path


def _subtract_lines(text: str | None, other: str | None) -> list[str]:
    difference = Counter((text or "").splitlines()) - Counter((other or "").splitlines())
    return list(difference.elements())
