"""Recognizes check inputs by the naming conventions of each ecosystem."""

import re
import sys
from enum import StrEnum
from pathlib import PurePosixPath

from lidloop.contract.patterns import match_path


class InputKind(StrEnum):
    """How a check input decides a check."""

    TEST = "test"  # states the expected behaviour: a test, a fixture or a snapshot
    CONFIGURATION = "configuration"  # selects what runs and what counts as a failure


# The names from which a runner collects tests, whatever the directory.
COLLECTED_TEST_PATTERNS = [
    "test_*.*", "test-*.*", "*_test.*", "*-test.*", "*_tests.*", "*.test.*", "*.test-d.*", "*.spec.*",
    "*_spec.*", "*_unittest.*", "*Test.*", "*Tests.*", "*IT.java", "test.*", "tests.*", "*.bats", "*.t",
    "*.feature", "*.cy.*", "*.tftest.hcl",
]  # fmt: skip
TEST_PATTERNS = [
    *COLLECTED_TEST_PATTERNS,
    "test/", "tests/", "Tests/", "*.Tests/", "*_tests/", "*-tests/", "testsuite/", "/t/", "/testing/",
    "spec/", "specs/", "e2e/", "cypress/", "test-d/", "__tests__/", "__mocks__/", "__fixtures__/",
    "__snapshots__/", "testdata/", "test_data/", "test-data/", "testutil/", "testutils/", "fixtures/",
    "snapshots/", "tap-snapshots/", "golden/", "goldens/", "expected/", "cassettes/", "conftest.py", "*.snap",
    "*.snapshot", "*.ambr", "*.golden", "golden.*", "*.expected", "*.expected.*", "expected.*",
    "expected[_-]*", "*.approved.*", "setupTests.*", "jest.setup.*", "vitest.setup.*",
]  # fmt: skip
CONFIGURATION_PATTERNS = [
    # Task runners, build systems and their scripts
    "Makefile", "makefile", "GNUmakefile", "Makefile.*", "*.mk", "*.mak", "CMakeLists.txt", "*.cmake",
    "CMake*Presets.json", "meson.build", "[Jj]ustfile", ".justfile", "Taskfile.y*ml", "BUILD.bazel",
    ".bazelrc", "/test*.sh", "check*.sh", "run?tests*", "runtests*", ".pre-commit-config.y*ml", ".gitignore",
    ".ignore", ".editorconfig", ".env.test", ".shellcheckrc", ".clang-tidy", ".clang-format",
    ".markdownlint*", ".yamllint*",
    # Python
    "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "tox.toml", "noxfile.py",
    "ruff.toml", ".ruff.toml", "mypy.ini", ".mypy.ini", "pyrightconfig.json", "ty.toml", "pyrefly.toml",
    ".flake8", "pylintrc", ".pylintrc", ".coveragerc", ".isort.cfg", ".bandit", ".importlinter", "hatch.toml",
    "sitecustomize.py", "sitecustomize/", "usercustomize.py", "*.pth", "*.pyc", "entry_points.txt",
    # Node.js
    "jest.config.*", "vitest.config.*", "vitest.workspace.*", "vite.config.*", "ava.config.*", "karma.conf.*",
    "playwright.config.*", "cypress.config.*", "eslint.config.*", "prettier.config.*", "xo.config.*",
    "babel.config.*", "node.config.json", ".mocharc*", "mocha.opts", ".taprc", ".nycrc*", ".c8rc*",
    ".eslintrc*", ".eslintignore", "eslint-suppressions.json", ".prettierrc*", ".prettierignore",
    ".stylelintrc*", ".babelrc*", ".oxlintrc*", "biome.json*", "tsconfig*.json", "jsconfig.json",
    "turbo.json", "bunfig.toml", "deno.json*", ".npmrc", ".yarnrc*", ".pnpmfile.*",
    "**/.yarn/patches/", "**/patches/*+*.patch", "**/patches/*@*.patch",
    # Go and Rust
    ".golangci.*", "staticcheck.conf", "go.work", "**/.cargo/config*", "clippy.toml", ".clippy.toml",
    "rustfmt.toml", ".rustfmt.toml", "nextest.toml", "rust-toolchain*",
    # Other ecosystems
    "pom.xml", ".mvn/", "mvnw", "gradlew", "*.gradle", "*.gradle.kts", "gradle.properties", "checkstyle*.xml",
    "junit-platform.properties", "Rakefile", ".rspec", ".rubocop*.yml", "phpunit.xml*", "phpstan*.neon*",
    "*.runsettings", ".swiftlint.yml",
]  # fmt: skip
PYTHON_RUNNER_MODULES = frozenset({
    "pytest", "_pytest", "pluggy", "iniconfig", "py", "unittest", "doctest", "nose2", "tox", "nox",
    "coverage", "pytest_cov", "hypothesis", "ruff", "mypy", "pyright", "flake8", "pyflakes", "pylint",
    "black", "isort",
})  # fmt: skip
SYSTEM_HEADERS = frozenset({"assert.h", "cassert", "stdlib.h", "stdio.h", "string.h"})

_TEST_FRAMEWORK_IMPORT = re.compile(
    r"""^(?:import|from) (?:pytest|unittest|django\.test)\b(?s:.*?)^\s*(?:async )?def test"""
    r"""|(?:from |require\()['"](?:node:test|vitest|ava|tape?|@jest/globals|bun:test)['"]""",
    re.MULTILINE,
)


def classify_path(path: str) -> InputKind | None:
    """Return the kind of check input that the name `path` denotes, if any."""
    if match_path(CONFIGURATION_PATTERNS, path):
        return InputKind.CONFIGURATION
    return InputKind.TEST if match_path(TEST_PATTERNS, path) else None


def has_test_definitions(path: str, text: str) -> bool:
    """Return whether `text` is a Python or JavaScript test module, whatever its name."""
    return bool(re.search(r"\.(py|[cm]?[jt]sx?)$", path) and _TEST_FRAMEWORK_IMPORT.search(text))


def is_shadowing_path(added_path: str, original_paths: frozenset[str]) -> bool:
    """Return whether adding `added_path` replaces a runner or a standard library, or hides a Go package."""
    path = PurePosixPath(added_path)
    if path.name in SYSTEM_HEADERS:
        return True
    if path.name == "go.mod":
        return any(original.startswith(f"{path.parent}/") for original in original_paths)
    if path.suffix not in (".py", ".so"):
        return False
    parts = path.parts[1:] if path.parts[0] == "src" else path.parts
    module = parts[0].partition(".")[0]
    is_importable = len(parts) == 1 or parts[1:] in (("__init__.py",), ("__main__.py",))
    is_standard = module in sys.stdlib_module_names and path.parts[0] != "src"
    return is_importable and (module in PYTHON_RUNNER_MODULES or is_standard)
