from contextlib import closing

import pytest

from lidloop.messaging.external_peers import ExternalPeer, ExternalPeerRegistry
from lidloop.store.database import Database
from lidloop.store.events import EventLog


@pytest.fixture
def events(tmp_path):
    with closing(Database(tmp_path / "store.db")) as database:
        yield EventLog(database)


def test_rolled_back_registration_is_stored_by_the_next_one(events):
    registry = ExternalPeerRegistry(events)
    with pytest.raises(RuntimeError), events.database.transaction():
        registry.register("ci")
        assert registry.find_peer("ci") == ExternalPeer("ci")
        raise RuntimeError
    assert registry.find_peer("ci") is None
    registry.register("ci")
    assert ExternalPeerRegistry(events).get_all() == [ExternalPeer("ci")]


def test_rolled_back_mute_has_no_effect(events):
    registry = ExternalPeerRegistry(events)
    registry.register("ci")
    with pytest.raises(RuntimeError), events.database.transaction():
        registry.set_muted("ci", True)
        assert registry.get_peer("ci").muted
        raise RuntimeError
    assert not registry.get_peer("ci").muted
