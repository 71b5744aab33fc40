"""Deduplicates the snapshots of ended goals, through hard links to a pool of packs.

The blobs of a large pack are partitioned by object id, and each partition is a pack that is named after its
objects. Two snapshots of one project therefore share every partition in which no file differs. A repository
keeps exactly the objects that it had, and depends neither on the pool nor on another repository.
"""

import asyncio
import hashlib
import os
from collections import defaultdict
from pathlib import Path

from lidloop.host.subprocesses import delete_tree
from lidloop.utils.files import sync_directory
from lidloop.workspace.git.repository import Repository

PARTITION_COUNT = 32
MIN_PACK_BYTES = 256 * 1024  # below this, the partitions' indexes take about as much as is saved
PACK_SUFFIXES = (".pack", ".idx")  # in this order, because git uses a pack once its index exists
_SHARED_PREFIX, _PRIVATE_PREFIX = "pack-shared-", "pack-private-"


def list_unshared_packs(repository_directory: Path) -> list[Path]:
    """Return the packs of a private repository that `PackPool.share_packs` would replace."""
    return [
        pack
        for pack in (repository_directory / "objects/pack").glob("pack-*.pack")
        if not pack.name.startswith((_SHARED_PREFIX, _PRIVATE_PREFIX))
        and pack.with_suffix(".idx").exists()
        and pack.stat().st_size >= MIN_PACK_BYTES
    ]


class PackPool:
    """The pool in `directory`, which must be on the same file system as the repositories."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = asyncio.Lock()

    async def share_packs(self, repository: Repository) -> None:
        """Replace the large packs of `repository`. An interruption at any point loses no object."""
        async with self._lock:
            for pack in list_unshared_packs(repository.directory):
                self._directory.mkdir(0o700, exist_ok=True)
                for name, object_ids in (await _partition_objects(repository, pack)).items():
                    await self._link_pack(repository, name, object_ids)
                await asyncio.to_thread(sync_directory, pack.parent)
                for suffix in (".idx", ".rev", ".pack"):
                    pack.with_suffix(suffix).unlink(missing_ok=True)

    async def delete_unused_packs(self) -> None:
        """Delete the pool's packs to which no repository links."""

        def delete_files() -> None:
            for file in self._directory.glob("pack-*"):
                if file.stat().st_nlink == 1:
                    file.unlink()

        async with self._lock:
            await asyncio.to_thread(delete_files)

    async def _link_pack(self, repository: Repository, name: str, object_ids: list[str]) -> None:
        listing = "".join(f"{object_id}\n" for object_id in sorted(object_ids)).encode()
        name += hashlib.sha256(listing).hexdigest()
        pooled_files = [self._directory / f"{name}{suffix}" for suffix in PACK_SUFFIXES]
        linked_files = [repository.directory / "objects/pack" / file.name for file in pooled_files]
        if all(map(Path.exists, linked_files)):
            return
        if not all(map(Path.exists, pooled_files)):
            await self._write_pack(repository, listing, pooled_files)
        for pooled_file, linked_file in zip(pooled_files, linked_files, strict=True):
            linked_file.unlink(missing_ok=True)  # from an interruption, while the original pack still exists
            os.link(pooled_file, linked_file)

    async def _write_pack(self, repository: Repository, listing: bytes, pooled_files: list[Path]) -> None:
        staging_directory = self._directory / "staging"
        await delete_tree(staging_directory)
        staging_directory.mkdir()
        options = ["-c", "core.fsync=pack,pack-metadata", "pack-objects", "-q", "--window=0"]
        checksum = await repository.run_git_text(*options, f"{staging_directory}/new", stdin=listing)
        pooled_files[-1].unlink(missing_ok=True)  # an index is never paired with another write's pack
        for file in pooled_files:
            (staging_directory / f"new-{checksum}{file.suffix}").replace(file)


async def _partition_objects(repository: Repository, pack: Path) -> dict[str, list[str]]:
    """Return the object ids of `pack` by the name prefix of their new pack."""
    entries = await repository.run_git_text("show-index", stdin=pack.with_suffix(".idx").read_bytes())
    listing = "".join(f"{entry.split()[1]}\n" for entry in entries.splitlines()).encode()
    rows = await repository.run_git_text(
        "cat-file", "--batch-check=%(objecttype) %(objectname)", stdin=listing
    )
    partitions = defaultdict(list)
    for object_type, object_id in map(str.split, rows.splitlines()):
        index = int(object_id[:4], 16) % PARTITION_COUNT
        partitions[f"{_SHARED_PREFIX}{index}-" if object_type == "blob" else _PRIVATE_PREFIX].append(
            object_id
        )
    return partitions
