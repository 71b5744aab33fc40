"""The Read, Write and Edit tools."""

import io
from codecs import BOM_UTF8
from itertools import islice

from lidloop.tools import text_format
from lidloop.tools.base import CallContext, Tool, ToolError, ToolParams, create_tool
from lidloop.tools.filesystem import (
    MAX_DIRECT_READ_BYTES,
    ResolvedPath,
    ToolFilesystem,
    create_size_error,
    get_content_limit,
)
from lidloop.tools.guard import Guard
from lidloop.tools.read_tracker import ReadTracker
from lidloop.tools.search import GlobParams, GrepParams, SearchTools
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

DEFAULT_LINE_COUNT = 2000
MAX_LINE_BYTES = 2000
MAX_EDIT_BYTES = 16 << 20


class ReadParams(ToolParams):
    """Parameters of Read. `offset` is the first line number, and `limit` the number of lines."""

    file_path: str
    offset: int | None = None
    limit: int | None = None


class WriteParams(ToolParams):
    """Parameters of Write."""

    file_path: str
    content: str


class EditParams(ToolParams):
    """Parameters of Edit."""

    file_path: str
    old_string: str
    new_string: str
    replace_all: bool = False


def create_file_tools(workspace: Workspace, guard: Guard) -> list[Tool]:
    """Create the file tools of one session. Sessions may share a workspace, but never these tools."""
    filesystem = ToolFilesystem(workspace, guard)
    files, search = _FileTools(filesystem), SearchTools(filesystem, guard)
    return [
        create_tool("Read", ReadParams, files.read_file, parallel=True, idempotent=True),
        create_tool("Glob", GlobParams, search.run_glob, parallel=True, idempotent=True),
        create_tool("Grep", GrepParams, search.run_grep, parallel=True, idempotent=True),
        create_tool("Write", WriteParams, files.write_file),
        create_tool("Edit", EditParams, files.edit_file),
    ]


class _FileTools:
    def __init__(self, filesystem: ToolFilesystem) -> None:
        self._filesystem = filesystem
        self._tracker = ReadTracker()

    async def read_file(self, params: ReadParams, context: CallContext) -> str:
        first_line = min(max(params.offset or 1, 1), 10**12)
        line_count = min(max(params.limit or 0, 0), 10**6) or DEFAULT_LINE_COUNT
        max_bytes = get_content_limit(context)
        max_line_bytes = max_bytes // 2 if line_count == 1 else min(MAX_LINE_BYTES, max_bytes // 2)
        path = await self._filesystem.resolve_for_read(params.file_path)
        path.require_kind("file")
        data = await self._filesystem.read_small_file(path)
        # One more line, and one more byte of each, show whether anything is truncated.
        excerpt = await self._read_lines(
            path, data, first_line, line_count + 1, max_line_bytes + 1, max_bytes + max_line_bytes
        )
        text_format.reject_binary(path.name, excerpt)
        if not excerpt:
            key = "tools.offset_past_end" if first_line > 1 else "tools.empty_file"
            return render_prompt(key, path=path.name, offset=first_line)
        result, complete_ranges = _format_lines(excerpt, first_line, line_count, max_line_bytes, max_bytes)
        if data is not None:
            self._tracker.record_read(path.real_path, data, complete_ranges, context)
        return result

    async def write_file(self, params: WriteParams, context: CallContext) -> str:
        """Create a file, or replace one whose current content the model has seen in full."""
        content = text_format.encode_text(params.content)
        path = await self._filesystem.resolve_for_write(params.file_path)
        path.require_kind("file", "missing")

        def replace_content(old_data: bytes) -> bytes:
            if not old_data or old_data == content:
                return content
            new_data = text_format.match_format(path.name, old_data, content)
            if new_data != old_data:
                self._require_seen(path, old_data, context)
            return new_data

        old_data, new_data = await self._filesystem.update_file(path, replace_content, MAX_EDIT_BYTES)
        self._tracker.record_write(path.real_path, new_data, context)
        keys = ["tools.written"]
        if new_data != content:
            keys.append("tools.format_kept")
        if old_data and content and old_data.endswith(b"\n") != content.endswith(b"\n"):
            keys.append(
                "tools.final_newline_added" if content.endswith(b"\n") else "tools.final_newline_removed"
            )
        return " ".join(render_prompt(key, path=path.name) for key in keys)

    async def edit_file(self, params: EditParams, context: CallContext) -> str:
        """Replace exact text. This needs no earlier Read, because no other byte of the file changes."""
        old, new = text_format.encode_text(params.old_string), text_format.encode_text(params.new_string)
        path = await self._filesystem.resolve_for_write(params.file_path)
        path.require_kind("file")
        if not old:
            raise ToolError(render_prompt("tools.old_string_empty"))
        if old == new:
            raise ToolError(render_prompt("tools.strings_equal"))
        match_count = 0

        def replace_text(data: bytes) -> bytes:
            nonlocal match_count
            match_count = text_format.count_matches(path.name, data, old, new)
            if match_count == 0:
                raise ToolError(render_prompt("tools.old_string_not_found", path=path.name))
            if match_count > 1 and not params.replace_all:
                raise ToolError(
                    render_prompt("tools.old_string_ambiguous", path=path.name, count=match_count)
                )
            if len(data) + match_count * (len(new) - len(old)) > MAX_EDIT_BYTES:
                raise create_size_error(path.name, MAX_EDIT_BYTES)
            return text_format.replace_matches(data, old, new)

        old_data, new_data = await self._filesystem.update_file(path, replace_text, MAX_EDIT_BYTES)
        self._tracker.record_edit(path.real_path, old_data, new_data, context)
        return render_prompt("tools.edited", path=path.name, count=match_count)

    def _require_seen(self, path: ResolvedPath, data: bytes, context: CallContext) -> None:
        line_number = self._tracker.find_unseen_line(path.real_path, data, context)
        if line_number is None:
            return
        if len(data) > MAX_DIRECT_READ_BYTES:
            key = "tools.write_too_large_to_read"
        elif self._tracker.has_changed(path.real_path, data):
            key = "tools.write_changed_since_read"
        else:
            key = "tools.write_unread"
        raise ToolError(render_prompt(key, path=path.name, line=line_number))

    async def _read_lines(
        self,
        path: ResolvedPath,
        data: bytes | None,
        first_line: int,
        line_count: int,
        max_line_bytes: int,
        max_bytes: int,
    ) -> bytes:
        """Return newline-terminated lines of `data`, or of the file through a command if `data` is None."""
        if data is not None:
            lines = islice(io.BytesIO(data), first_line - 1, first_line - 1 + line_count)
            return b"".join(line.removesuffix(b"\n")[:max_line_bytes] + b"\n" for line in lines)[:max_bytes]
        source = f'tail -n +{first_line} -- "$p" |' if first_line > 1 else '< "$p"'
        script = f': < "$p" && {source} head -n {line_count} | LC_ALL=C cut -b 1-{max_line_bytes}'
        return (await self._filesystem.run_script(path, script, max_bytes)).stdout


def _format_lines(
    excerpt: bytes, first_line: int, line_count: int, max_line_bytes: int, max_bytes: int
) -> tuple[str, list[range]]:
    """Number the lines of `excerpt`. Return the text, and the ranges of lines that it shows untruncated."""
    *lines, partial_line = excerpt.split(b"\n")
    rows: list[str] = []
    complete_ranges: list[range] = []
    range_start, remaining_bytes = first_line, max_bytes
    for number, line in enumerate(lines[:line_count], first_line):
        text = (
            line.removeprefix(BOM_UTF8 if number == 1 else b"").removesuffix(b"\r").decode(errors="replace")
        )
        # A byte that is not valid UTF-8 takes three bytes once it is replaced.
        if is_truncated := max(len(line), len(text.encode())) > max_line_bytes:
            note = render_prompt("tools.single_line_truncated" if line_count == 1 else "tools.line_truncated")
            text = f"{text.encode()[:max_line_bytes].decode(errors='ignore')} {note}"
        row = f"{number}\t{text}"
        remaining_bytes -= len(row.encode()) + 1
        if remaining_bytes < 0 and rows:
            break
        rows.append(row)
        if is_truncated:
            complete_ranges.append(range(range_start, number))
            range_start = number + 1
    next_line = first_line + len(rows)
    complete_ranges.append(range(range_start, next_line))
    if len(rows) < len(lines) or partial_line:
        rows.append(render_prompt("tools.more_lines", offset=next_line))
    return "\n".join(rows), complete_ranges
