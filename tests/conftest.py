"""No test can reach the machine's own keys, model server, keyring, desktop or Lidloop data."""

import os
import signal

import pytest

from tests.support.isolation import create_isolated_environment

pytest.register_assert_rewrite("tests.support.goals", "tests.support.mock_models", "tests.support.polling")
pytest_plugins = ["tests.support.fixtures"]


def pytest_configure():
    # Brokers are detached, so a run that receives SIGTERM must still tear down its fixtures.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path_factory):
    environment = create_isolated_environment(tmp_path_factory.mktemp("user"))
    for name in os.environ.keys() - environment.keys():
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
