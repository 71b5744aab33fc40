"""A queue survives a crash and a reboot, and keeps the machine awake."""

import time

from lidloop.host.dbus import LOGIND
from lidloop.protocol import control
from tests.support.goals import SOLVE
from tests.support.isolation import API_KEY
from tests.support.polling import wait_until
from tests.support.projects import run_git


def test_a_queue_keeps_its_order_and_git_identity_through_a_crash_and_a_reboot(broker, prepare_goal, project):
    broker.write_config("limits.parallel_goals = 1")
    first = prepare_goal().launch()
    environment = first.environment | {
        "GIT_AUTHOR_NAME": "Author",
        "GIT_AUTHOR_EMAIL": "author@example.invalid",
    }
    second, third = prepare_goal().launch(environment), prepare_goal().launch(environment)
    broker.kill()
    broker.simulate_power_loss()
    broker.start()
    first.wait_for_state("paused", "account")  # the key was only in the launching shell
    third.wait_until(lambda goal: first.id in goal.detail, "state")
    assert [goal.get_detail().queue_position for goal in (second, third)] == [1, 2]

    first.get_model("solo").set_default_response(SOLVE["solo"])
    broker.call(control.Login(first.server.url, API_KEY))
    goals = [goal.wait_for_state("done") for goal in (first, second, third)]
    assert goals == sorted(goals, key=lambda goal: goal.changed_at)
    assert run_git(project, "log", "-1", "--format=%an", goals[-1].branch) == "Author\n"


def test_a_goal_that_waits_for_its_start_time_inhibits_sleep(broker, prepare_goal, bus):
    bus.start_mock(LOGIND, "logind")
    broker.write_config('[power]\nkeep_awake = "always"')
    goal = prepare_goal().launch(request_fields={"start_at": time.time() + 3600})
    wait_until(lambda: bus.get_inhibitors() == {"idle"})
    goal.send_request(control.Stop)
    wait_until(lambda: not bus.get_inhibitors())
