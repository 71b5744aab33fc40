"""Assertions about `LidloopError`."""

import pytest

from lidloop.errors import ErrorCode, LidloopError


def raises_error(code: ErrorCode, match: str | None = None):
    """Return a context manager that expects a `LidloopError` with `code`, and with `match` in its text."""
    return pytest.raises(LidloopError, match=match, check=lambda error: error.code == code)
