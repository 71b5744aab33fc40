"""Detection of a project's test command, which the user then confirms."""

import os
import re
from pathlib import Path

from lidloop.contract.files import read_text
from lidloop.errors import LidloopError

_COMMANDS_BY_MARKER_FILE = {
    "Cargo.toml": "cargo test",
    "go.mod": "go test ./...",
    "gradlew": "./gradlew test",
    "pom.xml": "mvn -q test",
    "mix.exs": "mix test",
    "Package.swift": "swift test",
    ".rspec": "bundle exec rspec",
    "deno.json": "deno test",
}
_RUNNERS_BY_LOCK_FILE = {
    "pnpm-lock.yaml": "pnpm",
    "yarn.lock": "yarn",
    "bun.lock": "bun run",
    "bun.lockb": "bun run",
}


def suggest_checks(project_directory: Path) -> list[str]:
    """Return one test command for each ecosystem detected, or else a Makefile target. Nothing is executed."""
    file_names = _list_directory(project_directory)
    checks = [command for name, command in _COMMANDS_BY_MARKER_FILE.items() if name in file_names]
    package_json = _read_optional_file(project_directory / "package.json")
    if re.search(r'"test"\s*:\s*"(?!echo \\"Error: no test)', package_json):
        runner = next((runner for name, runner in _RUNNERS_BY_LOCK_FILE.items() if name in file_names), "npm")
        checks.insert(0, f"{runner} test")
    has_pytest_config = _has_pytest_config(project_directory, file_names)
    if "manage.py" in file_names and not has_pytest_config:
        checks.insert(0, "python manage.py test")
    elif has_pytest_config or _has_python_tests(project_directory):
        checks.insert(0, "pytest -q")
    makefile = _read_optional_file(project_directory / "Makefile")
    targets = re.findall(r"^(test|check) *:(?!=)", makefile, re.MULTILINE)
    return checks or [f"make {target}" for target in ("test", "check") if target in targets][:1]


def _has_pytest_config(directory: Path, file_names: set[str]) -> bool:
    return bool(file_names & {"pytest.ini", "conftest.py"}) or any(
        "pytest" in _read_optional_file(directory / name)
        for name in ("pyproject.toml", "setup.cfg", "tox.ini")
    )


def _has_python_tests(directory: Path) -> bool:
    return any(
        re.fullmatch(r"(test_.*|.*_test|conftest)\.py", name)
        for subdirectory in (".", "tests", "test")
        for name in _list_directory(directory / subdirectory)
    )


def _list_directory(directory: Path) -> set[str]:
    try:
        return set(os.listdir(directory))  # noqa: PTH208
    except OSError:
        return set()


def _read_optional_file(path: Path) -> str:
    try:
        return read_text(path)
    except LidloopError:
        return ""
