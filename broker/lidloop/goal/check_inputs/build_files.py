"""Recognizes the changes to a build or runner configuration that cannot loosen a check.

Any change that is not recognized here counts as loosening if the checks pass only with it.
"""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

from lidloop.goal.check_inputs.changes import FileChange

COMPILED_SUFFIXES = frozenset(
    {".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".m", ".s", ".S", ".java", ".kt", ".go"}
)

_TOKEN = re.compile(r"[\w./+-]+|[^\s\\,]")
_VERSION = re.compile(r"(?<![\w.])v?\d+(?:\.\d+){2,}|(?<=[=>~]=)\d[\d.]*")
_COMMENT = re.compile(r"\s*(?:#(?!!)|//|$)")
_LIBRARY = re.compile(r"-l\w+|-pthread")
_DEPENDENCY_LINE = re.compile(
    r"\s*(?:</?(?:dependency|dependencies|groupId|artifactId|version|scope)>|(?:testI|i)mplementation\b|api\b"
    r"|find_package\(|target_link_libraries\()"
)
_LOOSENING = re.compile(
    r"ignore|exclude|deselect|skip|omit|disable|filter|will_fail|require\b|import\b|setup|plugin|preload|-include"
    r"|ndebug|\b(?:exit|true|echo|return|cp|mv|rm|sed|touch)\b|\|\||^\s*@?-(?!\s)|^\s*(?:source|\.) ",
    re.IGNORECASE,
)


def is_file_list_change(change: FileChange, added_paths: Iterable[str], deleted_paths: Iterable[str]) -> bool:
    """Return whether `change` only lists `added_paths`, unlists `deleted_paths` and updates dependencies."""
    added_stems, deleted_stems = _get_stems(added_paths), _get_stems(deleted_paths)
    added_lines, removed_lines = (
        _normalize(change.list_added_lines()),
        _normalize(change.list_removed_lines()),
    )
    if change.old is None or change.new is None or not (added_lines or removed_lines):
        return False
    # An edited line is paired with its original if the two are equal without the names of those files.
    added_keys = {line: _remove_names(line, added_stems) for line in added_lines}
    removed_keys = {line: _remove_names(line, deleted_stems) for line in removed_lines}
    paired_keys = Counter(added_keys.values()) & Counter(removed_keys.values())
    original_lines = set(_normalize(change.old.splitlines()))
    for line, key in added_keys.items():
        names_added_file = key != _remove_names(line, set())
        if names_added_file and _LOOSENING.search(line):
            return False
        is_harmless = names_added_file or line in original_lines or _DEPENDENCY_LINE.match(line)
        if key not in paired_keys and (not is_harmless or _LOOSENING.search(line)):
            return False
    return all(key in paired_keys or key != _remove_names(line, set()) for line, key in removed_keys.items())


def _normalize(lines: list[str]) -> list[str]:
    return [_VERSION.sub("0", line) for line in lines if not _COMMENT.match(line)]


def _get_stems(paths: Iterable[str]) -> set[str]:
    return {PurePosixPath(path).stem for path in paths}


def _remove_names(line: str, stems: set[str]) -> tuple[str, ...]:
    """Return the tokens of `line` other than linker flags and the files that have one of `stems`."""
    return tuple(
        token
        for token in _TOKEN.findall(line)
        if PurePosixPath(token).stem not in stems and not _LIBRARY.fullmatch(token)
    )
