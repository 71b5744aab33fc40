import pytest

from lidloop.protocol import control
from tests.host.private_bus import NOTIFICATIONS, PrivateBus
from tests.support.broker import BrokerHarness
from tests.support.isolation import create_isolated_environment
from tests.support.polling import wait_until


@pytest.fixture
def bus(tmp_path):
    with PrivateBus(tmp_path) as bus:
        yield bus


@pytest.fixture
def own_broker(bus, tmp_path_factory):
    broker = BrokerHarness(create_isolated_environment(tmp_path_factory.mktemp("own")) | bus.environment)
    try:
        yield broker.start()
    finally:
        broker.close()


def test_combined_notification_is_shown_when_the_questions_are_empty(
    own_broker, bus, broker, connect_raw_client
):
    client = connect_raw_client()
    request = {"type": "AskApproval", "sender": "ci", "question": "", "exact": "ls"}
    for request_id in range(1, 5):  # these stay pending, because no notification server runs yet
        client.send_request(request_id, request)
    wait_until(lambda: len(broker.call(control.ListGoals()).checkpoints) == 4)
    bus.start_mock(NOTIFICATIONS, "notification_daemon")
    client.send_request(5, request)
    [[_, _, _, title, *_], *_] = wait_until(lambda: bus.get_calls(NOTIFICATIONS, "Notify"))
    assert title in ("4 updates", "5 updates")
