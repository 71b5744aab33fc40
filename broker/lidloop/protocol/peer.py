"""The public Python API for messaging."""

import os
from typing import Self

from lidloop.host import paths
from lidloop.protocol.client import Client
from lidloop.protocol.peers import Join, Leave, Peers, Receipt, Receive, Send
from lidloop.protocol.records import Message, PeerInfo


def generate_message_key() -> str:
    return os.urandom(12).hex()


class Peer:
    """A named client that sends messages and reads its own mailbox.

    A message is delivered again until the next `receive` or a clean exit acknowledges it. A refused request
    or a bounce raises `LidloopError`.
    """

    def __init__(self, name: str, about: str = "", *, vary: bool = False) -> None:
        self._client = Client(paths.peers_endpoint())
        self._last_received_id = 0
        try:
            self.name = self._client.call(Join(name, about, vary))
        except BaseException:
            self._client.close()
            raise

    def send(self, to: str, text: str) -> Receipt:
        """Send `text` to the address `to`."""
        return self._client.call(Send(self.name, to, text, generate_message_key()))

    def peers(self) -> list[PeerInfo]:
        """List the addresses that can receive messages."""
        return self._client.call(Peers())

    def receive(self, timeout: float | None = None) -> Message | None:
        """Return the next message, or None if none arrives within `timeout` seconds."""
        messages = self._client.call(Receive(self.name, self._last_received_id, timeout, limit=1))
        if not messages:
            return None
        self._last_received_id = messages[0].id
        return messages[0]

    def close(self) -> None:
        """Acknowledge the last received message and release the mailbox."""
        with self._client:
            self._client.call(Leave(self.name, self._last_received_id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is None:
            self.close()
        else:
            self._client.close()
