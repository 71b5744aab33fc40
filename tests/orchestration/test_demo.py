"""The demo, through the real broker, sandbox, git and checks."""

import msgspec
import pytest

from lidloop.model.content import Content, TextBlock
from lidloop.model.request import RequestPurpose
from lidloop.model.scripted import ScriptInput
from lidloop.orchestration import demo
from lidloop.protocol import control
from tests.mock_api.script import MockResponse, call_tool, emit_text
from tests.support.projects import read_working_tree


def play_demo_script(request):
    """Serve the demo's script from the mock API, which validates each request and adds no delay."""
    encoded_blocks = msgspec.json.encode([block for message in request.messages for block in message.blocks])
    script_input = ScriptInput(
        request.session,
        RequestPurpose(request.purpose),
        request.system,
        Content(encoded_blocks).decode_blocks(),
    )
    responses = (
        emit_text(block.text) if isinstance(block, TextBlock) else call_tool(block.name, **block.arguments)
        for block in demo.select_response(script_input)
    )
    return sum(responses, MockResponse())


def test_demo_uses_no_server_and_shows_a_question_a_rework_and_a_checkpoint(prepare_goal):
    goal = prepare_goal()
    assert goal.send_request(control.LaunchDemo).demo
    goal.answer_checkpoint(goal.wait_for_checkpoint())
    detail = goal.wait_for_state("done")
    assert {task.id: task.reworks for task in detail.tasks} == {"t1": 0, "t2": 1}
    assert {demo.UNITS_QUESTION, demo.UNITS_ANSWER} <= {event.text for event in goal.get_events("mail")}
    assert [evidence.passed for evidence in detail.evidence if evidence.by == "broker"] == [False, True]
    assert not goal.get_events("stall")
    assert 0 < detail.spent.cost < detail.budget.cost / 2
    assert not goal.server.requests


@pytest.mark.parametrize(
    ("approve", "expected_source"), [(True, "people[:remainder]"), (False, "people[::-1][:remainder]")]
)
def test_demo_script_follows_either_answer_across_pauses(prepare_goal, tmp_path, approve, expected_source):
    project_directory = tmp_path / "sample"
    contract = demo.create_project(project_directory)
    original_files = read_working_tree(project_directory)
    goal = prepare_goal({"*": play_demo_script}, project_directory)
    goal.send_request(control.Launch, contract, goal.broker.environment | goal.environment)
    goal.wait_for_event("call", 6)
    goal.send_request(control.Pause)
    goal.send_request(control.Resume)
    goal.answer_checkpoint(goal.wait_for_checkpoint(), approve)
    goal.send_request(control.AddCorrection, "Keep it short")
    goal.send_request(control.Pause)
    goal.send_request(control.Resume)
    goal.answer_checkpoint(goal.wait_for_checkpoint())  # a scripted verifier cannot judge the correction
    goal.wait_for_state("done")
    assert expected_source in goal.read_result_file("split.py")
    assert read_working_tree(project_directory) == original_files
