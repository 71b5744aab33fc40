"""What a client sees when the broker's store fails."""

import resource
import sqlite3
from contextlib import closing

import pytest

from lidloop import Peer
from lidloop.errors import ErrorCode
from lidloop.host import paths
from lidloop.protocol import control
from lidloop.protocol.client import Client
from tests.support.errors import raises_error


def overwrite_second_page(store_path):
    with store_path.open("r+b") as store_file:
        store_file.seek(4096)
        store_file.write(b"\xff" * 4096)


def insert_undecodable_goal(store_path):
    with closing(sqlite3.connect(store_path)) as connection, connection:
        connection.execute("INSERT INTO records VALUES ('goal', 'a', 'a', 'running', '{\"id\": ')")


@pytest.mark.parametrize("damage_store", [overwrite_second_page, insert_undecodable_goal])
def test_damaged_store_is_reported_to_the_client_and_not_modified(own_broker, broker, damage_store):
    broker.stop()
    store_path = paths.get_store_path()
    damage_store(store_path)
    damaged_bytes = store_path.read_bytes()
    with Client() as client, raises_error(ErrorCode.STORE_DAMAGED) as raised:
        client.call(control.ListGoals())
    assert str(store_path) in raised.value.message and "backup" in raised.value.remedy
    assert store_path.read_bytes() == damaged_bytes


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
def test_write_error_on_a_disk_with_free_space_is_reported_as_an_io_error(own_broker, broker):
    pid = broker.call(control.GetStatus()).pid
    original_limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    with Peer("sender") as peer:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, original_limits[1]))
        with raises_error(ErrorCode.IO_ERROR, "SQLITE_IOERR_WRITE"):
            peer.send("sender", "refused")
        resource.prlimit(pid, resource.RLIMIT_FSIZE, original_limits)
        peer.send("sender", "stored")
        assert peer.receive(0).text == "stored"
