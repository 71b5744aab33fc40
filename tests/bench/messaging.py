"""Messages on the wire and through `lidloop.Peer`: `python -m tests.bench.messaging`

First stored messages a second, across 100 peers that each write to the next in a ring. Then the largest
message, the largest backlog and the most names that the broker takes.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

import zmq

from lidloop import Peer
from lidloop.host import paths
from lidloop.messaging.external_peers import MAX_PEER_COUNT
from lidloop.messaging.limits import MAX_BURST_SIZE, MAX_MESSAGE_BYTES, MAX_UNREAD_COUNT
from lidloop.protocol.client import Client
from lidloop.protocol.frames import PROBE, decode_reply, decode_result, encode_request
from lidloop.protocol.peers import Join, Peers, Receive, Send
from tests.bench.harness import format_milliseconds, print_table, run_broker

PEER_COUNT = 100
TEXT = "A message of about a hundred bytes, as one session might send to another in passing. " + "." * 10
LARGEST_TEXT = (f"{TEXT}\n" * (MAX_MESSAGE_BYTES // len(TEXT)))[:MAX_MESSAGE_BYTES]
SEND, RECEIVE = 1, 2


class RingPeer:
    """One peer on the wire protocol. It waits for each receipt, and checks the order of what it gets."""

    def __init__(self, number: int, run: int, message_count: int) -> None:
        self.name, self._next, self._run, self._message_count = (
            f"p{number}",
            f"p{(number + 1) % PEER_COUNT}",
            run,
            message_count,
        )
        self.sent = self.received = 0
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.connect(paths.peers_endpoint())
        self.socket.send(encode_request(3, Join(self.name)))
        self.socket.recv()

    def start(self) -> None:
        self.socket.send(encode_request(RECEIVE, Receive(self.name, wait=None)))
        self._send()

    def handle_reply(self) -> bool:
        """Handle one reply. Return whether the last message has been received and acknowledged."""
        if (data := self.socket.recv()) == PROBE:
            return False
        reply = decode_reply(data)
        assert reply.error is None, reply.error
        if reply.id == SEND:
            self._send()
            return False
        messages = decode_result(Receive(self.name), reply)
        for message in messages:
            assert message.text == f"{self.received} {TEXT}", "lost, doubled or out of order"
            self.received += 1
        if messages:
            wait = None if self.received < self._message_count else 0
            self.socket.send(encode_request(RECEIVE, Receive(self.name, messages[-1].id, wait)))
        return not messages

    def _send(self) -> None:
        if self.sent < self._message_count:
            request = Send(self.name, self._next, f"{self.sent} {TEXT}", f"{self._run} {self.sent:06}")
            self.socket.send(encode_request(SEND, request))
            self.sent += 1


def measure_protocol_rate(run: int, message_count: int) -> float:
    peers = {
        peer.socket: peer for peer in (RingPeer(number, run, message_count) for number in range(PEER_COUNT))
    }
    watched, finished, start_time = [(socket, zmq.POLLIN) for socket in peers], 0, time.perf_counter()
    for peer in peers.values():
        peer.start()
    while finished < PEER_COUNT:
        ready = zmq.zmq_poll(watched, 30_000)
        assert ready, "No progress"
        finished += sum(peers[socket].handle_reply() for socket, _ in ready)
    seconds = time.perf_counter() - start_time
    for socket in peers:
        socket.close(0)
    return PEER_COUNT * message_count / seconds


def measure_peer_rate(message_count: int) -> float:
    def exchange_messages(number: int) -> None:
        peer = peers[number]
        for count in range(message_count):
            peer.send(peers[(number + 1) % PEER_COUNT].name, f"{count} {TEXT}")
            assert peer.receive(30).text == f"{count} {TEXT}"

    with ExitStack() as stack, ThreadPoolExecutor(PEER_COUNT) as threads:
        peers = [stack.enter_context(Peer(f"python{number}")) for number in range(PEER_COUNT)]
        start_time = time.perf_counter()
        list(threads.map(exchange_messages, range(PEER_COUNT)))
        return PEER_COUNT * message_count / (time.perf_counter() - start_time)


def fill_mailbox(mailbox: str, count: int, text: str) -> None:
    """Send `count` messages to `mailbox` from several senders, to stay within the rate limit."""
    with Client(paths.peers_endpoint()) as client:
        for number in range(count):
            client.call(Send(f"filler{number // MAX_BURST_SIZE}", mailbox, text, os.urandom(8).hex()))


def register_peers(count: int) -> None:
    """Register external peers until there are `count`."""
    with Client(paths.peers_endpoint()) as client:
        for number in range(len(client.call(Peers())), count):
            client.call(Join(f"name{number}", "an agent in /home/someone/projects/something"))


def time_calls(function, run_count: int = 1) -> str:
    seconds = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    return format_milliseconds(median(seconds))


def measure_at_limits() -> list[tuple[str, str]]:
    def receive(count: int, text: str) -> None:
        assert all(peer.receive(0).text == text for _ in range(count))

    with Peer("reader") as peer:
        rows = [
            ("`send`, 1 MiB", time_calls(lambda: peer.send("reader", LARGEST_TEXT), 21)),
            ("`receive`, 1 MiB", time_calls(lambda: receive(1, LARGEST_TEXT), 21)),
        ]
        assert peer.receive(0) is None
        rows += [
            (
                f"Sending a backlog of {MAX_UNREAD_COUNT:,}",
                time_calls(lambda: fill_mailbox("reader", MAX_UNREAD_COUNT, TEXT)),
            ),
            ("`receive`, all of that backlog", time_calls(lambda: receive(MAX_UNREAD_COUNT, TEXT))),
        ]
        register_peers(MAX_PEER_COUNT)
        return [*rows, (f"`peers`, {MAX_PEER_COUNT:,} names", time_calls(peer.peers, 9))]


def main() -> None:
    with run_broker() as broker, patch.dict(os.environ, broker.environment, clear=True):
        process = broker.process
        for run in range(3):
            cpu = sum(process.cpu_times()[:2])
            rate = measure_protocol_rate(run, 1000)
            cpu = (sum(process.cpu_times()[:2]) - cpu) / (PEER_COUNT * 1000) * 1e6
            memory = process.memory_info().rss / 2**20
            print(
                f"100,000 on the wire: {rate:,.0f} a second, {cpu:.0f} us of its CPU each, {memory:.1f} MiB"
            )
        rate = measure_peer_rate(200)
        print(f"20,000 through lidloop.Peer, 100 threads of one process: {rate:,.0f} a second\n")
        print_table(["Through one `lidloop.Peer`", "Time"], measure_at_limits())


if __name__ == "__main__":
    main()
