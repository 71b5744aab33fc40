"""Recovery from a power loss, after which the broker starts as it would at login."""

import signal

from lidloop.host import api_keys, autostart
from lidloop.protocol import control
from tests.host.gnome_keyring import start_keyring
from tests.support.goals import FINISH, FIX
from tests.support.isolation import API_KEY
from tests.support.polling import wait_until


def test_a_goal_with_a_stored_key_resumes_after_a_reboot(broker, prepare_goal, bus, tmp_path, monkeypatch):
    start_keyring(bus, tmp_path, monkeypatch)
    del broker.environment["PYTHON_KEYRING_BACKEND"]
    broker.stop()
    broker.start()
    goal = prepare_goal()
    api_keys.store_key(goal.server.url, API_KEY)
    autostart.enable()
    assert goal.launch().get_detail().warnings == []
    solo = goal.get_model("solo")
    solo.respond_and_wait(FIX)
    broker.simulate_power_loss()

    solo.send_response(FINISH)
    broker.start()
    goal.wait_for_state("done")
    assert goal.read_result_file("answer.txt") == "42\n"


def test_a_key_from_the_environment_causes_a_warning_and_is_never_stored(broker, launch_goal):
    goal = launch_goal()
    [warning] = goal.get_detail().warnings
    assert "autostart on" in warning and "login" in warning
    solo = goal.get_model("solo")
    solo.respond_and_wait(FIX)
    broker.simulate_power_loss()
    files = [path for path in broker.home.rglob("*") if path.is_file() and path.name != "runner"]
    assert not [path for path in files if API_KEY.encode() in path.read_bytes()]

    solo.send_response(FINISH)
    broker.start()
    assert "lidloop login" in goal.wait_for_state("paused", "account").detail
    goal.send_request(control.Resume, goal.environment)
    goal.wait_for_state("done")


def test_an_unresponsive_keyring_does_not_block_other_requests(
    broker, launch_goal, bus, tmp_path, monkeypatch
):
    keyring = start_keyring(bus, tmp_path, monkeypatch)
    goal = launch_goal()
    broker.simulate_power_loss()
    keyring.send_signal(signal.SIGSTOP)
    del broker.environment["PYTHON_KEYRING_BACKEND"]
    broker.start()
    [keyring_reader] = wait_until(broker.process.children)

    assert goal.send_request(control.Stop).state == "stopped"
    assert keyring_reader.is_running()
    broker.simulate_power_loss()
