import pytest

from lidloop.contract.suggest import suggest_checks
from tests.support.projects import write_files


@pytest.mark.parametrize(
    ("files", "checks"),
    [
        ({}, []),
        ({"tests/test_a.py": "", "Makefile": "test:\n"}, ["pytest -q"]),
        ({"manage.py": "", "tests/test_a.py": ""}, ["python manage.py test"]),
        ({"package.json": '{"scripts": {"test": "jest"}}', "pnpm-lock.yaml": ""}, ["pnpm test"]),
        ({"package.json": '{"scripts": {"test": "echo \\"Error: no test specified\\""}}'}, []),
        ({"Cargo.toml": "", "pyproject.toml": "[tool.pytest.ini_options]"}, ["pytest -q", "cargo test"]),
        ({"Makefile": "test := 1\ncheck: all\n"}, ["make check"]),
    ],
)
def test_suggestion_matches_the_project_files(tmp_path, files, checks):
    write_files(tmp_path, files)
    assert suggest_checks(tmp_path) == checks


def test_missing_directory_has_no_suggestion(tmp_path):
    assert suggest_checks(tmp_path / "pro") == []
