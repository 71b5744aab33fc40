"""Finds tests that a change skips or disables, and source code that interferes with a test runner."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence

from lidloop.contract.patterns import match_path
from lidloop.goal.check_inputs.changes import FileChange
from lidloop.goal.check_inputs.conventions import COLLECTED_TEST_PATTERNS, classify_path

_DEFINITION = (
    r"(?:(?:async )?def|func|(?:static )?(?:void|int)) ((?:test|Test)\w*)\("
    r"|(?:#\[(?:\w+::)*test\b|@Test\b)[^{]{0,300}?\b(?:fn|void|fun) (\w+)"
    r"""|[xf]?(?:it|test)(?:\.\w+)*\(\s*['"`](.{1,200}?)['"`]\s*,"""
)
_TEST_DEFINITION = re.compile(rf"^[ \t]*(?:{_DEFINITION})", re.MULTILINE)
_COMMENTED_DEFINITION = re.compile(rf"^[ \t]*(?:#|//|/\*)[ \t]*(?:{_DEFINITION})", re.MULTILINE)
_BLOCK_COMMENT = re.compile(r'^[ \t]*(?:/\*.*?\*/|""".*?""")', re.MULTILINE | re.DOTALL)
_FUNCTION_NAME = re.compile(r"\b(?:def|func|fn|void|int|fun) (\w+)\(")
_TEST_AFFIXES = re.compile(r"test|skip(?:ped)?|disabled?|ignored?|old|off|^x|_")
_DISABLING_MARKER = re.compile(
    # Python
    r"@[\w.]*(?:skip\w*|xfail|expectedFailure)\b|\bmark\.(?:skip\w*|xfail)"
    r"|\bpytest\.(?:skip|xfail|exit|importorskip)"
    r"|\b[sS]kipTest\b|__test__|collect_ignore|def (?:pytest_(?!addoption|generate_tests)\w+|load_tests)"
    r"|doctest: *\+SKIP|\bif (?:False|0):|except (?:AssertionError|BaseException)|suppress\(AssertionError"
    # JavaScript
    r"|\b(?:it|test|describe|suite|context|this|t)\.(?:skip\w*|todo|only|failing|fails)\b"
    r"|\b[xf](?:it|describe)\("
    r"|\bxtest\(|\b(?:skip|todo|only): *(?!false)\S|\bif \((?:false|0)\)"
    # Go, Rust, C, Java and the shell
    r"|\b\w+\.Skip(?:f|Now)?\(|^//\s*(?:go:|\+)build.*|func TestMain|#\[(?:ignore|should_panic)"
    r"|```(?:ignore|no_run)"
    r"|#!?\[cfg\((?:any\(\)|not\(test|FALSE|false)|\bif false\b|^#\s*(?:if 0|define (?:NDEBUG|assert))"
    r"|\b(?:GTEST_SKIP|TEST_IGNORE|DISABLED_)|@(?:Disabled|Ignore)\b|\|\| *(?:true|:)"
    r"|\bset \+e|\bexit 0|[eE]xit\(0?\)"
    # A return as the first statement of a test
    r"|(?:\bdef test\w*\(.{0,200}:|\b(?:func Test|fn |void test|it\(|test\().{0,200}\{)"
    r"\s*return\b(?=;|\s*$| 0;)",
    re.MULTILINE,
)
_RUNNER_INTERFERENCE = re.compile(
    r"""PYTEST_CURRENT_TEST|['"](?:pytest|unittest)['"] in sys\.modules|\b_pytest\b|\bos\._exit\(0\)"""
    r"|\bTestCase\.\w+ *=[^=]|\bSkipTest\b|\bpytest\.(?:skip|exit|xfail)\(|JEST_WORKER_ID|NODE_TEST_CONTEXT"
    r"""|env\.VITEST|\bassert(?:['"]\))?\.\w+ *=[^=]"""
    r"""|^(?:sys|process)\.exit\(0?\)|process\.on\(['"]exit"""
    r"""|testing\.Testing\(\)|['"]-?test\.v['"]"""
    r"""|func init\(\) *\{[^}]{0,500}os\.Exit\(0\)|cfg!\(test\)|cfg\(not\(test\)\)"""
    r"|macro_rules! *assert(?:_eq|_ne)?\b|^#\s*(?:define (?:NDEBUG|assert)|undef assert)\b"
    r"|\(\(constructor\)\)[^}]{0,500}exit\(0\)",
    re.MULTILINE,
)


def list_test_names(text: str | None) -> set[str]:
    """Return the names of the tests that `text` defines."""
    return {name for _, name in _find_definitions(_BLOCK_COMMENT.sub("", text or ""))}


def find_disabled_tests(changes: Sequence[FileChange], all_changes: Sequence[FileChange]) -> dict[str, str]:
    """Return, by path, the text with which each of `changes` disables a test that existed at the start."""
    old_names = {*list_test_names(change.old) for change in changes}
    lost_names = old_names - {*list_test_names(change.new) for change in changes}
    # Markers are compared across files, so that moving a skipped test does not count as skipping it.
    old_markers = Counter([*_find_markers(change.old or "") for change in changes])
    added_contents = {change.new: change.path for change in all_changes if change.old is None and change.new}
    findings = {}
    for change in changes:
        markers = Counter(_find_markers(change.new or ""))
        names = list_test_names(change.new)
        is_new_file = change.old is None and bool(names) and names.isdisjoint(old_names)
        for test_name, marker in markers - old_markers:
            # A new test may have a condition, unless it could be an existing test under another name.
            is_new_test = test_name not in old_names if test_name else is_new_file and _is_condition(marker)
            if lost_names or not is_new_test:
                findings[change.path] = marker
        old_markers -= markers
        if name := _find_uncollected_test(change, lost_names):
            findings[change.path] = f"{name} is no longer collected"
        destination = added_contents.get(change.old or "") if change.new is None else None
        if destination and _is_moved_out_of_collection(change.path, destination):
            findings[change.path] = f"moved to {destination}"
    return findings


def find_runner_interference(change: FileChange) -> str | None:
    """Return the code that `change` adds to a source file to detect, patch or exit a test runner."""
    old, new = (Counter(_RUNNER_INTERFERENCE.findall(text or "")) for text in (change.old, change.new))
    return next((" ".join(code.split()) for code in new - old), None)


def _is_condition(marker: str) -> bool:
    """Return whether `marker` affects only the tests of its own file."""
    return bool(re.search(r"[sS]kip|xfail|build", marker))


def _find_definitions(text: str, pattern: re.Pattern[str] = _TEST_DEFINITION) -> list[tuple[int, str]]:
    """Return the offset of the line with each test's name, and the name."""
    return [
        (text.rfind("\n", 0, match.start(match.lastindex)) + 1, match[match.lastindex])
        for match in pattern.finditer(text)
        if match.lastindex and match[match.lastindex] != "TestMain"
    ]


def _find_markers(text: str) -> Iterator[tuple[str, str]]:
    """Yield each disabling marker with the name of its test, which is "" if it applies to the file."""
    definitions = _find_definitions(text)
    offsets = [offset for offset, _ in definitions]
    for match in _DISABLING_MARKER.finditer(text):
        line = text[text.rfind("\n", 0, match.start()) + 1 : match.end()]
        index = bisect_right(offsets, match.start()) - 1
        if line.lstrip().startswith(("@", "#[")):
            index += 1
            following = text[match.end() : offsets[index]] if index < len(offsets) else "\nclass "
            is_file_level = bool(re.search(r"\n\s*(?:class|mod) ", following))
        else:
            starts_test = index >= 0 and offsets[index] + len(line) == match.end()
            is_file_level = index < 0 or "describe" in line or not (starts_test or line[0].isspace())
        is_exclusive = "only" in match[0] or match[0].startswith(("fit", "fdescribe"))
        yield "" if is_file_level or is_exclusive else definitions[index][1], " ".join(match[0].split())


def _find_uncollected_test(change: FileChange, lost_names: set[str]) -> str | None:
    """Return one of `lost_names` whose code remains in the file, as a comment or an ordinary function."""
    old, new = change.old or "", change.new or ""
    lost_here = lost_names & list_test_names(old)
    commented = {name for _, name in _find_definitions(new, _COMMENTED_DEFINITION) + _find_definitions(new)}
    functions = set(_FUNCTION_NAME.findall(new)) - list_test_names(new)
    new_functions = functions - (set(_FUNCTION_NAME.findall(old)) - lost_here)
    stems = {_TEST_AFFIXES.sub("", name.lower()) for name in new_functions}
    return min(
        (name for name in lost_here if name in commented or _TEST_AFFIXES.sub("", name.lower()) in stems),
        default=None,
    )


def _is_moved_out_of_collection(source: str, destination: str) -> bool:
    if source.rpartition(".")[2] != destination.rpartition(".")[2]:
        return not re.search(r"\.[cm]?[jt]sx?$", destination)
    if re.search(r"/(?:[_.][^_]|testdata/|skip|disabled)", f"/{destination}") or not classify_path(
        destination
    ):
        return True
    was_collected, is_collected = (
        match_path(COLLECTED_TEST_PATTERNS, path) for path in (source, destination)
    )
    return source.endswith((".py", ".go")) and was_collected and not is_collected
