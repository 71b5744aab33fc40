"""The state in which an error leaves a goal."""

from types import SimpleNamespace

from lidloop.orchestration.failures import convert_error_to_halt
from lidloop.protocol.enums import GoalState, StateReason


def test_programming_error_fails_the_goal_and_is_logged_with_its_traceback(caplog):
    try:
        raise KeyError("missing")
    except KeyError as error:
        halt = convert_error_to_halt(ExceptionGroup("tasks", [error]), SimpleNamespace(id="0123abcd"))
    assert (halt.state, halt.reason) == (GoalState.FAILED, StateReason.ERROR)
    assert "Traceback" in caplog.text
    assert 'raise KeyError("missing")' in caplog.text
