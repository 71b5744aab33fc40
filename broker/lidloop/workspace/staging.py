"""Git operations on a workspace that a session can write. They run in the sandbox and are not trusted.

They use the private repository's configuration and a separate index, so the session's .git has no effect.
"""

import json
import os
import re
from collections.abc import Iterable
from itertools import batched
from shlex import quote

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import (
    MAX_OUTPUT_BYTES,
    create_output_size_error,
    find_executable,
    raise_if_disk_full,
)
from lidloop.sandbox.sandbox import Sandbox
from lidloop.workspace.check_outputs import CheckOutputs
from lidloop.workspace.git.repository import (
    ISOLATED_GIT_VARIABLES,
    MAX_FILE_BYTES,
    create_file_size_error,
    split_null_terminated,
)
from lidloop.workspace.layout import Layout

TIMEOUT_SECONDS = 600
TOO_LARGE_EXIT_CODE = 3
DEPENDENCY_FILES = (
    "*.lock", "*.lockb", "*-lock.json", "*-lock.yaml", "requirements*.txt", "package.json", "pyproject.toml",
    "setup.py", "setup.cfg", "Cargo.toml", "go.mod", "go.sum", "Gemfile", "pom.xml", "build.gradle*",
)  # fmt: skip

# The refresh keeps `git add` from storing again each file that the last second of the checkout wrote.
# The loop adds a placeholder for each nested repository, which git would otherwise add as a submodule.
# Sizes are checked before `git add`, which would spend minutes on a very large file.
STAGE_SCRIPT = r"""
git update-index -q --refresh || true
while git ls-files -z -m -o --exclude-standard > "$staging/changed"; [ -s "$staging/changed" ]; do
  nested=$(tr '\0\n' '\n?' < "$staging/changed" | grep -a '/$') && [ "$nested" != "$previous" ] || break
  previous=$nested
  while IFS= read -r directory; do
    git update-index --add --cacheinfo "100644,$head,$prefix$directory.absent"
  done <<<"$nested"
done
[ ! -s "$staging/changed" ] || xargs -0 ls -ldn -- < "$staging/changed" 2>/dev/null |
  awk -v limit="$max_file_bytes" '$5 > limit || (total += $5) > 5 * limit { print > "/dev/stderr"; exit 3 }'
git add --all --ignore-errors . || [ $? = 1 ]
tree=$(git write-tree) old=$(git rev-parse "$head^{tree}")
[ "$tree" != "$old" ] || exit 0
echo "$tree"
printf '%s\n' "$tree" "^$old" | git pack-objects --quiet --revs --local --window=0 --stdout
"""
# Prints the untracked paths, an empty entry, and a row of `diff-index` and a path for each modified file.
CHECK_OUTPUTS_SCRIPT = r"""
git ls-files -z -o --exclude-standard --directory --no-empty-directory --full-name
printf '\0'
[ -z "$include_tracked" ] || { git add --update; git diff-index -z --cached --diff-filter=M "$head"; }
"""
RESET_INDEX_SCRIPT = 'chmod -R u+rwx "$staging"; find "$staging" -mindepth 1 -delete; git read-tree "$head"'


class StagingArea:
    """The broker's own git index for a workspace."""

    def __init__(self, layout: Layout, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        variables = {
            **ISOLATED_GIT_VARIABLES,
            "GIT_DIR": layout.sandbox_git_directory,
            "GIT_WORK_TREE": layout.sandbox_repository_root,
            "GIT_INDEX_FILE": layout.sandbox_staging_directory / "index",
            "GIT_OBJECT_DIRECTORY": layout.sandbox_staging_directory,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": json.dumps(
                f"{layout.sandbox_git_directory}/objects", ensure_ascii=False
            ),
            "PATH": "/usr/bin:/bin",
            "LC_ALL": "C",
            "prefix": layout.snapshot.origin.prefix,
            "max_file_bytes": MAX_FILE_BYTES,
            "staging": layout.sandbox_staging_directory,
            "checkout_index": sandbox.io_mount_path / "index",
        }
        exports = " ".join(f"{name}={quote(str(value))}" for name, value in variables.items())
        self._script_prefix = f'set -e; export {exports}; git() {{ {quote(find_executable("git"))} "$@"; }}\n'

    async def stage_changes(self, head: str, reset_index: bool) -> tuple[str, bytes] | None:
        """Return the tree of all unignored files and a pack of its new objects, or None if it is `head`'s."""
        preamble = RESET_INDEX_SCRIPT if reset_index else '[ -s "$GIT_INDEX_FILE" ]'
        if not (output := await self._run_script(f"head={head}; {preamble}{STAGE_SCRIPT}")):
            return None
        tree, _, pack = output.partition(b"\n")
        if not re.fullmatch(rb"[0-9a-f]{40}", tree):
            raise LidloopError("Git returned no tree id for the workspace.", code=ErrorCode.SUBPROCESS_FAILED)
        return tree.decode(), pack

    async def switch_commit(self, old: str, new: str, head_commits: dict[str, str]) -> None:
        """Update the files from the commit `old` to `new`, and each of the session's .git that still works.

        `head_commits` has the new HEAD of each .git, by the path of its working tree from the root.
        """
        commands = [
            f"git read-tree --reset -u {old} {new}",
            'cd "$GIT_WORK_TREE"; unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_OBJECT_DIRECTORY',
            *(
                f"git -C {quote(prefix)} --git-dir=.git reset --quiet {commit} -- || true"
                for prefix, commit in head_commits.items()
            ),
        ]
        await self._run_script("; ".join(commands))

    async def list_modified_paths(self, commit: str) -> list[str]:
        """Return the files of `commit` that differ, by the checkout's index, which no session can write."""
        script = f"""export GIT_INDEX_FILE="$staging/modified-$$"; trap 'rm -f "$GIT_INDEX_FILE"' EXIT
            cp -p "$checkout_index" "$GIT_INDEX_FILE"; git read-tree --reset {commit}
            git diff -z --name-only --no-renames --diff-filter=a {commit} --"""
        return split_null_terminated(await self._run_script(script))

    async def find_check_outputs(self, head: str, include_tracked: bool) -> CheckOutputs:
        """Return the unignored paths that `head` lacks and, with `include_tracked`, its modified files."""
        variables = f"head={head} include_tracked={'1' if include_tracked else ''}"
        fields = (await self._run_script(variables + CHECK_OUTPUTS_SCRIPT)).split(b"\0")[:-1]
        separator_index = fields.index(b"")
        rows = batched(fields[separator_index + 1 :], 2, strict=True)
        return CheckOutputs(
            frozenset(fields[:separator_index]), {path: row.split()[3].decode() for row, path in rows}
        )

    async def list_session_staged_paths(self, start_commit: str) -> list[str]:
        """Return the files that the index of the session's own .git adds to or modifies in `start_commit`."""
        script = f"""export GIT_INDEX_FILE="$GIT_WORK_TREE/.git/index"
            git diff-index -z --cached --name-only --diff-filter=d {start_commit} || true"""
        return split_null_terminated(await self._run_script(script))

    async def list_ignored_paths(self) -> list[str]:
        return split_null_terminated(
            await self._run_script("git ls-files -z -o -i --exclude-standard --directory --full-name :/")
        )

    async def list_paths(self, patterns: Iterable[str]) -> list[str]:
        """Return the unignored files that match one of `patterns` in any directory."""
        pathspecs = " ".join(quote(f":(top,glob)**/{pattern}") for pattern in patterns)
        return split_null_terminated(
            await self._run_script(f"git ls-files -z -c -o --exclude-standard --full-name {pathspecs}")
        )

    async def get_dependency_checksums(self) -> dict[str, str]:
        """Return the checksum of each manifest and lock file, by path relative to the project directory."""
        pathspecs = " ".join(quote(f":(top,glob)**/{name}") for name in DEPENDENCY_FILES)
        script = f"git ls-files -z -c -o --exclude-standard {pathspecs} | xargs -0 cksum -- /dev/null || true"
        rows = (row.split(" ", 2) for row in os.fsdecode(await self._run_script(script)).splitlines()[1:])
        return {row[2]: row[0] for row in rows if len(row) == 3}

    async def _run_script(self, script: str) -> bytes:
        result = await self._sandbox.capture(self._script_prefix + script, TIMEOUT_SECONDS, MAX_OUTPUT_BYTES)
        if result.exit_code != 0:
            raise_if_disk_full(result.stderr)
        if result.stop_cause == "output":
            raise create_output_size_error()
        if result.exit_code == TOO_LARGE_EXIT_CODE:
            raise create_file_size_error(result.stderr.strip().split(None, 8)[-1])  # a row of `ls -l`
        if result.exit_code != 0:
            cause = result.stop_cause or result.stderr[-500:]
            raise LidloopError(f"Git failed in the workspace: {cause}", code=ErrorCode.SUBPROCESS_FAILED)
        return result.stdout
