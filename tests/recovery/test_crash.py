"""Recovery from SIGKILL of the broker in the middle of an operation."""

import signal

from tests.mock_api.script import MockOutage, call_tool, emit_text
from tests.recovery.simulated_host import BLOCKING_COMMAND, SECONDS_PER_HOUR, filter_alive, signal_all
from tests.support.goals import FINISH, FIX, WAIT
from tests.support.polling import wait_until
from tests.support.projects import CHECK, run_git


def test_a_subagent_resumes_after_a_crash_without_rerunning_its_command(broker, launch_goal):
    goal = launch_goal()
    solo, subagent = goal.get_model("solo"), goal.get_model("solo.1")
    solo.send_response(call_tool("Agent", description="Count", prompt="Count once"))
    subagent.send_response(
        call_tool("Bash", command=f"echo once >> count; {BLOCKING_COMMAND}")
        + call_tool("Bash", command="touch later")
    )
    command = broker.wait_for_blocked_commands()
    broker.kill()

    assert not filter_alive(command)
    interrupted_result, skipped_result = subagent.request.results
    assert "cut off" in interrupted_result.text and "Not run" in skipped_result.text
    assert (
        subagent.call_expecting_success("Bash", command="cat count; ls later 2>/dev/null; true").strip()
        == "once"
    )
    subagent.send_response(emit_text("I counted to one."))
    assert solo.request.result.text == "I counted to one."
    assert [session.id for session in goal.get_detail().sessions] == ["solo", "solo.1"]


def test_checkpoints_timers_and_spend_survive_a_crash(broker, launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.call_expecting_success("Checkpoint", question="Tabs or spaces?")
    solo.send_response(call_tool("Wait", seconds=SECONDS_PER_HOUR))
    goal.wait_for_idle_sessions("solo")
    before = goal.wait_for_state("waiting")
    broker.kill()

    after = goal.wait_until(lambda detail: detail.sessions[0].wake_at and detail)
    assert (after.checkpoints, after.sessions) == (before.checkpoints, before.sessions)
    assert (after.spent.tokens, after.spent.cost) == (before.spent.tokens, before.spent.cost)
    assert len(goal.server.requests) == 2
    goal.answer_checkpoint(after.checkpoints[0], note="Spaces, please")
    assert solo.request.text.count("Spaces, please") == 1


def test_a_merge_interrupted_before_it_is_recorded_is_applied_once(broker, launch_goal):
    goal = launch_goal({"t1": [FIX, emit_text("It is 42.")]}, team={"developers": 1})
    lead = goal.get_model("coordinator")
    lead.call_expecting_success("Read", file_path="answer.txt")
    lead.call_expecting_success("Assign", title="Fix the answer", instructions="Make it 42")
    lead.wait_for_text("t1 is handed over")
    lead.call_expecting_success("Verify", task="t1")
    lead.wait_for_text("task: pass")
    # The merge needs no sandbox but the next step does, so freezing the sandboxes stops it between them.
    signal_all(broker.process.children(recursive=True), signal.SIGSTOP)
    lead.send_response(call_tool("Resolve", task="t1", verdict="accept", reason="It passes"))
    wait_until(lambda: list(broker.home.glob("data/**/result")))
    assert goal.get_detail().tasks[0].state == "handed_over"
    broker.kill()

    assert "accepted and merged" in lead.request.result.text
    assert "42" in lead.call_expecting_success("Read", file_path="answer.txt")
    lead.send_response(FINISH)
    goal.wait_for_state("done")
    assert goal.read_result_file("answer.txt") == "42\n"
    assert (
        run_git(goal.project_directory, "log", "--format=%s", f"lidloop/{goal.id}").count("Fix the answer")
        == 1
    )


def test_the_done_gate_resumes_from_its_last_stored_step(broker, launch_goal):
    scripts = {"solo": [FIX, FINISH, WAIT], "verifier-*": None}
    goal = launch_goal(scripts, done={"checks": [f"{CHECK}; {BLOCKING_COMMAND}; true"]})
    first_check = broker.wait_for_blocked_commands()
    broker.kill()
    assert not filter_alive(first_check)
    assert [evidence.kind for evidence in goal.get_detail().evidence] == [
        "baseline"
    ]  # an interrupted check is no evidence

    signal_all(broker.wait_for_blocked_commands(), signal.SIGTERM)
    verifier = goal.get_model("verifier-1")
    verifier.respond_once(MockOutage("silent"))
    broker.kill()
    verifier.send_response(
        call_tool("Report", items=[{"id": "outcome", "verdict": "pass", "evidence": "It is 42"}])
    )
    detail = goal.wait_for_state("done")
    assert [evidence.kind for evidence in detail.evidence] == ["baseline", "checks", "verifier"]


def test_an_interrupted_summary_is_requested_again(broker, launch_goal):
    goal = launch_goal({"summary": None}, compaction={"window": "30k"})
    solo, summarizer = goal.get_model("solo"), goal.get_model("solo:summary")
    solo.set_default_response(lambda request: call_tool("Bash", command=f"echo {request.step}; seq 1000"))
    interrupted_request = summarizer.request
    summarizer.respond_once(
        emit_text("HALF a summary").with_options(stream_fault="silent", events_before_fault=-2)
    )
    wait_until(lambda: interrupted_request.answered_at)
    broker.kill()

    summarizer.send_response(emit_text("A WHOLE summary"))
    wait_until(lambda: "A WHOLE summary" in solo.requests[-1])
    assert not any("HALF a summary" in request for request in solo.requests)
