"""Converts files of the private repository to the form in which the user's `git add` would store them."""

from lidloop.workspace.git import fast_import
from lidloop.workspace.git.fast_import import EXECUTABLE_MODE, REGULAR_MODE, SYMLINK_MODE
from lidloop.workspace.git.repository import Repository, TreeEntry, hash_blob, join_null_terminated
from lidloop.workspace.git.user_git import UserGit

FILTER_ATTRIBUTES = ("filter", "ident", "working-tree-encoding")
LINE_ENDING_ATTRIBUTES = ("text", "eol", "crlf")
FILE_MODES = (REGULAR_MODE, EXECUTABLE_MODE)


class EntryConverter:
    """Applies the user's clean filters, line ending rules, `core.fileMode` and hash algorithm.

    Attributes come from the user's working tree and never from a result, so a session cannot run a filter.
    """

    def __init__(
        self,
        repository: Repository,
        git: UserGit,
        head_entries: dict[str, TreeEntry],
        start_entries: dict[str, TreeEntry],
    ) -> None:
        self._repository = repository
        self._git = git
        self._head_entries = head_entries
        self._start_entries = start_entries
        self._blobs: dict[tuple[str, TreeEntry], str] = {}  # those that are stored in the user's repository
        self._queries: dict[tuple[str, ...], str] = {}

    async def convert_entries(
        self, entries: dict[str, TreeEntry], *, store: bool = True
    ) -> dict[str, TreeEntry]:
        """Return `entries` in the user's form. With `store`, write their blobs to the user's repository."""
        blobs = {
            path: entry.blob if self._is_in_head(path, entry.blob) else self._blobs.get((path, entry))
            for path, entry in entries.items()
        }
        pending = {path: entries[path] for path, blob in blobs.items() if blob is None}
        converted = await self._convert_blobs(pending, store) if pending else {}
        if store:
            self._blobs |= {(path, entries[path]): blob for path, blob in converted.items()}
        return {
            path: TreeEntry(await self._convert_mode(path, entry.mode), blobs[path] or converted[path])
            for path, entry in entries.items()
        }

    def _is_in_head(self, path: str, blob: str) -> bool:
        return path in self._head_entries and self._head_entries[path].blob == blob

    async def _convert_mode(self, path: str, mode: str) -> str:
        """Where git ignores the executable bit, only a change by the goal counts."""
        head, start = self._head_entries.get(path), self._start_entries.get(path)
        if head and start and head.mode != mode == start.mode and {head.mode, mode} == set(FILE_MODES):
            is_trusted = (
                await self._query("config", "--type=bool", "--default=true", "core.fileMode") == "true"
            )
            return mode if is_trusted else head.mode
        return mode

    async def _convert_blobs(self, entries: dict[str, TreeEntry], store: bool) -> dict[str, str]:
        attributes = await self._read_attributes(list(entries))
        algorithm = await self._query("rev-parse", "--show-object-format")
        paths, blobs = iter(entries), {}
        async for contents in self._repository.read_blob_batches([entry.blob for entry in entries.values()]):
            stream = []
            for content, path in zip(contents, paths, strict=False):
                if entries[path].mode != SYMLINK_MODE and await self._is_converted(
                    path, content, attributes[path]
                ):
                    options = ["--stdin", f"--path={path}", *(["-w"] if store else [])]
                    blobs[path] = await self._git.read_text("hash-object", *options, stdin=content)
                else:
                    blobs[path] = hash_blob(content, algorithm)
                    stream.append(fast_import.encode_blob(content))
            if store and stream:
                await self._git.run("fast-import", "--quiet", stdin=b"".join(stream))
        return blobs

    async def _read_attributes(self, paths: list[str]) -> dict[str, set[str]]:
        """Return the names of the conversion attributes that are set, by path."""
        options = ["-z", "--stdin", *FILTER_ATTRIBUTES, *LINE_ENDING_ATTRIBUTES]
        fields = await self._git.read_list("check-attr", *options, stdin=join_null_terminated(paths))
        attributes = {path: set[str]() for path in paths}
        for path, name, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            if value not in ("unspecified", "unset"):
                attributes[path].add(name)
        return attributes

    async def _is_converted(self, path: str, content: bytes, attributes: set[str]) -> bool:
        """Return whether git may store `content` in another form, which costs a subprocess to find out."""
        if not attributes.isdisjoint(FILTER_ATTRIBUTES):
            return True
        if b"\r\n" not in content:
            return False
        autocrlf = await self._query("config", "--type=bool-or-str", "--default=false", "core.autocrlf")
        if autocrlf == "false" and not attributes:
            return False
        # A file that is committed with CRLF keeps it. Otherwise every line would change on the branch.
        head = self._head_entries.get(path)
        return not (head and b"\r\n" in (await self._git.run("cat-file", "blob", head.blob)).stdout)

    async def _query(self, *arguments: str) -> str:
        """Return the cached output of a git command that reads a setting."""
        if arguments not in self._queries:
            self._queries[arguments] = await self._git.read_text(*arguments)
        return self._queries[arguments]
