"""Reads the numbers of passed and failed tests from the summaries that common test runners print."""

import re

from lidloop.protocol.records import TestCounts

_SUMMARY_LINE = re.compile(
    r"^(?:[= ]*\d+ \w+(?:, \d+ [\w ]+)* in [\d.]+s\b.*"  # pytest
    r"|test result: .*"  # cargo
    r"| *Tests:? +\d+ (?:passed|failed|skipped).*"  # Jest and Vitest
    r"| +\d+ (?:passing|failing|tests? passed|tests? failed)\b.*"  # Mocha and AVA
    r"|(?:#|\N{INFORMATION SOURCE}) (?:pass|fail) \d+"  # node --test and TAP
    r")$",
    re.MULTILINE,
)
_PASSED = re.compile(r"(\d+) (?:tests? )?pass(?:ed|ing)|pass (\d+)")
_FAILED = re.compile(r"(\d+) (?:tests? )?(?:failed|failing|errors?)|fail (\d+)")
_UNITTEST_SUMMARY = re.compile(r"^Ran (\d+) tests? in .*\n\n((?:OK|FAILED).*)", re.MULTILINE)
_GO_PACKAGE = re.compile(r"^(ok  |FAIL)\t\S+\t(?:[\d.]+s|\(cached\))(?! \[no tests)", re.MULTILINE)


def count_tests(output: str) -> TestCounts | None:
    """Return the totals of all summaries in `output`, or None if it has none. Go counts packages."""
    summaries = "\n".join(_SUMMARY_LINE.findall(output))
    unittest_runs, go_statuses = _UNITTEST_SUMMARY.findall(output), _GO_PACKAGE.findall(output)
    if not (summaries or unittest_runs or go_statuses):
        return None
    passed = _sum_matches(_PASSED, summaries) + go_statuses.count("ok  ")
    failed = _sum_matches(_FAILED, summaries) + go_statuses.count("FAIL")
    for total, status in unittest_runs:
        passed += max(int(total) - _sum_matches(re.compile(r"=(\d+)"), status), 0)
        failed += _sum_matches(re.compile(r"(?:\(failures|errors)=(\d+)"), status)
    return TestCounts(passed, failed)


def _sum_matches(pattern: re.Pattern[str], text: str) -> int:
    return sum(int(match[match.lastindex or 0]) for match in pattern.finditer(text))
