import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from lidloop import Peer
from lidloop.errors import ErrorCode
from lidloop.host import paths
from lidloop.messaging import limits
from lidloop.protocol import control, peers
from lidloop.protocol.client import Client
from tests.support.errors import raises_error
from tests.support.polling import TIMEOUT_SECONDS, wait_until

_name_suffixes = count()


@pytest.fixture
def sender_name(broker):
    """Return an unused peer name, because tests share the broker."""
    return f"sender{next(_name_suffixes)}"


@pytest.fixture
def reader_name(broker):
    return f"reader{next(_name_suffixes)}"


def receive_all_texts(peer):
    return [message.text for message in iter(lambda: peer.receive(0), None)]


def get_peer_state(name):
    with Client() as client:
        return next((peer.state for peer in client.call(peers.Peers()) if peer.name == name), None)


def test_messages_to_an_offline_reader_are_queued_in_order(sender_name, reader_name):
    Peer(reader_name).close()
    with Peer(sender_name) as sender:
        assert [sender.send(reader_name, f"số {index}").state for index in range(3)] == ["queued"] * 3
    with Peer(reader_name) as reader:
        assert reader.receive(0).sender == sender_name
        assert receive_all_texts(reader) == ["số 1", "số 2"]


def test_message_to_a_waiting_reader_is_reported_as_delivered(sender_name, reader_name):
    with Peer(sender_name) as sender, Client(paths.peers_endpoint()) as reader:
        with pytest.raises(TimeoutError):  # the request stays pending in the broker
            reader.call(peers.Receive(reader_name, wait=None), timeout=0)
        wait_until(lambda: reader_name in [peer.name for peer in sender.peers()])
        assert sender.send(reader_name, "now").state == "delivered"
        assert sender.send(reader_name, "later").state == "queued"


def test_receive_returns_none_after_its_timeout(reader_name):
    with Peer(reader_name) as reader:
        assert reader.receive(0.01) is None


def test_message_to_an_unknown_name_or_goal_bounces(sender_name):
    with Peer(sender_name) as sender:
        with raises_error(ErrorCode.UNDELIVERABLE, "'nobody'"):
            sender.send("nobody", "hello")
        with raises_error(ErrorCode.NOT_FOUND, "12345678"):
            sender.send("12345678/coordinator", "hello")


def test_name_whose_first_send_bounced_stays_registered_after_a_restart(own_broker, broker):
    with Client(paths.peers_endpoint()) as client, raises_error(ErrorCode.UNDELIVERABLE):
        client.call(peers.Send("ci", "nobody", "hello", "key1"))
    own_broker.kill()
    with Peer("reader") as reader:
        assert reader.send("ci", "reply").state == "queued"


def test_message_is_acknowledged_only_by_the_next_receive_or_a_clean_exit(sender_name, reader_name):
    with pytest.raises(RuntimeError), Peer(reader_name) as reader, Peer(sender_name) as sender:
        sender.send(reader_name, "first")
        sender.send(reader_name, "second")
        assert [reader.receive(0).text, reader.receive(0).text] == ["first", "second"]
        raise RuntimeError
    wait_until(lambda: get_peer_state(reader_name) == "offline")
    with Peer(reader_name) as reader:
        assert reader.receive(0).text == "second"
    with Peer(reader_name) as reader:
        assert reader.receive(0) is None


def test_mailbox_refuses_a_second_reader_until_the_first_is_killed(sender_name, reader_name):
    script = f"import lidloop; peer = lidloop.Peer({reader_name!r}); print(flush=True); peer.receive()"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with raises_error(ErrorCode.NAME_IN_USE, reader_name):
                Peer(reader_name)
            with Peer(reader_name, vary=True) as second_reader:
                assert second_reader.name == f"{reader_name}-2"
        finally:
            process.kill()
    wait_until(lambda: get_peer_state(reader_name) == "offline")
    with Peer(sender_name) as sender:
        assert sender.send(reader_name, "for the next reader").state == "queued"
    with Peer(reader_name) as reader:
        assert receive_all_texts(reader) == ["for the next reader"]


@pytest.mark.parametrize(
    "name", ["user", "Broker", "coordinator", "t1", "12345678/t1", "us\u0435r", "a b", ""]
)
def test_reserved_or_invalid_name_can_neither_send_nor_read(reader_name, name):
    with Peer(reader_name) as reader, Client(paths.peers_endpoint()) as client:
        for request in (
            peers.Send(name, reader_name, "approved", "key"),
            peers.Receive(name),
            peers.Unread(name),
        ):
            with raises_error(ErrorCode.INVALID_VALUE, repr(name)):
                client.call(request)
        assert receive_all_texts(reader) == []


def test_send_with_a_repeated_key_stores_one_message(sender_name, reader_name):
    with Peer(reader_name) as reader, Client(paths.peers_endpoint()) as client:
        request = peers.Send(sender_name, reader_name, "once", "key")
        assert client.call(request).id == client.call(request).id
        assert receive_all_texts(reader) == ["once"]


@pytest.mark.parametrize(
    ("text", "code", "cause"),
    [
        (" \n", ErrorCode.INVALID_REQUEST, "empty"),
        ("x" * (limits.MAX_MESSAGE_BYTES + 1), ErrorCode.LIMIT_EXCEEDED, "1024 KiB"),
        ("\ud800", ErrorCode.INVALID_REQUEST, "Unicode"),
    ],
    ids=["empty", "long", "surrogate"],
)
def test_invalid_message_text_is_refused_with_the_cause(sender_name, text, code, cause):
    with Peer(sender_name) as sender:
        with raises_error(code, cause):
            sender.send(sender_name, text)
        assert receive_all_texts(sender) == []


def test_muted_peer_cannot_send_and_receives_only_from_the_user(broker, sender_name, reader_name):
    with Peer(sender_name) as muted_peer, Peer(reader_name) as other_peer:
        broker.call(control.MutePeer(muted_peer.name))
        for sender, recipient in [(muted_peer, other_peer), (other_peer, muted_peer)]:
            with raises_error(ErrorCode.MUTED, muted_peer.name):
                sender.send(recipient.name, "hello")
        broker.call(control.SendUserMessage(muted_peer.name, "Quiet, please"))
        assert muted_peer.receive(0).sender == "user"
        broker.call(control.MutePeer(muted_peer.name, False))
        muted_peer.send(other_peer.name, "hello")
        assert receive_all_texts(other_peer) == ["hello"]
        thread = broker.call(control.GetThread(other_peer.name, muted_peer.name))
        assert [message.text for message in thread] == ["hello"]


def test_no_message_is_lost_or_duplicated_when_the_broker_is_killed(own_broker, broker):
    sent_texts, received_texts = [], []
    stop_sending = threading.Event()

    def send_messages():
        with Peer("sender") as sender:
            while not stop_sending.is_set():
                sender.send("reader", str(len(sent_texts)))
                sent_texts.append(str(len(sent_texts)))
            sender.send("reader", "end")

    def receive_messages(reader):
        while (text := reader.receive(TIMEOUT_SECONDS).text) != "end":
            received_texts.append(text)

    with Peer("reader") as reader, ThreadPoolExecutor() as executor:
        futures = [executor.submit(send_messages), executor.submit(receive_messages, reader)]
        try:
            for _ in range(2):
                expected_count = len(received_texts) + 20
                wait_until(lambda expected_count=expected_count: len(received_texts) > expected_count)
                own_broker.kill()
        finally:
            stop_sending.set()
        for future in futures:
            future.result()
    assert received_texts == sent_texts


def test_idle_peer_restarts_a_stopped_broker_on_its_next_call(own_broker, broker):
    with Peer("sender") as peer:
        own_broker.stop()
        peer.send("sender", "after the stop")
        assert receive_all_texts(peer) == ["after the stop"]


def test_thread_of_large_messages_is_limited_to_a_page_of_the_latest(broker, sender_name, reader_name):
    with Peer(sender_name) as sender, Peer(reader_name):
        for index in range(12):
            sender.send(reader_name, f"{index:02}" + "x" * 1_000_000)
    thread = broker.call(control.GetThread(sender_name, reader_name))
    assert [int(message.text[:2]) for message in thread] == list(range(4, 12))
