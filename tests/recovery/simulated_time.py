"""A clock that advances a broker's timers and the mock API's cache expiry together."""

import sqlite3
from contextlib import closing

from lidloop.protocol import control
from tests.mock_api.server import MockApiServer
from tests.recovery.simulated_host import SimulatedHost
from tests.support.polling import wait_until

INCREMENT_SECONDS = 10


class SimulatedClock:
    """Advances time while every session waits. It stops for each request that a timer starts."""

    def __init__(self, host: SimulatedHost) -> None:
        self._host = host
        self._elapsed_seconds = 0

    def advance(self, server: MockApiServer, seconds: int) -> None:
        for _ in range(seconds // INCREMENT_SECONDS):
            self._elapsed_seconds += INCREMENT_SECONDS
            server.advance_clock(INCREMENT_SECONDS)
            self._host.advance_clock(self._elapsed_seconds)
            for _ in range(3):  # each makes the broker's event loop iterate, which runs the due timers
                self._host.call(control.GetStatus())
            wait_until(lambda: not self._count_requests_in_flight())

    def _count_requests_in_flight(self) -> int:
        uri = f"file:{self._host.home}/data/store.db?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            return connection.execute("SELECT count(*) FROM charges WHERE state = 'held'").fetchone()[0]
