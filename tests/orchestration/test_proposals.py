"""Goals that external peers propose."""

import pytest

from lidloop.host import paths
from lidloop.protocol import control, peers
from lidloop.protocol.client import Client
from tests.support.projects import CHECK


def test_a_denial_during_the_preflight_of_an_approved_proposal_has_no_effect(
    broker, prepare_goal, project, latch
):
    goal = prepare_goal()
    table = {"outcome": "It is 42", "done": {"checks": [CHECK]}, "setup": [latch.command]}
    with Client(paths.peers_endpoint()) as proposer, Client() as approver, Client() as denier:
        checkpoint = proposer.call(
            peers.Propose("editor", table | {"permissions": latch.permissions}, str(project), {})
        )
        with pytest.raises(TimeoutError):  # the request stays with the broker
            approver.call(control.Answer(checkpoint.id, True, environment=goal.environment), timeout=0)
        with latch.wait_for_start(), pytest.raises(TimeoutError):
            denier.call(control.Answer(checkpoint.id, False), timeout=0.05)
        assert broker.call(control.Answer(checkpoint.id, False)).state == "approved"
    assert len(broker.call(control.ListGoals()).goals) == 1
