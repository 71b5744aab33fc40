"""A goal's private repository. Only the broker writes it, and sandboxes can read it.

It stores files without conversion. The user's history is in a separate repository: see `history`.
"""

import asyncio
import hashlib
import os
import re
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import ProcessResult, run_program
from lidloop.workspace.git import fast_import
from lidloop_resources import render_prompt

CONFIG = """\
[core]
repositoryformatversion = 0
quotePath = false
compression = 1
excludesFile = /dev/null
attributesFile = /dev/null
[checkout]
workers = 0
[gc]
auto = 0
[user]
name = Lidloop
email = lidloop@localhost
"""
# info/attributes overrides every .gitattributes file, so a session cannot enable a filter or a driver.
ATTRIBUTES = "* -text -filter -ident !eol !working-tree-encoding !diff !merge !conflict-marker-size\n"
# By default glibc returns zlib's buffers to the kernel after each object, which takes four times as long.
MALLOC_VARIABLES = {"MALLOC_TRIM_THRESHOLD_": str(1 << 26)}
ISOLATED_GIT_VARIABLES = {
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    **MALLOC_VARIABLES,
}
FSYNC_OPTIONS = ("-c", "core.fsync=objects,pack-metadata", "-c", "core.fsyncMethod=batch")
ABSENT_MODE = "000000"
NULL_BLOB = "0" * 40
EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
MAX_FILE_BYTES = 200 << 20
BLOB_BATCH_BYTES = 32 << 20


class Change(NamedTuple):
    """The difference of one path between two trees. An absent side has `ABSENT_MODE` and `NULL_BLOB`."""

    path: str
    old_mode: str
    mode: str
    old_blob: str
    blob: str

    def invert(self) -> Change:
        return Change(self.path, self.mode, self.old_mode, self.blob, self.old_blob)


class TreeEntry(NamedTuple):
    """A file, symbolic link or submodule in a tree."""

    mode: str
    blob: str


def split_null_terminated(listing: bytes) -> list[str]:
    return os.fsdecode(listing).split("\0")[:-1]


def join_null_terminated(names: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{name}\0" for name in names))


def parse_tree_listing(listing: bytes) -> dict[str, TreeEntry]:
    """Parse the output of `git ls-tree -r -z` into entries by path."""
    rows = (row.split("\t", 1) for row in split_null_terminated(listing))
    return {path: TreeEntry(*metadata.split()[::2]) for metadata, path in rows}


def parse_blob_batch(output: bytes) -> list[bytes]:
    """Parse the output of `git cat-file --batch=%(objectsize)` into the contents."""
    contents, offset = [], 0
    while offset < len(output):
        start = output.index(b"\n", offset) + 1
        end = start + int(output[offset:start])
        contents.append(output[start:end])
        offset = end + 1
    return contents


def hash_blob(content: bytes, algorithm: str = "sha1") -> str:
    """Return the object id that git assigns to `content`."""
    digest = hashlib.new(algorithm, b"blob %d\0" % len(content), usedforsecurity=False)
    digest.update(content)
    return digest.hexdigest()


def create_file_size_error(path: str) -> LidloopError:
    message = render_prompt("workspace.file_too_large", path=path, size=MAX_FILE_BYTES >> 20)
    return LidloopError(message, code=ErrorCode.LIMIT_EXCEEDED)


def initialize_git_directory(directory: Path, ignore_rules: bytes) -> None:
    """Create the files that `git init` would, without a subprocess or the user's templates."""
    for name in ("objects/info", "refs/heads", "info"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    (directory / "HEAD").write_text("ref: refs/heads/work\n")
    (directory / "config").write_text(CONFIG)
    (directory / "info/attributes").write_text(ATTRIBUTES)
    (directory / "info/exclude").write_bytes(ignore_rules)


class Repository:
    """Git operations on the private repository in `directory`, without any of the user's configuration."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    async def run_git(
        self,
        *arguments: str | Path,
        stdin: bytes | Iterator[bytes] = b"",
        work_tree: Path | None = None,
        index: Path | None = None,
        accepted_exit_codes: Collection[int] = (0,),
    ) -> ProcessResult:
        """Run git outside the sandbox. `work_tree` must not be a directory that a session could write."""
        variables = ISOLATED_GIT_VARIABLES | {
            "GIT_DIR": str(self.directory),
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_WORK_TREE": str(work_tree or self.directory),
            "GIT_INDEX_FILE": str(index or self.directory / "no-index"),
        }
        return await run_program(
            "git",
            *FSYNC_OPTIONS,
            *arguments,
            stdin=stdin,
            working_directory=work_tree or self.directory,
            environment=variables,
            accepted_exit_codes=accepted_exit_codes,
        )

    async def run_git_text(
        self, *arguments: str, stdin: bytes | Iterator[bytes] = b"", index: Path | None = None
    ) -> str:
        return (await self.run_git(*arguments, stdin=stdin, index=index)).stdout.decode().strip()

    @asynccontextmanager
    async def create_temporary_index(self, commit: str = EMPTY_TREE) -> AsyncIterator[Path]:
        index = self.directory.with_name(f"index-{os.urandom(8).hex()}")
        try:
            if commit != EMPTY_TREE:
                await self.run_git("read-tree", commit, index=index)
            yield index
        finally:
            index.unlink(missing_ok=True)

    async def create_initial_commit(self, repository_root: Path, paths: list[str]) -> str:
        """Create a parentless commit of the user's files at `paths`, written as a single pack."""
        stream = fast_import.generate_initial_commit(repository_root, paths)
        return await self.run_git_text(
            "-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", "--depth=0", stdin=stream
        )

    async def create_commit(
        self, tree: str, parents: list[str], message: str, author: tuple[str, str] | None = None
    ) -> str:
        """`author` is the name and the email address of a commit that no session wrote."""
        identity = ["-c", f"author.name={author[0]}", "-c", f"author.email={author[1]}"] if author else []
        options = [argument for parent in parents for argument in ("-p", parent)]
        text = message.replace("\0", "").strip() + "\n"
        return await self.run_git_text(
            *identity, "commit-tree", *options, tree, stdin=text.encode(errors="replace")
        )

    async def import_pack(self, tree: str, pack: bytes) -> None:
        """Import and validate a session's `pack`, and check the size of every file in `tree`."""
        if any(pack[8:12]):  # the object count in the pack header
            await self.run_git("index-pack", "--stdin", "--strict", stdin=pack)
        listing = await self.run_git("ls-tree", "-r", "-t", "--long", "-z", tree)
        for size, path in re.findall(rb" (\d{9,})\t([^\0]*)", listing.stdout):
            if int(size) > MAX_FILE_BYTES:
                raise create_file_size_error(path.decode(errors="replace"))

    async def list_entries(self, tree: str) -> dict[str, TreeEntry]:
        return parse_tree_listing((await self.run_git("ls-tree", "-r", "-z", tree)).stdout)

    async def list_changes(self, old: str, new: str, *options: str) -> list[Change]:
        listing = await self.run_git("diff-tree", "-r", "-z", "--no-renames", *options, old, new)
        fields = split_null_terminated(listing.stdout)
        rows = zip(fields[::2], fields[1::2], strict=True)
        return [Change(path, *metadata[1:].split()[:4]) for metadata, path in rows]

    async def find_renames(self, old: str, new: str) -> dict[str, str]:
        """Return the source path of each rename from `old` to `new`, by destination path."""
        options = ["-r", "-z", "-M", "--name-status", "--diff-filter=R"]
        fields = split_null_terminated((await self.run_git("diff-tree", *options, old, new)).stdout)
        return dict(zip(fields[2::3], fields[1::3], strict=True))

    async def create_edited_tree(self, commit: str, changes: Iterable[Change]) -> str:
        """Return the tree of `commit` with `changes` applied."""
        deletions_first = sorted(changes, key=lambda change: change.mode != ABSENT_MODE)
        rows = join_null_terminated(
            f"{change.mode} {change.blob}\t{change.path}" for change in deletions_first
        )
        async with self.create_temporary_index(commit) as index:
            options = ["--add", "--replace", "-z", "--index-info"]
            await self.run_git("update-index", *options, stdin=rows, index=index)
            return await self.run_git_text("write-tree", index=index)

    async def merge_commits(
        self, ours: str, theirs: str, *, detect_directory_renames: bool = True
    ) -> tuple[str, list[str]]:
        """Return the merged tree, which has markers in conflicting files, and the conflicting paths."""
        configuration = [] if detect_directory_renames else ["-c", "merge.directoryRenames=false"]
        options = ["--write-tree", "-z", "--name-only", "--no-messages"]
        result = await self.run_git(
            *configuration, "merge-tree", *options, ours, theirs, accepted_exit_codes=(0, 1)
        )
        tree, *conflicts = split_null_terminated(result.stdout)
        if result.exit_code == 0:
            return tree, []
        # A directory rename conflict has no path.
        return tree, list(dict.fromkeys(filter(None, conflicts))) or ["."]

    async def merge_trees(
        self, base: str, ours: str, theirs: str, *, detect_directory_renames: bool = True
    ) -> tuple[str, list[str]]:
        """Like `merge_commits`, with the files of `base` as the common ancestor. Each may be a tree."""
        base_commit = await self.create_commit(f"{base}^{{tree}}", [], "Base")
        our_commit, their_commit = await asyncio.gather(
            self.create_commit(f"{ours}^{{tree}}", [base_commit], "Ours"),
            self.create_commit(f"{theirs}^{{tree}}", [base_commit], "Theirs"),
        )
        return await self.merge_commits(
            our_commit, their_commit, detect_directory_renames=detect_directory_renames
        )

    async def find_merge_base(self, first: str, second: str) -> str:
        return first if first == second else await self.run_git_text("merge-base", first, second)

    async def read_blob_batches(self, blobs: list[str]) -> AsyncIterator[list[bytes]]:
        """Yield the contents of `blobs` in order, in batches of at most `BLOB_BATCH_BYTES` or one blob."""
        if not blobs:
            return
        sizes = await self.run_git_text("cat-file", "--batch-check=%(objectsize)", stdin=_join_lines(blobs))
        batch: list[str] = []
        batch_bytes = 0
        for blob, size in zip(blobs, map(int, sizes.split()), strict=True):
            if batch and batch_bytes + size > BLOB_BATCH_BYTES:
                yield await self._read_blobs(batch)
                batch, batch_bytes = [], 0
            batch.append(blob)
            batch_bytes += size
        yield await self._read_blobs(batch)

    async def _read_blobs(self, blobs: list[str]) -> list[bytes]:
        result = await self.run_git("cat-file", "--batch=%(objectsize)", stdin=_join_lines(blobs))
        return parse_blob_batch(result.stdout)


def _join_lines(lines: list[str]) -> bytes:
    return "\n".join(lines).encode()
