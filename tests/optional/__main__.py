"""`python -m tests.optional [PYTEST OPTIONS]` runs the tests that need the real Claude Code and Codex."""

import sys

from tests.optional.programs import PACKAGES, run_in_namespaces

pytest_arguments = ["-m", "pytest", "-p", "no:cacheprovider", "tests/optional"]
sys.exit(run_in_namespaces(list(PACKAGES), [*pytest_arguments, *sys.argv[1:]]))
