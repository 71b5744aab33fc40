"""Path resolution and file access for a session's tools.

Every access goes through the session's sandbox, as a command or through its `SandboxFilesystem`, so no
symlink or race can reach a file that a command could not.
"""

import errno
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import NamedTuple, cast

from lidloop.sandbox.command import CapturedOutput
from lidloop.sandbox.filesystem import PathKind
from lidloop.tools.base import CallContext, ToolError
from lidloop.tools.guard import Guard
from lidloop.utils.text import truncate_middle
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

COMMAND_TIMEOUT_SECONDS = 60
MAX_PATH_LENGTH = 4096
MAX_DIRECT_READ_BYTES = 1 << 20

# Prints the `PathKind` of $p, its suffix that does not exist, and the real path of the rest.
_RESOLVE_SCRIPT = """
if [ -f "$p" ]; then kind=file; elif [ -d "$p" ]; then kind=directory; elif [ -e "$p" ]; then kind=special
else kind=missing; fi
suffix=
until [ -e "${p:-/}" ]; do [ -L "$p" ] && kind=dangling; suffix=/${p##*/}$suffix; p=${p%/*}; done
printf '%s\\0%s\\0' "$kind" "$suffix"; exec realpath -- "${p:-/}"
"""


class ResolvedPath(NamedTuple):
    """A path from a tool call, as the sandbox sees it."""

    name: str  # relative to the project directory, or absolute if outside it
    real_name: str  # `name` with symlinks resolved
    real_path: str  # `real_name` as an absolute path
    existing_prefix: str  # the longest prefix of `real_path` that exists
    kind: PathKind
    needs_grant: bool  # outside what the contract lets the session read

    def require_kind(self, *kinds: PathKind) -> None:
        if self.kind not in kinds:
            raise ToolError(render_prompt(f"tools.path_is_{self.kind}", path=self.name))


def get_content_limit(context: CallContext) -> int:
    """Return the bytes that a result may use before its truncation note."""
    return max(context.max_result_bytes - 200, 200)


class ToolFilesystem:
    """Resolves paths in a workspace, checks them with the guard, and reads and writes the files."""

    def __init__(self, workspace: Workspace, guard: Guard) -> None:
        self._workspace = workspace
        self._guard = guard

    async def resolve_for_read(self, path: str) -> ResolvedPath:
        await self._workspace.provide_granted_files()
        resolved = await self._resolve_and_check(path, self._guard.check_read)
        if resolved.kind != "missing":
            return resolved
        if not (file := self._workspace.withheld_files.get_requestable_files().get(resolved.name)):
            return resolved
        if request_id := await self._workspace.request_withheld_file(file):
            raise ToolError(render_prompt("workspace.file_withheld", path=resolved.name, request=request_id))
        return await self._resolve_and_check(path, self._guard.check_read)

    async def resolve_for_search(self, path: str) -> ResolvedPath:
        return await self._resolve_and_check(path, self._guard.check_search)

    async def resolve_for_write(self, path: str) -> ResolvedPath:
        resolved = await self._resolve_path(self._get_absolute_path(path))
        # Outside the project, only a sandbox's private directories are writable.
        is_on_host = resolved.real_name.startswith("/") and not self._guard.is_sandboxed
        if is_on_host or not self._workspace.is_writable(resolved.real_path):
            raise ToolError(render_prompt("tools.outside_project", path=resolved.name))
        self._guard.check_write(resolved.name, resolved.real_name)
        return resolved

    async def read_small_file(self, path: ResolvedPath) -> bytes | None:
        """Read a file of the workspace without a command. Return None if it needs `run_script`."""
        is_host_file = path.real_name.startswith("/") and not self._workspace.is_writable(path.real_path)
        if path.needs_grant or is_host_file:
            return None
        filesystem = await self._workspace.get_filesystem()
        try:
            return filesystem.read_file(path.real_path, MAX_DIRECT_READ_BYTES)
        except OSError:
            return None

    async def update_file(
        self, path: ResolvedPath, transform: Callable[[bytes], bytes], max_bytes: int
    ) -> tuple[bytes, bytes]:
        """Replace a file's content with `transform(content)`, and return both. A missing file is empty.

        Nothing is awaited between the read and the write, so no other tool call can change the file then.
        """
        filesystem, old_data = await self._workspace.get_filesystem(), b""
        try:
            with suppress(FileNotFoundError):
                old_data = filesystem.read_file(path.real_path, max_bytes)
            new_data = transform(old_data)
            filesystem.write_file(path.real_path, new_data)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise create_size_error(path.name, max_bytes) from error
            raise _create_failure(f"{path.name}: {error.strerror}") from error
        return old_data, new_data

    async def run_script(self, path: ResolvedPath, script: str, max_bytes: int) -> CapturedOutput:
        """Run `script` with `path` in $p, and keep `max_bytes` of output. Raise `ToolError` if it fails."""
        return await self._run_script(path.real_path, script, max_bytes, is_granted=path.needs_grant)

    def get_display_name(self, path: str) -> str:
        """Return an absolute `path` relative to the project directory, or unchanged if it is outside."""
        root = self._workspace.root
        return path[len(root) + 1 :] or "." if f"{path}/".startswith(f"{root}/") else path

    async def _resolve_and_check(self, path: str, check: Callable[..., None]) -> ResolvedPath:
        absolute_path = self._get_absolute_path(path)
        if self._workspace.is_readable(absolute_path):
            resolved = await self._resolve_path(absolute_path)
            if resolved.kind != "missing" or not self._is_placeholder_directory(resolved.existing_prefix):
                check(resolved.name, resolved.real_name, needs_grant=resolved.needs_grant)
                return resolved
        # Check before resolving: even the kind of the path is private until the user grants access.
        check(absolute_path, absolute_path, needs_grant=True)
        resolved = await self._resolve_path(absolute_path, is_granted=True)
        self._guard.check_search(resolved.name, resolved.real_name)
        return resolved

    def _is_placeholder_directory(self, directory: str) -> bool:
        """Return whether the sandbox shows `directory` as empty: home, or an ancestor of the project."""
        is_ancestor = self._guard.project_directory.startswith(f"{directory}/")
        is_home = directory == str(Path.home())
        return (is_home or is_ancestor) and directory != "/tmp" and self._guard.is_sandboxed

    def _get_absolute_path(self, path: str) -> str:
        """Normalize `path`. Relative paths, and those under the project's host path, map to the workspace."""
        if not path or len(path) > MAX_PATH_LENGTH:
            raise ToolError(render_prompt("tools.invalid_path", max_length=MAX_PATH_LENGTH))
        root, project_directory = self._workspace.root, self._guard.project_directory
        expanded = f"{Path.home()}{path[1:]}" if f"{path}/".startswith("~/") else path
        absolute = "/" + posixpath.normpath(posixpath.join(root, validate_shell_text(expanded))).lstrip("/")
        if self.get_display_name(absolute) == absolute and f"{absolute}/".startswith(f"{project_directory}/"):
            return root + absolute.removeprefix(project_directory)
        return absolute

    async def _resolve_path(self, path: str, *, is_granted: bool = False) -> ResolvedPath:
        name = self.get_display_name(path)
        if (
            name != path
            and not is_granted
            and (kind := (await self._workspace.get_filesystem()).get_kind(path))
        ):
            return ResolvedPath(name, name, path, path, kind, not self._workspace.is_readable(path))
        output = await self._run_script(path, _RESOLVE_SCRIPT, 4 * MAX_PATH_LENGTH, is_granted=is_granted)
        kind_name, suffix, prefix = (field.decode(errors="replace") for field in output.stdout.split(b"\0"))
        prefix = prefix.removesuffix("\n").rstrip("/")
        real_path = prefix + suffix or "/"
        needs_grant = is_granted or not self._workspace.is_readable(real_path)
        real_name = self.get_display_name(real_path)
        return ResolvedPath(name, real_name, real_path, prefix, cast(PathKind, kind_name), needs_grant)

    async def _run_script(
        self, path: str, script: str, max_bytes: int, *, is_granted: bool
    ) -> CapturedOutput:
        command = validate_shell_text(f"p={quote(path)}\n{script}")
        output = await self._workspace.capture_output(
            command, COMMAND_TIMEOUT_SECONDS, max_bytes, path if is_granted else None
        )
        if output.stop_cause not in (None, "output"):
            raise _create_failure(render_prompt(f"workspace.stopped_{output.stop_cause}"))
        if output.exit_code != 0 and not output.stop_cause:
            raise create_script_error(output)
        return output


def validate_shell_text(text: str) -> str:
    """Return `text`, or raise `ToolError` if it contains a NUL or a lone surrogate."""
    if re.search("[\0\ud800-\udfff]", text):
        raise ToolError(render_prompt("tools.invalid_character"))
    return text


def create_size_error(name: str, max_bytes: int) -> ToolError:
    return ToolError(render_prompt("tools.file_too_large", path=name, max_mebibytes=max_bytes >> 20))


def create_script_error(output: CapturedOutput) -> ToolError:
    return _create_failure(truncate_middle(output.stderr.strip(), 1000))


def _create_failure(reason: str) -> ToolError:
    return ToolError(render_prompt("tools.failed", reason=reason))
