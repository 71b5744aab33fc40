"""Finds the test fixtures among the tracked files that have a secret's name."""

from collections.abc import Iterable

from lidloop.sandbox.secrets import SecretFilter, read_file_head
from lidloop.workspace.git.origin import FileInventory
from lidloop.workspace.git.repository import hash_blob
from lidloop.workspace.git.user_git import FATAL_EXIT_CODE, UserGit

SHA1_LENGTH = 40


async def find_committed_fixtures(
    git: UserGit, inventory: FileInventory, secrets: SecretFilter, withheld_paths: Iterable[str]
) -> set[str]:
    """Return the fixtures among `withheld_paths` that are as in HEAD. A local edit may add a real secret."""
    contents = {
        path: read_file_head(git.directory / path)
        for path in withheld_paths
        if path in inventory.tracked and path.isprintable()
    }
    candidates = {path for path, content in contents.items() if secrets.is_fixture(path, content)}
    fixtures = set()
    for prefix in sorted(["", *inventory.nested_repositories], reverse=True):
        if not (paths := [path for path in candidates if path.startswith(prefix)]):
            continue
        candidates.difference_update(paths)
        result = await UserGit(git.directory / prefix, git.variables).run(
            "cat-file",
            "--batch-check=%(objectname)",
            stdin="".join(f"HEAD:{path.removeprefix(prefix)}\n" for path in paths).encode(),
            accepted_exit_codes=(0, FATAL_EXIT_CODE),
        )
        for path, blob in zip(paths, result.stdout.decode().splitlines(), strict=False):
            algorithm = "sha1" if len(blob) == SHA1_LENGTH else "sha256"
            variants = (contents[path], contents[path].replace(b"\r\n", b"\n"))
            if any(hash_blob(content, algorithm) == blob for content in variants):
                fixtures.add(path)
    return fixtures
