"""Reads the files of a goal's commits as text, and creates commits with other texts."""

from collections.abc import Mapping

from lidloop.workspace.git.origin import Origin
from lidloop.workspace.git.repository import ABSENT_MODE, NULL_BLOB, Change, Repository

MAX_TEXT_BYTES = 8 << 20
REGULAR_FILE_MODE = "100644"


class RevisionStore:
    """Text access to the private repository. Paths are relative to the project directory."""

    def __init__(self, repository: Repository, origin: Origin) -> None:
        self._repository = repository
        self._origin = origin

    async def list_paths(self, commit: str) -> frozenset[str]:
        entries = await self._repository.list_entries(commit)
        paths = (path for path in entries if path.startswith(self._origin.prefix))
        return frozenset(self._origin.format_paths(paths))

    async def read_file(self, commit: str, path: str) -> str:
        result = await self._repository.run_git(
            "cat-file", "blob", f"{commit}:{self._origin.prefix}{path}", accepted_exit_codes=(0, 128)
        )
        return _decode_text(result.stdout)

    async def read_changed_files(self, old: str, new: str) -> dict[str, tuple[str | None, str | None]]:
        """Return both texts of each changed file. An absent side is None, and a binary or huge one is ""."""
        changes = await self._repository.list_changes(old, new)
        blobs = list({*(change.old_blob, change.blob) for change in changes} - {NULL_BLOB})
        texts: list[str] = []
        async for batch in self._repository.read_blob_batches(blobs):
            texts += map(_decode_text, batch)
        text_by_blob = dict(zip(blobs, texts, strict=True))
        paths = self._origin.format_paths(change.path for change in changes)
        return {
            path: (text_by_blob.get(change.old_blob), text_by_blob.get(change.blob))
            for path, change in zip(paths, changes, strict=True)
        }

    async def combine_commits(self, commit: str, source_commit: str, texts: Mapping[str, str | None]) -> str:
        """Return a child of `commit` with `texts`, by path. None selects the file of `source_commit`."""
        edits = []
        for change in await self._repository.list_changes(commit, source_commit):
            [path] = self._origin.format_paths([change.path])
            if (text := texts.get(path)) is not None:
                content = text.encode(errors="surrogateescape")
                blob = await self._repository.run_git_text("hash-object", "-w", "--stdin", stdin=content)
                mode = REGULAR_FILE_MODE if change.old_mode == ABSENT_MODE else change.old_mode
                edits.append(Change(change.path, change.old_mode, mode, change.old_blob, blob))
            elif path in texts:
                edits.append(change)
        tree = await self._repository.create_edited_tree(commit, edits)
        return await self._repository.create_commit(tree, [commit], "Replace the check inputs")


def _decode_text(content: bytes) -> str:
    is_text = len(content) <= MAX_TEXT_BYTES and b"\0" not in content[:8000]
    return content.decode(errors="surrogateescape") if is_text else ""
