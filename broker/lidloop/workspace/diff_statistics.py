"""The line counts of a diff."""

from lidloop.protocol.review_requests import FileStatistic
from lidloop.workspace.project import Project


async def count_changed_lines(project: Project, old: str, new: str) -> list[FileStatistic]:
    """Return one item for each file that `Project.get_diff` shows."""
    options = ["-r", "-z", "-M", "--numstat", f"--relative={project.snapshot.origin.prefix}"]
    listing = await project.repository.run_git("diff-tree", *options, old, new)
    fields, statistics = iter(listing.stdout.decode(errors="replace").split("\0")[:-1]), []
    for row in fields:
        added, deleted, path = row.split("\t", 2)
        old_path, path = (None, path) if path else (next(fields), next(fields))
        added_count, deleted_count = (None, None) if added == "-" else (int(added), int(deleted))
        statistics.append(FileStatistic(path, added_count, deleted_count, old_path))
    return statistics
