"""Sessions that a pause or a crash interrupts."""

from pathlib import Path

from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.support.projects import write_role

READ_CALLS = call_tool("Read", file_path="answer.txt") + call_tool("Glob", pattern="*.md")


def assert_interrupted_calls_are_resolved(goal, latch, interrupt):
    solo = goal.get_model("solo")
    blocking_call = call_tool("Bash", command=f"echo once >> count.txt; {latch.command}")
    solo.send_response(
        READ_CALLS
        + blocking_call
        + call_tool("Write", file_path="late.txt", content="Too late\n")
        + READ_CALLS
    )
    with latch.wait_for_start() as pipe:
        interrupt()
        latch.wait_for_exit(pipe)
    results = solo.request.results
    assert [result.is_error for result in results] == [False, False, True, True, True, True]
    assert "cut off" in results[2].text
    assert "Not run" in results[3].text
    assert (
        solo.call_expecting_success("Bash", command="cat count.txt; ls *.txt")
        == "once\nanswer.txt\ncount.txt"
    )


def test_crash_during_calls_gives_each_a_result_and_repeats_no_command(own_broker, launch_goal, latch):
    assert_interrupted_calls_are_resolved(launch_goal(permissions=latch.permissions), latch, own_broker.kill)


def test_pause_during_calls_gives_each_a_result_and_repeats_no_command(launch_goal, latch):
    goal = launch_goal(permissions=latch.permissions)
    assert_interrupted_calls_are_resolved(
        goal, latch, lambda: (goal.send_request(control.Pause), goal.send_request(control.Resume))
    )


def test_session_is_told_which_background_commands_a_pause_ended(launch_goal, latch):
    goal = launch_goal(permissions=latch.permissions)
    solo = goal.get_model("solo")
    solo.call_expecting_success("Bash", command=latch.command, run_in_background=True)
    solo.send_response(call_tool("Wait"))
    with latch.wait_for_start() as pipe:
        goal.wait_for_idle_sessions("solo")
        goal.send_request(control.Pause)
        latch.wait_for_exit(pipe)
    goal.send_request(control.Resume)
    assert "killed these background commands" in solo.request.latest_user_text
    assert latch.command in solo.request.latest_user_text


def test_changed_instructions_file_does_not_change_a_running_session(launch_goal, project):
    goal = launch_goal()
    solo = goal.get_model("solo")
    dropped = solo.respond_and_wait(READ_CALLS)
    goal.send_request(control.Pause)
    (project / "CLAUDE.md").write_text("New rules")
    goal.send_request(control.Resume)
    resent = solo.wait_for_request_after(dropped)
    assert (resent.system, resent.body.tools) == (dropped.system, dropped.body.tools)


def test_max_turns_counts_the_steps_before_a_pause_and_a_crash(own_broker, launch_goal, project):
    write_role(project, "quick", "maxTurns: 3")
    goal = launch_goal()
    solo, subagent = goal.get_model("solo"), goal.get_model("solo.1")
    solo.send_response(call_tool("Agent", description="Help", prompt="Take notes", subagent_type="quick"))
    subagent.call_expecting_success("Note", text="Before the pause")
    goal.send_request(control.Pause)
    goal.send_request(control.Resume)
    subagent.call_expecting_success("Note", text="Before the crash")
    own_broker.kill()
    subagent.set_default_response(lambda request: call_tool("Note", text=f"Step {request.step}"))
    assert "limit of 3 steps" in solo.request.result.text
    assert len(goal.get_detail().notes) == 3


def test_failure_to_write_the_transcript_copy_does_not_stop_the_session(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    assert solo.request.step == 0
    markdown_path = Path(goal.get_detail().data_directory, "transcripts", "solo.md")
    markdown_path.unlink()
    markdown_path.mkdir()
    assert "41" in solo.call_expecting_success("Read", file_path="answer.txt")
    log = goal.broker.read_new_log()
    assert log.count(str(markdown_path) + " is incomplete") == 1
    assert "Traceback" not in log
