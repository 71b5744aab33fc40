from lidloop import Peer
from lidloop.errors import ErrorCode
from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.support.errors import raises_error
from tests.support.polling import TIMEOUT_SECONDS


def test_lead_may_write_to_an_external_peer_only_after_that_peer_wrote(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    with Peer("asker") as peer:
        assert "request r1" in solo.call_expecting_error("SendMessage", to="asker", message="Psst")
        assert peer.receive(0) is None
        assert f"{goal.id}/solo" in [peer_info.name for peer_info in peer.peers()]
        peer.send(f"{goal.id[:6]}/coordinator", "How far are you?")
        assert 'from="asker">\nHow far are you?' in solo.wait_for_text("How far").latest_user_text
        solo.call_expecting_success("SendMessage", to="asker", message="Half way")
        answer = peer.receive(TIMEOUT_SECONDS)
    assert (answer.sender, answer.text) == (f"{goal.id}/solo", "Half way")


def test_developer_receives_only_from_external_peers_that_it_wrote_to(launch_goal):
    goal = launch_goal(team={"developers": 1}, permissions={"peers": ["expert"]})
    goal.get_model("coordinator").call_expecting_success("Assign", title="Fix it", instructions="Make it 42")
    developer = goal.get_model("t1")
    with Peer("expert") as expert:
        with raises_error(ErrorCode.UNDELIVERABLE, f"{goal.id}/t1"):
            expert.send(f"{goal.id}/t1", "Unasked advice")
        developer.call_expecting_success("SendMessage", to="expert", message="Which number?")
        expert.send(expert.receive(TIMEOUT_SECONDS).sender, "Forty-two")
    assert "Unasked advice" not in developer.wait_for_text("Forty-two")


def test_unread_message_bounces_when_the_goal_ends(launch_goal):
    goal = launch_goal()
    goal.get_model("solo").respond_and_wait(call_tool("Note", text="Begun"))
    with Peer("late") as peer:
        receipt = peer.send(f"{goal.id}/coordinator", "Are you there?")
        goal.send_request(control.Stop)
        bounce = peer.receive(TIMEOUT_SECONDS)
        assert (bounce.sender, f"message {receipt.id}" in bounce.text) == ("broker", True)
        with raises_error(ErrorCode.UNDELIVERABLE, "ended"):
            peer.send(f"{goal.id}/coordinator", "Hello?")
