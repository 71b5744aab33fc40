import json

import pytest
import zmq

from lidloop import __version__
from lidloop.host import paths
from tests.support.polling import TIMEOUT_SECONDS


class RawClient:
    """A client that follows docs/messaging.md without Lidloop's code, as a third-party program does."""

    def __init__(self, endpoint):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, TIMEOUT_SECONDS * 1000
        self.socket.connect(endpoint)

    def send_request(self, request_id, request, version=__version__):
        self.socket.send_json({"version": version, "id": request_id, "request": request})

    def receive_reply(self):
        while not (frame := self.socket.recv()):
            pass
        return json.loads(frame)

    def call(self, request, version=__version__):
        self.send_request(7, request, version)
        reply = self.receive_reply()
        assert reply["id"] == 7
        return reply


@pytest.fixture
def connect_raw_client(broker):
    """Return a function that connects a `RawClient`, by default to the peers socket."""
    clients = []

    def connect(endpoint=None):
        clients.append(RawClient(endpoint or paths.peers_endpoint()))
        return clients[-1]

    yield connect
    for client in clients:
        client.socket.close()
