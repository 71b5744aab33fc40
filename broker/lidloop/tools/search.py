"""The Glob and Grep tools, implemented with ripgrep."""

import asyncio
import posixpath
import re
from collections.abc import Iterable
from functools import cache
from itertools import islice
from shlex import join, quote
from typing import Literal

from msgspec import field

from lidloop.sandbox.command import CapturedOutput
from lidloop.tools.base import CallContext, ToolParams
from lidloop.tools.filesystem import ResolvedPath, ToolFilesystem, create_script_error, get_content_limit
from lidloop.tools.guard import Guard
from lidloop_resources import render_prompt

MAX_RESULTS = 500
MAX_RIPGREP_OUTPUT_BYTES = 1 << 20

_RIPGREP = "rg --no-config --hidden --no-require-git --no-messages --null $ignore_option"
_REGEX_BY_GLOB_TOKEN = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "{": "(?:", "}": ")"}

type _Match = tuple[bytes, bytes]  # a file name as ripgrep prints it, and the text to show after it


class GlobParams(ToolParams):
    """Parameters of Glob."""

    pattern: str
    path: str | None = None


class GrepParams(ToolParams):
    """Parameters of Grep, under the names that Claude models are trained on."""

    pattern: str
    path: str | None = None
    glob: str | None = None
    type: str | None = None
    output_mode: Literal["content", "files_with_matches", "count"] = "content"
    ignore_case: bool = field(name="-i", default=False)
    line_numbers: bool = field(name="-n", default=True)
    lines_after: int | None = field(name="-A", default=None)
    lines_before: int | None = field(name="-B", default=None)
    lines_around: int | None = field(name="-C", default=None)
    context: int | None = None
    multiline: bool = False
    head_limit: int | None = None
    offset: int | None = None


class SearchTools:
    """Runs ripgrep in the sandbox, and removes the results that the guard does not let the session read."""

    def __init__(self, filesystem: ToolFilesystem, guard: Guard) -> None:
        self._filesystem = filesystem
        self._guard = guard

    async def run_glob(self, params: GlobParams, context: CallContext) -> str:
        parts = re.fullmatch(r"((?:[^*?\[{/]*/)*)(.*)", params.pattern, re.DOTALL)
        literal_prefix, glob = parts.groups() if parts else ("", "")
        root = await self._filesystem.resolve_for_search(posixpath.join(params.path or ".", literal_prefix))
        if literal_prefix and root.kind == "missing":
            return render_prompt("tools.no_files")
        root.require_kind("directory", "file")
        # ripgrep's --glob overrides .gitignore and would list every dependency, so filter the names instead.
        regex = _translate_glob((glob or "**") if "/" in params.pattern else f"**/{glob}")
        script = (
            f"{_RIPGREP} --files -g '!.git' \"$target\" | rg --no-config -a --null-data -e {quote(regex)}"
        )
        output = await self._run_ripgrep(root, script)
        matches = [(name, b"") for name in output.stdout.split(b"\0")[:-1]]
        result = await asyncio.to_thread(self._format_matches, root, matches, output, context)
        return result or render_prompt("tools.no_files")

    async def run_grep(self, params: GrepParams, context: CallContext) -> str:
        root = await self._filesystem.resolve_for_search(params.path or ".")
        root.require_kind("directory", "file")
        options = join(_build_options(params)) + (" --text" if root.kind == "file" else "")
        script = f"{_RIPGREP} {options} -g '!.git' -e {quote(params.pattern)} \"$target\""
        output = await self._run_ripgrep(root, script)
        lines = (line.partition(b"\0") for line in output.stdout.split(b"\n")[:-1])
        matches = [(name, b":" + text.removesuffix(b"\r")) for name, separator, text in lines if separator]
        if params.output_mode == "files_with_matches":
            matches = [(name, b"") for name, _ in matches]
        offset, max_count = max(params.offset or 0, 0), max(params.head_limit or 0, 0) or MAX_RESULTS
        result = await asyncio.to_thread(
            self._format_matches, root, matches, output, context, offset, max_count
        )
        return result or render_prompt("tools.no_matches")

    async def _run_ripgrep(self, root: ResolvedPath, script: str) -> CapturedOutput:
        enter = 'cd -- "${p%/*}/" && target=./${p##*/}' if root.kind == "file" else 'cd -- "$p" && target=.'
        # A search whose root is an ignored directory includes ignored files.
        is_ignored = "false" if root.real_name == "." else "git check-ignore -q . 2>/dev/null"
        preamble = f"{enter} || exit; ignore_option=; {is_ignored} && ignore_option=--no-ignore"
        output = await self._filesystem.run_script(
            root, f"{preamble}; {script}; exit 0", MAX_RIPGREP_OUTPUT_BYTES
        )
        if output.stderr.strip() and not output.stdout:
            raise create_script_error(output)
        return output

    def _format_matches(
        self,
        root: ResolvedPath,
        matches: Iterable[_Match],
        output: CapturedOutput,
        context: CallContext,
        offset: int = 0,
        max_count: int = MAX_RESULTS,
    ) -> str:
        @cache
        def get_readable_name(name: bytes) -> str | None:
            relative_path = "." if root.kind == "file" else name.decode(errors="replace")
            paths = [
                self._filesystem.get_display_name(posixpath.normpath(posixpath.join(prefix, relative_path)))
                for prefix in (root.name, root.real_name)
            ]
            return paths[0] if name.startswith(b"./") and all(map(self._guard.can_read, set(paths))) else None

        rows: list[str] = []
        remaining_bytes, is_truncated = get_content_limit(context), bool(output.stop_cause)
        sorted_matches = sorted(matches, key=lambda match: match[0])
        readable_matches = (
            (path, text) for name, text in sorted_matches if (path := get_readable_name(name))
        )
        for path, text in islice(readable_matches, min(offset, len(sorted_matches)), None):
            rows.append(path + text.decode(errors="replace"))
            remaining_bytes -= len(rows[-1].encode()) + 1
            if remaining_bytes < 0 or len(rows) > min(max_count, MAX_RESULTS):
                rows.pop()
                is_truncated = True
                break
        return "\n".join([*rows, render_prompt("tools.more_results")] if is_truncated else rows)


def _build_options(params: GrepParams) -> list[str]:
    lines_around = params.lines_around or params.context or 0
    context_options = [
        f"-A{max(params.lines_after or lines_around, 0)}",
        f"-B{max(params.lines_before or lines_around, 0)}",
    ]
    options_by_mode = {"content": context_options, "files_with_matches": ["-c", "-m1"], "count": ["-c"]}
    conditional_options = {
        "-n": params.line_numbers,
        "-i": params.ignore_case,
        "--multiline": params.multiline,
        "--multiline-dotall": params.multiline,
        f"--type={params.type}": params.type,
        f"--glob={(params.glob or '').removeprefix('./')}": (params.glob or "").strip("*/"),
    }
    return [
        *("-H", "--no-heading", "--max-columns=400", "--max-columns-preview", "--crlf"),
        *options_by_mode[params.output_mode],
        *(option for option, is_enabled in conditional_options.items() if is_enabled),
    ]


def _translate_glob(glob: str) -> str:
    """Translate `glob` into a ripgrep regular expression for paths that start with "./"."""
    fragments, brace_depth = [], 0
    for token in re.findall(r"\*\*/?|\[[!^]?[^\]\[\\]+\]|\\.|.", glob, re.DOTALL):
        brace_depth += (token == "{") - (token == "}")
        if token in _REGEX_BY_GLOB_TOKEN:
            fragments.append(_REGEX_BY_GLOB_TOKEN[token])
        elif token == "," and brace_depth:
            fragments.append("|")
        elif token.startswith("[") and len(token) > 1:
            fragments.append(token.replace("[!", "[^", 1))
        else:
            fragments.append(re.sub(r"[.+*?()|\[\]{}^$\\]", r"\\\g<0>", token[-1]))
    return rf"(?s)\A\./{''.join(fragments)}$"
