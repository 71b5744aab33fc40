import json
import subprocess
import sys

import pexpect
import pytest

from tests.mock_api.script import call_tool
from tests.support.broker import TIMEOUT_SECONDS
from tests.support.goals import SOLVE

LIDLOOP = [sys.executable, "-m", "lidloop"]


class CliHarness:
    """Runs the real `lidloop` command in the project directory."""

    def __init__(self, broker, project_directory):
        self.broker = broker
        self.project_directory = project_directory
        self.children = []

    def __call__(self, *arguments, code=0, **options):
        result = self.broker.run_cli(*arguments, cwd=self.project_directory, **options)
        assert result.returncode == code, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    def run_json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def start(self, *arguments, environment=None, **options):
        """Start the command with pipes instead of a terminal."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        child = subprocess.Popen(
            [*LIDLOOP, *arguments],
            cwd=self.project_directory,
            env=self._get_environment(environment),
            **pipes | options,
        )
        self.children.append(child)
        return child

    def start_in_terminal(self, *arguments, environment=None):
        child = pexpect.spawn(
            LIDLOOP[0],
            [*LIDLOOP[1:], *arguments],
            cwd=self.project_directory,
            env=self._get_environment(environment) | {"TERM": "xterm"},
            encoding="utf-8",
            timeout=TIMEOUT_SECONDS,
            dimensions=(40, 160),
        )
        self.children.append(child)
        return child

    def _get_environment(self, environment):
        return self.broker.environment | (environment or {})


@pytest.fixture
def cli(broker, project):
    cli = CliHarness(broker, project)
    yield cli
    for child in cli.children:
        if isinstance(child, subprocess.Popen):
            with child:
                child.kill()
        else:
            child.close(force=True)


@pytest.fixture
def finished_goal(launch_goal):
    goal = launch_goal(SOLVE)
    goal.wait_for_state("done")
    return goal


@pytest.fixture
def goal_with_checkpoint(launch_goal):
    """A goal that waits on a checkpoint with two options."""
    goal = launch_goal()
    goal.get_model("solo").call_expecting_success(
        "Checkpoint", question="Which name?", options=["Old", "New"]
    )
    goal.get_model("solo").send_response(call_tool("Wait"))
    goal.wait_for_state("waiting", "checkpoint")
    return goal
