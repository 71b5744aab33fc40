"""The selection of failing lines from long output."""

import pytest

from lidloop.utils.excerpts import extract_failing_lines

RUNNER_OUTPUTS = [
    ("tests/test_a.py::test_error_{} PASSED", "tests/test_a.py::test_sum FAILED\nE   assert 3 == 4"),
    ("--- PASS: TestFailure{} (0.00s)", "    sum_test.go:9: got 3\n--- FAIL: TestSum (0.00s)"),
    ("test error::case_{} ... ok", "thread 'sum' panicked at src/lib.rs:9:5:\n  left: 3\n right: 4"),
    ("ok {} - throws TypeError: invalid", "not ok 7 - sum\n  expected: 4\n  actual: 3"),
    ("    ✔ should fail with Error: {}", "  1) sum\n     AssertionError [ERR_ASSERTION]: 3 == 4"),
    ("cc -Werror -c file{}.c", "sum.c:3:1: error: expected ';'\nmake: *** [sum.o] Error 1"),
    ("step {}", "the value was not found in the table"),
]


@pytest.mark.parametrize(("passing_line", "failure"), RUNNER_OUTPUTS)
def test_failure_in_the_middle_is_kept_with_the_last_line(passing_line, failure):
    lines = [passing_line.format(number) for number in range(4000)]
    excerpt = extract_failing_lines("\n".join([*lines[:2000], failure, *lines[2000:], "the summary"]), 2000)
    assert failure in excerpt
    assert excerpt.endswith("the summary")
    assert "lines omitted]" in excerpt
    assert len(excerpt) <= 2000


@pytest.mark.parametrize("output", ["x" * 100_000, "FAIL a\n" * 50_000, "\n" * 9000, "a\r" * 9000])
def test_excerpt_never_exceeds_the_limit(output):
    assert len(extract_failing_lines(output, 500)) <= 500


def test_short_output_is_unchanged():
    assert extract_failing_lines("one\r\ntwo\n") == "one\r\ntwo\n"
