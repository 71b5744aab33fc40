"""Copies the objects of a commit's ancestry from the user's repository, without the withheld blobs."""

import asyncio
import json
import os
import re
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from lidloop.sandbox import secrets
from lidloop.sandbox.secrets import SecretFilter
from lidloop.workspace.git.fast_import import SUBMODULE_MODE
from lidloop.workspace.git.repository import EMPTY_TREE, TreeEntry, hash_blob, parse_blob_batch
from lidloop.workspace.git.user_git import UserGit

MAX_KEY_FILE_BYTES = 8 << 10
MAX_INSPECTED_BYTES = 1 << 20  # a larger settings file or fixture is withheld
BLOBS_PER_BATCH = 4096
COMMITS_PER_BATCH = 5000
# The mode, object id and path of each entry that `git diff-tree -z` reports as added or changed.
_NEW_ENTRY_PATTERN = re.compile(rb":\d{6} (\d{6}) \w{40} (\w{40}) [AMT]\0([^\0]*)\0")


class Ancestry(NamedTuple):
    """The most recent commits of a history, and the blobs that are left out of them."""

    commits: set[bytes]
    shallow_commits: list[bytes]  # those with a parent that is not in `commits`
    withheld_blobs: set[bytes]


class ObjectCopier:
    """Reads the repository of `git`, whose paths are relative to the root if `prefix` is prepended."""

    def __init__(self, git: UserGit, prefix: str, secret_filter: SecretFilter) -> None:
        self._git = git
        self._prefix = prefix
        self._secrets = secret_filter

    async def list_ancestry(
        self, head: str, head_entries: dict[str, TreeEntry], max_commit_count: int, is_partial_clone: bool
    ) -> tuple[Ancestry, list[bytes]]:
        """Return the ancestry of `head`, and the objects to copy for it."""
        options = [f"--max-count={max_commit_count}", "--no-commit-header", "--format=%H %T %P"]
        rows = [row.split() for row in (await self._git.run("rev-list", *options, head)).stdout.splitlines()]
        trees = {commit: tree for commit, tree, *_ in rows}
        tree_pairs = [
            b"%b %b\n" % ((parents and trees.get(parents[0])) or EMPTY_TREE.encode(), tree)
            for _, tree, *parents in rows
        ]
        objects, blobs_by_path = await self._list_new_entries(tree_pairs)
        present_objects = await self._list_present_objects() if is_partial_clone else None
        withheld_blobs = await self._find_withheld_blobs(blobs_by_path, head_entries, present_objects)
        shallow_commits = [
            commit for commit, _, *parents in rows if any(parent not in trees for parent in parents)
        ]
        return Ancestry(set(trees), shallow_commits, withheld_blobs), [
            name
            for name in (*trees, *trees.values(), *objects)
            if name not in withheld_blobs and (present_objects is None or name in present_objects)
        ]

    async def write_pack(
        self, objects: list[bytes], source_directory: Path, target_directory: Path
    ) -> list[str]:
        """Pack exactly `objects`, and return the packs' names. No other object is a delta's base."""
        git = UserGit(self._git.directory, {})
        git.variables = self._git.variables | {
            "GIT_OBJECT_DIRECTORY": str(target_directory),  # git writes its temporary files there
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": json.dumps(str(source_directory), ensure_ascii=False),
        }
        options = ["--quiet", "--window=0", "--compression=1", "--delta-base-offset"]
        base_name = f"{target_directory}/pack/pack"
        return (await git.read_text("pack-objects", *options, base_name, stdin=_join_lines(objects))).split()

    async def _list_new_entries(
        self, tree_pairs: list[bytes]
    ) -> tuple[list[bytes], dict[bytes, list[bytes]]]:
        """Return the trees and blobs that the second tree of each pair adds, and the blobs by path.

        `rev-list --objects` would give only one path of each blob, and another one may be withheld.
        """
        objects: list[bytes] = []
        blobs_by_path: dict[bytes, list[bytes]] = {}
        batches = batched(tree_pairs, COMMITS_PER_BATCH, strict=False)
        options = ["--stdin", "-r", "-t", "-z", "--no-renames", "--no-abbrev"]

        async def process_batches() -> None:
            for batch in batches:
                listing = (await self._git.run("diff-tree", *options, stdin=b"".join(batch))).stdout
                await asyncio.to_thread(_add_new_entries, listing, objects, blobs_by_path)

        workers = (process_batches() for _ in range(os.process_cpu_count() or 1))
        for error in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
            raise error
        return objects, blobs_by_path

    async def _list_present_objects(self) -> set[bytes]:
        options = ["--batch-all-objects", "--unordered", "--batch-check=%(objectname)"]
        return set((await self._git.run("cat-file", *options)).stdout.split())

    async def _find_withheld_blobs(
        self,
        blobs_by_path: dict[bytes, list[bytes]],
        head_entries: dict[str, TreeEntry],
        present_objects: set[bytes] | None,
    ) -> set[bytes]:
        """Return each blob that is a secret at any of its paths, unless HEAD shows it at another path."""
        candidates = await asyncio.to_thread(self._select_candidates, blobs_by_path, head_entries)
        if present_objects is not None:
            candidates = [(path, blob) for path, blob in candidates if blob in present_objects]
        if not candidates:
            return set()
        result = await self._git.run(
            "cat-file", "--batch-check=%(objectsize)", stdin=_join_lines([blob for _, blob in candidates])
        )
        secret_entries, inspected = set(), []
        for (path, blob), size in zip(candidates, map(int, result.stdout.split()), strict=True):
            is_named = self._secrets.is_withheld_by_path(self._prefix + path) or _is_settings_file(path)
            if size <= (MAX_INSPECTED_BYTES if is_named else MAX_KEY_FILE_BYTES):
                inspected.append((path, blob))
            elif is_named:
                secret_entries.add((path, blob))
        for batch in batched(inspected, BLOBS_PER_BATCH, strict=False):
            stdin = _join_lines([blob for _, blob in batch])
            output = (await self._git.run("cat-file", "--batch=%(objectsize)", stdin=stdin)).stdout
            contents = zip(batch, parse_blob_batch(output), strict=True)
            secret_entries.update(entry for entry, content in contents if self._is_secret(entry[0], content))
        entries = ((path, entry.blob.encode()) for path, entry in head_entries.items())
        visible_blobs = {blob for path, blob in entries if (path, blob) not in secret_entries}
        return {blob for _, blob in secret_entries} - visible_blobs - {hash_blob(b"").encode()}

    def _select_candidates(
        self, blobs_by_path: dict[bytes, list[bytes]], head_entries: dict[str, TreeEntry]
    ) -> list[tuple[str, bytes]]:
        """Return the (path, blob) pairs that may be secrets. A private key that HEAD tracks is a fixture."""
        candidates: list[tuple[str, bytes]] = []
        for raw_path, blobs in blobs_by_path.items():
            path = os.fsdecode(raw_path)
            may_be_key = path not in head_entries and secrets.KEY_FILE_NAME_PATTERN.fullmatch(
                path.rpartition("/")[2]
            )
            if (
                may_be_key
                or _is_settings_file(path)
                or self._secrets.is_withheld_by_path(self._prefix + path)
            ):
                candidates += ((path, blob) for blob in dict.fromkeys(blobs))
        return candidates

    def _is_secret(self, path: str, content: bytes) -> bool:
        if self._secrets.is_fixture(self._prefix + path, content):
            return False
        pattern = secrets.CREDENTIAL_PATTERN if _is_settings_file(path) else secrets.PRIVATE_KEY_PATTERN
        return self._secrets.is_withheld_by_path(self._prefix + path) or bool(pattern.search(content))


def _add_new_entries(listing: bytes, objects: list[bytes], blobs_by_path: dict[bytes, list[bytes]]) -> None:
    submodule_mode = SUBMODULE_MODE.encode()
    for match in _NEW_ENTRY_PATTERN.finditer(listing):
        mode, name, path = match.groups()
        if mode != submodule_mode:
            objects.append(name)
            if mode != b"040000":
                blobs_by_path.setdefault(path, []).append(name)


def _is_settings_file(path: str) -> bool:
    return path.rpartition("/")[2] in secrets.SETTINGS_NAMES


def _join_lines(lines: list[bytes]) -> bytes:
    return b"\n".join([*lines, b""])
