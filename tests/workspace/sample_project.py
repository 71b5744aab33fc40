"""A small project with a file of numbered lines, for tests of merging."""

import pytest

from tests.support.projects import make_project

LINES = "".join(f"{number}\n" for number in range(20))


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "project", {"lines": LINES, "other": "other\n", "dir/file": "file\n"})


def format_replace_command(old_line, new_line):
    """Return a shell command that replaces a line of the file `lines`."""
    return f"sed 's/^{old_line}$/{new_line}/' lines > new && cat new > lines && rm new"


def replace_line(text, old_line, new_line):
    return text.replace(f"\n{old_line}\n", f"\n{new_line}\n")
