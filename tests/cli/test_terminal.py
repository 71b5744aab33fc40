"""What differs on a terminal: the live view, and checkpoints that are asked."""

import re
import shlex
import sys

import pexpect
import pytest

from lidloop.cli.follow.checkpoint_prompt import parse_answer
from lidloop.protocol import control
from lidloop.protocol.records import Checkpoint
from tests.mock_api.script import call_tool, emit_text
from tests.support.goals import FINISH, FIX, WAIT
from tests.support.projects import run_git

PROMPT = "Your answer: "


def wait_for_exit_code(child):
    child.expect(pexpect.EOF)
    return child.wait()


def test_live_display_has_budget_bars_and_ignores_markup_and_escapes(cli, launch_goal):
    goal = launch_goal()
    child = cli.start_in_terminal("watch", goal.id)
    for text in ("Ctrl-C detaches", "of 2h", "of 5M", "of $20"):
        child.expect_exact(text)
    goal.get_model("solo").set_default_response(
        [emit_text("[bold]x[/nope] :smile: \x1b]0;title\x07 Tiếng Việt") + FIX, FINISH, WAIT]
    )
    child.expect_exact(r"[bold]x[/nope] :smile: \x1b]0;title\x07 Tiếng Việt")
    assert wait_for_exit_code(child) == 0


def test_option_is_chosen_with_a_note_and_an_empty_line_is_no_answer(cli, goal_with_checkpoint):
    child = cli.start_in_terminal("watch", goal_with_checkpoint.id)
    child.expect_exact("2. New")
    for line in ("", "3", "2: and keep an alias"):
        child.expect_exact(PROMPT)
        assert goal_with_checkpoint.get_detail().checkpoints[0].state == "open"
        child.sendline(line)
    answered = goal_with_checkpoint.wait_until(
        lambda goal: [checkpoint for checkpoint in goal.checkpoints if checkpoint.state != "open"]
    )[0]
    assert (answered.state, answered.option, answered.note) == ("approved", 2, "and keep an alias")


def test_action_is_shown_exactly_and_typeahead_does_not_approve_it(cli, launch_goal):
    goal = launch_goal(permissions={"ask": ["Bash(touch:*)"]})
    child = cli.start_in_terminal("watch", goal.id)
    child.expect_exact("Ctrl-C detaches")
    child.sendline("yes")
    child.expect_exact("yes")
    refusal = goal.get_model("solo").call_expecting_error("Bash", command="touch a_b && touch c")
    request = goal.get_events("refusal")[0].data["request"]
    assert request in refusal
    goal.get_model("solo").call_expecting_success(
        "Checkpoint", question="May I list the files?", request=request
    )
    goal.get_model("solo").send_response(WAIT)
    child.expect_exact("  | touch a_b && touch c")
    child.expect_exact(PROMPT)
    child.sendline("later")
    assert wait_for_exit_code(child) == 4
    [checkpoint] = cli.run_json("checkpoints")
    assert "touch a_b && touch c" in cli("approve", checkpoint["id"], "--scope", "goal").stdout
    for _ in range(2):
        goal.get_model("solo").call_expecting_success("Bash", command="touch a_b && touch c")


def test_prompt_closes_when_another_client_answers(cli, goal_with_checkpoint):
    child = cli.start_in_terminal("watch", goal_with_checkpoint.id)
    child.expect_exact(PROMPT)
    goal_with_checkpoint.answer_checkpoint(goal_with_checkpoint.wait_for_checkpoint(), option=1)
    child.expect_exact("no longer needed")
    goal_with_checkpoint.send_request(control.Stop)
    assert wait_for_exit_code(child) == 1


def test_question_padded_to_terminal_width_cannot_forge_the_exact_action(cli, launch_goal):
    padded = "May I?".ljust(160 - len("  > ")) + "  | ls"
    launch_goal({"solo": [call_tool("Checkpoint", question=padded), WAIT]}).wait_for_checkpoint()
    assert "\n  > | ls" in cli.start_in_terminal("checkpoints").read()


def test_background_job_does_not_prompt(goal_with_checkpoint):
    script = f"set -m; {shlex.quote(sys.executable)} -m lidloop watch {goal_with_checkpoint.id} & wait $!"
    with pexpect.spawn("bash", ["-c", script], timeout=60) as shell:
        assert wait_for_exit_code(shell) == 4


def test_ctrl_c_at_a_prompt_leaves_the_checkpoint_open(cli, goal_with_checkpoint):
    child = cli.start_in_terminal("watch", goal_with_checkpoint.id)
    child.expect_exact(PROMPT)
    child.sendintr()
    assert wait_for_exit_code(child) == 130
    assert goal_with_checkpoint.get_detail().checkpoints[0].state == "open"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Y\n", (True, "once", "")),
        ("always\n", (True, "always", "")),
        ("no: see https://example.invalid\n", (False, "once", "see https://example.invalid")),
        ("always ask me first\n", None),
        ("yes but not now\n", None),
    ],
)
def test_only_an_exact_keyword_is_an_answer(line, expected):
    answer = parse_answer(
        Checkpoint(id="c", goal="g", kind="action", asker="solo", question="?", created_at=0), line
    )
    assert (answer and (answer.approve, answer.scope, answer.note)) == expected


def test_diff_is_escaped_on_a_terminal_and_exact_in_a_pipe(cli, launch_goal, project):
    command = r"printf '\033[2J\r\n' > clear.txt; printf 'caf\351\n' > latin.txt; printf '\0\1\377' > blob"
    goal = launch_goal({"solo": [FIX + call_tool("Bash", command=command), FINISH, WAIT]})
    goal.wait_for_state("done")
    output = cli.start_in_terminal("diff", goal.id).read()
    assert re.search(r"\+\\x1b\[2J", output)
    assert "\x1b" not in output
    (project / "result.patch").write_bytes(cli.start("diff", goal.id).communicate()[0])
    run_git(project, "apply", "result.patch")
    files = {name: (project / name).read_bytes() for name in ("clear.txt", "latin.txt", "blob")}
    assert files == {"clear.txt": b"\x1b[2J\r\n", "latin.txt": b"caf\xe9\n", "blob": b"\0\1\xff"}
