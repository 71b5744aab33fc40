"""Fixtures for end-to-end tests. Every test may use them.

`launch_goal` uses the broker that tests share, unless the test also asks for `own_broker`.
"""

from contextlib import suppress

import pytest

from lidloop.errors import LidloopError
from tests.support.isolation import create_isolated_environment
from tests.support.latch import Latch
from tests.support.projects import FILES, make_project


def _run_broker(directory):
    from tests.support.broker import BrokerHarness

    broker = BrokerHarness(create_isolated_environment(directory))
    try:
        yield broker.start()
    finally:
        broker.close()


def _use_broker(broker, monkeypatch):
    for name in ("HOME", "LIDLOOP_HOME"):
        monkeypatch.setenv(name, broker.environment[name])
    return broker


@pytest.fixture(scope="session")
def _shared_broker(tmp_path_factory):
    yield from _run_broker(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def own_broker(tmp_path_factory):
    """A broker that this test may kill, stop or leave in any state."""
    yield from _run_broker(tmp_path_factory.mktemp("own"))


@pytest.fixture
def broker(request, monkeypatch):
    """A running broker with no goals. `Client()` and `Peer` find it through the test's environment."""
    is_private = "own_broker" in request.fixturenames
    broker = request.getfixturevalue("own_broker" if is_private else "_shared_broker")
    yield _use_broker(broker, monkeypatch)
    if not is_private:
        broker.clear()
    log = broker.read_new_log()
    assert "Traceback" not in log, log


@pytest.fixture
def project(tmp_path):
    """A git project whose answer.txt holds 41, where a goal's default check expects 42."""
    return make_project(tmp_path / "project", FILES)


@pytest.fixture
def prepare_goal(broker, project):
    """A factory of `GoalHarness` objects that are not launched yet, so that the CLI can launch them."""
    from tests.support.goals import GoalHarness

    goals = []

    def prepare_goal(scripts=None, project_directory=project, **server_options):
        goals.append(GoalHarness(broker, project_directory, scripts or {}, **server_options))
        return goals[-1]

    yield prepare_goal
    for goal in goals:
        with suppress(LidloopError):
            print(goal.format_recent_events())
        goal.close()
    assert [rejection for goal in goals for rejection in goal.server.rejections] == []


@pytest.fixture
def launch_goal(prepare_goal):
    """A function that launches a goal on `project`. `GoalHarness` describes `scripts` and `table`."""
    return lambda scripts=None, **table: prepare_goal(scripts).launch(**table)


@pytest.fixture
def latch(tmp_path):
    return Latch(tmp_path / "latch")
