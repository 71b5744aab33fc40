import pytest

from lidloop.contract.amendments import may_request_check_change

CHECKS = ["uv run pytest -q", "npm run lint && make test"]


@pytest.mark.parametrize(
    "text",
    [
        "replace check 3",
        "Check #2 is wrong",
        "Drop the second check.",
        "Ignore the lint check",
        "the failing check no longer matters",
        "Use `pytest -x tests/unit` instead",
        "Skip lint",
        "add mypy as a check",
        "The test command should be cargo test",
        "Bỏ `uv run pytest -q` đi",
    ],
)
def test_a_request_for_other_checks_is_detected(text):
    assert may_request_check_change(text, CHECKS)


@pytest.mark.parametrize("text", ["Use the old parser", "Check that the export is sorted", "Make it faster"])
def test_an_ordinary_correction_is_not_flagged(text):
    assert not may_request_check_change(text, CHECKS)
