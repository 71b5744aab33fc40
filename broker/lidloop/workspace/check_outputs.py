"""The unignored files that a project's checks write, such as compiled tests, which a result omits."""

import os
from pathlib import Path

import msgspec

from lidloop.workspace.git.repository import ABSENT_MODE, Change
from lidloop.workspace.state_files import load_state, save_state

STATE_FILE_NAME = "check-outputs"


class CheckOutputs(msgspec.Struct, frozen=True):
    """What the checks wrote in the baseline run. Paths are relative to the repository root."""

    created_paths: frozenset[bytes] = frozenset()  # a directory ends with a slash
    rewritten_blobs: dict[bytes, str] = {}  # the new blob of each tracked file, by path

    @classmethod
    def load(cls, goal_directory: Path) -> CheckOutputs:
        return load_state(goal_directory / STATE_FILE_NAME, cls) or cls()

    def save(self, goal_directory: Path) -> None:
        if self != self.load(goal_directory):
            save_state(goal_directory / STATE_FILE_NAME, self)

    def list_paths(self) -> list[str]:
        return sorted(map(os.fsdecode, {*self.created_paths, *self.rewritten_blobs}))

    def contains_change(self, change: Change) -> bool:
        """Return whether `change` adds one of `created_paths`, or repeats one of `rewritten_blobs`."""
        path = os.fsencode(change.path)
        if change.old_mode != ABSENT_MODE:
            return self.rewritten_blobs.get(path) == change.blob
        directories = (path[: index + 1] for index, byte in enumerate(path) if byte == ord("/"))
        return path in self.created_paths or not self.created_paths.isdisjoint(directories)
