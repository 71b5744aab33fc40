import pytest

from tests.host.private_bus import PrivateBus


@pytest.fixture
def bus(tmp_path, monkeypatch):
    with PrivateBus(tmp_path) as bus:
        for name, value in bus.environment.items():
            monkeypatch.setenv(name, value)
        yield bus
