"""The contract flags, the preflight's offers, tickets, `amend` and `queue`, through the real command."""

import json

import pexpect

from lidloop.protocol import control
from tests.support.goals import OUTCOME, SOLVE
from tests.support.http_servers import record_requests
from tests.support.projects import CHECK, write_files

RUN = ("run", OUTCOME, "--solo", "--detach")


def test_flags_add_to_the_defaults_and_an_honest_failure_starts_with_its_lines(
    cli, prepare_goal, project, tmp_path
):
    cli.broker.write_config('permissions.network = ["one.invalid"]')
    write_files(project, {".env": "TOKEN=made-up\n"})
    flags = ["--check", CHECK, "--setup", "true", "--network", "two.invalid", "--secret", "TOKEN"]
    flags += ["--read", "../latch", "--protect", "api/", "--model", "Haiku", "--developers", "2"]
    result = cli("run", OUTCOME, *flags, "--detach", "--json", environment=prepare_goal().environment)
    contract = json.loads(result.stdout)["contract"]
    assert [contract["permissions"][key] for key in ("network", "secrets", "read")] == [
        ["one.invalid", "two.invalid"],
        ["TOKEN"],
        [str(tmp_path / "latch")],
    ]
    assert (contract["setup"], contract["team"]["model"], contract["team"]["developers"]) == (
        ["true"],
        "haiku",
        2,
    )
    assert "api/" in contract["done"]["protect"]
    assert "  | the answer is 41" in result.stderr


def test_a_denial_exits_2_with_the_flags_that_lift_it(cli, prepare_goal, project, tmp_path):
    goal = prepare_goal()
    write_files(tmp_path, {"project/.env": "TOKEN=made-up\n", "data/rows.csv": "1\n"})
    with record_requests() as server:
        checks = ["cat .env", f"cat {tmp_path}/data/rows.csv", f"curl -fsS --noproxy '' {server.url}"]
        run = [*RUN, *(f"--check={check}" for check in checks)]
        error = cli(*run, environment=goal.environment, code=2).stderr
        flags = f"--secret .env --read {tmp_path}/data/rows.csv --network localhost:{server.port}"
        assert f"add {flags} to the command" in error and "  | cat: .env: No such file" in error
        assert (goal.server.requests, server.requests, cli.broker.call(control.ListGoals()).goals) == (
            [],
            [],
            [],
        )
        assert "The checks pass already" in cli(*run, *flags.split(), environment=goal.environment).stderr


def test_a_terminal_user_is_offered_the_grant(cli, prepare_goal, project):
    write_files(project, {".env": "TOKEN=made-up\n"})
    environment = prepare_goal().environment
    for answer, expected_code in (("no", 2), ("without", 0), ("yes", 0)):
        child = cli.start_in_terminal(*RUN, "--check", "cat .env", environment=environment)
        child.expect("(?s)No such file.*--secret .env.*Grant that to this goal")
        child.sendline(answer)
        child.expect(pexpect.EOF)
        assert child.wait() == expected_code
    goals = [cli.broker.call(control.GetGoal(goal.id)) for goal in cli.broker.call(control.ListGoals()).goals]
    assert [goal.contract.permissions.secrets for goal in goals] == [[".env"], []]


def test_tell_points_to_amend_which_changes_the_numbered_checks(cli, launch_goal):
    goal = launch_goal(done={"checks": [CHECK, "false"]})
    assert f"lidloop amend {goal.id}" in cli("tell", goal.id, "Replace check 2").stderr
    assert "  2. false" in cli("show", goal.id).stdout
    assert "--network: " in cli("amend", goal.id, "--network", "not a/host", code=2).stderr
    output = cli("amend", goal.id[:4], "--drop-check", "2", "--check", "test -f notes.txt").stdout
    assert "Dropped the check: false" in output and "  2. test -f notes.txt" in output


def test_tickets_are_queued_with_detected_checks_and_can_be_reordered(cli, prepare_goal, project, tmp_path):
    cli.broker.write_config("limits.parallel_goals = 1")
    write_files(project, {"Makefile": "test:\n\tgrep -x 42 answer.txt\n"})
    write_files(tmp_path, {f"{name}.md": f"# Ticket {name}\n\nDetails.\n" for name in "abc"})
    environment = prepare_goal().environment
    result = cli("run", "../a.md", "../b.md", "../c.md", "--solo", "--detach", environment=environment)
    first_id, second_id, third_id = result.stdout.split()
    assert "detected from the project (--check replaces them):\n  - make test" in result.stderr
    assert f"Goal {third_id} is number 2 in the queue: Ticket c\n" in result.stderr
    result = cli("run", "-", "--solo", "--detach", input="\ufeff# Ticket d\r\n", environment=environment)
    assert f"last goal, {third_id}" in result.stderr
    queue = cli.run_json("queue", third_id, "--first")
    assert [goal["outcome"][:8] for goal in queue] == ["Ticket c", "Ticket b", "Ticket d"]
    rows = [line.split() for line in cli("list", "--queued", "--project", ".").stdout.splitlines()[1:3]]
    assert [[row[0], *row[4:6]] for row in rows] == [[third_id, "1", "project"], [second_id, "2", "project"]]
    assert [goal["id"] for goal in cli.run_json("list", "--state", "running", "--project", "project")] == [
        first_id
    ]
    assert cli.run_json("list", "--project", "other") == []


def test_run_follows_each_of_several_tickets(cli, prepare_goal, tmp_path):
    cli.broker.write_config("limits.parallel_goals = 1")
    write_files(tmp_path, {"a.md": "# A", "b.md": "# B"})
    arguments = ["run", "../a.md", "../b.md", "--check", CHECK, "--solo"]
    goals = cli.run_json(*arguments, environment=prepare_goal(SOLVE).environment)
    assert [(goal["outcome"], goal["state"]) for goal in goals] == [("A", "done"), ("B", "done")]
