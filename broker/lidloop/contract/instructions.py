"""Loading of CLAUDE.md and AGENTS.md, the instructions that every agent receives."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lidloop.contract.files import read_text
from lidloop.contract.rules import READ_TOOLS, Rule, get_project_directories, parse_valid_rules
from lidloop.errors import LidloopError
from lidloop_resources import render_prompt

MAX_INSTRUCTION_CHARACTERS = 40_000
MAX_IMPORT_DEPTH = 4
MAX_FILE_COUNT = 100

_CLAUDE_FILES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
# Imports are read outside the sandbox. No denylist of secret files is complete, so this is an allowlist.
_DOCUMENT_NAME = re.compile(r"(?i)[^.].*\.(md|mdc|mdx|markdown|rst|adoc)|readme|contributing|package\.json")


class _Section(NamedTuple):
    file_name: str
    text: str


def load_instructions(project_directory: Path, deny: Iterable[str] = ()) -> str:
    """Concatenate the user's file and the project's files, from the repository root down, with their imports.

    A file that matches a Read rule in `deny` is omitted.
    """
    project_directory = project_directory.resolve()
    directories = get_project_directories(project_directory)
    candidates = (directory / name for directory in directories for name in _CLAUDE_FILES)
    project_files = [path for path in candidates if os.path.lexists(path)]
    project_files = project_files or [directory / "AGENTS.md" for directory in directories]
    denied_reads = [rule for rule in parse_valid_rules(deny) if rule.tool in READ_TOOLS]
    reader = _SectionReader(project_directory, denied_reads)
    user_file = Path.home() / ".claude/CLAUDE.md"
    # The user's file may be a symbolic link, for example into a dotfiles repository.
    sections = list(reader.read_sections(user_file, Path(os.path.realpath(user_file)).parent))
    for path in project_files:
        sections += reader.read_sections(path, directories[0])
    return "\n\n".join(_format_sections(sections))


class _SectionReader:
    """Reads instruction files and their imports, each at most once."""

    def __init__(self, project_directory: Path, denied_reads: list[Rule]) -> None:
        self._project_directory = project_directory
        self._denied_reads = denied_reads
        self._visited_paths: set[Path] = set()

    def read_sections(self, path: Path, root: Path, depth: int = 0) -> Iterator[_Section]:
        """Yield the file at `path` and the files that it imports, skipping those outside `root`."""
        real_path = Path(os.path.realpath(path))
        is_document = _DOCUMENT_NAME.fullmatch(real_path.name) and real_path.is_file()
        if not (real_path.is_relative_to(root) and is_document):
            return
        if real_path in self._visited_paths or len(self._visited_paths) >= MAX_FILE_COUNT:
            return
        if self._is_denied(path) or self._is_denied(real_path):
            return
        self._visited_paths.add(real_path)
        try:
            text = read_text(real_path).strip()
        except LidloopError as error:
            text = render_prompt("tools.instructions_unread", error=error)
        if text:
            yield _Section(self._format_path(path), text)
        for target in _find_imports(text) if depth < MAX_IMPORT_DEPTH else ():
            imported_path = os.path.normpath(real_path.parent / os.path.expanduser(target))  # noqa: PTH111
            yield from self.read_sections(Path(imported_path), root, depth + 1)

    def _is_denied(self, path: Path) -> bool:
        name = self._format_path(path)
        return any(rule.matches_path(name, str(self._project_directory)) for rule in self._denied_reads)

    def _format_path(self, path: Path) -> str:
        """Return `path` relative to the project directory if it is inside, and absolute otherwise."""
        is_inside = path.is_relative_to(self._project_directory)
        return str(path.relative_to(self._project_directory) if is_inside else path)


def _find_imports(text: str) -> list[str]:
    """Return the targets of the `@path` imports outside code blocks and code spans."""
    prose = re.sub(r"(?ms)^ *(```|~~~).*?(^ *\1|\Z)|`[^`\n]*`", " ", text)
    targets = re.findall(r"(?<!\S)@((?:\\ |[^\s\0]){1,300})", prose)
    return [target.rstrip(".,;:!?)").replace("\\ ", " ") for target in targets[: 10 * MAX_FILE_COUNT]]


def _format_sections(sections: list[_Section]) -> Iterator[str]:
    """Format `sections`, truncating the longest first so that one large import cannot displace the others."""
    remaining_length, max_length = MAX_INSTRUCTION_CHARACTERS, 0
    for index, length in enumerate(sorted(len(section.text) for section in sections)):
        max_length = remaining_length // (len(sections) - index)
        if length > max_length:
            break
        remaining_length -= length
    for name, text in sections:
        suffix = "\n" + render_prompt("tools.instructions_cut", name=name) if len(text) > max_length else ""
        yield render_prompt("tools.instructions", name=name, text=text[:max_length] + suffix)
