"""Distinguishes directories of sources from output directories that have the same name."""

import re
from collections.abc import Iterable

from lidloop.workspace.git.working_tree import list_ancestors

# A directory with such a name is an output directory unless it has tracked files.
AMBIGUOUS_DIRECTORY_PATTERN = re.compile(r"(build|dist|out).+|bin|lib|objs|classes|esm?|cjs|umd|coverage")


def select_source_directories(files: Iterable[str]) -> list[str]:
    """Return the directories above the committed `files` that would otherwise count as output directories."""
    parents = {file.rpartition("/")[0] for file in files}
    directories = {ancestor for parent in parents for ancestor in list_ancestors(f"{parent}/")}
    return sorted(
        path for path in directories if AMBIGUOUS_DIRECTORY_PATTERN.fullmatch(path.rpartition("/")[2])
    )
