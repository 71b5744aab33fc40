"""In this directory, `broker` and `launch_goal` always use a `SimulatedHost` that belongs to the test."""

import pytest

from tests.host.private_bus import PrivateBus
from tests.recovery.simulated_host import SimulatedHost


@pytest.fixture
def bus(tmp_path):
    """A private D-Bus. The broker of a test that uses this fixture connects to it."""
    with PrivateBus(tmp_path) as bus:
        yield bus


@pytest.fixture(autouse=True)
def own_broker(request, tmp_path_factory):
    variables = request.getfixturevalue("bus").environment if "bus" in request.fixturenames else {}
    host = SimulatedHost(tmp_path_factory.mktemp("own"), **variables)
    try:
        yield host.start()
    finally:
        host.close()
