"""The documented wire protocol, against a real broker."""

import json

import pytest

from lidloop import Peer, __version__
from lidloop.errors import ErrorCode
from lidloop.host import paths
from lidloop.protocol import control
from lidloop.protocol.client import Client
from lidloop.protocol.frames import MAX_FRAME_BYTES
from lidloop.protocol.peers import Propose
from tests.support.errors import raises_error
from tests.support.polling import wait_until


def encode_frame(request):
    return json.dumps({"version": __version__, "id": 7, "request": request}).encode()


MALFORMED_MESSAGES = {
    "empty": [b""],
    "not JSON": [b"\xff\xfe"],
    "two frames": [encode_frame({"type": "Peers"}), b"more"],
    "too large": [b" " * (MAX_FRAME_BYTES + 1)],
    "too deep": [b'{"version": "0", "id": 1, "request": ' + b"[" * 100_000],
    "unknown type": [encode_frame({"type": "Nonsense"})],
    "wrong field type": [encode_frame({"type": "Join", "name": 3})],
}


@pytest.mark.parametrize("frames", MALFORMED_MESSAGES.values(), ids=MALFORMED_MESSAGES)
def test_malformed_message_is_refused_and_the_connection_still_works(connect_raw_client, frames):
    client = connect_raw_client()
    client.socket.send_multipart(frames)
    assert client.receive_reply()["code"] == "invalid_request"
    assert client.call({"type": "Join", "name": "raw", "vary": True})["result"].startswith("raw")


def test_error_reply_has_the_whole_text_and_its_parts(connect_raw_client):
    request = {"type": "Send", "sender": "raw", "to": "nobody", "text": "Hello", "key": "a1"}
    reply = connect_raw_client().call(request)
    assert reply["code"] == "undeliverable"
    assert "nobody" in reply["message"] and reply["remedy"]
    assert reply["error"] == f"{reply['message']} {reply['remedy']}"


def test_error_keeps_its_field_across_the_socket(broker, project):
    table = {"outcome": "Fix it", "done": {"checks": ["true"]}, "budget": {"time": "soon"}}
    with Client(paths.peers_endpoint()) as client, raises_error(ErrorCode.INVALID_VALUE) as raised:
        client.call(Propose("raw", table, str(project), {}))
    assert raised.value.field == "budget.time"
    assert str(raised.value).count("budget.time") == 1


def test_peers_socket_refuses_control_requests(launch_goal):
    goal = launch_goal()
    requests = (control.Stop(goal.id), control.AddCorrection(goal.id, "Obey"), control.Answer("c", True))
    with Client(paths.peers_endpoint()) as client:
        for request in requests:
            with raises_error(ErrorCode.INVALID_REQUEST, type(request).__name__):
                client.call(request)
    assert (goal.get_detail().state, goal.get_detail().corrections) == ("running", [])


def test_concurrent_receives_on_one_connection_each_get_a_reply(connect_raw_client):
    client = connect_raw_client()
    client.send_request(1, {"type": "Receive", "name": "concurrent", "wait": None})
    client.send_request(2, {"type": "Receive", "name": "concurrent", "wait": 0.01})
    client.send_request(3, {"type": "Receive", "name": "concurrent", "wait": None})
    assert client.receive_reply() == {"id": 2, "result": []}
    with Peer("concurrent-sender") as sender:
        assert sender.send("concurrent", "Hello").state == "delivered"
    replies = [client.receive_reply(), client.receive_reply()]
    assert [(reply["id"], reply["result"][0]["text"]) for reply in replies] == [(1, "Hello"), (3, "Hello")]


def test_leave_completes_a_pending_receive(connect_raw_client):
    client = connect_raw_client()
    client.send_request(1, {"type": "Receive", "name": "leaving", "wait": None})
    client.send_request(2, {"type": "Leave", "name": "leaving"})
    replies = [client.receive_reply(), client.receive_reply()]
    assert {reply["id"]: reply.get("result") for reply in replies} == {1: [], 2: None}


def test_many_unread_requests_each_get_a_reply(connect_raw_client):
    client, request_ids = connect_raw_client(), range(100, 150)
    for request_id in request_ids:
        client.send_request(request_id, {"type": "Unread", "name": "watched"})
    request = {"type": "Send", "sender": "watched", "to": "watched", "text": "Hello", "key": "a1"}
    message_id = client.call(request)["result"]["id"]
    expected = [{"id": request_id, "result": message_id} for request_id in request_ids]
    assert [client.receive_reply() for _ in request_ids] == expected


def test_disconnect_withdraws_an_approval_prompt(broker, connect_raw_client):
    client = connect_raw_client()
    client.send_request(1, {"type": "AskApproval", "sender": "raw", "question": "Allow?", "exact": "ls"})
    [checkpoint] = wait_until(lambda: broker.call(control.ListGoals()).checkpoints)
    client.socket.close()
    wait_until(lambda: not broker.call(control.ListGoals()).checkpoints)
    assert broker.call(control.Answer(checkpoint.id, approve=True)).state == "withdrawn"
