"""Shares the pack of an ancestry between goals, so that goals on one commit read and store it once."""

import os
from contextlib import suppress
from pathlib import Path

from lidloop.workspace.git.history_objects import Ancestry
from lidloop.workspace.state_files import load_state, save_state


class SharedPacks:
    """Links files between the history repositories of goals. The last goal to delete a file frees it.

    `directory` is the history repository in `goal_directory`, which is ROOT/GOAL/NAME for every goal.
    A key identifies everything that determines the content of a pack.
    """

    def __init__(self, goal_directory: Path, directory: Path) -> None:
        self._root = goal_directory.parent.parent
        self._directory = directory
        self._pattern = Path("*", directory.relative_to(goal_directory.parent))

    def link_packs(self, key: str) -> Ancestry | None:
        """Link another goal's packs for `key`, and return their ancestry. None if no goal has them."""
        for record_file in self._root.glob(str(self._pattern / key)):
            with suppress(OSError):  # the other goal is being removed
                if record := load_state(record_file, tuple[list[str], Ancestry]):
                    for name in (
                        f"objects/pack/pack-{pack}.{suffix}"
                        for pack in record[0]
                        for suffix in ("pack", "idx")
                    ):
                        os.link(record_file.parent / name, self._directory / name)
                    self.publish_packs(key, *record)
                    return record[1]
        return None

    def publish_packs(self, key: str, pack_names: list[str], ancestry: Ancestry) -> None:
        save_state(self._directory / key, (pack_names, ancestry))
